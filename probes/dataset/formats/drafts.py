"""Rows of text in any known format, brought to TRL's: a prompt and its answers, as strings or as messages.

These are read as they were meant, with a warning, where TRL does otherwise: it hands the roles `human` and `gpt` to the
template as they are, leaves out a chat's `system` and `history` columns, and fails on content in parts or trains on the
list's brackets.
"""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from ...errors import InputError
from ..load import column_name
from .cells import as_list, as_text, is_blank, parse_cell
from .columns import Fields, Format
from .messages import Messages, as_history, as_messages, holds_messages, spells_messages, turn

#: Where a preference row may keep its prompt.
_PROMPT_COLUMNS = ("prompt", "instruction", "question", "query", "input", "conversations", "messages")
#: The first columns of the formats that TRL's trainers read themselves.
_TRL_COLUMNS = ("messages", "conversations", "prompt", "chosen")


@dataclass
class Draft:
    """One example. Both parts are strings, or both are messages. With no prompt, all of it is the answer."""

    prompt: Any
    answer: Any
    #: What the chat template is given besides the messages.
    options: dict[str, Any] = field(default_factory=dict)


def drafts_of(row_format: Format, fields: Fields) -> list[Draft]:
    """Return the examples of one row of text."""
    values = [fields.take(name) for name in row_format.columns[:2]]
    drafts = _drafts_of_values(row_format, values, fields)
    if not drafts:
        return []
    if isinstance(drafts[0].answer, list):
        _add_opening_turns(drafts, fields, is_trl_format=row_format.columns[0] in _TRL_COLUMNS)
        options = _template_options(fields)
        for draft in drafts:
            draft.options = options
    elif any(map(spells_messages, values)):
        fields.warnings.add(
            "Text that spells a list of messages was counted as text, as a trainer would count it. "
            "If it is a chat, store it as a list, or name it with --messages-column."
        )
    return drafts


def _drafts_of_values(row_format: Format, values: list[Any], fields: Fields) -> list[Draft]:
    first_column = row_format.columns[0]
    if row_format.kind == "text":
        (text,) = values
        if isinstance(text, list):
            raise InputError(f"{first_column!r} holds a list. Name it with --messages-column or --ids-column.")
        return [Draft("", as_text(text))]
    if row_format.kind == "chat":
        messages = as_messages(values[0], fields)
        return [Draft([], messages)] if messages else []
    if row_format.kind == "preference":
        chosen, rejected = values
        if first_column == "messages":
            chosen = as_list(chosen)
        return _preference_drafts(chosen, rejected, row_format.columns[2:] or _PROMPT_COLUMNS, fields)
    if row_format.kind == "instances":
        instruction, instances = values
        return [_instance_draft(instruction, instance) for instance in as_list(instances)]

    prompt, answer = values
    if holds_messages(prompt):
        return [Draft(as_messages(prompt, fields), _answer(answer, fields))]
    if isinstance(answer, list):
        return [Draft(_question(prompt, fields), as_messages(answer, fields))]
    if row_format.kind == "completion":
        return [Draft(as_text(prompt), as_text(answer))]
    return [Draft(_question(prompt, fields), turn("assistant", answer))]


def _answer(value: object, fields: Fields) -> Messages:
    return as_messages(value, fields) if holds_messages(value) else turn("assistant", value)


def _question(value: object, fields: Fields) -> Messages:
    """Return a user's turn, followed by the row's `input` and `context`."""
    texts = [as_text(value)]
    for name in ("input", "context"):
        if not fields.has(name):
            continue
        passages = fields.row[name]
        if not isinstance(passages, list):
            passages = [passages]
        if any(isinstance(passage, list | dict) for passage in passages):
            continue  # The column is reported as not read.
        fields.take(name)
        texts += map(as_text, passages)
    return turn("user", "\n\n".join(text for text in texts if text))


def _instance_draft(instruction: object, instance: object) -> Draft:
    if not isinstance(instance, dict):
        raise InputError("each of the instances needs an output, and may have an input.")
    fields = Fields({column_name(key): value for key, value in instance.items()})
    return Draft(_question(instruction, fields), turn("assistant", fields.row.get("output")))


