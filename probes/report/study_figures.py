"""The figures of the data audit, the A/B and the census."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..results import VERDICTS, Record
from .census_summary import repairs_by_type, results_by_type
from .style import CROSSED, DIFFERS, GREY, INK, OWN, VERDICT_COLOURS, drawable, new_figure, styled

#: Each arm's colour and line style.
_ARM_STYLES = {
    "unpacked": (INK, "-"),
    "isolated": (OWN, "--"),
    "repaired": ("#56B4E9", "-."),
    "naive": (CROSSED, "-"),
    "config": ("#009E73", ":"),
}
#: Neighbouring examples take these by turns.
_EXAMPLE_COLOURS = (OWN, "#7DB7DB")
_PADDING_COLOUR = "#E9EBEE"


def lengths_figure(record: Record) -> Figure:
    """Draw the histogram of the examples' lengths."""
    histogram = record["evidence"]["histogram"]
    advised = record["recommended"]["length"]
    with styled():
        figure = new_figure(9, 3.4)
        axes = figure.subplots()
        axes.stairs(histogram["counts"], histogram["edges"], fill=True, color=OWN)
        axes.axvline(record["length"], color=INK, label=f"your --length: {record['length']:,}")
        axes.axvline(advised, color=GREY, ls="--", label=f"recommended max_length: {advised:,}")
        title = f"{record['examples']:,} examples of {record['tokens'] / record['examples']:,.0f} tokens on average"
        axes.set(
            title=f"{title}, {record['longest']:,} at most",
            xlabel="tokens in the example",
            ylabel="examples",
            xlim=0,
        )
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def rows_figure(record: Record) -> Figure:
    """Draw a sample of the rows that each strategy makes."""
    strategies = record["strategies"]
    with styled():
        figure = new_figure(11, 3.9)
        for axes, strategy in zip(figure.subplots(1, len(strategies)), strategies, strict=True):
            rows = record["evidence"]["rows"][strategy["name"]]
            for index, row in enumerate(rows):
                _draw_row(axes, row, top=index + 0.1)
            title = f"{drawable(strategy['name'])}: {strategy['rows']:,} rows\n{strategy['efficiency']:.0%} real tokens"
            axes.set(
                title=title,
                xlim=(0, record["length"]),
                ylim=(len(rows), 0),
                yticks=[],
                xlabel="token in the row",
                facecolor=_PADDING_COLOUR,
            )
        legend = [
            Patch(fc=OWN, label="whole examples (two shades, by turns)"),
            Patch(fc=DIFFERS, label="truncated, or split over rows"),
            Patch(fc=_PADDING_COLOUR, label="padding"),
        ]
        figure.legend(handles=legend, loc="outside lower center", ncols=3)
        figure.supylabel("a sample of the rows", size=10)
    return figure


def _draw_row(axes: Axes, pieces: list[list[int]], *, top: float) -> None:
    bars = []
    colours = []
    start = 0
    for index, (length, is_cut) in enumerate(pieces):
        bars.append((start, length))
        colours.append(DIFFERS if is_cut else _EXAMPLE_COLOURS[index % 2])
        start += length
    axes.broken_barh(bars, (top, 0.8), fc=colours, ec="white", lw=0.4)


def losses_figure(record: Record) -> Figure:
    """Draw training loss beside held-out loss, since the first hides what the second shows."""
    with styled():
        figure = new_figure(12, 3.9)
        training, held_out, differences = figure.subplots(1, 3)
        for arm in record["arms"]:
            colour, dashes = _ARM_STYLES[arm["name"]]
            train_steps = range(1, len(arm["train_curve"]) + 1)
            training.plot(train_steps, arm["train_curve"], color=colour, ls=dashes, label=arm["name"])
            eval_steps, eval_losses = zip(*arm["eval_curve"], strict=True)
            held_out.plot(eval_steps, eval_losses, color=colour, ls=dashes, marker="o")
        _draw_intervals(differences, record["arms"])
        training.set(title="Training loss", xlabel="step", ylabel="loss per token")
        held_out.set(title="Held-out loss, each example alone", xlabel="step")
        for axes in (training, held_out):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        training.legend()
    return figure


def _draw_intervals(axes: Axes, arms: list[dict[str, Any]]) -> None:
    """Draw each packed arm's difference from the unpacked one, which comes first."""
    baseline, *packed_arms = arms
    for index, arm in enumerate(packed_arms):
        colour, _ = _ARM_STYLES[arm["name"]]
        for key, height, width in (("interval", index - 0.08, 4), ("seed_interval", index + 0.08, 1.5)):
            if arm[key]:
                axes.plot(arm[key], [height, height], color=colour, lw=width)
                axes.plot(arm["delta"], height, "o", color=colour, mec="white")
    names = [arm["name"] for arm in packed_arms]
    label = "right of 0 is worse than unpacked\n95% interval over examples"
    if baseline["seed_interval"]:
        label += " (thick)\nand over seeds (thin)"
    axes.axvline(0, color=INK, lw=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Held-out loss minus unpacked", xlabel=label, ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def census_figure(record: Record) -> Figure:
    """Draw a stacked bar of the verdicts under each mode."""
    types = results_by_type(record)
    verdicts_by_mode: dict[str, list[str]] = {}
    for results in types.values():
        for mode, result in results.items():
            verdicts_by_mode.setdefault(drawable(mode), []).append(result.verdict)
    repairs = repairs_by_type(types)
    if repairs:
        verdicts_by_mode["position-ids, repaired"] = [verdict for verdict, _ in repairs.values()]
    isolated_first = sorted(VERDICTS, key=lambda verdict: verdict != "isolated")
    with styled():
        figure = new_figure(9, 1.5 + 0.33 * len(verdicts_by_mode))
        axes = figure.subplots()
        left = np.zeros(len(verdicts_by_mode))
        for verdict in isolated_first:
            counts = np.array([verdicts.count(verdict) for verdicts in verdicts_by_mode.values()])
            bars = axes.barh(list(verdicts_by_mode), counts, left=left, color=VERDICT_COLOURS[verdict], label=verdict)
            ink = "white" if verdict in ("isolated", "leaks") else INK
            axes.bar_label(bars, [count or "" for count in counts], label_type="center", color=ink, size=8)
            left += counts
        axes.invert_yaxis()
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title="Verdicts by mode", xlabel="model types")
        figure.legend(loc="outside lower center", ncols=5)
    return figure
