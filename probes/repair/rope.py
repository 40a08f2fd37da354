"""Dynamic RoPE keeps the frequencies of the longest row so far, so one long example would change the next."""

from torch import nn

_LONGEST = "max_seq_len_cached"


def reset_dynamic_rope(module: nn.Module) -> None:
    """Give each of transformers' rotary embeddings in `module` the frequencies that it was built with."""
    for rotary in module.modules():
        context = vars(rotary).get("original_max_seq_len")
        if context is None:
            continue
        # A model with several kinds of layer keeps a set for each, under a prefix.
        for prefix in [name.removesuffix(_LONGEST) for name in vars(rotary) if name.endswith(_LONGEST)]:
            if getattr(rotary, prefix + _LONGEST) > context:
                device = getattr(rotary, f"{prefix}inv_freq").device
                setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq").to(device))
                setattr(rotary, prefix + _LONGEST, context)
