"""What the tokens of a dataset's rows suggest about where examples end, where no source says."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...layout.roles import IGNORED
from ...runtime import introspect
from .padding import listed, unpadded_span

#: How vocabularies spell the end of a document. It need not be the EOS, which is often the end of a turn.
_END_OF_TEXT = re.compile(r"end.?of.?(text|doc|sentence)|^\W*(eod|eos|/s)\W*$", re.IGNORECASE)
_ROWS_LOOKED_AT = 64


@dataclass(frozen=True)
class BoundaryHints:
    eos: set[int]
    pad: set[int]
    bos: set[int]
    #: Every token that may end an example, EOS among them.
    ends: set[int]
    #: Whether all rows have one length and end anywhere, as chunks of a long stream do.
    chunked: bool = False
    #: Whether all rows begin as an example does, so that equal lengths may come from cutting each.
    opened: bool = False

    def cut(self, row: list[int]) -> list[int]:
        """The lengths of the stretches between marks: after an end, or before a BOS."""
        fillers = self.ends | self.pad
        first = next((index for index, token in enumerate(row) if token not in self.pad), 0)
        after = []
        ended = False
        for i in range(max(first, 1), len(row) - 2):
            ended = row[i] in self.ends or (ended and row[i] in self.pad)  # Padding may follow an end.
            if ended and row[i + 1] not in fillers:
                after.append(i + 1)
        openers = self.bos - fillers
        before = [i for i in range(first + 2, len(row) - 1) if row[i] in openers and row[i - 1] not in openers]
        return np.diff([0, *sorted({*after, *before}), len(row)]).tolist()


def marks_of(tokenizer: Any, config: Any, features: list[Any]) -> BoundaryHints:
    def ids_of(kind: str) -> set[int]:
        own = getattr(tokenizer, f"{kind}_token_id", None)
        return introspect.token_ids(config, f"^{kind}_token_id$") if own is None else {own}

    eos, pad, bos = ids_of("eos"), ids_of("pad"), ids_of("bos")
    added = getattr(tokenizer, "added_tokens_decoder", {})
    ends = eos | {number for number, token in added.items() if _END_OF_TEXT.search(str(token))}
    features = list(filter(None, map(_with_ids, features[:_ROWS_LOOKED_AT])))
    spans = [slice(*unpadded_span(each, pad, eos)) for each in features]
    rows = [listed(each["input_ids"])[span] for each, span in zip(features, spans, strict=True)]
    if len(rows) < 2 or not all(rows):
        return BoundaryHints(eos, pad, bos, ends)

    sizes = list(map(len, rows))
    special = added.keys() - pad - {getattr(tokenizer, "unk_token_id", None)}
    lasts = {row[-1] for row in rows}
    if len(lasts) == 1 and not getattr(tokenizer, "sep_token_id", None):
        ends |= lasts & special
    # The last chunk of a stream may be short.
    chunked = sizes.count(max(sizes)) >= max(2, len(sizes) - 1) and not all(ends & set(row[-2:]) for row in rows)
    if chunked and len(inside := special & {token for row in rows for token in row[1:]} - bos) == 1:
        ends |= inside
    opened = all(row[0] in bos for row in rows) or len({tuple(row[:2]) for row in rows}) == 1
    return BoundaryHints(eos, pad, bos, ends, chunked, opened or all(map(_has_own_labels, features)))


def _with_ids(feature: Any) -> Any:
    """The row as a mapping with `input_ids`, also where its tokens are bare, or its only column."""
    if hasattr(feature, "keys"):
        if "input_ids" in feature or len(feature) != 1:
            return feature if "input_ids" in feature else None
        (feature,) = feature.values()
    values = feature.tolist() if hasattr(feature, "tolist") else feature
    is_tokens = isinstance(values, list | tuple) and bool(values) and all(type(each) is int for each in values)
    return {"input_ids": values} if is_tokens else None


def _has_own_labels(feature: Any) -> bool:
    """Whether it opens with a prompt that is not trained, or is labelled as a whole."""
    labels = listed(feature.get("labels", feature.get("label")))
    return bool(labels) and (len(labels) != len(feature["input_ids"]) or labels[:2] == [IGNORED] * 2)
