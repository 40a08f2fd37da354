"""The palette and the text rules that every figure shares."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from .text import printable

#: From the Okabe-Ito palette. CROSSED means "crossed a boundary" and nothing else; white is exactly 0.
CROSSED = "#D55E00"
OWN = "#0072B2"
DIFFERS = "#CC79A7"
GREY = "#8A8F98"
INK = "#1B1F24"
#: Marks the tokens that an image, a video or a clip fills.
FILLED = "#009E73"
#: Marks the tokens that several examples of a tree share.
SHARED = "#F0E442"
VERDICT_COLOURS = {
    "leaks": CROSSED,
    "isolated": OWN,
    "differs": DIFFERS,
    "unsupported": "#D5D8DC",
    "inconclusive": GREY,
}
_WIDE_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Hiragino Sans", "WenQuanYi Zen Hei")


@cache
def _fonts() -> dict[str, set[int]]:
    """Return the code points of the default font, and of one for Chinese and Japanese if any is installed."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    wide_fonts = [name for name in _WIDE_FONTS if name in installed]
    names = ["DejaVu Sans", *wide_fonts[:1]]
    return {name: set(font_manager.get_font(font_manager.findfont(name)).get_charmap()) for name in names}


def drawable(text: object) -> str:
    """Return text that a figure can show: a character with no glyph is written as its escape."""
    return "".join(map(_escape_without_glyph, printable(text)))


def _escape_without_glyph(character: str) -> str:
    has_glyph = any(ord(character) in code_points for code_points in _fonts().values())
    return character if has_glyph else ascii(character)[1:-1]


def styled() -> AbstractContextManager[None]:
    """Return a context for building and saving figures. Dollar signs in tokens are not mathematics."""
    settings: Any = {
        "text.parse_math": False,
        "text.usetex": False,
        "font.family": list(_fonts()),
        "font.size": 10,
        "axes.titlesize": 11,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
    return matplotlib.rc_context(settings)


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained", facecolor="white")
