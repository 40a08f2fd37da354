"""Watching a real trainer or training loop, and the A/B fine-tune."""
