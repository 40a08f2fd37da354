"""Checking a run that has ended, from what it left in its output folder. Start at `check.py`."""
