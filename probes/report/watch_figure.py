"""The figure of a guarded run: what was audited and probed, over the steps."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..results import Report, Result
from .style import GREY, INK, OWN, VERDICT_COLOURS, drawable, new_figure, styled

#: Each kind of event, with its lane from the bottom, its label and its marker.
_LANES = {
    "check": (2, "probed\n(model run)", "D"),
    "probe": (2, "probed\n(model run)", "D"),
    "spot check": (1, "spot check", "o"),
    "doubt": (0, "audited\n(batch read)", "x"),
}
_LEGEND = {"isolated": "passed", "inconclusive": "inconclusive", "unsupported": "unsupported"}


def watched_result(report: Report) -> Result | None:
    """Return the result that holds a guard's timeline, once that has a step."""
    return next((result for result in report if result.evidence.get("watch", {}).get("step")), None)


def watch_figure(result: Result) -> Figure:
    data = result.evidence["watch"]
    firsts = np.array(data["step"])
    counts = np.array(data["steps"])
    edges = np.append(firsts, firsts[-1] + counts[-1]) - 0.5
    with styled():
        figure = new_figure(9, 3.8)
        figure.set_layout_engine("none")  # This is drawn while the run waits, and a layout takes most of the time.
        lanes, curve = figure.subplots(
            2, sharex=True, gridspec_kw={"left": 0.15, "right": 0.97, "top": 0.8, "bottom": 0.13}
        )
        figure.suptitle(drawable(_title(data["events"], int(counts.sum()))), x=0.15, ha="left", fontsize=11)
        is_audited = np.array(data["audited"]) > 0
        lanes.stairs(
            np.where(is_audited, 0.2, -0.2), edges, baseline=-0.2, fill=True, color=OWN, alpha=0.35, linewidth=0
        )
        _draw_events(lanes, data["events"])
        examples = np.array(data["examples"]) / counts
        curve.stairs(examples, edges, baseline=None, color=INK, linewidth=1)
        curve.set_ylim(0, max(examples.max(), 1) * 1.15)
        curve.set_xlim(edges[0] - 0.02 * counts.sum(), edges[-1] + 0.02 * counts.sum())
        curve.set_ylabel("examples\nper step")
        curve.set_xlabel("optimizer step")
        curve.xaxis.set_major_locator(MaxNLocator(integer=True))
        curve.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    return figure


def _draw_events(axes: Axes, events: list[dict[str, Any]]) -> None:
    groups: dict[tuple[str, str], list[int]] = {}
    for event in events:
        groups.setdefault((event["verdict"], event["kind"]), []).append(event["step"])
    for (verdict, kind), steps in groups.items():
        lane, _, marker = _LANES[kind]
        colour = VERDICT_COLOURS.get(verdict, INK)
        size = 6 if verdict in _LEGEND else 9
        axes.plot(steps, [lane] * len(steps), marker, color=colour, markersize=size, zorder=3 + (verdict != "isolated"))
    for verdict in dict.fromkeys(verdict for verdict, _ in groups):
        axes.plot([], [], "s", color=VERDICT_COLOURS.get(verdict, INK), label=_LEGEND.get(verdict, verdict))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=5, handletextpad=0.1, columnspacing=1)
    labels = {lane: label for lane, label, _ in _LANES.values()}
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set_ylim(-0.6, 2.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_color(GREY)


def _title(events: list[dict[str, Any]], steps: int) -> str:
    fault = next((event for event in events if event["verdict"] not in _LEGEND), None)
    if fault is None:
        return f"No fault found in {steps:,} {'step' if steps == 1 else 'steps'}"
    reason = f", where {fault['reason']}" if fault["reason"] else ""
    return textwrap.shorten(f"A fault at step {fault['step']:,}{reason}", 95, placeholder=" …")
