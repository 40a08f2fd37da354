"""The guard for loops that have no transformers Trainer. An adapter starts at `session.py` and `step.py`."""
