"""The batches on which a remedy is tried.

A remedy must pass three batches of random ids: a short row in training mode; two padded rows in evaluation mode; and a
row of about 1,000 tokens, with special tokens and many repeats, against its examples alone. A remedy for trees must
pass a small tree in training mode, and two rows of deep trees in evaluation mode.
"""

import inspect
import random
from itertools import count
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..dataset.crafted import TREE_TOKENS, crafted_tree, random_examples
from ..errors import RepairError
from ..layout.layout import Layout
from ..layout.modes import Batch, positions
from ..layout.paths import Paths
from ..layout.tree import tree_of
from ..models.twins import shrink_config
from ..runtime import introspect
from ..runtime.introspect import input_device
from .arguments import BoundaryMarks, block_mask
from .trusted_batches import BatchStyle

if TYPE_CHECKING:
    from transformers import PretrainedConfig

#: Examples of one token, of equal length, and too unlike to share a group.
ONE_ROW = [[11, 1, 21, 2, 6, 6]]
PADDED_ROWS = [[2, 19, 5], [7, 1, 10]]
#: Settings past which a model may count by the column, and not by the example's own positions.
ROW_LIMITS = ("floor_scale",)
#: Limits that go by the distance between two tokens, and so not by where an example stands in its row.
_SLIDING = ("sliding_window", "window_size", "attention_window_size")
#: Columns past 256 cannot be counted in bfloat16, and sparse attention may set in from 700. Like lengths share a call.
_LONG_ROW = [70, 7, 290, 60, 275, 47, 300]
#: The long row's first example passes a window of up to this many tokens.
_LONGEST_WINDOW = 512
#: A top-k breaks ties by the length of its row. Many tokens of so few ids are sure to hold some.
_FEW_IDS = 12
_SHIFT = 3
_SHORT_TREE = [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 7, 8], [0, 1, 2, 7, 9, 10, 11]]
#: A window ends this far into the crafted tree, whose longest path has 30 tokens.
_TREE_PAST_A_WINDOW = 16


def token_batch(model: nn.Module, lengths: list[list[int]], *, packed: bool = True) -> tuple[Batch, Layout]:
    """Build a batch of random ids, under the name by which the model takes them."""
    layout = Layout.parse(lengths, (len(lengths), max(map(sum, lengths))))
    return _batch(model, _ordinary_ids(model, layout.size), layout, packed), layout


