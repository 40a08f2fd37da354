"""Checks that only images, audio or an encoder-decoder need."""