def _preference_drafts(
    chosen: object, rejected: object, prompt_columns: tuple[str, ...], fields: Fields
) -> list[Draft]:
    """Return each answer behind the prompt, which is a column or the start that the answers share."""
    if holds_messages(chosen) and not holds_messages(rejected):  # ms-swift: a whole chat, and another last answer.
        *prompt, last = as_messages(chosen, fields)
        return [Draft(prompt, [last]), Draft(prompt, turn("assistant", rejected))]
    column = fields.first_of(*prompt_columns)
    has_chat_prompt = column == "prompt" and holds_messages(fields.row["prompt"])

    if not holds_messages(chosen) and column in (None, "prompt") and not has_chat_prompt:
        texts = [as_text(chosen), as_text(rejected)]
        if column is None:
            return _split_off_shared_prompt(texts, fields)
        prompt_text = as_text(fields.take(column))
        return [Draft(prompt_text, text) for text in texts]

    answers = [_answer(chosen, fields), _answer(rejected, fields)]
    if not all(answers):
        raise InputError("an answer has no message.")
    if column is None:
        return _split_off_shared_prompt(answers, fields)
    answers_are_whole_chats = answers[0][0]["role"] != "assistant"
    if answers_are_whole_chats and not has_chat_prompt:
        if any(message["content"] == fields.row[column] for message in answers[0]):
            fields.take(column)
        return _split_off_shared_prompt(answers, fields)
    value = fields.take(column)
    if holds_messages(value) or column in ("conversations", "messages"):
        prompt = as_messages(value, fields)
    else:
        prompt = _question(value, fields)
    return [Draft(prompt, answer) for answer in answers]


def _split_off_shared_prompt(answers: list[str] | list[Messages], fields: Fields) -> list[Draft]:
    """Take the start that two answers share as their prompt. TRL says where it ends."""
    if find_spec("trl") is None:
        fields.warnings.add("Without TRL, the start that two answers share is not set apart as their prompt.")
    elif all(answers):
        from trl import extract_prompt

        parts = extract_prompt({"chosen": answers[0], "rejected": answers[1]})
        return [Draft(parts["prompt"], parts["chosen"]), Draft(parts["prompt"], parts["rejected"])]
    return [Draft(prompt=answer[:0], answer=answer) for answer in answers]


def _add_opening_turns(drafts: list[Draft], fields: Fields, *, is_trl_format: bool) -> None:
    """Put the row's system prompt and history at the start of each chat, after a system message of its own."""
    first_message = (drafts[0].prompt or drafts[0].answer)[0]
    has_system_message = first_message["role"] == "system"
    opening: Messages = []
    system_column = fields.first_of("system", "system_prompt")
    if system_column:
        if not has_system_message:
            opening += turn("system", fields.take(system_column))
        elif first_message["content"] == fields.row[system_column]:
            fields.take(system_column)
    if fields.has("history"):
        opening += as_history(fields.take("history"), fields)
    if opening and is_trl_format:
        fields.warnings.add(
            "A system or history column was put at the start of the chat. "
            "TRL's trainers read neither, so move them into the messages before you train with one."
        )
    start = 1 if has_system_message else 0
    for draft in drafts:
        if draft.prompt:
            draft.prompt = draft.prompt[:start] + opening + draft.prompt[start:]
        else:
            draft.answer = draft.answer[:start] + opening + draft.answer[start:]


def _template_options(fields: Fields) -> dict[str, Any]:
    """Return the row's `tools` and `chat_template_kwargs`, as arguments for the chat template."""
    options = {}
    if fields.has("tools"):
        tools = _parse_if_text(fields.take("tools"))
        if not is_blank(tools):
            tools = [tools] if isinstance(tools, dict) else tools
            options["tools"] = [_parse_if_text(tool) for tool in tools]
    if fields.has("chat_template_kwargs"):
        options |= _parse_if_text(fields.take("chat_template_kwargs"))
    return options


def _parse_if_text(value: object) -> Any:
    return parse_cell(value) if isinstance(value, str) else value
