"""Running a model many times without changing it."""
