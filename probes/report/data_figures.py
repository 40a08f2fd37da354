"""The figures of the data audit, the A/B and the census."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..results import VERDICTS, Record
from .style import CROSSED, DIFFERS, GREY, INK, OWN, VERDICT_COLOURS, drawable, new_figure, styled
from .verdict_summaries import census_repairs

_ARMS = {"unpacked": (INK, "-"), "isolated": (OWN, "--"), "naive": (CROSSED, "-"), "config": ("#009E73", ":")}
_ARMS["repaired"] = ("#56B4E9", "-.")


def lengths_figure(record: Record) -> Figure:
    histogram = record["evidence"]["histogram"]
    advised = record["recommended"]["length"]
    with styled():
        figure = new_figure(9, 3.4)
        axes = figure.subplots()
        axes.stairs(histogram["counts"], histogram["edges"], fill=True, color=OWN)
        axes.axvline(record["length"], color=INK, label=f"your length: {record['length']:,}")
        axes.axvline(advised, color=GREY, ls="--", label=f"recommended: {advised:,}")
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
    with styled():
        figure = new_figure(11, 3.9)
        entries = record["strategies"]
        for axes, entry in zip(figure.subplots(1, len(entries)), entries, strict=True):
            rows = record["evidence"]["rows"][entry["name"]]
            for index, row in enumerate(rows):
                sizes = np.array([size for size, _ in row])
                colours = [DIFFERS if cut else (OWN, "#7DB7DB")[place % 2] for place, (_, cut) in enumerate(row)]
                axes.broken_barh(
                    list(zip(sizes.cumsum() - sizes, sizes, strict=True)),
                    (index + 0.1, 0.8),
                    fc=colours,
                    ec="white",
                    lw=0.4,
                )
            title = f"{drawable(entry['name'])}\n{entry['rows']:,} rows, {entry['efficiency']:.0%} full"
            axes.set(
                title=title,
                xlim=(0, record["length"]),
                ylim=(len(rows), 0),
                yticks=[],
                xlabel="tokens",
                facecolor="#E9EBEE",
            )
        keys = [
            Patch(fc=OWN, label="whole examples"),
            Patch(fc=DIFFERS, label="cut or split"),
            Patch(fc="#E9EBEE", label="padding"),
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=3)
        figure.supylabel("a sample of the rows", size=10)
    return figure


def losses_figure(record: Record) -> Figure:
    """Training loss beside held-out loss, since the first hides what the second shows."""
    with styled():
        figure = new_figure(12, 3.9)
        training, held_out, gaps = figure.subplots(1, 3)
        for arm in record["arms"]:
            colour, dashes = _ARMS[arm["name"]]
            training.plot(
                range(1, len(arm["train_curve"]) + 1),
                arm["train_curve"],
                color=colour,
                ls=dashes,
                label=arm["name"],
            )
            held_out.plot(*zip(*arm["eval_curve"], strict=True), color=colour, ls=dashes, marker="o")
        for place, arm in enumerate(record["arms"][1:]):
            for shift, key, width in ((-0.08, "interval", 4), (0.08, "seed_interval", 1.5)):
                if arm[key]:
                    gaps.plot(arm[key], [place + shift] * 2, color=_ARMS[arm["name"]][0], lw=width)
                    gaps.plot(arm["delta"], place + shift, "o", color=_ARMS[arm["name"]][0], mec="white")
        names = [arm["name"] for arm in record["arms"][1:]]
        gaps.axvline(0, color=INK, lw=0.8)
        gaps.set_yticks(range(len(names)), names)
        gaps.set(title="Held-out loss minus unpacked", ylim=(len(names) - 0.5, -0.5))
        gaps.set_xlabel(
            "95% interval over examples" + (" (thick) and seeds (thin)" if record["arms"][0]["seed_interval"] else "")
        )
        gaps.xaxis.set_major_locator(MaxNLocator(5))
        training.set(title="Training loss", xlabel="step", ylabel="nats a token")
        held_out.set(title="Held-out loss, one example at a time", xlabel="step")
        for axes in (training, held_out):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        training.legend()
    return figure


def census_figure(record: Record) -> Figure:
    verdicts: dict[str, list[str]] = {}
    for result in record["results"]:
        verdicts.setdefault(drawable(result["name"].rpartition("/")[2]), []).append(result["verdict"])
    repairs = census_repairs(record)
    if repairs:
        verdicts["position-ids, repaired"] = [verdict for verdict, _ in repairs.values()]
    with styled():
        figure = new_figure(9, 1.5 + 0.33 * len(verdicts))
        axes = figure.subplots()
        left = np.zeros(len(verdicts))
        for verdict in ("isolated", *VERDICTS[:-1]):
            counts = np.array([found.count(verdict) for found in verdicts.values()])
            bars = axes.barh(list(verdicts), counts, left=left, color=VERDICT_COLOURS[verdict], label=verdict)
            ink = "white" if verdict in ("isolated", "leaks") else INK
            axes.bar_label(bars, [count or "" for count in counts], label_type="center", color=ink, size=8)
            left += counts
        axes.invert_yaxis()
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title="Verdicts by mode", xlabel="model types")
        figure.legend(loc="outside lower center", ncols=5)
    return figure
