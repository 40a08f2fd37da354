"""Judging a step that feeds each shared prefix once. Its examples are changed so that every fork stays."""
