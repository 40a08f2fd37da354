"""Which example's image, audio or source reaches which tokens."""

from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..results import Report, Result
from .leak_figures import boundary_width, contrast, draw_frame, example_ticks, mark_filled, spans_of
from .scales import CROSSED_SHADES, LOG_LABELS, OWN_SHADES, add_scale, log_shade
from .style import CROSSED, FILLED, GREY, INK, OWN, VERDICT_COLOURS, drawable, new_figure, styled

#: The most columns. A wider row is shrunk by the maximum, so that one token which moves survives.
_COLUMNS = 600


def swapped_input(reach: dict[str, Any]) -> str:
    """Return the name of what was swapped, which records spell "picture" for an image."""
    return reach["what"].replace("picture", "image")


def reach_figure(report: Report) -> Figure:
    """Draw a panel for each result, with a row for each example whose input was changed."""
    results = [result for result in contrast(report) if "side_reach" in result.evidence]
    heights = [1.1 + 0.4 * max(3, len(result.evidence["side_reach"]["owners"])) for result in results]
    with styled():
        figure = new_figure(11, sum(heights) + 0.9)
        what = drawable(swapped_input(results[0].evidence["side_reach"]))
        figure.suptitle(f"Which tokens' outputs change when one example's {what} is swapped", weight="bold")
        panels = figure.subplots(len(results), 1, squeeze=False, height_ratios=heights)[:, 0]
        for axes, result in zip(panels, results, strict=True):
            _draw_panel(axes, result, what)
        legend = [Patch(fc=OWN, label="in the same example"), Patch(fc=CROSSED, label="in another example: a leak")]
        legend.append(Patch(fc="white", ec=GREY, label="exactly 0"))
        if "filled" in results[0].evidence:
            legend.append(Patch(fc=FILLED, label="image or audio tokens"))
        figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), fontsize=11)
    return figure


def _draw_panel(axes: Axes, result: Result, what: str) -> None:
    reach = result.evidence["side_reach"]
    owner = result.evidence["owner"]
    moved = np.array(reach["moved"], dtype=float)
    is_own = np.array(owner) == np.array(reach["owners"])[:, None]
    step = ceil(len(owner) / _COLUMNS)
    column_starts = range(0, len(owner), step)
    own = np.maximum.reduceat(moved * is_own, column_starts, axis=1)
    crossed = np.maximum.reduceat(moved * ~is_own, column_starts, axis=1)
    size = np.where(crossed > 0, crossed, own)
    shade = log_shade(size)
    colours = np.where((crossed > 0)[..., None], CROSSED_SHADES(shade), OWN_SHADES(shade))
    colours[size == 0] = 1
    axes.imshow(colours, extent=(0, size.shape[1] * step, len(moved), 0), aspect="auto", interpolation="nearest")

    spans = spans_of(owner)
    boundaries = [start for _, start, _ in spans[1:]]
    axes.vlines(boundaries, 0, len(moved), color=INK, lw=boundary_width(spans))
    axes.hlines(range(1, len(moved)), 0, len(owner), color=GREY, lw=0.5)
    mark_filled(axes, result.evidence.get("filled", []), both_axes=False, thickness=0.25 / len(moved))
    ticks, examples = example_ticks(spans, most=16)
    axes.set_xticks(ticks, map(str, examples))
    axes.set_yticks(np.arange(len(moved)) + 0.5, map(str, reach["owners"]))
    axes.set(xlim=(0, len(owner)), xlabel="tokens, by example", ylabel=f"{what} of example")
    add_scale(axes, [OWN_SHADES, CROSSED_SHADES], LOG_LABELS, "relative change", left=1.015, width=0.014)
    draw_frame(axes)
    title = f"{result.verdict.upper()}   {drawable(result.name)}"
    axes.set_title(title, loc="left", pad=14, weight="bold", color=VERDICT_COLOURS[result.verdict])
