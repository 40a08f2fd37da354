"""A dataset as the user names it, and reading its examples."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

from ..errors import InputError, quote
from .account import Account
from .examples import Example
from .formats.cells import is_blank
from .formats.columns import COLUMN_FLAGS, FORMATS, Fields, Format, FormatKind, format_of
from .formats.drafts import drafts_of
from .formats.histograms import is_histogram
from .formats.tokens import token_examples
from .load import BLANK, LoadRequest, PlacedRow, Row, Skipped, column_name, read_rows
from .render.chat_templates import Renderer
from .render.tokenizing import ExampleText, tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

#: Characters or tokens that are held at once. A tokenizer takes about 100 bytes for each.
_CHUNK_SIZE = 1 << 20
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
    #: Rows with one value in this column belong together, as the answers to one prompt do.
    group_column: str | None = None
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
        """Return the formats that the caller's columns make, or else all that are known."""
        if bool(self.chosen_column) != bool(self.rejected_column):
            raise InputError("Pass --chosen-column and --rejected-column together.")
        if not self.chosen_column and bool(self.prompt_column) != bool(self.completion_column):
            raise InputError("Pass --prompt-column and --completion-column together.")
        preference = [self.chosen_column, self.rejected_column]
        if self.prompt_column:
            preference.append(self.prompt_column)
        columns_by_kind: dict[FormatKind, list[str | None]] = {
            "tokens": [self.ids_column],
            "preference": preference,
            "chat": [self.messages_column],
            "turn": [self.prompt_column, self.completion_column],
            "text": [self.text_column],
        }
        named = []
        for kind, columns in columns_by_kind.items():
            if all(columns):
                named.append(Format(kind, tuple(map(column_name, columns))))
        return named or FORMATS

    def rows(self) -> Iterator[PlacedRow]:
        """Start a reading, and a new account of it."""
        formats = self.formats()

        def holds_examples(columns: list[str]) -> bool:
            return is_histogram(columns, formats) or any(row_format.is_within(columns) for row_format in formats)

        self.account = Account(self.name)
        request = LoadRequest(self.name, holds_examples, self.split, self.config, self.evaluation)
        return read_rows(request, self.account)

    def first_row(self) -> Row:
        """Read the first row. That shows a wrong name, split or config before a model is loaded."""
        for _, row in self.rows():
            if not isinstance(row, Skipped):
                return row
        raise InputError(f"{self.name} holds no examples.")


@dataclass
class _RenderedRow:
    """A row on its way to the tokenizer."""

    format: Format
    fields: Fields
    items: list[ExampleText | Example]
    group: str | None

    @property
    def size(self) -> int:
        """Its characters, or its tokens where it has them already."""
        return sum(len(item.whole if isinstance(item, ExampleText) else item.ids) for item in self.items)


_PlacedRendering = tuple[str, _RenderedRow | Skipped]


def read_examples(source: Source, tokenizer: "Tokenizer | None", *, chunk: int = 1000) -> Iterator[Example]:
    """Yield every example in order, tokenized at most `chunk` rows ahead. `source.account` counts those yielded."""
    return examples_in(source.rows(), source, tokenizer, chunk=chunk)


def examples_in(
    rows: Iterable[PlacedRow], source: Source, tokenizer: "Tokenizer | None", *, chunk: int = 1000
) -> Iterator[Example]:
    """Yield the examples of rows that are loaded already. `source` says how to read them."""
    account = source.account
    account.examples = 0
    for held_rows in _chunks(_render_rows(rows, source, tokenizer), chunk):
        tokenized = iter(tokenize(_texts_in(held_rows), tokenizer))
        for place, row in held_rows:
            if isinstance(row, Skipped):
                account.skip(row.reason, place)
                continue
            examples = [next(tokenized) if isinstance(item, ExampleText) else item for item in row.items]
            if not all(example.ids for example in examples):
                account.skip("without a token", place)
                continue
            if row.format.kind == "preference":
                _share_prompt_length(examples)
            _count_row(row, source)
            for example in examples:
                example.place = place
                example.group = row.group
                account.examples += 1
                yield example
    account.whole = True
    if not account.examples:
        skipped = "".join(f" {count:,} row(s) are {reason}." for reason, count in account.skipped.items())
        hint = f" If they are in other columns, pass {COLUMN_FLAGS}." if skipped else ""
        raise InputError(f"{source.name} holds no examples.{skipped}{hint}")


