"""Getting one vector a token out of a forward pass, without building the logits.

A plain linear LM head is replaced by the identity for the pass. The hidden states then travel through
whatever the model does to its logits, so a leak above the head is still seen.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..errors import out_of_memory
from .anatomy import part, setting


class NoTokenOutput(Exception):
    """The model ran, but returned nothing with one entry a token."""


class _ReachedBackbone(Exception):
    pass


def per_token(output: Any, shape: tuple[int, int]) -> Tensor | None:
    """The first tensor in `output` that has an entry for each token, as [rows, tokens, width]."""
    rows, width = shape
    if isinstance(output, Mapping):
        named = [output[key] for key in ("logits", "last_hidden_state") if key in output]
        output = named or [value for value in output.values() if getattr(value, "ndim", 0) > 2]
    elif hasattr(output, "logits"):
        output = output.logits
    for value in output if isinstance(output, tuple | list) else [output]:
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim < 2:
            continue
        if tuple(value.shape[:2]) == shape:
            return value.reshape(rows, width, -1)
        if value.ndim == 3 and tuple(value.shape[:2]) == (width, rows):
            return value.transpose(0, 1)
        if rows * width in (value.shape[0], value.shape[0] * value.shape[1] * (value.ndim == 3)):
            return value.reshape(rows, width, -1)
    return None


class OutputTap:
    """Runs a forward pass and returns its per-token output. The first pass settles how."""

    def __init__(self, core: Any, *, may_skip_head: bool) -> None:
        self.core = core
        self.head = part(core, "get_output_embeddings")
        self.backbone = getattr(core, "base_model", core)
        plain = self.head is not None and type(self.head).forward is nn.Linear.forward
        patched = plain and "forward" in vars(self.head) and not hasattr(self.head, "_hf_hook")
        self.skip_head = may_skip_head and plain and not patched
        self.stop_at_backbone = False
        self.settled = False
        #: What the head was given in the last pass, where it was skipped.
        self.hidden: Tensor | None = None
        self.has_aux_loss = False

    def __call__(self, forward: Callable[[], Any], shape: tuple[int, int]) -> Tensor:
        try:
            output = self._run(forward, shape)
        except Exception as error:
            if self.settled or self.hidden is None or not self.skip_head or out_of_memory(error):
                raise
            self.skip_head = False  # The code above the head needs real logits.
            output = self._run(forward, shape)
        self.settled = True
        return output

    def _run(self, forward: Callable[[], Any], shape: tuple[int, int]) -> Tensor:
        self.hidden, below = None, []

        def identity(hidden: Tensor) -> Tensor:
            self.hidden = hidden
            return hidden.clone()

        def at_backbone(module: nn.Module, args: Any, output: Any) -> None:
            below.append(per_token(output, shape))
            if self.stop_at_backbone:
                raise _ReachedBackbone

        def no_loss(*_: Any, **__: Any) -> Tensor:
            return torch.zeros((), device=None if self.hidden is None else self.hidden.device)

        with ExitStack() as stack:
            if self.backbone is not self.core:
                stack.enter_context(self.backbone.register_forward_hook(at_backbone))
            if self.skip_head:
                stack.enter_context(patch.dict(vars(self.head), forward=identity))
                stack.enter_context(patch.dict(vars(self.core), _loss_function=no_loss))
                stack.enter_context(patch.object(nn.functional, "cross_entropy", no_loss))
            try:
                returned = forward()
            except _ReachedBackbone:
                returned = None
        self.has_aux_loss |= isinstance(getattr(returned, "aux_loss", None), Tensor)
        output = per_token(returned, shape)
        if output is not None and (output.shape[-1] > 1 or not below):
            # Some heads forbid tokens with the dtype's minimum, which would swamp every norm.
            return output if self.skip_head else output.masked_fill(output < -1e30, 0)
        if not below or below[-1] is None:
            raise NoTokenOutput
        self.stop_at_backbone = True  # A fused or pooling head returns nothing for each token.
        self.hidden = below[-1]
        return below[-1]

    def logits(self, hidden: Tensor) -> Tensor:
        """Finish what a skipped head would have done, for a few tokens at a time."""
        assert self.head is not None
        weight = self.head.get_parameter("weight")
        logits = self.head(hidden.to(weight.dtype)).float()
        logits = logits * (setting(self.core.config, "logit_scale", "lm_head_multiplier") or 1)
        logits = logits / (setting(self.core.config, "logits_scaling") or 1)
        cap = setting(self.core.config, "final_logit_softcapping")
        return cap * torch.tanh(logits / cap) if cap else logits
