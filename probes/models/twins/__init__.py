"""Tiny twins: a model's architecture at toy size, with random weights."""
