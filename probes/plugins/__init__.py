"""The guard, in the form that a framework loads. Each file imports its framework."""
