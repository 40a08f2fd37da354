"""The figures of a leak: masks, attention and influence, with the true boundaries drawn."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from ..diagnosis.explain import maps
from ..results import Report, Result
from .keys import influence_quantity
from .marks import WorstPair, sink_heads, token_name, worst_pair
from .quoting import UNQUOTED
from .scales import (
    CROSSED_SHADES,
    EXPECTED,
    LOG_LABELS,
    OWN_SHADES,
    SIGNED_SHADES,
    add_scale,
    influence_limit,
    own_cells,
)
from .style import CROSSED, FILLED, GREY, INK, OWN, SHARED, VERDICT_COLOURS, drawable, new_figure, styled
from .tree_figures import branch_ticks, draw_tree, outline_tree, path_of
from .wording import share

#: The ring around the worst pair of tokens.
_RING: dict[str, Any] = {"marker": "o", "ms": 13, "mfc": "none", "ls": "none"}
#: How many labels fit along a map of a tree.
_BRANCH_LABELS = 24


def contrast(report: Report) -> list[Result]:
    """Return the results worth setting side by side: one that fails and one that does not."""
    drawable_results = [result for result in report if "influence" in result.evidence]
    failing = [result for result in drawable_results if result.verdict != "isolated"]
    failing.sort(key=lambda result: result.verdict != "leaks")
    best = [result for result in drawable_results if result.verdict == "isolated"]
    if not best:  # Where nothing is isolated, the best-masked mode says most.
        best = sorted(failing[1:], key=lambda result: result.measures.get("attention_crossing", 1))
    return failing[:1] + best[:1]


def spans_of(owner: list[int]) -> list[tuple[int, int, int]]:
    """Return (example, start, end) for each run of one example's tokens. Padding, which is 0, is left out."""
    changes = (np.flatnonzero(np.diff(owner)) + 1).tolist()
    edges = [0, *changes, len(owner)]
    return [(owner[start], start, end) for start, end in pairwise(edges) if any(owner[start:end])]


