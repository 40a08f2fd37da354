"""Each token's weight in the loss, packed beside unpacked."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..results import Report, Result
from .style import CROSSED, DIFFERS, GREY, INK, OWN, SHARED, drawable, new_figure, styled

#: With more tokens than this, their text does not fit under the bars.
_LABELLED = 130


def result_with_loss(report: Report) -> Result | None:
    """Return the result whose loss is most worth showing: the first with a wrong token, or else the first."""
    results = [result for result in report if "loss" in result.evidence]
    return min(results, key=lambda result: not _has_wrong_tokens(result), default=None)


def _has_wrong_tokens(result: Result) -> bool:
    return any(example["marked"] for example in result.evidence["loss"]["examples"])


def loss_figure(result: Result) -> Figure:
    data = result.evidence["loss"]
    examples = data["examples"]
    sides = ["packed"]
    if all("unpacked" in example for example in examples):
        sides.append("unpacked")
    if "loss-crosses-boundary" in result.codes or "loss-wrong-offsets" in result.codes:
        wrong_colour = CROSSED
        wrong_label = "trained across a boundary"
    else:
        wrong_colour = DIFFERS
        wrong_label = "not trained as it should be"
    with styled():
        figure = new_figure(12, 1.5 + 1.9 * len(sides))
        panels = figure.subplots(len(sides), sharex=True, sharey=True, squeeze=False)[:, 0]
        for axes, side in zip(panels, sides, strict=True):
            _draw_bars(axes, examples, side, wrong_colour)
            axes.set_ylabel("weight in the loss" if data["shows"] == "weight" else "gradient norm")
        _name_examples(panels[0], examples)
        panels[0].set_title("Packed" if result.measures.get("packed", True) else "As trained", loc="left")
        if len(sides) > 1:
            panels[1].set_title(f"Unpacked: {data['unpacked']}", loc="left")
        _name_tokens(panels[-1], examples)
        legend = [
            Patch(color=OWN, label="trained"),
            Patch(facecolor="white", edgecolor=GREY, label="no bar: not trained (exactly 0)"),
        ]
        if any("shared_by" in example for example in examples):
            legend.append(Patch(facecolor=SHARED, edgecolor=GREY, label="shared: the bar is for all its examples"))
        if _has_wrong_tokens(result):
            legend.append(Patch(color=wrong_colour, label=wrong_label))
        figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
        title = f"{result.name}: how much each token counts in the loss"
        if len(examples) != data["of"]:
            title += f" ({len(examples)} of {data['of']} examples)"
        figure.suptitle(drawable(title), fontweight="bold")
    return figure


def _edges(examples: list[dict[str, Any]]) -> list[int]:
    """Return where each example begins on the axis, and where the last one ends."""
    return [0, *accumulate(len(example["packed"]) for example in examples)]


def _draw_bars(axes: Axes, examples: list[dict[str, Any]], side: str, wrong_colour: str) -> None:
    edges = _edges(examples)
    heights = np.array([value for example in examples for value in example[side]], dtype=float)
    is_marked = np.zeros(len(heights), dtype=bool)
    for example, start in zip(examples, edges, strict=False):
        is_marked[[start + place for place in example["marked"]]] = True
    # One shape for all the tokens: gaps between separate bars would read as zeros.
    axes.stairs(heights, fill=True, color=OWN, linewidth=0, snap=False)
    for start, end in np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).reshape(-1, 2):
        # A token that is wrongly left out has no bar to colour.
        axes.axvspan(start, end, color=wrong_colour, alpha=0.18, linewidth=1, zorder=0)
        if side == "packed":
            axes.stairs(heights[start:end], range(start, end + 1), fill=True, color=wrong_colour, linewidth=1)
    for example, start in zip(examples, edges, strict=False):
        shared = sum(count > 1 for count in example.get("shared_by", []))
        if shared:
            axes.axvspan(start, start + shared, ymin=0.94, facecolor=SHARED, edgecolor=GREY, linewidth=0.5)
            axes.set_ymargin(0.15)
    for edge in edges[1:-1]:
        axes.axvline(edge, color=INK, linewidth=1)
    axes.axhline(0, color=GREY, linewidth=0.6)
    axes.set_xlim(0, edges[-1])


def _name_examples(axes: Axes, examples: list[dict[str, Any]]) -> None:
    edges = _edges(examples)
    above = axes.secondary_xaxis("top")
    middles = [(start + end) / 2 for start, end in pairwise(edges)]
    above.set_xticks(middles, [str(example["number"]) for example in examples])
    above.set_xlabel("example")
    above.tick_params(length=0)
    above.spines["top"].set_visible(False)


def _name_tokens(axes: Axes, examples: list[dict[str, Any]]) -> None:
    texts: list[str] = []
    for example in examples:
        texts += example["tokens"] or []
    if texts and len(texts) <= _LABELLED:
        axes.set_xticks(np.arange(len(texts)) + 0.5, [drawable(text)[:12] for text in texts], rotation=90, fontsize=7)
    axes.set_xlabel("token (its bar is for predicting the next token)")
