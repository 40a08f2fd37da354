"""A record as one HTML page that needs no network, and as a light view for notebooks."""

import base64
import gzip
import hashlib
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader

from ..diagnosis.explain import maps
from ..layout.mode_names import ALL_MODES
from ..results import VERDICTS, Record, Report, Result
from .figures import figures_for, png
from .files import to_json
from .keys import influence_quantity
from .leak_figures import contrast
from .loss_figure import result_with_loss
from .markdown import markdown
from .marks import sink_heads, worst_pair
from .reach_figure import swapped_input
from .scales import DECADES, EXPECTED, LOG_LABELS, STOPS, influence_limit
from .style import CROSSED, FILLED, OWN, SHARED, VERDICT_COLOURS
from .summary import summarize
from .text import headline, printable
from .tree_figures import outlines, placed
from .wording import LETTERS

_TEMPLATES = Environment(loader=PackageLoader("probes.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()
_TEMPLATES.filters["printable"] = printable
_TEMPLATES.globals |= {"verdicts": VERDICTS, "colours": VERDICT_COLOURS, "letters": LETTERS, "modes": ALL_MODES}


@cache
def _plotly() -> bytes:
    from plotly.offline import get_plotlyjs

    return gzip.compress(get_plotlyjs().encode(), 6, mtime=0)


def _explorer(record: Record) -> bytes | None:
    """Return the evidence for the interactive views, compressed. None if the record has none."""
    if "results" not in record:
        return None
    report = Report.from_dict(record)
    map_data: dict[str, str] = {}
    results = [_explorer_entry(result, map_data) for result in report if "influence" in result.evidence]
    if not results:
        return None
    data = {
        "results": results,
        "maps": map_data,
        "first": [result.name for result in contrast(report)],
        "code": {"levels": maps.LEVELS, "crossed": maps.CROSSED, "perDecade": maps.PER_DECADE},
        "colours": {"own": OWN, "crossed": CROSSED, "filled": FILLED, "shared": SHARED, "expected": EXPECTED},
        "scale": {"stops": STOPS, "decades": DECADES, "labels": LOG_LABELS},
    }
    return gzip.compress(to_json(data).encode(), 6, mtime=0)


def _explorer_entry(result: Result, map_data: dict[str, str]) -> dict[str, Any]:
    evidence = _move_maps_out(result.evidence, map_data)
    evidence["influence"]["quantity"] = influence_quantity(result.evidence["influence"])
    evidence["influence"]["limit"] = influence_limit(result.evidence["influence"])
    if "attention" in evidence:
        layers = evidence["attention"]["layers"]
        evidence["attention"]["layers"] = [layer | {"isSink": sink_heads(layer)} for layer in layers]
    if "side_reach" in evidence:
        evidence["side_reach"]["what"] = swapped_input(evidence["side_reach"])
    worst = worst_pair(result)
    if worst:
        evidence["worst"] = worst._asdict()
    if "tree" in evidence:
        evidence |= {"tree": placed(evidence["tree"]), "outlines": outlines(evidence["tree"])}
    return {
        "name": result.name,
        "verdict": result.verdict,
        "headline": headline(result),
        "measures": result.measures,
        **evidence,
    }


def _move_maps_out(value: Any, map_data: dict[str, str]) -> Any:
    """Return a copy in which each map names its cells in `map_data`, so that modes which share a map store it once."""
    if not isinstance(value, dict):
        return value
    if {"data", "shape", "step"} <= set(value):
        digest = hashlib.sha256(value["data"].encode()).hexdigest()[:16]
        map_data[digest] = value["data"]
        return {**value, "data": digest}
    return {key: _move_maps_out(item, map_data) for key, item in value.items()}


def _loss_section(record: Record, images: dict[str, bytes]) -> dict[str, Any] | None:
    if "loss.png" not in images:
        return None
    result = result_with_loss(Report.from_dict(record))
    if result is None:
        return None
    return result.evidence["loss"] | {"image": images["loss.png"]}


def _environment_tables(environment: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a table for each group, such as the versions, and one for all that stands alone."""
    groups = {key.capitalize(): value for key, value in environment.items() if isinstance(value, dict) and value}
    alone = {key: value for key, value in environment.items() if not isinstance(value, dict)}
    return {**groups, "This run": alone}


def page(record: Record, images: dict[str, bytes]) -> str:
    """Return report.html. `images` are the figures as PNG, which stand in where there are no interactive views."""
    explorer = _explorer(record)
    still_images = {name: image for name, image in images.items() if name != "loss.png"}
    if explorer:
        still_images = {name: image for name, image in images.items() if name == "watch.png"}
    has_tree = any("tree" in evidence for evidence in record["evidence"].values()) if explorer else False
    return _TEMPLATES.get_template("page.html").render(
        summary=summarize(record),
        images=still_images,
        loss=_loss_section(record, images),
        samples=record.get("samples"),
        explorer=explorer,
        shared_colour=SHARED if has_tree else None,
        plotly=_plotly() if explorer else None,
        markdown=markdown(record),
        environment=_environment_tables(record["environment"]),
    )


def notebook_view(record: Record) -> str:
    """Return the summary and the lead figures as HTML. With no script, it stays small and shows on GitHub."""
    figures = figures_for(record)
    images = {name: png(figure, dpi=70) for name, figure in figures.items() if name not in ("attention", "tokens")}
    template = _TEMPLATES.get_template("notebook.html")
    return template.render(summary=summarize(record), images=images, samples=record.get("samples"))