def example_ticks(spans: list[tuple[int, int, int]], most: int) -> tuple[list[float], list[int]]:
    """Return the middles and the numbers of at most so many examples, evenly spread."""
    labelled = spans[:: len(spans) // most + 1]
    middles = [(start + end) / 2 for _, start, end in labelled]
    return middles, [example for example, _, _ in labelled]


def boundary_width(spans: list[tuple[int, int, int]]) -> float:
    """Return the width of the lines between examples, which are thin where there are many."""
    return 1.3 if len(spans) <= 16 else 0.3


def draw_frame(axes: Axes) -> None:
    axes.tick_params(length=0)
    for spine in axes.spines.values():
        spine.set(visible=True, color=GREY)


def mark_filled(axes: Axes, filled: list[int], *, both_axes: bool, thickness: float = 0.03) -> None:
    """Draw bars outside the axes, at the tokens of images and clips."""
    style: dict[str, Any] = {"color": FILLED, "clip_on": False, "lw": 0}
    for _, start, end in spans_of(filled):
        length = end - start
        axes.add_patch(Rectangle((start, 1.01), length, thickness, transform=axes.get_xaxis_transform(), **style))
        if both_axes:
            axes.add_patch(Rectangle((1.01, start), thickness, length, transform=axes.get_yaxis_transform(), **style))


def lead_figure(report: Report) -> Figure:
    """Draw a failing and an isolated result: the intended mask, the attention and the measured influence."""
    results = contrast(report)
    heights = [4.4] * len(results) + [0.6]
    with styled():
        has_tree = any("tree" in result.evidence for result in results)
        figure = new_figure(14.3 if has_tree else 12.8, sum(heights))
        *panels, footer = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        for panel, result in zip(panels, results, strict=True):
            _draw_result(panel, result)
        footer.legend(handles=_legend(results), loc="center", ncols=4, fontsize=10)
    return figure


def _legend(results: list[Result]) -> list[Artist]:
    legend: list[Artist] = [
        Patch(fc=OWN, label="within an example"),
        Patch(fc=CROSSED, label="across a boundary, or to a later token"),
        Patch(fc="white", ec=GREY, label="exactly 0"),
        Patch(fc="white", ec=INK, lw=1.5, label="example boundaries"),
        Patch(fc=EXPECTED, label="its own tokens swapped: should change"),
    ]
    worst = worst_pair(results[0])
    if worst:
        query, key = (token_name(results[0].evidence, token) for token in (worst.query, worst.key))
        label = f"worst pair: {query} depends on {key}"
        if worst.ties:
            label += f" (tied with {worst.ties} more)"
        legend.append(Line2D([], [], mec=INK, mew=2, label=label, **_RING))
    if any("filled" in result.evidence for result in results):
        legend.append(Patch(fc=FILLED, label="image or audio tokens"))
    if any("tree" in result.evidence for result in results):
        legend.append(Patch(fc=SHARED, ec=GREY, label="shared tokens"))
    return legend


def _draw_result(panel: SubFigure, result: Result) -> None:
    evidence = result.evidence
    title = f"{result.verdict.upper()}   {drawable(result.name)}: {_claim(result)}"
    panel.suptitle(title, color=VERDICT_COLOURS[result.verdict], size=15, weight="bold", x=0.01, ha="left")
    is_tree = "tree" in evidence
    mask, attention, influence = panel.subplots(1, 3, gridspec_kw={"wspace": 0.05})
    filled = evidence.get("filled", [])
    worst = worst_pair(result)
    title_pad = 13 if filled or is_tree else None

    _draw_token_map(mask, evidence["intended"], evidence, shaded=False)
    if is_tree:
        _add_tree(mask, evidence, title_pad)
    mask.set_title("Intended mask", pad=title_pad)
    mark_filled(mask, filled, both_axes=True)

    if "attention" in evidence:
        _draw_token_map(attention, evidence["attention"]["map"], evidence, shaded=True)
        attention.set_title(_attention_title(result), pad=title_pad)
        mark_filled(attention, filled, both_axes=True)
        add_scale(attention, [OWN_SHADES, CROSSED_SHADES], LOG_LABELS, "attention weight (mean over heads)")
        if worst:
            _draw_ring(attention, worst.key + 0.5, worst.query + 0.5)
    else:
        attention.text(0.5, 0.5, "No attention layer was found", ha="center", color=GREY)
        attention.set_axis_off()

    _draw_influence(influence, evidence["influence"], worst)
    swapped = "last branch is" if is_tree else "tokens are"
    influence.set_title(f"Change in {_quantity(evidence['influence'])} when\none example's {swapped} swapped")


def _quantity(influence: dict[str, Any]) -> str:
    return "loss per token" if influence_quantity(influence) == "loss" else "output"


def _draw_ring(axes: Axes, x: float, y: float) -> None:
    for colour, width in (("white", 4), (INK, 2)):
        axes.plot(x, y, mec=colour, mew=width, clip_on=False, scalex=False, scaley=False, zorder=5, **_RING)


def _add_tree(mask: Axes, evidence: dict[str, Any], title_pad: float | None) -> None:
    """Draw the tree on the left of a map, between its rows and their labels."""
    tree = mask.inset_axes((-0.31, 0, 0.3, 1), ylim=mask.get_ylim(), ylabel=mask.get_ylabel())
    tree.set_yticks(*branch_ticks(evidence["tree"], len(evidence["owner"]), _BRANCH_LABELS), size=9)
    tree.set_title("Tree", pad=title_pad)
    draw_tree(tree, evidence["tree"])
    mask.set(yticks=[], ylabel="")


def _claim(result: Result) -> str:
    if result.verdict == "isolated":
        return "nothing crosses a boundary"
    if result.verdict == "differs":
        return "an example's output is not what it is alone"
    if result.verdict != "leaks":
        return "no verdict was reached"
    size = result.measures.get("gradient_share")
    if not size:
        return "tokens depend on tokens that they should not see"
    return f"up to {share(size)} of an example's input gradient is on other examples"


def _attention_title(result: Result) -> str:
    layers = result.evidence["attention"]["layers"]
    if any(any(layer["crossing"]) for layer in layers):
        crossing = result.measures["attention_crossing"]
        on_sinks = result.measures.get("attention_on_sinks", 0)
        title = f"Attention: {share(crossing)} goes to other examples"
        if on_sinks > crossing / 2:
            title += ",\nmostly to sinks (their first token or EOS)"
        return title
    if any(any(layer["future"]) for layer in layers):
        return "Attention: some goes to later tokens"
    return "Attention: none goes to other examples"


def _draw_token_map(axes: Axes, stored: dict[str, Any], evidence: dict[str, Any], *, shaded: bool) -> None:
    """Draw a token-by-token map, with an outline of what may be read. Unless `shaded`, all weights look alike."""
    cells = maps.from_json(stored)
    levels = (cells % maps.CROSSED).astype(float)
    is_crossed = cells > maps.CROSSED
    shade = (levels - 1) / (maps.LEVELS - 1) if shaded else np.full_like(levels, 0.8)
    colours = np.where(is_crossed[..., None], CROSSED_SHADES(shade), OWN_SHADES(shade))
    colours[cells == 0] = 1
    side = len(cells) * stored["step"]
    axes.imshow(colours, extent=(0, side, side, 0), interpolation="nearest")

    owner = evidence["owner"]
    if "tree" in evidence:
        outline_tree(axes, evidence["tree"])
        _label_examples(axes, *branch_ticks(evidence["tree"], len(owner), _BRANCH_LABELS))
        axes.tick_params(labelsize=9)
        axes.tick_params("x", labelrotation=90)
    else:
        spans = spans_of(owner)
        for _, start, end in spans:
            length = end - start
            axes.add_patch(Rectangle((start, start), length, length, fill=False, ec=INK, lw=boundary_width(spans)))
        _label_examples(axes, *example_ticks(spans, most=9))
    crossed_cells = np.argwhere(is_crossed)
    if 0 < len(crossed_cells) <= 12:  # A lone cell is too small to notice.
        rows, columns = (crossed_cells.T + 0.5) * stored["step"]
        axes.scatter(columns, rows, s=25, color=CROSSED, edgecolors="white", linewidths=0.5)
    axes.set(xlim=(0, len(owner)), ylim=(len(owner), 0))
    axes.set(xlabel="key tokens, by example", ylabel="query tokens, by example")


def _label_examples(axes: Axes, ticks: Sequence[float], examples: Sequence[int | str]) -> None:
    labels = [str(example) for example in examples]
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    draw_frame(axes)


def _draw_influence(axes: Axes, influence: dict[str, Any], worst: WorstPair | None) -> None:
    matrix = np.array(influence["matrix"], dtype=float)
    examples = influence["examples"]
    is_own = own_cells(influence)
    limit = influence_limit(influence)
    colours = SIGNED_SHADES(0.5 + 0.5 * matrix / limit)
    colours[is_own] = to_rgba(EXPECTED)
    colours[matrix == 0] = 1
    axes.imshow(colours)
    font_size = 11 if len(matrix) < 6 else 7
    for (row, column), value in np.ndenumerate(matrix):
        if value == 0:
            text = "0"
            ink = GREY
        else:
            text = f"{value:+.2f}" if abs(value) >= 0.005 else f"{value:+.0e}"
            ink = "white" if not is_own[row, column] and abs(value) > 0.7 * limit else INK
        axes.text(column, row, text, ha="center", va="center", color=ink, size=font_size)
    if worst and worst.reader in examples and worst.source in examples:
        corner = (examples.index(worst.source) - 0.5, examples.index(worst.reader) - 0.5)
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, ec=INK, lw=2.5, clip_on=False, zorder=5))
    _label_examples(axes, range(len(matrix)), examples)
    axes.set(xlabel="example whose tokens are swapped", ylabel="example that is measured")
    add_scale(axes, [SIGNED_SHADES], [f"{-limit:+g}", "0", f"{limit:+g}"], "falls  ←  should be 0  →  rises")


