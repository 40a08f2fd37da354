"""The errors that the toolkit raises, and how it quotes other people's."""

import difflib
import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """The caller's input cannot be used. The commands print the message and exit with 2."""


class RepairError(InputError):
    """No remedy makes this model safe to pack, or a repaired model was given a batch that it cannot keep apart."""


class CoverageWarning(UserWarning):
    """A verdict of `isolated` does not speak for some part of the training step."""


def require_share(name: str, value: object) -> float:
    """Return a number from 0 to 1, or raise `InputError`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(f"{name} must be a share from 0 to 1, such as 0.02 for 2%, not {value!r}.")
    return float(value)


def require_flags(**flags: object) -> None:
    for name, value in flags.items():
        if getattr(value, "ndim", 0) or value not in (None, True, False):
            raise InputError(f"{name} must be True or False, not {value!r}.")


def did_you_mean(word: str, names: Iterable[str], count: int = 3) -> str:
    """Return a question that offers the names closest to a mistyped word, or "" if none is close."""
    by_letters = {_letters(name): name for name in names}
    close = [f"`{by_letters[key]}`" for key in difflib.get_close_matches(_letters(word), by_letters, count, 0.7)]
    return f"Did you mean {' or '.join(close)}?" if close else ""


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def quote(error: BaseException, limit: int = 300) -> str:
    """Write an exception as one line."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return text if len(text) <= limit else text[: limit - 1] + "…"


def quote_without_data(error: BaseException) -> str:
    """`quote`, for an error that was raised over a dataset's rows. Those often repeat the value that they refuse."""
    text = quote(error, limit=10_000)
    text = re.sub(r"""(?<!\w)(['"])(?:(?!\1)\S)* .*?(\1(?!\w)|$)""", "'…'", text)  # A name has no space in it.
    text = re.sub(r"-?\d+(,? +-?\d+){4,}", "…", text)  # A shape has fewer numbers.
    return text[:300]


def out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. On a CPU, torch raises a plain RuntimeError for that."""
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text


def require(package: str, extra: str) -> ModuleType:
    """Import an optional package, or name the extra that brings it."""
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise missing(package, extra) from error


def missing(package: str, extra: str) -> InputError:
    return InputError(
        f'This needs {package}, which is not installed. In the probes checkout, run: pip install ".[{extra}]"'
    )


class CannotProbe(Exception):
    """The set-up is valid but out of the probes' reach. It gives `inconclusive`, with this reason."""

    #: The finding that reports it.
    code = "cannot-probe"