def long_row(model: nn.Module) -> tuple[Batch, Layout]:
    """Build a packed row for faults that take long examples, late columns, ties or special tokens."""
    config = _config(model)
    context = introspect.context_length(config) or sum(_LONG_ROW)
    windows = _windows_in_reach(config).values()
    first = max([min(_LONG_ROW[0], context // 2), *(window + 5 for window in windows)])
    lengths = [first, _LONG_ROW[1]]
    for length in _LONG_ROW[2:]:
        if sum(lengths) + length > context:
            break
        lengths.append(length)
    # RoPE switches for a whole call, so an example just under its limit must share one with the first.
    lengths += [size - 1 for name, size in _windows_in_reach(config).items() if name.endswith("position_embeddings")]
    layout = Layout.parse(lengths, (1, sum(lengths)))
    return _batch(model, _repeating_ids(model, sum(lengths)), layout, packed=True), layout


def short_tree(model: nn.Module) -> tuple[Batch, Layout]:
    """Build one row that holds a small tree."""
    return _tree_batch(model, Paths(_SHORT_TREE))


def long_trees(model: nn.Module) -> tuple[Batch, Layout]:
    """Build a row of deep trees that passes any window in reach, and a padded row with a small tree."""
    window = max(_windows_in_reach(_config(model)).values(), default=0)
    prompt = max(window - _TREE_PAST_A_WINDOW, 0)
    _, deep = tree_of(crafted_tree(([token] for token in count()), prompt + TREE_TOKENS, window=prompt))
    return _tree_batch(model, Paths([list(deep), _SHORT_TREE]))


def _tree_batch(model: nn.Module, paths: Paths) -> tuple[Batch, Layout]:
    width = 1 + max(column for row in paths.rows for path in row for column in path)
    layout = Layout.parse(paths, (len(paths.rows), width))
    batch = _batch(model, _ordinary_ids(model, layout.size), layout, packed=True)
    device = input_device(model)
    mask = block_mask(layout, model, device, causal=True)
    batch["attention_mask"] = mask.masked_fill(~layout.real[:, None, None].to(device), torch.finfo(mask.dtype).min)
    return batch, layout


def one_example_rows(model: nn.Module, style: BatchStyle, marks: BoundaryMarks) -> tuple[Batch, Layout]:
    """Build two rows of one example each, marked and padded in this style. The first passes any window in reach."""
    config = _config(model)
    context = introspect.context_length(config) or sum(_LONG_ROW)
    # A square mask must pass any window, and a config need not declare one.
    wanted = sum(ONE_ROW[0]) if style.mask == "flat" else max(_LONG_ROW)
    width = max([min(wanted, context // 2), *(window + 5 for window in _windows_in_reach(config).values())])
    owner = torch.arange(2)[:, None].repeat(1, width)
    if style.padding != "none":
        owner[1, width // 2 :] = -1
    if style.padding == "before":
        owner[1, : width // 3] = -1
    layout = Layout(owner)
    batch = _batch(model, _repeating_ids(model, owner.numel()), layout, packed=False)
    device = input_device(model)
    if style.positions != "absent":
        shift = _SHIFT if style.positions == "shifted" else 0
        batch["position_ids"] = (layout.offset + marks.first_position + shift).to(device)
    if style.mask != "flat":
        mask = block_mask(layout, model, device, causal=bool(marks.causal))
        # Padding that sees itself would be read as a second example.
        mask = mask.masked_fill(~layout.real[:, None, None].to(device), torch.finfo(mask.dtype).min)
        batch["attention_mask"] = mask == 0 if style.mask == "boolean" else mask
    return batch, layout


def limits_not_passed(config: "PretrainedConfig | None") -> bool:
    """Return whether the model behaves differently past some length that the trials stay under."""
    return bool(limits_out_of_reach(config))


def switches_not_passed(config: "PretrainedConfig | None") -> dict[str, int]:
    """Return the limits that the trials stay under, less the sliding windows.

    Past them, an example may depend on its row.
    """
    return {name: size for name, size in limits_out_of_reach(config).items() if name not in _SLIDING}


def limits_out_of_reach(config: "PretrainedConfig | None") -> dict[str, int]:
    """Return the lengths past which the model behaves differently, and that the trials stay under."""
    passed = {*_windows_in_reach(config), *introspect.SCAN_CHUNKS}
    limits = {name: size for name, size in introspect.thresholds(config).items() if name not in passed}
    return limits | {name: introspect.setting(config, name) for name in ROW_LIMITS if introspect.setting(config, name)}


def _windows_in_reach(config: "PretrainedConfig | None") -> dict[str, int]:
    """Return the limits that the long row can pass. Dynamic RoPE's is the context, which such a model may pass."""
    context = introspect.context_length(config) or sum(_LONG_ROW)
    small = {name: size for name, size in introspect.thresholds(config).items() if size <= _LONGEST_WINDOW}
    return {name: size for name, size in small.items() if size + 16 <= context or name == "max_position_embeddings"}


def _config(model: nn.Module) -> "PretrainedConfig | None":
    return getattr(introspect.find_core(model), "config", None)


def _vocabulary(model: nn.Module) -> int:
    embedding = introspect.find_embedding(model)
    if embedding is None:
        raise RepairError("isolate needs a model that embeds token ids, and found no embedding in this one.")
    return introspect.vocabulary_size(embedding, _config(model)) or shrink_config.VOCABULARY


def _ordinary_ids(model: nn.Module, size: int) -> list[int]:
    return next(random_examples([size], _vocabulary(model), introspect.token_ids(_config(model)), seed=0))


def _repeating_ids(model: nn.Module, size: int) -> list[int]:
    """Draw from a few ordinary ids and the special ones."""
    config = _config(model)
    special = introspect.token_ids(config, r"^(bos|eos|mask|sep|cls)_token_id$")
    special = special - introspect.token_ids(config, "^pad_")
    pool = _ordinary_ids(model, _FEW_IDS)
    pool += sorted(token for token in special if 0 <= token < _vocabulary(model))
    return random.Random(0).choices(pool, k=size)


def _batch(model: nn.Module, ids: list[int], layout: Layout, packed: bool) -> Batch:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    key = "input_ids" if "input_ids" in names or not names else names[0]
    batch: Batch = {key: torch.tensor(ids).view(layout.shape), "use_cache": False}
    if packed:
        batch["position_ids"] = positions(layout)
    if not layout.real.all():
        batch["attention_mask"] = layout.real.long()
    device = input_device(model)
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