def attention_figure(result: Result) -> Figure:
    """Draw the share of attention that crosses a boundary, by head, by layer and by position."""
    attention = result.evidence["attention"]
    with styled():
        figure = new_figure(13, 4.4)
        figure.suptitle(f"{drawable(result.name)}: the share of attention that goes to other examples", weight="bold")
        by_head, by_layer, by_position = figure.subplots(1, 3, width_ratios=[1, 1.2, 1.5])
        _draw_by_head(by_head, attention["layers"])
        _draw_by_layer(by_layer, attention["layers"], result.measures["attention_if_uniform"])
        _draw_by_position(by_position, attention, result.evidence)
        for axis in (by_head.xaxis, by_head.yaxis, by_layer.xaxis):
            axis.get_major_locator().set_params(integer=True)
        for axes in (by_layer, by_position):
            axes.set_yticks([0, 0.25, 0.5, 0.75, 1], ["0", "25%", "50%", "75%", "100%"])
    return figure


def _draw_by_head(axes: Axes, layers: list[dict[str, Any]]) -> None:
    most_heads = max(len(layer["crossing"]) for layer in layers)
    grid = np.zeros((len(layers), most_heads))
    for index, layer in enumerate(layers):
        grid[index, : len(layer["crossing"])] = layer["crossing"]
    axes.imshow(np.ma.masked_equal(grid, 0), cmap=CROSSED_SHADES, vmin=0, vmax=1, aspect="auto")
    add_scale(axes, [CROSSED_SHADES], ["above 0", "50%", "100%"], "share of the head's attention", width=0.06)
    title = "By head (white: exactly 0)"
    sinks = [(head, row) for row, layer in enumerate(layers) for head in np.flatnonzero(sink_heads(layer))]
    if sinks:
        heads, rows = zip(*sinks, strict=True)
        axes.scatter(heads, rows, s=6, color=INK)
        title += "\ndot: only an attention sink"
    axes.set(title=title, xlabel="head", ylabel="attention layer")


