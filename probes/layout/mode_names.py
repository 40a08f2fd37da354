"""The modes by name. This file imports nothing, so that `--help` can list them at once."""

#: What the model gets besides `input_ids`. What is left out matters as much as what is passed, so each says both.
MODES = {
    "naive": "examples joined by EOS, no position_ids, no attention_mask",
    "position-ids": "restarting position_ids, no attention_mask, use_cache=False",
    "varlen": "restarting position_ids, cu_seq_lens, seq_idx, no attention_mask, use_cache=False",
    "block-mask": "restarting position_ids, an additive 4D attention_mask, use_cache=False",
    "position-ids-cached": "restarting position_ids, no attention_mask, use_cache=True",
    "position-ids-masked": "restarting position_ids, an all-ones 2D attention_mask, use_cache=False",
    "segment-mask": "restarting position_ids, a 2D attention_mask of example numbers, use_cache=False",
    "bool-mask": "restarting position_ids, a Boolean 4D attention_mask, use_cache=False",
    "block-mask-only": "no position_ids, an additive 4D attention_mask, use_cache=False",
}
#: A prefix tree is no flat pack, so it is probed only when it is asked for.
TREE = "tree"
#: These hand the model a mask of every token by every token.
WITH_A_4D_MASK = ("block-mask", "bool-mask", "block-mask-only", TREE)
ALL_MODES = {
    **MODES,
    TREE: "shared prefixes once, depths as position_ids, an additive 4D attention_mask, use_cache=False",
}
