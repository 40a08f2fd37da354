"""Values as files hold them: text, and lists that were written as text by JSON, Python or NumPy."""

import ast
import json
import re
from typing import Any

from ...errors import InputError

_PIECE = re.compile(
    r"""\s*(?:
        (?P<string>'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")
      | (?P<cut>\.\.\.)
      | (?P<type>,\s*(?:dtype=[\w.<>|'"]+|shape=\([\d, ]*\)))
      | (?P<wrapper>(?:array|tensor|list|np\.\w+)\()
      | (?P<word>[\w.+-]+)
      | (?P<mark>[][{}(),:])
    )""",
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false", "np.True_": "true", "np.False_": "false"}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def as_text(value: Any) -> str:
    if not isinstance(value, str) and (type(value) not in (int, float) or is_blank(value)):
        raise InputError(f"expected text, found {'nothing' if is_blank(value) else type(value).__name__}.")
    return str(value).encode().decode()  # A lone surrogate fails here, where its row is known.


def as_list(value: Any) -> list[Any]:
    value = parsed(value) if isinstance(value, str) and value.lstrip().startswith(("[", "array(", "tensor(")) else value
    if not isinstance(value, list | tuple):
        raise InputError(f"expected a list, found {str(value)[:40]!r}.")
    return list(value)


def parsed(text: str) -> Any:
    """The list or object that `text` spells. Nothing in it is run."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        pass
    try:
        return json.loads(_as_json(text.strip()))
    except InputError:
        raise
    except (ValueError, SyntaxError, IndexError) as error:
        raise InputError(f"{text[:40]!r} is no whole list as JSON, Python or NumPy write them.") from error


def _as_json(text: str) -> str:
    """NumPy leaves out commas, so Python itself would read ['a' 'b'] as one string, and [1 -100] as a sum."""
    pieces: list[str] = []
    #: What closes each open parenthesis: a bracket for a tuple, and nothing for `array(`.
    closers: list[str] = []
    at = 0
    while at < len(text):
        found = _PIECE.match(text, at)
        if not found:
            raise ValueError(text[at])
        at = found.end()
        piece = found[0].strip()
        if found["cut"]:
            raise InputError(
                "a list was shortened with '...' when it was written, so its values are lost. "
                "Save the data as Parquet or JSONL."
            )
        if found["wrapper"] or piece == "(":
            closers.append("" if found["wrapper"] else "]")
            piece = "" if found["wrapper"] else "["
        elif piece == ")":
            piece = closers.pop()
        elif found["string"]:
            piece = json.dumps(ast.literal_eval(piece))
        elif found["word"]:
            piece = _WORDS.get(piece, piece.removesuffix("."))
        if piece and piece != "," and not found["type"]:
            if pieces and pieces[-1] not in ("[", "{", ":") and piece not in ("]", "}", ":"):
                pieces.append(",")
            pieces.append(piece)
    return "".join(pieces)
