"""Images, audio and an encoder's source: which example owns each of their entries."""
