"""From a prompt and its answer to the text that the model reads, and on to its tokens."""
