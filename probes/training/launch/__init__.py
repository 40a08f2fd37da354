"""Running a training command of the user's, with our hooks in every Python process that it starts."""
