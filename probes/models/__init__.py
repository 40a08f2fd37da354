"""Loading a model, or building a tiny twin of it."""
