"""A folder that goes on PYTHONPATH, and so must hold nothing but sitecustomize.py."""
