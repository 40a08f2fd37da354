"""Making a model keep packed examples apart. `diagnosis/remedies.py` chooses how."""
