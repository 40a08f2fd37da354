"""The figures of a leak: masks, attention and influence, with the true boundaries drawn."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ..diagnosis.explain import maps
from ..results import Report, Result
from .quoting import UNQUOTED
from .style import (
    CROSSED,
    CROSSED_SHADES,
    FILLED,
    GREY,
    INK,
    OWN,
    OWN_SHADES,
    VERDICT_COLOURS,
    drawable,
    new_figure,
    styled,
)
from .wording import share


def contrast(report: Report) -> list[Result]:
    """The results worth setting side by side: one that fails and one that does not."""
    drawn = [result for result in report if "influence" in result.evidence]
    bad = sorted((r for r in drawn if r.verdict != "isolated"), key=lambda r: r.verdict != "leaks")
    good = [result for result in drawn if result.verdict == "isolated"]
    if bad and not good:  # Where nothing is isolated, the best-masked mode says most.
        good = sorted(bad[1:], key=lambda result: result.measures.get("attention_crossing", 1))
    return bad[:1] + good[:1]


def spans_of(owner: list[int]) -> list[tuple[int, int, int]]:
    edges = [0, *(np.flatnonzero(np.diff(owner)) + 1).tolist(), len(owner)]
    return [(owner[start], start, end) for start, end in zip(edges, edges[1:], strict=False) if any(owner[start:end])]


def _token_map(axes: Axes, stored: dict[str, Any], owner: list[int], *, flat: bool = False) -> None:
    cells = maps.from_json(stored)
    depth = np.full(cells.shape, 0.5) if flat else ((cells % maps.CROSSED - 21) / (maps.LEVELS - 21)).astype(float)
    depth = np.where(cells % maps.CROSSED < 21, 0.0, depth)
    colours = np.where((cells > maps.CROSSED)[..., None], CROSSED_SHADES(depth), OWN_SHADES(depth))
    colours[cells == 0] = 1
    side = len(cells) * stored["step"]
    total = len(owner)
    spans = spans_of(owner)
    axes.imshow(colours, extent=(0, side, side, 0), interpolation="nearest")
    for _, start, end in spans:
        width = 1.3 if len(spans) <= 16 else 0.3
        axes.add_patch(Rectangle((start, start), end - start, end - start, fill=False, ec=INK, lw=width))
    crossed = np.argwhere(cells > maps.CROSSED)
    if 0 < len(crossed) <= 12:  # A lone cell is too small to notice.
        rows, columns = (crossed.T + 0.5) * stored["step"]
        axes.scatter(columns, rows, s=160, facecolors="none", edgecolors=CROSSED, linewidths=2)
    named = spans[:: len(spans) // 9 + 1]
    _square(axes, [(start + end) / 2 for _, start, end in named], [number for number, _, _ in named])
    axes.set(xlim=(0, total), ylim=(total, 0))


def mark_filled(axes: Axes, filled: list[int], *, both_axes: bool, thickness: float = 0.03) -> None:
    """Bars outside the axes, at the tokens of images and clips."""
    bar: dict[str, Any] = {"color": FILLED, "clip_on": False, "lw": 0}
    for _, start, end in spans_of(filled):
        axes.add_patch(Rectangle((start, 1.01), end - start, thickness, transform=axes.get_xaxis_transform(), **bar))
        if both_axes:
            axes.add_patch(
                Rectangle((1.01, start), thickness, end - start, transform=axes.get_yaxis_transform(), **bar)
            )


def _square(axes: Axes, ticks: Any, numbers: list[int]) -> None:
    axes.set_xticks(ticks, map(str, numbers))
    axes.set_yticks(ticks, map(str, numbers))
    axes.tick_params(length=0)
    axes.set(xlabel="example being read", ylabel="example reading")
    for spine in axes.spines.values():
        spine.set(visible=True, color=GREY)


def _influence(axes: Axes, influence: dict[str, Any]) -> None:
    matrix = np.array(influence["matrix"], dtype=float)
    own = np.eye(len(matrix), dtype=bool)
    depth = np.abs(matrix) / max(np.abs(matrix[~own]).max(initial=0), 1e-30) * 0.5
    colours = np.where(own[..., None], OWN_SHADES(0.5), CROSSED_SHADES(depth))
    colours[matrix == 0] = 1
    axes.imshow(colours)
    for (row, column), value in np.ndenumerate(matrix):
        text = "0" if value == 0 else f"{value:+.2f}" if abs(value) >= 0.005 else f"{value:.0e}"
        colour = GREY if value == 0 else "white" if row == column or depth[row, column] > 0.35 else INK
        axes.text(column, row, text, ha="center", va="center", color=colour, size=11 if len(matrix) < 6 else 7)
    _square(axes, range(len(matrix)), influence["examples"])


def _attention_title(result: Result) -> str:
    layers = result.evidence["attention"]["layers"]
    worst = max(value for layer in layers for value in layer["crossing"])
    if worst:
        mean = result.measures["attention_crossing"]
        return f"Attention: {share(mean)} crosses on average,\n{share(worst)} in the worst head"
    if any(any(layer["future"]) for layer in layers):
        return "Attention: some sees the future"
    return "Attention: none crosses"


def _claim(result: Result) -> str:
    if result.verdict == "leaks":
        size = result.measures.get("gradient_share")
        return f"{share(size)} of an example's gradient lands on others" if size else "information crosses"
    said = {"isolated": "nothing crosses a boundary", "differs": "examples do not compute as they do alone"}
    return said.get(result.verdict, "no verdict was reached")


def lead_figure(report: Report) -> Figure:
    """A failing and an isolated result: the intended mask, the attention and the measured influence."""
    results = contrast(report)
    with styled():
        figure = new_figure(11, 4.6 * len(results) + 0.5)
        heights = [4.6] * len(results) + [0.4]
        *panels, footer = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        for panel, result in zip(panels, results, strict=True):
            evidence = result.evidence
            title = f"{result.verdict.upper()}   {drawable(result.name)}: {_claim(result)}"
            panel.suptitle(title, color=VERDICT_COLOURS[result.verdict], size=15, weight="bold", x=0.01, ha="left")
            mask, attention, influence = panel.subplots(1, 3)
            _token_map(mask, evidence["intended"], evidence["owner"], flat=True)
            filled = evidence.get("filled", [])
            room = 13 if filled else None
            mask.set_title("Intended mask", pad=room)
            mark_filled(mask, filled, both_axes=True)
            if "attention" in evidence:
                _token_map(attention, evidence["attention"]["map"], evidence["owner"])
                attention.set_title(_attention_title(result), pad=room)
                mark_filled(attention, filled, both_axes=True)
            else:
                attention.text(0.5, 0.5, "No attention was seen", ha="center", color=GREY)
                attention.set_axis_off()
            _influence(influence, evidence["influence"])
            loss = evidence["influence"]["unit"].startswith("nats")
            influence.set_title(f"Influence: change in {'loss' if loss else 'output'} on a swap")
        keys = [
            Patch(fc=OWN, label="within an example"),
            Patch(fc=CROSSED, label="crossed a boundary"),
            Patch(fc="white", ec=GREY, label="exactly 0"),
            Patch(fc="white", ec=INK, lw=1.5, label="true boundaries"),
        ]
        if any("filled" in result.evidence for result in results):
            keys.append(Patch(fc=FILLED, label="image or audio tokens"))
        footer.legend(handles=keys, loc="center", ncols=len(keys), fontsize=11)
    return figure


def attention_figure(result: Result) -> Figure:
    """The share of attention that crosses a boundary, by head, by layer and by position."""
    attention = result.evidence["attention"]
    owner = result.evidence["owner"]
    layers = attention["layers"]
    most = max(len(layer["crossing"]) for layer in attention["layers"])
    crossing, sinks = (np.array([np.mean(layer[key]) for layer in layers]) for key in ("crossing", "sinks"))
    with styled():
        figure = new_figure(12, 4.2)
        figure.suptitle(f"{drawable(result.name)}: the share of attention that crosses a boundary", weight="bold")
        heads, depth, position = figure.subplots(1, 3, width_ratios=[1, 1.2, 1.5])
        grid = np.array([layer["crossing"] + [0] * (most - len(layer["crossing"])) for layer in layers])
        image = heads.imshow(
            np.ma.masked_equal(grid, 0), cmap=CROSSED_SHADES, vmin=0, vmax=grid.max() or 1, aspect="auto"
        )
        figure.colorbar(image, ax=heads)
        heads.set(title="By head (white: exactly 0)", xlabel="head", ylabel="attention layer")
        depth.bar(range(len(layers)), crossing - sinks, color=CROSSED, label="on others' content")
        depth.bar(
            range(len(layers)),
            sinks,
            bottom=crossing - sinks,
            fc="#FBCDA6",
            label="on their first tokens and EOS",
        )
        depth.axhline(result.measures["attention_if_uniform"], color=INK, ls="--", label="if attention were uniform")
        depth.set(
            title="By layer (mean over heads)", xlabel="attention layer", ylim=(0, 1.1), yticks=np.linspace(0, 1, 6)
        )
        depth.legend(loc="upper left", fontsize=9)
        position.plot(attention["by_token"], color=CROSSED, label="measured")
        position.plot(attention["uniform_by_token"], color=INK, ls="--", lw=1, label="if uniform")
        for _, start, _ in spans_of(owner)[1:40]:
            position.axvline(start - 0.5, color=GREY, lw=0.6)
        position.set(title="By position (grey: boundaries)", xlabel="token", ylim=(-0.02, 1.1))
        position.legend(loc="upper left", fontsize=9)
        for axis in (heads.xaxis, heads.yaxis, depth.xaxis):
            axis.get_major_locator().set_params(integer=True)
    return figure


def tokens_figure(result: Result) -> Figure:
    """The tokens of one example that move another's loss most."""
    evidence = result.evidence
    found = result.evidence["attributions"]
    texts = evidence["tokens"]
    if set(texts) == {UNQUOTED}:
        texts = [f"column {index % evidence['width']}" for index in range(len(texts))]
    tokens = [text for text, owner in zip(texts, evidence["owner"], strict=True) if owner == found["source"]]
    values = np.array(found["values"])
    kept = np.sort(np.argsort(-np.abs(values))[:30])
    with styled():
        figure = new_figure(max(7, 0.33 * len(kept) + 1.5), 4)
        axes = figure.subplots()
        axes.bar(range(len(kept)), values[kept], color=CROSSED)
        labels = [drawable(tokens[index].strip(" "))[:20] for index in kept]
        axes.set_xticks(range(len(kept)), labels, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        axes.axhline(0, color=INK, lw=0.8)
        axes.set_ylabel("nats a token (below 0: it helps)")
        reader, source = (evidence["influence"]["examples"].index(found[key]) for key in ("reader", "source"))
        exact = -evidence["influence"]["matrix"][reader][source]
        axes.set_xlabel(f"A ranking only: these sum to {values.sum():+.2g}; a swap measures {exact:+.2g}.")
        axes.set_title(
            f"{drawable(result.name)}: what example {found['source']} adds to the loss of example {found['reader']}"
        )
    return figure
