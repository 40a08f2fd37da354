"""Making a model keep packed examples apart. `search.py` chooses how."""
