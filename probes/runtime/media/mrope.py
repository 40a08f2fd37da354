"""M-RoPE: positions in several rows, for time, height and width, which a model works out from its images' grids."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ...layout.layout import Layout
from ...layout.modes import SEPARATION_KEYS, Batch, positions
from ...layout.unpack import alone
from ..call import Call
from ..index_checks import checked_launches
from ..runner import Runner
from .unpacked_inputs import restored

_USUAL_ROWS = 3


def _get_rope_index(call: Call) -> Any:
    return next((module.get_rope_index for module in call.model.modules() if hasattr(module, "get_rope_index")), None)


def has_mrope(call: Call) -> bool:
    return _get_rope_index(call) is not None


def _examples_with_images(call: Call) -> dict[int, Batch]:
    """Return the examples that have an image, each by itself."""
    batch = call.batch | restored(call)
    layout = call.layout
    examples = layout.examples_at(layout.modality > 0)
    return {example: alone(batch, layout, layout.tokens[example], without=SEPARATION_KEYS) for example in examples}


def own_positions(call: Call) -> Tensor | None:
    """Return the [sections, rows, tokens] positions that the model gives each example by itself.

    None if it has no M-RoPE, or fails.
    """
    get_rope_index = _get_rope_index(call)
    if get_rope_index is None or call.tokens.is_floating_point():
        return None
    parameters = inspect.signature(get_rope_index).parameters
    own = {}
    try:
        for example, single in _examples_with_images(call).items():
            single["attention_mask"] = torch.ones_like(single[call.key])
            arguments = {key: value for key, value in single.items() if key in parameters}
            with checked_launches():
                own[example] = get_rope_index(**arguments)[0][:, 0].cpu()
    except Exception:  # The model's own code may raise anything.
        return None
    like = next(iter(own.values()), torch.zeros(_USUAL_ROWS, 0, dtype=torch.long))
    packed = positions(call.layout).flatten().to(like).repeat(len(like), 1)
    for example, values in own.items():
        packed[:, call.layout.tokens[example]] = values
    return packed.unflatten(1, call.layout.shape).to(call.tokens.device)


def packed_positions(call: Call) -> Tensor | None:
    """Return `own_positions`, behind a row of the text's positions if the model takes one.

    Call inside `call.run_preserving_state`.
    """
    own = own_positions(call)
    if own is None:
        return None
    with_text = torch.cat([positions(call.layout).to(own)[None], own])
    example = min(_examples_with_images(call) or [0], key=call.layout.lengths.__getitem__)
    tokens = call.layout.tokens[example]
    batch = call.batch | restored(call)
    single = alone(batch, call.layout, tokens, without=SEPARATION_KEYS)
    single["position_ids"] = with_text.flatten(1)[:, None, tokens]
    try:
        Runner(call, 0).raw_pass(single, Layout.single(len(tokens)))
    except Exception:  # A model that takes no such row may raise anything.
        return own
    return with_text
