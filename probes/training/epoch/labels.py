"""Doubts about a batch's labels: on tokens that may have none, or unlike the source's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ...layout.roles import IGNORED
from ...layout.token_search import WIDTH
from ..batches import SampledBatch
from ..provenance.columns import LOSS_COLUMNS, flat_list
from ..provenance.facts import DatasetFacts
from .ledger import without_added_tokens
from .spans import ExampleSpans

#: Equal examples may have unequal labels. This many are looked at.
_MOST_COPIES = 1000


def targets_in(inputs: Mapping[str, Any], spans: ExampleSpans) -> np.ndarray | None:
    """Return the flattened labels, each at the token that it names. None if there is not one for each token."""
    name = "shift_labels" if "shift_labels" in inputs else "labels"
    given = inputs.get(name)
    if not isinstance(given, Tensor) or given.shape != spans.ids.shape or given.is_floating_point():
        return None
    labels = given.cpu().numpy()
    in_place = labels == spans.ids
    if name == "labels" and (in_place | (labels == IGNORED)).all():
        return labels.ravel()
    shifted = np.roll(labels, 1, axis=1)
    shifted[:, 0] = IGNORED
    are_shifted = name == "shift_labels" or (shifted == spans.ids).sum() > in_place.sum()
    return (shifted if are_shifted else labels).ravel()


def label_doubts(targets: np.ndarray, spans: ExampleSpans) -> Iterator[str]:
    """Yield what is wrong with the labels in themselves, in words that complete "The batch has ..."."""
    trained = targets != IGNORED
    if (trained & (targets != spans.ids.ravel())).any():
        yield "labels that are not its tokens"
    trained[:: spans.width] = False  # Nothing predicts a row's first token.
    if trained[spans.starts].any():
        yield "a label on an example's first token"
    if (trained & ~spans.real).any():
        yield "labels on padding"


def changed_labels(arguments: Mapping[str, Any], batch: Any) -> Iterator[str]:
    """Yield whether a model call has more or fewer labels than the batch that it was made for."""
    if arguments.get("labels") is None or batch.get("labels") is None:
        return
    in_call = int((arguments["labels"] != IGNORED).sum())
    in_batch = int((batch["labels"] != IGNORED).sum())
    if in_call != in_batch:
        yield f"{'more' if in_call > in_batch else 'fewer'} labels than its batch has"


def source_doubts(trained: np.ndarray, spans: ExampleSpans, batch: SampledBatch, facts: DatasetFacts) -> Iterator[str]:
    """Yield how the `trained` tokens differ from those of the source, or else of the dataset's rows."""
    source = facts.source
    if source is not None and source.trained is not None:
        wanted = _wanted_by_source(trained, spans, facts)
    else:
        wanted = _wanted_by_rows(trained, batch)
    differs = (trained != wanted) & spans.inside
    if not differs.any():
        return
    if (differs & trained).any():
        yield "labels on tokens that the source does not train"
    if (differs & wanted).any():
        yield "no labels on tokens that the source trains"


def _wanted_by_source(trained: np.ndarray, spans: ExampleSpans, facts: DatasetFacts) -> np.ndarray:
    source = facts.source
    assert source is not None and source.trained is not None
    copies = source.index.copies
    _, chunks = source.index.pieces(facts.phase.setup.limit)
    in_source = source.trained.data
    in_batch = trained.tobytes()
    wanted = trained.copy()
    for start, piece in zip(spans.starts, spans.pieces, strict=True):
        for skipped, key in without_added_tokens(piece, facts.hints):
            places = copies.get(key) or ([chunks[key]] if key in chunks else None)
            if places is None:
                continue
            size = len(key) // WIDTH
            own = slice(start + skipped + 1, start + skipped + size)
            labels = in_batch[own]
            if not any(in_source[place + 1 : place + size].tobytes() == labels for place in places[:_MOST_COPIES]):
                wanted[own] = source.trained[places[0] + 1 : places[0] + size]
            break
    return wanted


def _wanted_by_rows(trained: np.ndarray, batch: SampledBatch) -> np.ndarray:
    """Return the tokens that the dataset's rows train. A row that has no labels or loss mask trains all."""
    wanted = trained.copy()
    if batch.row_spans is None:
        return wanted
    name = next((name for name in LOSS_COLUMNS if batch.features[0].get(name) is not None), None)
    for row, span in zip(batch.features, batch.row_spans, strict=True):
        size = span.stop - span.start
        if name is None:
            wanted[span] = True
            continue
        values = flat_list(row.get(name))
        if len(values) >= size:
            wanted[span] = np.fromiter(values, np.int64, size) != (IGNORED if name == "labels" else 0)
    return wanted
