"""Values as files hold them: text, and lists that were written as text by JSON, Python or NumPy."""

import ast
import io
import json
import re
import tokenize
from contextlib import suppress
from typing import Any

from ...errors import InputError

#: What NumPy and torch print around a value, beside NumPy's scalar types.
_WRAPPERS = ("array", "tensor", "list")
#: The constants that are no Python literals, as NumPy and JSON spell them.
_CONSTANTS = {"nan": None, "np.True_": True, "np.False_": False, "null": None, "true": True, "false": False}
_NUMPY_SCALAR = re.compile(r"np\.\w+\((-?\d+)\)")
_GAP_BETWEEN_NUMBERS = re.compile(r"(?<=\d)\s+(?=-?\d)")
_VALUE_TOKENS = (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)


def is_blank(value: object) -> bool:
    """Return whether a value is None, NaN, white space or an empty container."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None


def as_text(value: object) -> str:
    """Return a string or a number as text."""
    is_number = type(value) in (int, float) and not is_blank(value)
    if not isinstance(value, str) and not is_number:
        kind = "nothing" if is_blank(value) else type(value).__name__
        raise InputError(f"expected text, found {kind}.")
    return str(value).encode().decode()  # A lone surrogate fails here, where its row is known.


def as_list(value: object) -> list[Any]:
    """Return a list, or the list that a text spells."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "array(", "tensor(")):
        value = parse_cell(value)
    if not isinstance(value, list | tuple):
        raise InputError(f"expected a list, found {str(value)[:40]!r}.")
    return list(value)


def parse_cell(text: str) -> Any:
    """Return the list or object that `text` spells. Nothing in it is run."""
    with suppress(json.JSONDecodeError, RecursionError):
        return json.loads(text)
    if "'" not in text and '"' not in text:
        # Token ids can be a million long, and a syntax tree takes ten times the time and memory that JSON does.
        with suppress(json.JSONDecodeError, RecursionError):
            return json.loads(_GAP_BETWEEN_NUMBERS.sub(",", _NUMPY_SCALAR.sub(r"\1", text)))
    try:
        tree = ast.parse(_with_commas(text.strip()), mode="eval")
        return ast.literal_eval(_PlainLiterals().visit(tree))
    except InputError:
        raise
    except (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError) as error:
        raise InputError(f"{text[:40]!r} is no whole list as JSON, Python or NumPy write them.") from error


def _with_commas(text: str) -> str:
    """Put in the commas that NumPy leaves out. Python would read ['a' 'b'] as one string, and [1 -100] as a sum."""
    pieces = []
    after_value = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if not token.string.strip():
            continue
        is_value = token.type in _VALUE_TOKENS or token.string == "..."
        if after_value and (is_value or token.string in ("[", "{", "-")):
            pieces.append(",")
        pieces.append(token.string)
        after_value = is_value or token.string in ("]", "}", ")")
    return "".join(pieces)


class _PlainLiterals(ast.NodeTransformer):
    """Turns `array([np.int32(1), nan], dtype=object)` into `[1, None]`, and tuples into lists."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func)
        if node.args and (name in _WRAPPERS or name.startswith("np.")):
            return self.visit(node.args[0])
        return node

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        name = ast.unparse(node)
        return ast.Constant(_CONSTANTS[name]) if name in _CONSTANTS else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self.visit_Name(node)

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        return ast.List([self.visit(item) for item in node.elts], ast.Load())

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value is Ellipsis:
            raise InputError(
                "a list was shortened with '...' when it was written, so its values are lost. "
                "Save the data as Parquet or JSONL."
            )
        return node