def _texts_in(rows: list[_PlacedRendering]) -> list[ExampleText]:
    texts = []
    for _, row in rows:
        if isinstance(row, _RenderedRow):
            texts += [item for item in row.items if isinstance(item, ExampleText)]
    return texts


def _share_prompt_length(answers: list[Example]) -> None:
    """Make both answers of a preference pair begin at the same token, as DPOTrainer does."""
    shortest = min(answer.prompt_length for answer in answers)
    for answer in answers:
        answer.prompt_length = shortest


def _chunks(rows: Iterator[_PlacedRendering], most_rows: int) -> Iterator[list[_PlacedRendering]]:
    chunk = []
    size = 0
    for place, row in rows:
        chunk.append((place, row))
        if isinstance(row, _RenderedRow):
            size += row.size
        if len(chunk) >= most_rows or size >= _CHUNK_SIZE:
            yield chunk
            chunk = []
            size = 0
    yield chunk


class _RowRenderer:
    """Renders one row after another. It remembers the last one's format, to say what a bad row lacks."""

    def __init__(self, source: Source, tokenizer: "Tokenizer | None") -> None:
        self.tokenizer = tokenizer
        self.formats = source.formats()
        self.loss = {"completion_only": source.completion_only_loss, "assistant_only": source.assistant_only_loss}
        self.renderer = Renderer(tokenizer, **self.loss)
        self.pad = getattr(tokenizer, "pad_token_id", None)
        self.group_column = source.group_column
        self.previous_format: Format | None = None

    def render(self, row: Row | Skipped) -> _RenderedRow | Skipped:
        if isinstance(row, Skipped):
            return row
        row_format = format_of(row, self.formats, self.previous_format)
        if row_format is None:
            return BLANK
        self.previous_format = row_format
        fields = Fields(row)
        items: list[ExampleText | Example] = []
        if row_format.kind == "tokens":
            items += token_examples(row_format.columns[0], fields, pad=self.pad, **self.loss)
        elif self.tokenizer is None:
            raise InputError("it holds text, and this model has no tokenizer. Name one that has.")
        else:
            items += [self.renderer.render(draft, fields.warnings) for draft in drafts_of(row_format, fields)]
        return _RenderedRow(row_format, fields, items, self._group(fields)) if items else BLANK

    def _group(self, fields: Fields) -> str | None:
        if self.group_column is None:
            return None
        name = column_name(self.group_column)
        if is_blank(fields.row.get(name)):
            raise InputError(f"--group-column {self.group_column!r} is missing. The row has {list(fields.row)[:10]}.")
        return str(fields.take(name))


def _render_rows(
    rows: Iterable[PlacedRow], source: Source, tokenizer: "Tokenizer | None"
) -> Iterator[_PlacedRendering]:
    """Render each row. One that cannot be used is an error with its place, or is skipped if the source says so."""
    renderer = _RowRenderer(source, tokenizer)
    first_problem = None
    any_kept = False
    for place, row in rows:
        try:
            rendered = renderer.render(row)
        except MemoryError:
            raise
        except Exception as error:  # A chat template is the user's code, and raises what it likes.
            reason = str(error) if isinstance(error, InputError) else quote(error)
            problem = f"{place}: {reason}"
            if not source.skip_bad_rows:
                hint = " --skip-bad-rows skips and counts such rows." if any_kept and source.account.name else ""
                raise InputError(problem + hint) from error
            first_problem = first_problem or problem
            rendered = Skipped("unusable")
        if isinstance(rendered, _RenderedRow):
            any_kept = True
        yield place, rendered
    if first_problem and not any_kept:
        raise InputError(f"No row can be used. {first_problem}")


def _count_row(row: _RenderedRow, source: Source) -> None:
    account = source.account
    account.formats[f"{_READ_AS[row.format.kind]}, trained on {_trained_part(row, source)}"] += 1
    account.note_read(row.fields.taken)
    account.note_unread(row.fields.unread())
    account.warnings.update(sorted(row.fields.warnings))


def _trained_part(row: _RenderedRow, source: Source) -> str:
    """Say which of the row's tokens have labels."""
    if row.format.kind == "tokens":
        masks = [name for name in row.fields.taken if name in ("labels", "completion_mask", "assistant_masks")]
        return f"their {' and '.join(masks)}" if masks else "every token"
    if source.completion_only_loss and row.format.kind not in ("text", "chat"):
        return "the answer"
    return "the assistant's turns" if source.assistant_only_loss else "every token"
