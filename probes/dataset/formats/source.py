"""A dataset as the user names it, and its examples."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ...errors import InputError, quote
from ..load import BLANK, Account, Request, Row, Skipped, column_name, read_rows
from .columns import COLUMN_FLAGS, FORMATS, Fields, Format, FormatKind, format_of
from .drafts import drafts_of
from .examples import Example, Text, tokenize
from .histograms import is_histogram
from .rendering import Renderer
from .tokens import token_examples

#: Characters or tokens that are held at once. A tokenizer takes about 100 bytes for each.
_HELD = 1 << 20
_READ_AS = {
    "tokens": "token ids",
    "text": "text",
    "chat": "chats",
    "completion": "prompts and completions",
    "turn": "questions and answers",
    "instances": "questions and answers",
    "preference": "preference pairs, one example for each answer",
}


@dataclass
class Source:
    """A dataset, and how to read it where that is not the usual way."""

    name: str
    split: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    ids_column: str | None = None
    _: KW_ONLY
    chosen_column: str | None = None
    rejected_column: str | None = None
    #: A Hub dataset's config.
    config: str | None = None
    #: As in TRL's SFTConfig.
    assistant_only_loss: bool = False
    completion_only_loss: bool = True
    #: Whether a row that cannot be used is skipped and counted. Otherwise it is an error.
    skip_bad_rows: bool = False
    #: Whether the default split is one for evaluation.
    evaluation: bool = False
    #: What the latest reading has handed out so far.
    account: Account = field(default_factory=Account, init=False, repr=False, compare=False)

    def formats(self) -> list[Format]:
        """The one that the caller's columns make, or else all that are known."""
        if bool(self.chosen_column) != bool(self.rejected_column):
            raise InputError("Pass --chosen-column and --rejected-column together.")
        if not self.chosen_column and bool(self.prompt_column) != bool(self.completion_column):
            raise InputError("Pass --prompt-column and --completion-column together.")
        given: dict[FormatKind, tuple[str | None, ...]] = {
            "tokens": (self.ids_column,),
            "preference": (self.chosen_column, self.rejected_column, *filter(None, [self.prompt_column])),
            "chat": (self.messages_column,),
            "turn": (self.prompt_column, self.completion_column),
            "text": (self.text_column,),
        }
        return [Format(kind, tuple(map(column_name, names))) for kind, names in given.items() if all(names)] or FORMATS

    def rows(self) -> Iterator[tuple[str, Row | Skipped]]:
        """Starts a reading, and a new account of it."""
        formats = self.formats()

        def knows(names: list[str]) -> bool:
            return is_histogram(names, formats) or any(set(each.columns) <= set(names) for each in formats)

        self.account = Account(self.name)
        return read_rows(Request(self.name, knows, self.split, self.config, self.evaluation), self.account)

    def first_row(self) -> Row:
        """Reading it shows a wrong name, split or config before a model is loaded."""
        row = next((row for _, row in self.rows() if not isinstance(row, Skipped)), None)
        if row is None:
            raise InputError(f"{self.name} holds no examples.")
        return row


@dataclass
class _Converted:
    """A row on its way to the tokenizer."""

    found: Format
    fields: Fields
    items: list[Text | Example]


def read_examples(source: Source, tokenizer: Any, *, chunk: int = 1000) -> Iterator[Example]:
    """Every example, in order, tokenized at most `chunk` rows ahead. `source.account` counts those handed out."""
    return examples_in(source.rows(), source, tokenizer, chunk=chunk)


