"""From rows in the usual SFT formats to tokenized examples."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..errors import InputError, quote
from .reading import Row, column_name, read_rows

Messages = list[dict[str, Any]]
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
#: The columns of each known format, in the order they are tried.
_FORMATS = [
    ("ids", ("input_ids",)),
    ("chat", ("messages",)),
    ("chat", ("conversations",)),
    ("plain", ("prompt", "completion")),
    ("instances", ("instruction", "instances")),
    ("pair", ("instruction", "output")),
    ("pair", ("instruction", "response")),
    ("pair", ("question", "answer")),
    ("pair", ("prompt", "response")),
    ("text", ("text",)),
]


@dataclass(frozen=True)
class Source:
    """A dataset, and the columns to use where they are not the usual ones."""

    name: str
    split: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    ids_column: str | None = None

    def format_of(self, columns: Iterable[str]) -> tuple[str, tuple[str, ...]] | None:
        named = [
            ("ids", (self.ids_column,)),
            ("chat", (self.messages_column,)),
            ("pair", (self.prompt_column, self.completion_column)),
            ("text", (self.text_column,)),
        ]
        if bool(self.prompt_column) != bool(self.completion_column):
            raise InputError("Pass --prompt-column and --completion-column together.")
        chosen = [(kind, tuple(map(column_name, names))) for kind, names in named if all(names)]
        present = set(columns)
        return next((entry for entry in chosen or _FORMATS if present >= set(entry[1])), None)

    def rows(self) -> Iterator[tuple[str, Row]]:
        return read_rows(self.name, lambda names: bool(self.format_of(names)) or is_histogram(names), self.split)


@dataclass
class Example:
    ids: list[int]
    #: The tokens before the first that is trained on.
    prompt_length: int = 0
    place: str = ""


@dataclass
class Text:
    """An example as the model will read it. `prompt` is the start of `whole` that is not trained on."""

    whole: str
    prompt: str = ""
    templated: bool = False
    place: str = ""


def is_histogram(columns: Iterable[str]) -> bool:
    return set(columns) - {""} == {"length", "count"}


def read_examples(source: Source, tokenizer: Any, *, chunk: int = 1000) -> Iterator[Example]:
    """Every example, in order, a chunk at a time. A row that cannot be used is an error, never skipped."""
    return examples_in(source.rows(), source, tokenizer, chunk=chunk)


def examples_in(
    rows: Iterable[tuple[str, Row]], source: Source, tokenizer: Any, *, chunk: int = 1000
) -> Iterator[Example]:
    parsed, count = _parse(rows, source, tokenizer), 0
    while items := list(islice(parsed, chunk)):
        encoded = iter(tokenize([item for item in items if isinstance(item, Text)], tokenizer))
        yield from (next(encoded) if isinstance(item, Text) else item for item in items)
        count += len(items)
    if not count:
        raise InputError(f"{source.name} holds no examples.")


def within_vocabulary(examples: Iterator[Example], size: int | None) -> Iterator[Example]:
    for example in examples:
        if size and max(example.ids) >= size:
            raise InputError(f"{example.place}: token id {max(example.ids)} is past the vocabulary of {size}.")
        yield example


def tokenize(texts: list[Text], tokenizer: Any) -> list[Example]:
    if not texts:
        return []

    def encode(strings: list[str]) -> list[list[int]]:
        options = {
            "add_special_tokens": not texts[0].templated,
            "return_attention_mask": False,
            "verbose": False,
        }
        return tokenizer(strings, **options)["input_ids"]

    wholes = encode([text.whole for text in texts])
    prompts = encode([text.prompt for text in texts]) if any(text.prompt for text in texts) else [[]] * len(texts)
    return [
        Example(
            whole,
            next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)),
            text.place,
        )
        for whole, prompt, text in zip(wholes, prompts, texts, strict=True)
    ]


def plain(prompt: str, completion: str, tokenizer: Any) -> Text:
    end = tokenizer.eos_token or ""
    return Text(prompt + completion + ("" if completion.endswith(end) else end), prompt)


def _chat(prompt: Messages, completion: Messages, tokenizer: Any) -> Text:
    """With the chat template where there is one. Else each turn is a line, and each answer ends in EOS."""
    if tokenizer.chat_template:
        whole = tokenizer.apply_chat_template(prompt + completion, tokenize=False)
        start = prompt and tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        return Text(whole, start or "", templated=True)

    def joined(messages: Messages) -> str:
        ends = {"assistant": tokenizer.eos_token or "\n"}
        return "".join(f"{turn['content']}{ends.get(turn['role'], chr(10))}" for turn in messages)

    return Text(joined(prompt + completion), joined(prompt))


def _parse(rows: Iterable[tuple[str, Row]], source: Source, tokenizer: Any) -> Iterator[Text | Example]:
    found = None
    for place, row in rows:
        found = found or source.format_of(row)
        if found is None:
            raise InputError(
                f"{place}: the columns {list(row)[:10]} are not a known format, or not the ones named. Pass "
                "--text-column, --messages-column, --ids-column, or --prompt-column with --completion-column."
            )
        kind, columns = found
        if missing := [name for name in columns if row.get(name) is None]:
            raise InputError(f"{place}: {missing[0]!r} is missing.")
        if tokenizer is None and kind != "ids":
            raise InputError(f"{source.name} holds text, and this model has no tokenizer. Name one that has.")
        try:
            items = _items(kind, [row[name] for name in columns], row, tokenizer)
        except Exception as error:
            raise InputError(f"{place}: {error if isinstance(error, InputError) else quote(error)}") from error
        for item in items:
            item.place = place
            yield item


def _items(kind: str, values: list[Any], row: Row, tokenizer: Any) -> list[Any]:
    if kind == "ids":
        ids = _listed(values[0])
        if not all(type(token) is int and token >= 0 for token in ids):
            raise InputError("token ids must be whole numbers of 0 or more.")
        masks = [key for key in ("labels", "completion_mask", "assistant_masks") if row.get(key)]
        untrained = -100 if masks[:1] == ["labels"] else 0
        marks = _listed(row[masks[0]]) if masks else [1]
        return [Example(ids, next((i for i, mark in enumerate(marks) if mark != untrained), len(ids)))]
    if kind == "text":
        if not _string(values[0]).strip():
            raise InputError("the text is empty.")
        return [plain("", _string(values[0]), tokenizer)]
    if kind == "chat":
        return [_chat([], _messages(values[0]), tokenizer)]
    if kind != "instances" and isinstance(values[0], list):
        return [_chat(_messages(values[0]), _messages(values[1]), tokenizer)]
    if kind == "plain":
        return [plain(_string(values[0]), _string(values[1]), tokenizer)]
    cases = [{**row, "output": values[1]}]
    if kind == "instances":
        cases = [{column_name(key): value for key, value in case.items()} for case in _listed(values[1])]
    texts = []
    for case in cases:
        extra = _string(case.get("input") or case.get("context") or "") if row.get("instruction") is values[0] else ""
        question = "\n\n".join(filter(None, [_string(values[0]), extra]))
        answer = [{"role": "assistant", "content": _string(case.get("output"))}]
        texts.append(_chat([{"role": "user", "content": question}], answer, tokenizer))
    return texts


def _string(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise InputError(f"expected text, found {'nothing' if value is None else type(value).__name__}.")
    return str(value).encode().decode()  # A lone surrogate fails here, where its row is known.


def _listed(value: Any) -> list[Any]:
    """A list, which a table holds as JSON text."""
    value = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    if not isinstance(value, list) or not value:
        raise InputError(f"expected a list that is not empty, found {str(value)[:40]!r}.")
    return value


def _messages(value: Any) -> Messages:
    messages = []
    for turn in _listed(value):
        turn = {column_name(key): item for key, item in turn.items()} if isinstance(turn, dict) else {}
        speaker, content = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
        if not isinstance(speaker, str) or (content is None and not turn.get("tool_calls")):
            raise InputError("each message needs role and content, or from and value.")
        content = content if isinstance(content, list) else _string(content or "")
        messages.append({**turn, "role": _ROLES.get(speaker.lower(), speaker.lower()), "content": content})
    return messages
