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


def per_token(output: Any, shape: tuple[int, int], prefix: int = 0) -> dict[Any, Tensor]:
    """Each tensor in `output` that has an entry for every token, as [rows, tokens, width], by its key.

    `prefix` is the number of virtual tokens that prompt tuning may have put first.
    """
    rows, width = shape
    if not isinstance(output, Mapping):
        output = (
            dict(enumerate(output))
            if isinstance(output, tuple | list)
            else getattr(output, "__dict__", None) or {0: output}
        )
    found = {}
    for key, value in output.items():
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim < 2:
            continue
        if tuple(value.shape[:2]) in (shape, (rows, prefix + width)):
            found[key] = value[:, -width:].reshape(rows, width, -1)
        elif value.ndim == 3 and tuple(value.shape[:2]) == (width, rows):
            found[key] = value.transpose(0, 1)
        elif rows * width in (value.shape[0], value.shape[0] * value.shape[1] * (value.ndim == 3)):
            found[key] = value.reshape(rows, width, -1)
    return found


class OutputTap:
    """Runs a forward pass and returns its per-token output. The first pass settles how."""

    def __init__(self, model: Any, core: Any, *, may_skip_head: bool) -> None:
        self.model, self.core = model, core
        adapter = getattr(model, "active_peft_config", None)
        self.prefix = getattr(adapter, "num_virtual_tokens", 0)
        self.head = part(core, "get_output_embeddings")
        self.backbone = getattr(core, "base_model", core)
        plain = self.head is not None and type(self.head).forward is nn.Linear.forward
        patched = plain and "forward" in vars(self.head) and not hasattr(self.head, "_hf_hook")
        self.skip_head = may_skip_head and plain and not patched
        self.stop_at_backbone = False
        self.settled = False
        #: Which tensors make up the output: (None, key) for those returned, (module, key) for the others.
        self.picks: list[tuple[nn.Module | None, Any]] = []
        #: From the last pass: what the head was given where it was skipped, else what it returned.
        self.hidden: Tensor | None = None
        self.has_aux_loss = self.returns_tokens = False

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
        self.hidden = None
        seen: dict[tuple[nn.Module | None, Any], Tensor] = {}

        def identity(hidden: Tensor) -> Tensor:
            self.hidden = hidden[:, -shape[1] :] if self.prefix else hidden
            return hidden.clone()

        def note(module: nn.Module | None, args: Any, output: Any) -> None:
            found = per_token(output, shape, self.prefix)
            if module in (None, self.backbone) and self.core is not None and hasattr(output, "to_tuple"):
                # A classifier's [rows, classes] may by chance have the shape [rows, tokens].
                found = {key: value for key, value in found.items() if output[key].ndim > 2}
            if module in (None, self.backbone) or any(place is self.backbone for place, _ in seen):
                seen.update({(module, key): value for key, value in found.items()})
            if module is not None and module is self.backbone and self.stop_at_backbone:
                raise _ReachedBackbone

        def no_loss(*_: Any, **__: Any) -> Tensor:
            return torch.zeros((), device=None if self.hidden is None else self.hidden.device)

        with ExitStack() as stack:
            for module in self._watched():
                stack.enter_context(module.register_forward_hook(note))
            if self.skip_head:
                stack.enter_context(patch.dict(vars(self.head), forward=identity))
                stack.enter_context(patch.dict(vars(self.core), _loss_function=no_loss))
                stack.enter_context(patch.object(nn.functional, "cross_entropy", no_loss))
            try:
                returned = forward()
            except _ReachedBackbone:
                returned = None
        self.has_aux_loss |= isinstance(getattr(returned, "aux_loss", None), Tensor)
        note(None, (), returned)
        if not self.settled:
            self._pick(seen, shape[1])
        parts = [seen[pick] for pick in self.picks]
        if self.hidden is None:
            self.hidden = parts[0]
        output = torch.cat([part.to(parts[0]) for part in parts], -1) if len(parts) > 1 else parts[0]
        # Some heads forbid tokens with the dtype's minimum, which would swamp every norm.
        return output if self.skip_head else output.masked_fill(output < -1e30, 0)

    def _watched(self) -> set[nn.Module]:
        """The backbone and the modules above it, whose outputs count where the model returns too little."""
        if self.settled:
            return {module for module, _ in self.picks if module is not None}
        if self.backbone is None or self.backbone is self.model:
            return set()
        return (set(self.model.modules()) - set(self.backbone.modules()) - {self.model}) | {self.backbone}

    def _pick(self, seen: dict[tuple[nn.Module | None, Any], Tensor], tokens: int) -> None:
        returned = [pick for pick in seen if pick[0] is None]
        if returned and seen[returned[0]].shape[-1] > 1:
            picks = returned
        else:  # A loss, a pooled vector or one number a token: too little to go on by itself.
            picks = [pick for pick in seen if pick[0] is not None] + returned
        if not picks:
            raise NoTokenOutput
        # After the first, a tensor of tokens by tokens is an attention map.
        self.picks = [pick for pick in picks if pick == picks[0] or seen[pick].shape[-1] != tokens]
        # With nothing to see above the backbone, as under a fused head, later passes can end there.
        self.stop_at_backbone = all(module is not None and module is self.backbone for module, _ in self.picks)
        self.returns_tokens = bool(returned)

    @property
    def gives_hidden(self) -> bool:
        """Whether `hidden` has yet to go through the head."""
        return self.skip_head or self.picks[0][0] is not None

    def logits(self, hidden: Tensor) -> Tensor:
        """Finish what a skipped head would have done, for a few tokens at a time."""
        assert self.head is not None
        weight = self.head.get_parameter("weight")
        logits = self.head(hidden.to(weight.dtype)).float()
        logits = logits * (setting(self.core.config, "logit_scale", "lm_head_multiplier") or 1)
        logits = logits / (setting(self.core.config, "logits_scaling") or 1)
        cap = setting(self.core.config, "final_logit_softcapping")
        return cap * torch.tanh(logits / cap) if cap else logits
