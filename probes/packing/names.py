"""The modes by name. This file imports nothing, so that `--help` can list them at once."""

#: What the model gets besides `input_ids`. The cache is off unless stated.
MODES = {
    "naive": "nothing: examples joined by EOS",
    "position-ids": "positions that restart at each example",
    "varlen": "restarting positions, offsets and seq_idx",
    "block-mask": "restarting positions and an additive 4D mask",
    "position-ids-cached": "restarting positions, cache on",
    "position-ids-masked": "restarting positions and an all-ones 2D mask",
    "segment-mask": "restarting positions and a 2D mask of example numbers",
    "bool-mask": "restarting positions and a Boolean 4D mask",
    "block-mask-only": "an additive 4D mask; positions run on",
}
