"""Fixes for batches with images or audio, and for encoder-decoders."""