def examples_in(
    rows: Iterable[tuple[str, Row | Skipped]], source: Source, tokenizer: Any, *, chunk: int = 1000
) -> Iterator[Example]:
    account = source.account
    account.examples = 0
    for held in _chunks(_converted(rows, source, tokenizer), chunk):
        texts = [item for _, row in held if isinstance(row, _Converted) for item in row.items if isinstance(item, Text)]
        encoded = iter(tokenize(texts, tokenizer))
        for place, row in held:
            if isinstance(row, Skipped):
                account.skip(row.reason, place)
                continue
            examples = [next(encoded) if isinstance(item, Text) else item for item in row.items]
            if not all(example.ids for example in examples):
                account.skip("without a token", place)
                continue
            if row.found.kind == "preference":  # As in DPOTrainer, both answers begin at the same token.
                examples[0].prompt_length = examples[1].prompt_length = min(each.prompt_length for each in examples)
            _count(row, source)
            for example in examples:
                example.place = place
                account.examples += 1
                yield example
    account.whole = True
    if not account.examples:
        skipped = "".join(f" {count:,} row(s) are {reason}." for reason, count in account.skipped.items())
        hint = f" If they are in other columns, pass {COLUMN_FLAGS}." if skipped else ""
        raise InputError(f"{source.name} holds no examples.{skipped}{hint}")


def _chunks(
    rows: Iterator[tuple[str, _Converted | Skipped]], most: int
) -> Iterator[list[tuple[str, _Converted | Skipped]]]:
    held = []
    size = 0
    for place, row in rows:
        held.append((place, row))
        if isinstance(row, _Converted):
            size += sum(len(item.whole if isinstance(item, Text) else item.ids) for item in row.items)
        if len(held) >= most or size >= _HELD:
            yield held
            held = []
            size = 0
    yield held


def _converted(
    rows: Iterable[tuple[str, Row | Skipped]], source: Source, tokenizer: Any
) -> Iterator[tuple[str, _Converted | Skipped]]:
    loss = {"completion_only": source.completion_only_loss, "assistant_only": source.assistant_only_loss}
    formats = source.formats()
    renderer = Renderer(tokenizer, **loss)
    pad = getattr(tokenizer, "pad_token_id", None)
    earlier: Format | None = None

    def convert(row: Row) -> _Converted | Skipped:
        nonlocal earlier
        found = format_of(row, formats, earlier)
        if found is None:
            return BLANK
        earlier = found
        fields = Fields(row)
        items: list[Text | Example] = []
        if found.kind == "tokens":
            items += token_examples(found.columns[0], fields, pad=pad, **loss)
        elif tokenizer is None:
            raise InputError("it holds text, and this model has no tokenizer. Name one that has.")
        else:
            items += [renderer.render(draft, fields.warnings) for draft in drafts_of(found, fields)]
        return _Converted(found, fields, items) if items else BLANK

    first_problem = None
    any_kept = False
    for place, row in rows:
        try:
            converted = row if isinstance(row, Skipped) else convert(row)
        except MemoryError:
            raise
        except Exception as error:  # A chat template raises what it likes.
            problem = f"{place}: {error if isinstance(error, InputError) else quote(error)}"
            if not source.skip_bad_rows:
                hint = " --skip-bad-rows skips and counts such rows." if any_kept and source.account.name else ""
                raise InputError(problem + hint) from error
            first_problem = first_problem or problem
            converted = Skipped("unusable")
        any_kept |= isinstance(converted, _Converted)
        yield place, converted
    if first_problem and not any_kept:
        raise InputError(f"No row can be used. {first_problem}")


def _count(row: _Converted, source: Source) -> None:
    account = source.account
    account.formats[f"{_READ_AS[row.found.kind]}, trained on {_trained_part(row, source)}"] += 1
    account.columns.update(dict.fromkeys(row.fields.taken))
    account.note_unread(row.fields.unread())
    account.warnings.update(sorted(row.fields.warnings))


def _trained_part(row: _Converted, source: Source) -> str:
    if row.found.kind == "tokens":
        masks = [name for name in row.fields.taken if name in ("labels", "completion_mask", "assistant_masks")]
        return f"their {' and '.join(masks)}" if masks else "every token"
    if source.completion_only_loss and row.found.kind not in ("text", "chat"):
        return "the answer"
    return "the assistant's turns" if source.assistant_only_loss else "every token"
