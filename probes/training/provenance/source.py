"""The source of a phase: its examples before packing, as the caller gave them or the framework holds them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import datasets
import numpy as np

from ...dataset.source import Source, examples_in
from ...layout.align import ExampleIndex, Tokens
from ...layout.roles import IGNORED
from ..packing_setup import STREAMED, DatasetKind, FoundSource
from .columns import LOSS_COLUMNS, DatasetRow, answers_in, flat_list, is_tokenized, per_token
from .packed_sources import unpacked
from .tables import flat_column, is_flat, is_table

#: Equal examples may have unequal labels. This many are looked at.
_MOST_PLACES = 64


class SourceExamples:
    """Tokenized source examples, with the rows that hold them."""

    def __init__(
        self,
        rows: Any,
        *,
        kind: DatasetKind = "tokens",
        whole: bool = True,
        labelled: bool = True,
        has_blanks: bool = False,
    ) -> None:
        #: How far each is known to be one example, and whether these are all of them.
        self.kind = kind
        self.whole = whole
        #: Whether the source says which tokens are trained. Bare token lists do not.
        self.labelled = labelled
        #: Whether blank rows were left out. A packer may have made each an example of special tokens alone.
        self.has_blanks = has_blanks
        self._rows = rows if hasattr(rows, "__getitem__") else list(rows)
        #: For each example, the row that holds it.
        self._row_numbers: list[int] = []
        if is_table(rows):
            tokens, lengths = _flat_column(rows, "input_ids")
            self._row_numbers = np.flatnonzero(lengths).tolist()
            self.has_blanks |= not lengths.all()
            self.index = ExampleIndex.of_flat(tokens, lengths)
        else:
            self.index = ExampleIndex(self._read_examples())

    @cached_property
    def trained(self) -> np.ndarray | None:
        """For each token of the index, whether the source trains it. None if it has no labels and no loss mask."""
        masks = []
        names = [name for name in LOSS_COLUMNS if self.labelled and len(self.index) and name in self._rows[0]]
        for name in names:
            values, lengths = _flat_column(self._rows, name)
            if np.array_equal(lengths[lengths > 0], self.index.lengths):
                masks.append(values != (IGNORED if name == "labels" else 0))
                if name == "labels":  # The masks went into them.
                    break
        return np.logical_and.reduce(masks) if masks else None

    def _read_examples(self) -> Iterator[Sequence[int]]:
        for number, row in enumerate(self._rows):
            examples = [row["input_ids"]] if "input_ids" in row else [example for example, _ in answers_in(row)]
            for example in examples:
                if len(example):
                    self._row_numbers.append(number)
                    yield example
                else:
                    self.has_blanks = True

    def columns_at(self, piece: Tokens) -> list[dict[str, list[Any]]]:
        """Return the source's per-token columns at each place that holds these tokens. Whole examples come first."""
        if not self.labelled:
            return []
        places = self.index.places_of(piece, whole=True)
        if not len(places):
            places = self.index.places_of(piece, whole=False)
        return [self._columns(place, len(piece)) for place in places[:_MOST_PLACES].tolist()]

    def _columns(self, place: int, size: int) -> dict[str, list[Any]]:
        example = int(self.index.example_at(np.array(place)))
        start = place - self.index.starts[example]
        columns = {}
        for name, value in self._rows[self._row_numbers[example]].items():
            values = per_token(value, self.index.lengths[example])
            if values:
                columns[name] = values[start : start + size]
        return columns

    def row_at(self, place: int) -> int:
        """Return the number of the row that holds this place of the index."""
        return self._row_numbers[int(self.index.example_at(np.array(place)))]

    def rows_holding(self, example: Tokens) -> list[DatasetRow]:
        """Return the source's rows that hold just these tokens."""
        places = self.index.places_of(example, whole=True)[:_MOST_PLACES]
        return [self._rows[self._row_numbers[number]] for number in self.index.example_at(places).tolist()]


def _flat_column(rows: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of a column end to end, and how many each row has."""
    if is_table(rows) and is_flat(rows, name):
        return flat_column(rows, name)
    lists = [flat_list(row.get(name)) for row in rows]
    dtype = np.int32 if name == "input_ids" else np.float32  # A loss mask may hold weights.
    return np.fromiter(chain.from_iterable(lists), dtype), np.array([len(values) for values in lists])


def index_of(dataset: Any) -> ExampleIndex:
    """Return the tokens of a tokenized dataset's rows."""
    return ExampleIndex.of_flat(*_flat_column(dataset, "input_ids"))


def given_examples(given: Any, tokenizer: Any, prepare: Callable[[Any], Any]) -> SourceExamples:
    """Read the caller's `source=`. Each row is one example, unless the row itself says that it holds several.

    `prepare` is the loop's `prepare_source`.
    """
    whole = hasattr(given, "__len__")
    has_blanks = False
    if not isinstance(given, datasets.Dataset):
        rows = [_as_row(example) for example in islice(given, None if whole else STREAMED)]
        whole |= len(rows) < STREAMED
        given = [row for row in rows if row]
        has_blanks = len(given) < len(rows)
    if not len(given):
        raise ValueError("it is empty")
    given = unpacked(given, getattr(tokenizer, "pad_token_id", None))
    labelled = set(given[0]) != {"input_ids"}
    prepared = prepare(given)
    if prepared is not None:
        given = prepared
    elif not is_tokenized(given[0]):
        reading = Source("source")
        given = [*_tokenized(given, reading, tokenizer), *_white_space_examples(given, tokenizer)]
        labelled = False
        has_blanks |= bool(reading.account.skipped)
    return SourceExamples(given, kind="examples", whole=whole, labelled=labelled, has_blanks=has_blanks)


def _as_row(example: object) -> DatasetRow:
    if isinstance(example, Mapping):
        return dict(example)
    return {"text": example} if isinstance(example, str) else {"input_ids": example}


def _white_space_examples(rows: Iterable[DatasetRow], tokenizer: Any) -> list[DatasetRow]:
    """Tokenize the texts that are white space alone. Our readers skip them, and a trainer may have kept them."""
    texts = {row["text"] for row in rows if isinstance(row.get("text"), str) and row["text"].isspace()}
    return [{"input_ids": tokenizer(text, add_special_tokens=False)["input_ids"]} for text in sorted(texts)]


def _tokenized(rows: Iterable[dict[str, Any]], reading: Source, tokenizer: Any) -> Iterator[DatasetRow]:
    """Tokenize the rows, without the special tokens at either end, which a packer may or may not have added."""
    named_rows = ((f"source, row {number}", row) for number, row in enumerate(rows, 1))
    for example in examples_in(named_rows, reading, tokenizer):
        ids = example.ids
        if len(ids) > 1 and ids[0] == tokenizer.bos_token_id:
            ids = ids[1:]
        if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id:
            ids = ids[:-1]
        yield {"input_ids": ids}


def framework_examples(own: FoundSource | None, features: list[Any]) -> SourceExamples | None:
    """Read the source that the framework holds. `features` are all the rows that the collator was given."""
    if own is None:
        return None
    rows = list(filter(is_tokenized, features)) if own.rows is None else own.rows
    examples = SourceExamples(rows, kind=own.kind, whole=own.whole)
    return examples if len(examples.index) else None
