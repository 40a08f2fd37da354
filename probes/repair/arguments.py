"""Rewriting the marks of a packed batch into the form that a backbone acts on."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..errors import RepairError
from ..layout.layout import Layout
from ..layout.media.placeholders import has_media
from ..layout.modes import SEPARATION_KEYS, VARLEN_KEYS, Batch, separation
from ..layout.roles import token_key
from ..runtime import introspect
from ..runtime.kernels import is_flash
from .boundaries import Spans, has_image_grids

#: A mode of packing, or "none" for a backbone that gets each example as a row.
MarkForm = Literal["position-ids", "varlen", "block-mask", "none"]


@dataclass(frozen=True)
class BoundaryMarks:
    """The arguments that a backbone is given."""

    form: MarkForm = "position-ids"
    first_position: int = 0
    causal: bool | None = None

    def handed_over(self, module: nn.Module, batch: Batch, spans: Spans) -> Batch:
        if has_media(batch) and (self.form == "none" or (self.form == "block-mask" and "token_type_ids" in batch)):
            raise RepairError(
                "This model's repair cannot keep images or audio apart. Put one example in each row, and pass no "
                "position_ids and no 4D mask."
            )
        layout = Layout(spans.owner())
        device = batch[token_key(batch)].device
        positions = _from_each_start(module, batch, layout, device)
        batch = {key: value for key, value in batch.items() if key not in SEPARATION_KEYS} | {"use_cache": False}
        if self.form == "none":  # Positions that say nothing new are left to the model, which may count from 2.
            is_plain = torch.equal(positions, layout.offset.to(positions))
            return batch if is_plain else batch | {"position_ids": positions}
        batch["position_ids"] = positions + self.first_position
        if self.form == "block-mask":
            batch["attention_mask"] = block_mask(layout, module, device, causal=bool(self.causal))
        elif self.form == "varlen" or is_flash(introspect.backend(introspect.find_core(module))):
            # Flash attention reads positions only in a batch of one row.
            marks = separation("varlen", layout, dtype=torch.float32, device=device)
            batch |= {k: v for k, v in marks.items() if k not in batch and (k != "seq_idx" or self.form == "varlen")}
        return batch


def for_the_head(batch: Batch) -> Batch:
    """A head may refuse offsets, or weigh its routing loss by the mask, which must then hold no example numbers."""
    batch = {key: value for key, value in batch.items() if key not in VARLEN_KEYS}
    mask = batch.get("attention_mask")
    is_flat = isinstance(mask, Tensor) and mask.ndim == 2
    return batch | {"attention_mask": (mask != 0).to(mask.dtype) if mask is not None and is_flat else None}


def _from_each_start(module: nn.Module, batch: Batch, layout: Layout, device: torch.device) -> Tensor:
    """The batch's positions, each example's counted from 0. Any skips inside an example are kept."""
    given = batch.get("position_ids")
    if given is not None and given.ndim == 3 and bool((given == given[0]).all()):
        given = given[0]
    sections = len(given) if given is not None and given.ndim == 3 else 0
    needs_sections = has_image_grids(batch) and any(hasattr(each, "get_rope_index") for each in module.modules())
    if (sections or needs_sections) and sections != 4:
        raise RepairError(
            "A packed batch with images needs position_ids in four sections: the text's, and then the three of M-RoPE."
        )
    if given is None:
        return layout.offset.to(device)
    given = given.to(device).expand(*given.shape[:-2], *layout.shape)
    first_columns = (torch.arange(layout.shape[1]) - layout.offset).to(device)
    return given - given.gather(-1, first_columns.expand_as(given))


def block_mask(layout: Layout, module: nn.Module, device: torch.device, *, causal: bool) -> Tensor:
    """Built on the device. Padding sees padding, so that no row of the mask is empty."""
    dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
    owner = layout.owner.to(device)
    same = (owner[:, :, None] == owner[:, None])[:, None]
    mask = torch.zeros(same.shape, dtype=dtype, device=device)
    return mask.masked_fill_(~(same.tril() if causal else same), torch.finfo(dtype).min)


class Signature:
    """Moves between a forward's arguments as given, and the same by name."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        parameters = inspect.signature(forward).parameters.values()
        ordered = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        ordered += [f"args[{place}]" for place in range(len(ordered), len(args))]
        self._positional = ordered[: len(args)]
        self._names = {each.name for each in parameters}
        self._takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self.batch: Batch = dict(zip(self._positional, args, strict=True)) | kwargs

    def takes(self, key: str) -> bool:
        return self._takes_any or key in self._names

    def arguments(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Marks for which the forward has no parameter are left out: the repair has read them."""
        kept = {
            key: value for key, value in batch.items() if key not in (*SEPARATION_KEYS, "use_cache") or self.takes(key)
        }
        return tuple(kept.pop(name, None) for name in self._positional), kept
