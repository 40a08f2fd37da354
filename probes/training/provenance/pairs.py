"""Whether each target of an encoder-decoder's batch has the source that it has in the dataset."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...codes import finding
from ...evidence import Evidence, numbered
from ...layout.roles import IGNORED
from ...measures import not_covered, probed
from ...runtime.call import Call
from .matching import SAME, distance
from .padding import listed

_PART = "whether each target gets its own source"


def check_pairs(call: Call, labels: Any, features: list[Any]) -> Evidence:
    """The probes take a row's n-th target to go with its n-th source. Equal rows may stand for each other."""
    rows = [each for each in features if isinstance(each, Mapping)]
    found = [(_with_source(rows, call, e), _with_target(rows, call, labels, e)) for e in range(call.layout.count)]
    wrong = [e for e, (sources, targets) in enumerate(found) if sources and targets and not sources & targets]
    if wrong:
        message = f"In {numbered(wrong)}, the source is that of another row of the dataset than the target."
        return Evidence.from_findings(
            "step", [finding("crosses-boundary", message, fix="Keep each target with its own source.")]
        )
    if not all(map(all, found)):
        return Evidence.from_findings("step", coverage=[not_covered(_PART, "The dataset holds them in another form.")])
    return Evidence.from_findings("step", coverage=[probed(_PART, "Each pair was held against the dataset's rows.")])


def _with_source(rows: list[Mapping[str, Any]], call: Call, example: int) -> set[int]:
    if call.source is not None and isinstance(ids := call.batch.get("input_ids"), Tensor):
        return _holding(ids.cpu()[call.source == example].tolist(), [listed(row.get("input_ids")) for row in rows])
    aux_inputs = {
        key: aux for key, aux in call.layout.aux_inputs.items() if aux.form == "values" and aux.owner.ndim == 1
    }
    given = {key: call.batch[key][aux.owner == example] for key, aux in aux_inputs.items()}

    def has(row: Mapping[str, Any], key: str) -> bool:
        return row.get(key) is not None and distance(given[key], torch.as_tensor(row[key])[None]) <= SAME

    return {number for number, row in enumerate(rows) if given and all(has(row, key) for key in given)}


def _with_target(rows: list[Mapping[str, Any]], call: Call, labels: Any, example: int) -> set[int]:
    if not isinstance(labels, Tensor) or labels.shape != call.layout.shape:
        return set()
    lists = [labels.cpu()[call.layout.of([example])].tolist(), *(listed(row.get("labels")) for row in rows)]
    given, *others = ([token for token in each if token != IGNORED] for each in lists)
    return _holding(given, others)


def _holding(tokens: list[int], rows: list[list[int]]) -> set[int]:
    """The rows that are these tokens. Failing that, a collator may have padded one, cut it, or dropped its start."""
    exact = {number for number, row in enumerate(rows) if tokens and row == tokens}
    return exact or {number for number, row in enumerate(rows) if _is_within(*sorted((row, tokens), key=len))}


def _is_within(short: list[int], long: list[int]) -> bool:
    return bool(short) and any(long[at : at + len(short)] == short for at in range(len(long) - len(short) + 1))
