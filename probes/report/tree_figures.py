"""Drawing a prefix tree beside a map, and its outline on the map."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection

from .style import GREY, INK, OWN, SHARED

Branch = dict[str, Any]
#: Past so many rectangles, only each branch's own square is outlined.
_MOST_OUTLINES = 400
#: A label names this many runs of examples. Past that it counts them.
_MOST_RUNS = 2


def placed(branches: list[Branch]) -> list[Branch]:
    """Add to each branch its `label`, and its `level`: how many forks and ends of examples lie above it."""
    levels: dict[int, int] = {}
    for place in range(len(branches)):
        unknown = [place]
        while unknown[-1] not in levels and branches[unknown[-1]]["parent"] is not None:
            unknown.append(branches[unknown[-1]]["parent"])
        upper = unknown.pop()
        levels.setdefault(upper, 0)
        for lower in reversed(unknown):
            levels[lower] = levels[upper] + int(branches[lower]["examples"] != branches[upper]["examples"])
            upper = lower
    return [
        branch | {"level": levels[place], "label": _label(branch["examples"])} for place, branch in enumerate(branches)
    ]


def _label(examples: list[int]) -> str:
    """Return "2–4,7" for [2, 3, 4, 7]."""
    runs: list[list[int]] = []
    for example in examples:
        if runs and runs[-1][-1] == example - 1:
            runs[-1].append(example)
        else:
            runs.append([example])
    if len(runs) > _MOST_RUNS:
        return f"{len(examples)} in all"
    return ",".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def outlines(branches: list[Branch]) -> list[list[int]]:
    """Return [left, right, top, bottom] of each rectangle in which a branch reads itself or an ancestor."""
    squares = [[branch["start"], branch["end"]] * 2 for branch in branches]
    rectangles = list(squares)
    for branch in branches:
        ancestor = branch
        while ancestor["parent"] is not None:
            if len(rectangles) >= _MOST_OUTLINES:
                return squares
            ancestor = branches[ancestor["parent"]]
            rectangles.append([ancestor["start"], ancestor["end"], branch["start"], branch["end"]])
    return rectangles


def path_of(branches: list[Branch], example: int) -> list[int]:
    """Return an example's tokens in reading order, as indices into the flattened batch."""
    on_path = {place for place, branch in enumerate(branches) if example in branch["examples"]}
    (place,) = on_path - {branches[place]["parent"] for place in on_path}
    backwards: list[int] = []
    while place is not None:
        backwards += reversed(range(branches[place]["start"], branches[place]["end"]))
        place = branches[place]["parent"]
    return backwards[::-1]


def branch_ticks(branches: list[Branch], total: int, most: int) -> tuple[list[float], list[str]]:
    """Return the middles and the labels of the branches, less any that would touch the one before."""
    middles: list[float] = []
    labels = []
    for branch in placed(branches):
        middle = (branch["start"] + branch["end"]) / 2
        if not middles or middle - middles[-1] >= total / most:
            middles.append(middle)
            labels.append(branch["label"])
    return middles, labels


def draw_tree(axes: Axes, branches: list[Branch]) -> None:
    """Draw each branch as a bar beside its rows of the map, joined to the end of its parent."""
    branches = placed(branches)
    bars = []
    links = []
    for branch in branches:
        level = branch["level"]
        bars.append(_corners(level - 0.3, level + 0.3, branch["start"], branch["end"]))
        if branch["parent"] is not None:
            parent = branches[branch["parent"]]
            middle = (branch["start"] + branch["end"]) / 2
            links.append([(parent["level"], parent["end"]), (parent["level"], middle), (level, middle)])
    colours = [SHARED if len(branch["examples"]) > 1 else OWN for branch in branches]
    axes.add_collection(LineCollection(links, colors=INK, linewidths=0.9, zorder=1))
    edges = 0.6 if len(branches) <= 40 else 0.15
    axes.add_collection(PolyCollection(bars, facecolors=colours, edgecolors=INK, linewidths=edges, zorder=2))
    axes.set_xlim(-0.5, max(branch["level"] for branch in branches) + 0.6)
    axes.set_xticks([])
    axes.tick_params(length=0)
    for spine in axes.spines.values():
        spine.set_visible(False)


def outline_tree(axes: Axes, branches: list[Branch]) -> None:
    """Outline on a map what each branch may read, and mark the shared tokens above it."""
    rectangles = [_corners(*edges) for edges in outlines(branches)]
    width = 1.0 if len(branches) <= 16 else 0.3
    axes.add_collection(PolyCollection(rectangles, facecolors="none", edgecolors=INK, linewidths=width))
    shared = [_corners(bar["start"], bar["end"], 1.01, 1.04) for bar in branches if len(bar["examples"]) > 1]
    above = axes.get_xaxis_transform()
    bars = PolyCollection(shared, facecolors=SHARED, edgecolors=GREY, linewidths=0.5, transform=above, clip_on=False)
    axes.add_collection(bars, autolim=False)


def _corners(left: float, right: float, top: float, bottom: float) -> list[tuple[float, float]]:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]
