"""What the tokens of a dataset's rows suggest about where examples end, where no source says.

A row that came from no `source=`, chat or prompt may have been joined from several examples. Its marks are EOS, any
end-of-text token, a second BOS, or a special token that closes every row. It is taken as:

- one example, if it has no mark inside. But rows of tokens that are all equally long are in doubt, unless all open with
  BOS, with the same tokens or with an untrained prompt.
- one chat, if it has no label up to its first EOS, or has the chat template's shape and one opening
- several, cut at the marks, if all rows are equally long and end anywhere
- in doubt otherwise, until the user passes `source=`
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...layout.roles import IGNORED
from ...runtime import introspect
from .columns import DatasetRow, flat_list
from .padding import unpadded_span

#: How vocabularies spell the end of a document. It need not be the EOS, which is often the end of a turn.
_END_OF_TEXT = re.compile(r"end.?of.?(text|doc|sentence)|^\W*(eod|eos|/s)\W*$", re.IGNORECASE)
_ROWS_LOOKED_AT = 64
#: The text of each turn, when a chat template is tried.
_TURN = "§§"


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

    def cut(self, ids: list[int]) -> list[int]:
        """Return the lengths of the stretches between special tokens: after an end, or before a BOS."""
        if self.ends.isdisjoint(ids[1:-2]) and self.bos.isdisjoint(ids[2:-1]):
            return [len(ids)]
        fillers = self.ends | self.pad
        first = next((index for index, token in enumerate(ids) if token not in self.pad), 0)
        starts = set()
        has_ended = False
        for index in range(max(first, 1), len(ids) - 2):
            has_ended = ids[index] in self.ends or (has_ended and ids[index] in self.pad)  # Padding may follow an end.
            if has_ended and ids[index + 1] not in fillers:
                starts.add(index + 1)
        openers = self.bos - fillers
        for index in range(first + 2, len(ids) - 1):
            if ids[index] in openers and ids[index - 1] not in openers:
                starts.add(index)
        return np.diff([0, *sorted(starts), len(ids)]).tolist()


def hints_of(tokenizer: Any, config: Any, features: Sequence[object]) -> BoundaryHints:
    """Gather the special tokens, and what the first rows of the dataset have in common."""
    eos = _special_ids("eos", tokenizer, config)
    pad = _special_ids("pad", tokenizer, config)
    bos = _special_ids("bos", tokenizer, config)
    added = getattr(tokenizer, "added_tokens_decoder", {})
    ends = eos | {number for number, token in added.items() if _END_OF_TEXT.search(str(token))}
    rows = [row for row in map(_with_ids, features[:_ROWS_LOOKED_AT]) if row]
    unpadded = [flat_list(row["input_ids"])[unpadded_span(row, pad, eos)] for row in rows]
    if len(unpadded) < 2 or not all(unpadded):
        return BoundaryHints(eos, pad, bos, ends)

    special = added.keys() - pad - {getattr(tokenizer, "unk_token_id", None)}
    last_tokens = {ids[-1] for ids in unpadded}
    if len(last_tokens) == 1 and not getattr(tokenizer, "sep_token_id", None):
        ends |= last_tokens & special

    sizes = [len(ids) for ids in unpadded]
    have_one_size = sizes.count(max(sizes)) >= max(2, len(sizes) - 1)  # The last chunk of a stream may be short.
    chunked = have_one_size and not all(ends & set(ids[-2:]) for ids in unpadded)
    if chunked:
        special_inside = (special - bos) & {token for ids in unpadded for token in ids[1:]}
        if len(special_inside) == 1:
            ends |= special_inside

    open_with_bos = all(ids[0] in bos for ids in unpadded)
    open_alike = len({tuple(ids[:2]) for ids in unpadded}) == 1
    opened = open_with_bos or open_alike or all(map(_has_own_labels, rows))
    return BoundaryHints(eos, pad, bos, ends, chunked, opened)


def _special_ids(kind: str, tokenizer: Any, config: Any) -> set[int]:
    token = getattr(tokenizer, f"{kind}_token_id", None)
    return introspect.token_ids(config, f"^{kind}_token_id$") if token is None else {token}


def _with_ids(feature: Any) -> DatasetRow | None:
    """Return the row as a mapping with `input_ids`, also where its tokens are bare, or its only column."""
    if hasattr(feature, "keys"):
        if "input_ids" in feature:
            return feature
        if len(feature) != 1:
            return None
        (feature,) = feature.values()
    values = feature.tolist() if hasattr(feature, "tolist") else feature
    is_tokens = isinstance(values, list | tuple) and bool(values) and all(type(value) is int for value in values)
    return {"input_ids": values} if is_tokens else None


def _has_own_labels(row: DatasetRow) -> bool:
    """Return whether the row opens with a prompt that is not trained, or is labelled as a whole."""
    labels = flat_list(row.get("labels", row.get("label")))
    return bool(labels) and (len(labels) != len(row["input_ids"]) or labels[:2] == [IGNORED] * 2)


class ChatShape:
    """What a tokenizer's chat template puts between turns, and what it puts only at the start.

    That tells one conversation, which holds many EOS tokens, from several examples joined together.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.between: list[str] = []
        self.openings: list[str] = []
        if not getattr(tokenizer, "chat_template", None):
            return
        for roles in (["user", "assistant"] * 2, ["system", "user", "assistant"]):
            turns = [{"role": role, "content": _TURN} for role in roles]
            try:
                text = _without_spaces(tokenizer.apply_chat_template(turns, tokenize=False))
            except Exception:  # A template is the user's code, and some refuse a system turn.
                continue
            opening, *after_turns = text.split(_TURN)
            self.between += filter(None, after_turns[:-1])
            if opening and not any(opening in between for between in self.between):
                self.openings.append(opening)

    def is_one_chat(self, ids: list[int]) -> bool:
        if not self.between:
            return False
        text = _without_spaces(self.tokenizer.decode(ids))
        opens_again = any(text.count(opening) > 1 for opening in self.openings)
        return any(between in text for between in self.between) and not opens_again


def _without_spaces(text: str) -> str:
    return "".join(text.split())  # Decoding may add spaces around special tokens.
