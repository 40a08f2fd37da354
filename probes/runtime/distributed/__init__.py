"""Running a model that several ranks or devices share."""
