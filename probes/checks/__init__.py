"""The probes, their table and loop, and the verdict. Probes return data, and never print or draw."""
