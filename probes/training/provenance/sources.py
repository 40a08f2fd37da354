"""The source examples of a phase: those that the caller gave, or those that the framework's adapter finds."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import datasets

from ...dataset.source import Source, examples_in
from ..adapters import adapter_for, trl
from ..adapters.answers import STREAMED, Found
from . import preparing
from .examples import Examples
from .packed_sources import unpacked
from .rows import is_tokenized


def generates(trainer: Any) -> bool:
    """Whether the trainer makes its own examples, from prompts."""
    return hasattr(trainer, "generation_config")


def given_examples(trainer: Any, given: Any, tokenizer: Any) -> Examples:
    """The caller vouches that each row is one example, unless the row itself says that it holds several."""
    whole = hasattr(given, "__len__")
    has_blanks = False
    if not isinstance(given, datasets.Dataset):
        rows = [_as_row(each) for each in (given if whole else islice(given, STREAMED))]
        given = list(filter(None, rows))
        has_blanks = not all(rows)
    if not len(given):
        raise ValueError("it is empty")
    given = unpacked(given, getattr(tokenizer, "pad_token_id", None))
    first = given[0]
    is_trl = adapter_for(trainer) is trl and hasattr(trainer, "_prepare_dataset")
    labelled = set(first) != {"input_ids"}
    if is_trl and (not is_tokenized(first) or (preparing.prepares_text(trainer) and "input_ids" in first)):
        given = preparing.prepare(trainer, _as_dataset(given), packing=False, cut=False)
    elif not is_tokenized(first):
        source = Source("source")
        given = [*_tokenized(given, source, tokenizer), *_of_white_space(given, tokenizer)]
        labelled = False
        has_blanks |= bool(source.account.skipped)
    return Examples(given, kind="examples", whole=whole, labelled=labelled, has_blanks=has_blanks)


def _as_row(example: Any) -> dict[str, Any]:
    if isinstance(example, Mapping):
        return dict(example)
    return {"text": example} if isinstance(example, str) else {"input_ids": example}


def _as_dataset(rows: Any) -> datasets.Dataset:
    """`from_list` alone keeps only the columns of the first row."""
    if isinstance(rows, datasets.Dataset):
        return rows
    columns = dict.fromkeys(name for row in rows for name in row)
    return datasets.Dataset.from_list([columns | row for row in rows])


def _of_white_space(rows: Iterable[dict[str, Any]], tokenizer: Any) -> list[dict[str, Any]]:
    """Our readers skip such text as blank, and a trainer may have kept it."""
    texts = {row["text"] for row in rows if isinstance(row.get("text"), str) and row["text"].isspace()}
    return [{"input_ids": tokenizer(text, add_special_tokens=False)["input_ids"]} for text in sorted(texts)]


def _tokenized(rows: Iterable[dict[str, Any]], source: Source, tokenizer: Any) -> Iterable[dict[str, Any]]:
    """Without the special tokens at either end, which a packer may or may not have added."""
    placed = ((f"source, row {number}", row) for number, row in enumerate(rows, 1))
    for example in examples_in(placed, source, tokenizer):
        ids = example.ids
        start = int(len(ids) > 1 and ids[0] == tokenizer.bos_token_id)
        end = len(ids) - int(len(ids) > start + 1 and ids[-1] == tokenizer.eos_token_id)
        yield {"input_ids": ids[start:end]}


def found_examples(found: Found | None, features: list[Any]) -> Examples | None:
    """`features` are all that the collator was given."""
    if found is None:
        return None
    rows = list(filter(is_tokenized, features)) if found.rows is None else found.rows
    examples = Examples(rows, kind=found.kind, whole=found.whole)
    return examples if len(examples.lengths) else None
