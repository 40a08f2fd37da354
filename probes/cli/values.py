"""Reading a flag's value as people type it: 8k, bf16, flash. Each function is an argparse `type`, or returns one."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping

from ..errors import did_you_mean
from ..layout.mode_names import ALL_MODES

#: Each name, with the other ways to write it. Case, hyphens and underscores never matter.
BACKENDS = {
    "sdpa": (),
    "eager": (),
    "flash_attention_2": ("flash", "flash2", "fa", "fa2", "flash_attn", "flash_attn_2", "flash_attention"),
    "flex_attention": ("flex", "flex_attn"),
}
DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float64": ("fp64", "f64", "double"),
}
_UNITS = {"k": 1024, "m": 1024**2}
_LARGEST = 2**31 - 1


def backend_name(text: str) -> str:
    is_hub_kernel = re.fullmatch(r"[\w.-]+/[\w.@:-]+", text)
    return text if is_hub_kernel else _one_of(text, BACKENDS)


def dtype_name(text: str) -> str:
    return _one_of(text.removeprefix("torch."), DTYPES)


def mode_name(text: str) -> str:
    return _one_of(text, dict.fromkeys(ALL_MODES, ()))


def _one_of(text: str, spellings: Mapping[str, Iterable[str]]) -> str:
    for name, others in spellings.items():
        if _plain(text) in map(_plain, (name, *others)):
            return name
    hint = did_you_mean(text, spellings, count=1)
    raise ArgumentTypeError(f"{text!r} is not one of {', '.join(spellings)}. {hint}".strip())


def _plain(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())


def at_least(lowest: int) -> Callable[[str], int]:
    """Return a type for whole numbers from `lowest` up, such as 1000 or 1,000."""

    def whole_number(text: str) -> int:
        return _in_range(_whole_number(text, "a whole number"), lowest)

    return whole_number


def token_count(lowest: int) -> Callable[[str], int]:
    """Return a type for a number of tokens. As in a context's length, 8k is 8,192."""

    def tokens(text: str) -> int:
        with_unit = re.fullmatch(r"(\d{1,10}(?:\.\d+)?) ?([km])", text.strip().lower())
        if with_unit:
            return _in_range(round(float(with_unit[1]) * _UNITS[with_unit[2]]), lowest)
        return _in_range(_whole_number(text, "a number of tokens, such as 8192 or 8k"), lowest)

    return tokens


def _whole_number(text: str, wanted: str) -> int:
    is_in_thousands = re.fullmatch(r"\d{1,3}(,\d{3})+", text)
    try:
        return int(text.replace(",", "") if is_in_thousands else text)
    except ValueError:
        raise ArgumentTypeError(f"must be {wanted}, not {text!r}") from None


def _in_range(number: int, lowest: int) -> int:
    if not lowest <= number <= _LARGEST:
        raise ArgumentTypeError(f"must be from {lowest} to {_LARGEST:,}, not {number:,}")
    return number
