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
from .boundaries import has_image_grids
from .spans import Spans, TreeSpans

#: A mode of packing, or "none" for a backbone that gets each example as a row.
MarkForm = Literal["position-ids", "varlen", "block-mask", "none"]


@dataclass(frozen=True)
class BoundaryMarks:
    """The arguments that a backbone is given."""

    form: MarkForm = "position-ids"
    first_position: int = 0
    causal: bool | None = None
    #: Whether they are a prefix tree's: depths as positions, and a mask of each token's ancestors.
    for_trees: bool = False

    def rewrite(self, module: nn.Module, batch: Batch, spans: Spans) -> Batch:
        """Return the batch for the backbone `module`, with these marks in place of its own."""
        hides_token_types = self.form == "block-mask" and "token_type_ids" in batch
        if has_media(batch) and (self.form == "none" or self.for_trees or hides_token_types):
            raise RepairError(
                "This model's repair cannot keep images or audio apart. Put one example in each row, and pass no "
                "position_ids and no 4D mask."
            )
        layout = spans.layout()
        device = batch[token_key(batch)].device
        if isinstance(spans, TreeSpans):
            _require_own_window(module, spans)
            positions = layout.offset.to(device, copy=True)
        else:
            positions = _restarted_positions(module, batch, layout, device)
        batch = {key: value for key, value in batch.items() if key not in SEPARATION_KEYS}
        batch["use_cache"] = False
        if self.form == "none":
            # Positions that say nothing new are left to the model, which may count from 2.
            if not torch.equal(positions, layout.offset.to(positions)):
                batch["position_ids"] = positions
            return batch
        batch["position_ids"] = positions + self.first_position
        if self.for_trees:
            if self.form == "block-mask":
                batch["attention_mask"] = _tree_masks(layout, module, device)
        elif self.form == "block-mask":
            batch["attention_mask"] = block_mask(layout, module, device, causal=bool(self.causal))
        elif self.form == "varlen" or is_flash(introspect.backend(introspect.find_core(module))):
            # Flash attention reads positions only in a batch of one row.
            for key, value in separation("varlen", layout, dtype=torch.float32, device=device).items():
                if key != "seq_idx" or self.form == "varlen":
                    batch.setdefault(key, value)
        return batch


def for_the_head(batch: Batch) -> Batch:
    """Return the batch with no offsets, and with a mask that marks only padding.

    A head may refuse offsets, or weigh its routing loss by the mask, which must then hold no example numbers.
    """
    batch = {key: value for key, value in batch.items() if key not in VARLEN_KEYS}
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        batch["attention_mask"] = (mask != 0).to(mask.dtype)
    else:
        batch["attention_mask"] = None
    return batch


def _restarted_positions(module: nn.Module, batch: Batch, layout: Layout, device: torch.device) -> Tensor:
    """Return the batch's positions, each example's counted from 0. Any skips inside an example are kept."""
    positions = batch.get("position_ids")
    sections = 0
    if positions is not None and positions.ndim == 3:
        if (positions == positions[0]).all():
            positions = positions[0]
        else:
            sections = len(positions)
    needs_sections = has_image_grids(batch) and any(hasattr(part, "get_rope_index") for part in module.modules())
    if (sections or needs_sections) and sections != 4:
        raise RepairError(
            "A packed batch with images needs position_ids in four sections: the text's, and then the three of M-RoPE."
        )
    if positions is None:
        return layout.offset.to(device)
    positions = positions.to(device).expand(*positions.shape[:-2], *layout.shape)
    first_columns = (torch.arange(layout.shape[1]) - layout.offset).to(device)
    return positions - positions.gather(-1, first_columns.expand_as(positions))


def block_mask(layout: Layout, module: nn.Module, device: torch.device, *, causal: bool) -> Tensor:
    """Build the additive 4D mask of `layout` on the device. Padding sees itself, so that no row of it is empty."""
    dtypes = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
    dtype = next(dtypes, torch.float32)
    tokens = torch.arange(layout.size).view(layout.shape)
    readable = layout.may_read(tokens, tokens, causal=causal, two_way=False, device=device)
    readable.diagonal(dim1=1, dim2=2).fill_(True)
    mask = torch.full(readable.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
    return mask.masked_fill_(readable, 0)[:, None]


def _config(module: nn.Module) -> Any:
    return getattr(introspect.find_core(module), "config", None)


def _tree_masks(layout: Layout, module: nn.Module, device: torch.device) -> Tensor | dict[str, Tensor]:
    """Build the mask of each token's ancestors, with the model's windows and chunks counted along the path."""
    full = block_mask(layout, module, device, causal=True)
    config = _config(module)
    limits = {name: size for name, size in introspect.thresholds(config).items() if size < max(layout.lengths)}
    depth = layout.offset.to(device, torch.int32)
    queries = depth[:, None, :, None]
    keys = depth[:, None, None]
    closed = {}
    if "sliding_window" in limits:
        closed["sliding_attention"] = queries - keys >= limits["sliding_window"]
    if "attention_chunk_size" in limits:
        chunk = limits["attention_chunk_size"]
        closed["chunked_attention"] = queries // chunk != keys // chunk
    masks = {kind: full.masked_fill(cells, torch.finfo(full.dtype).min) for kind, cells in closed.items()}
    kinds = introspect.setting(config, "layer_types") or ()
    if masks.keys().isdisjoint(kinds):
        return masks.get("sliding_attention", full)
    return {"full_attention": full, **masks}


def _require_own_window(module: nn.Module, spans: TreeSpans) -> None:
    """Raise if the batch's mask has a window that the model does not have on every layer. The repair would drop it."""
    config = _config(module)
    has_full_layers = "full_attention" in (introspect.setting(config, "layer_types") or ())
    own = None if has_full_layers else introspect.thresholds(config).get("sliding_window")
    if spans.window not in (None, own):
        raise RepairError(
            f"attention_mask gives the tree a window of {spans.window} tokens, which is not the model's own, and the "
            "repair cannot keep that. Let each token see all its ancestors: the repair adds the model's windows."
        )


class BoundForward:
    """Converts between a forward's arguments as they were given, and the same by name."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        parameters = inspect.signature(forward).parameters
        positional = [name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
        positional += [f"args[{index}]" for index in range(len(positional), len(args))]
        self._positional = positional[: len(args)]
        self._names = set(parameters)
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        self.batch: Batch = dict(zip(self._positional, args, strict=True)) | kwargs

    def arguments(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the args and kwargs for `batch`, less the marks for which the forward has no parameter."""
        kwargs = dict(batch)
        if not self._takes_any:
            for key in {*SEPARATION_KEYS, "use_cache"} - self._names:
                kwargs.pop(key, None)
        args = tuple(kwargs.pop(name, None) for name in self._positional)
        return args, kwargs
