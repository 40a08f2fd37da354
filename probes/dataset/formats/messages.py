"""Messages in the forms that datasets hold them, brought to the one that chat templates take."""

import re
from typing import Any

from ...errors import InputError
from ..load import CsvCell, column_name
from .cells import as_list, as_text, is_blank, parse_cell
from .columns import Fields

Messages = list[dict[str, Any]]
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_SPELLS_MESSAGES = re.compile(
    r"""\s*\[?\s*\{\s*['"](role|content|from|value|name|tool_calls|reasoning\w*)['"]\s*:""", re.I
)
_HAS_SPEAKER = re.compile(r"""['"](role|from)['"]\s*:\s*['"](user|assistant|system|human|gpt)['"]""", re.I)


def holds_messages(value: object) -> bool:
    """Return whether a value is one or more messages.

    Text that spells them counts only in a table's cell. Elsewhere it is text, as it is to the trainer.
    """
    if isinstance(value, CsvCell):
        return spells_messages(value)
    return isinstance(value, list | dict)


def spells_messages(value: object) -> bool:
    """Return whether a value is text that looks like messages, as JSON or Python print them."""
    return isinstance(value, str) and bool(_SPELLS_MESSAGES.match(value) and _HAS_SPEAKER.search(value))


def turn(role: str, content: object) -> Messages:
    """Return a chat of one message."""
    return [{"role": role, "content": as_text(content)}]


def as_messages(value: object, fields: Fields) -> Messages:
    """Return a message or a list of them, in any known form, as messages with `role` and `content`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_cell(value)
    entries = [value] if isinstance(value, dict) else as_list(value)
    return [_as_message(entry, fields) for entry in entries]


def as_history(value: object, fields: Fields) -> Messages:
    """Return earlier turns as messages. They may be [question, answer] pairs, as in LLaMA-Factory and ms-swift."""
    messages: Messages = []
    for entry in as_list(value):
        if isinstance(entry, dict):
            messages.append(_as_message(entry, fields))
        elif isinstance(entry, list | tuple) and len(entry) == 2:
            question, answer = entry
            messages += turn("user", question) + turn("assistant", answer)
        else:
            raise InputError("history must hold [question, answer] pairs, or messages.")
    return messages


def _as_message(entry: object, fields: Fields) -> dict[str, Any]:
    message = {}
    if isinstance(entry, dict):
        for key, value in entry.items():
            if isinstance(value, str) or not is_blank(value):
                message[column_name(key)] = value
    sharegpt_speaker = message.pop("from", None)
    sharegpt_content = message.pop("value", None)
    speaker = message.get("role", sharegpt_speaker)
    content = message.get("content", sharegpt_content)
    calls_a_tool = "tool_calls" in message or "function_call" in message
    if not isinstance(speaker, str) or (content is None and not calls_a_tool):
        raise InputError("each message needs role and content, or from and value.")

    role = speaker.strip().lower()
    role = _ROLES.get(role, role)
    if role != speaker:
        fields.warnings.add(
            "Roles such as human and gpt were read as user and assistant. "
            "SFTTrainer hands them to the chat template as they are, so rename them before you train with it."
        )
    if content is None:
        content = ""
    elif isinstance(content, list):
        content = _text_parts(content, fields)
    else:
        content = as_text(content)
    return message | {"role": role, "content": content}


def _text_parts(parts: list[object], fields: Fields) -> list[dict[str, str]]:
    """Return the parts of a message that hold text, and warn of the others."""
    texts: list[object] = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
            continue
        if not isinstance(part, dict):
            raise InputError(f"a part of a message must be text or an object, not {type(part).__name__}.")
        kind = part.get("type") or "text"
        if kind in _TEXT_PARTS:
            texts.append(_text_of_part(part))
        else:
            fields.warnings.add(
                f"Message parts of type {str(kind)[:20]!r} were left out, so their tokens are not counted."
            )
    return [{"type": "text", "text": as_text(text)} for text in texts]


def _text_of_part(part: dict[str, object]) -> object:
    for key in ("text", "content", "value"):
        if part.get(key) is not None:
            return part[key]
    return None
