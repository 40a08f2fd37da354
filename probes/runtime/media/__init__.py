"""Running a model on images, audio or an encoder's source."""
