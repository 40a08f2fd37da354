"""The probes, one a file. They return data, and never print or draw."""
