"""Watching a real trainer or training loop."""
