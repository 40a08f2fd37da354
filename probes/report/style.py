"""The palette and the text rules that every figure shares."""

from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.colors import LinearSegmentedColormap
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
VERDICT_COLOURS = {
    "leaks": CROSSED,
    "isolated": OWN,
    "differs": DIFFERS,
    "unsupported": "#D5D8DC",
    "inconclusive": GREY,
}
OWN_SHADES = LinearSegmentedColormap.from_list("own", ["#D3E6F3", OWN, "#003554"])
CROSSED_SHADES = LinearSegmentedColormap.from_list("crossed", ["#FBCDA6", CROSSED, "#7F3000"])
_WIDE_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Hiragino Sans", "WenQuanYi Zen Hei")


@cache
def _fonts() -> dict[str, set[int]]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    names = ["DejaVu Sans", *[name for name in _WIDE_FONTS if name in installed][:1]]
    return {name: set(font_manager.get_font(font_manager.findfont(name)).get_charmap()) for name in names}


def drawable(text: Any) -> str:
    """Text that a figure can show: a character with no glyph is written as its escape."""
    known = _fonts().values()
    return "".join(c if any(ord(c) in glyphs for glyphs in known) else ascii(c)[1:-1] for c in printable(text))


def styled() -> Any:
    """A context for building and saving figures. Dollar signs in tokens are not mathematics."""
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
