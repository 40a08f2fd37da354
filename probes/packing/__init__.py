"""The true layout of a batch, the modes of packing, and the examples to pack."""
