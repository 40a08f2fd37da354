"""Watching a run after its first check. Start at `watch.py`."""