def _draw_by_layer(axes: Axes, layers: list[dict[str, Any]], if_uniform: float) -> None:
    crossing = np.array([np.mean(layer["crossing"]) for layer in layers])
    on_sinks = np.array([np.mean(layer["sinks"]) for layer in layers])
    on_content = crossing - on_sinks
    axes.bar(range(len(layers)), on_content, color=CROSSED, label="to the rest of their tokens")
    axes.bar(range(len(layers)), on_sinks, bottom=on_content, fc="#FBCDA6", label="to sinks: their first token or EOS")
    axes.axhline(if_uniform, color=INK, ls="--", label="if spread evenly, ignoring boundaries")
    axes.set(title="By layer (mean over heads)", xlabel="attention layer", ylim=(0, 1.25))
    axes.legend(loc="upper left", fontsize=9)


def _draw_by_position(axes: Axes, attention: dict[str, Any], evidence: dict[str, Any]) -> None:
    axes.plot(attention["by_token"], color=CROSSED, label="measured")
    axes.plot(attention["uniform_by_token"], color=INK, ls="--", lw=1, label="if spread evenly, ignoring boundaries")
    branches = evidence.get("tree", [])
    starts = [branch["start"] for branch in branches] or [start for _, start, _ in spans_of(evidence["owner"])]
    for start in starts[1:40]:
        axes.axvline(start - 0.5, color=GREY, lw=0.6)
    for index, branch in enumerate(branch for branch in branches if len(branch["examples"]) > 1):
        label = None if index else "shared tokens"
        axes.axvspan(branch["start"] - 0.5, branch["end"] - 0.5, ymax=0.03, color=SHARED, lw=0, zorder=0, label=label)
    axes.set(title="By token (grey lines: boundaries)", xlabel="query token", ylim=(-0.02, 1.25))
    axes.legend(loc="upper left", fontsize=9)


def tokens_figure(result: Result) -> Figure:
    """Draw the tokens of one example that move another's loss most."""
    evidence = result.evidence
    reader = evidence["attributions"]["reader"]
    source = evidence["attributions"]["source"]
    values = np.array(evidence["attributions"]["values"])
    texts = evidence["tokens"]
    if set(texts) == {UNQUOTED}:
        texts = [token_name(evidence, index) for index in range(len(texts))]
    note = "Estimated by integrated gradients: trust the order, not the sizes."
    if "tree" in evidence:
        path = path_of(evidence["tree"], source)
        is_foreign = ~np.isin(path, path_of(evidence["tree"], reader))
        source_texts = [texts[token] for token in np.array(path)[is_foreign]]
        values = values[is_foreign]
        note += "\nThe tokens that the two examples share are left out."
    else:
        source_texts = [text for text, owner in zip(texts, evidence["owner"], strict=True) if owner == source]
        examples = evidence["influence"]["examples"]
        on_a_swap = -evidence["influence"]["matrix"][examples.index(reader)][examples.index(source)]
        note += f"\nThe estimates sum to {values.sum():+.2g}; swapping all these tokens measures {on_a_swap:+.2g}."
    largest = np.sort(np.argsort(-np.abs(values))[:30])
    labels = [drawable(source_texts[index].strip(" "))[:20] for index in largest]
    with styled():
        figure = new_figure(max(7, 0.33 * len(largest) + 1.5), 4)
        axes = figure.subplots()
        axes.bar(range(len(largest)), values[largest], color=SIGNED_SHADES(np.where(values[largest] < 0, 0.1, 0.9)))
        axes.set_xticks(range(len(largest)), labels, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        axes.axhline(0, color=INK, lw=0.8)
        axes.set_ylabel("change in loss per token\n(below 0: the token lowers it)")
        axes.set_xlabel(note)
        axes.set_title(f"{drawable(result.name)}: how each token of example {source} changes example {reader}'s loss")
    return figure
