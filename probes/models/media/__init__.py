"""Example images, in the form that an image-text model takes."""
