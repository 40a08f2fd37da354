"""Messages in the forms that datasets hold them, brought to the one that chat templates take."""

import re
from typing import Any

from ...errors import InputError
from ..load import Cell, column_name
from .cells import as_list, as_text, is_blank, parsed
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


def holds_messages(value: Any) -> bool:
    """Text counts only in a table's cell. Elsewhere it is text, as it is to the trainer."""
    return spells_messages(value) if isinstance(value, Cell) else isinstance(value, list | dict)


def spells_messages(value: Any) -> bool:
    return isinstance(value, str) and bool(_SPELLS_MESSAGES.match(value) and _HAS_SPEAKER.search(value))


def turn(role: str, content: Any) -> Messages:
    return [{"role": role, "content": as_text(content)}]


def as_messages(value: Any, fields: Fields) -> Messages:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parsed(value)
    return [_message(each, fields) for each in ([value] if isinstance(value, dict) else as_list(value))]


def _message(given: Any, fields: Fields) -> dict[str, Any]:
    given = given if isinstance(given, dict) else {}
    message = {column_name(key): value for key, value in given.items() if isinstance(value, str) or not is_blank(value)}
    speaker = message.pop("from", None)
    content = message.pop("value", None)
    speaker = message.get("role", speaker)
    content = message.get("content", content)
    if not isinstance(speaker, str) or (content is None and not message.keys() & {"tool_calls", "function_call"}):
        raise InputError("each message needs role and content, or from and value.")
    role = _ROLES.get(speaker.strip().lower(), speaker.strip().lower())
    if role != speaker:
        fields.warnings.add(
            "Roles such as human and gpt were read as user and assistant. "
            "SFTTrainer hands them to the chat template as they are, so rename them before you train with it."
        )
    content = _text_parts(content, fields) if isinstance(content, list) else as_text("" if content is None else content)
    return message | {"role": role, "content": content}


def _text_parts(parts: list[Any], fields: Fields) -> list[dict[str, str]]:
    texts: list[Any] = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif not isinstance(part, dict):
            raise InputError(f"a part of a message must be text or an object, not {type(part).__name__}.")
        elif (kind := part.get("type") or "text") in _TEXT_PARTS:
            texts.append(next((part[key] for key in ("text", "content", "value") if part.get(key) is not None), None))
        else:
            fields.warnings.add(
                f"Message parts of type {str(kind)[:20]!r} were left out, so their tokens are not counted."
            )
    return [{"type": "text", "text": as_text(text)} for text in texts]


def as_history(value: Any, fields: Fields) -> Messages:
    """Earlier turns: [question, answer] pairs as in LLaMA-Factory and ms-swift, or messages."""
    messages: Messages = []
    for entry in as_list(value):
        if isinstance(entry, dict):
            messages.append(_message(entry, fields))
        elif isinstance(entry, list | tuple) and len(entry) == 2:
            messages += turn("user", entry[0]) + turn("assistant", entry[1])
        else:
            raise InputError("history must hold [question, answer] pairs, or messages.")
    return messages
