"""Images, audio and encoder-decoders in a trainer's step."""
