"""Rows of text in any known format, brought to TRL's: a prompt and its answers, as strings or as messages."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from ...errors import InputError
from ..load import column_name
from .cells import as_list, as_text, is_blank, parsed
from .columns import Fields, Format
from .messages import Messages, as_history, as_messages, holds_messages, spells_messages, turn

#: Where a preference row may keep its prompt.
_PROMPTS = ("prompt", "instruction", "question", "query", "input", "conversations", "messages")


@dataclass
class Draft:
    """One example. Both parts are strings, or both are messages. With no prompt, all of it is the answer."""

    prompt: Any
    answer: Any
    #: What the chat template is given besides the messages.
    options: dict[str, Any] = field(default_factory=dict)


def drafts_of(found: Format, fields: Fields) -> list[Draft]:
    values = [fields.take(name) for name in found.columns[:2]]
    if found.kind == "text":
        if isinstance(values[0], list):
            raise InputError(f"{found.columns[0]!r} holds a list. Name it with --messages-column or --ids-column.")
        drafts = [Draft("", as_text(values[0]))]
    elif found.kind == "preference":
        values[0] = as_list(values[0]) if found.columns[0] == "messages" else values[0]
        drafts = _preference(values, found.columns[2:] or _PROMPTS, fields)
    elif found.kind == "chat":
        drafts = [Draft([], messages)] if (messages := as_messages(values[0], fields)) else []
    elif found.kind == "instances":
        drafts = [_instance(values[0], case) for case in as_list(values[1])]
    elif holds_messages(values[0]):
        drafts = [Draft(as_messages(values[0], fields), _answer(values[1], fields))]
    elif found.kind == "completion" and not isinstance(values[1], list):
        drafts = [Draft(as_text(values[0]), as_text(values[1]))]
    else:
        answer = _answer(values[1], fields) if isinstance(values[1], list) else turn("assistant", values[1])
        drafts = [Draft(_question(values[0], fields), answer)]
    if drafts and isinstance(drafts[0].answer, list):
        _add_setting(drafts, fields, is_trls=found.columns[0] in ("messages", "conversations", "prompt", "chosen"))
    elif drafts and any(map(spells_messages, values)):
        fields.warnings.add(
            "Text that spells a list of messages was counted as text, as a trainer would count it. "
            "If it is a chat, store it as a list, or name it with --messages-column."
        )
    return drafts


def _answer(value: Any, fields: Fields) -> Messages:
    return as_messages(value, fields) if holds_messages(value) else turn("assistant", value)


def _question(value: Any, fields: Fields) -> Messages:
    """A user's turn, with the text that it is about after it."""
    texts = [as_text(value)]
    for name in filter(fields.has, ("input", "context")):
        passages = fields.row[name] if isinstance(fields.row[name], list) else [fields.row[name]]
        if not any(isinstance(passage, list | dict) for passage in passages):  # Those are reported as not read.
            fields.take(name)
            texts += map(as_text, passages)
    return turn("user", "\n\n".join(filter(None, texts)))


def _instance(instruction: Any, case: Any) -> Draft:
    if not isinstance(case, dict):
        raise InputError("each of the instances needs an output, and may have an input.")
    fields = Fields({column_name(key): value for key, value in case.items()})
    return Draft(_question(instruction, fields), turn("assistant", fields.row.get("output")))


def _preference(values: list[Any], prompts: tuple[str, ...], fields: Fields) -> list[Draft]:
    """Each answer behind the prompt. If the answers hold the prompt, TRL says where it ends."""
    chosen, rejected = values
    if holds_messages(chosen) and not holds_messages(rejected):  # ms-swift: a whole chat, and another last answer.
        *prompt, last = as_messages(chosen, fields)
        return [Draft(prompt, [last]), Draft(prompt, turn("assistant", rejected))]
    column = fields.first_of(*prompts)
    is_chat = holds_messages(chosen)
    if not is_chat and (column is None or (column == "prompt" and not holds_messages(fields.row[column]))):
        texts = [as_text(chosen), as_text(rejected)]
        if column is None:
            return _with_shared_prompt(texts, fields)
        return [Draft(as_text(fields.take(column)), text) for text in texts]
    answers = [_answer(chosen, fields), _answer(rejected, fields)]
    if not all(answers):
        raise InputError("an answer has no message.")
    is_whole_chat = answers[0][0]["role"] != "assistant"
    if column is None or (is_whole_chat and not (column == "prompt" and holds_messages(fields.row[column]))):
        if column and any(message["content"] == fields.row[column] for message in answers[0]):
            fields.take(column)
        return _with_shared_prompt(answers, fields)
    given = fields.take(column)
    is_listed = holds_messages(given) or column in ("conversations", "messages")
    prompt = as_messages(given, fields) if is_listed else _question(given, fields)
    return [Draft(prompt, answer) for answer in answers]


def _with_shared_prompt(answers: list[Any], fields: Fields) -> list[Draft]:
    if find_spec("trl") is None:
        fields.warnings.add("Without TRL, the start that two answers share is not set apart as their prompt.")
    elif all(answers):
        from trl import extract_prompt

        parts = extract_prompt({"chosen": answers[0], "rejected": answers[1]})
        return [Draft(parts["prompt"], parts[name]) for name in ("chosen", "rejected")]
    return [Draft(answer[:0], answer) for answer in answers]


def _add_setting(drafts: list[Draft], fields: Fields, *, is_trls: bool) -> None:
    """What the row's other columns add to a chat: a system prompt, earlier turns, tools and template options."""
    first = (drafts[0].prompt or drafts[0].answer)[0]
    opening: Messages = []
    column = fields.first_of("system", "system_prompt")
    if column:
        if first["role"] != "system":
            opening += turn("system", fields.take(column))
        elif first["content"] == fields.row[column]:
            fields.take(column)
    if fields.has("history"):
        opening += as_history(fields.take("history"), fields)
    if opening and is_trls:
        fields.warnings.add(
            "A system or history column was put at the start of the chat. "
            "TRL's trainers read neither, so move them into the messages before you train with one."
        )
    options = {}
    if fields.has("tools") and (tools := _tools(fields.take("tools"))):
        options["tools"] = tools
    if fields.has("chat_template_kwargs"):
        given = fields.take("chat_template_kwargs")
        options |= parsed(given) if isinstance(given, str) else given
    own = int(first["role"] == "system")
    for draft in drafts:
        draft.options = options
        if draft.prompt:
            draft.prompt = draft.prompt[:own] + opening + draft.prompt[own:]
        else:
            draft.answer = draft.answer[:own] + opening + draft.answer[own:]


def _tools(value: Any) -> list[Any]:
    value = parsed(value) if isinstance(value, str) else value
    if is_blank(value):
        return []
    return [parsed(tool) if isinstance(tool, str) else tool for tool in ([value] if isinstance(value, dict) else value)]
