"""A record as one HTML page that needs no network, and as a light view for notebooks."""

import base64
import gzip
import hashlib
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader

from ..diagnosis.explain import maps
from ..results import VERDICTS, Record, Report
from .figures import figures_for, png
from .files import to_json
from .leak_figures import contrast
from .loss_figure import with_loss
from .markdown import markdown
from .style import CROSSED, FILLED, OWN, VERDICT_COLOURS
from .summary import summarize
from .text import headline, printable
from .wording import LETTERS

_TEMPLATES = Environment(loader=PackageLoader("probes.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()
_TEMPLATES.filters["printable"] = printable
_TEMPLATES.globals |= {"verdicts": VERDICTS, "colours": VERDICT_COLOURS, "letters": LETTERS}


@cache
def _plotly() -> bytes:
    from plotly.offline import get_plotlyjs

    return gzip.compress(get_plotlyjs().encode(), 6, mtime=0)


def _explorer(record: Record) -> bytes | None:
    """The evidence for the interactive views, compressed. Maps that modes share are stored once."""
    if "results" not in record:
        return None
    report = Report.from_dict(record)
    stored = {}

    def shared(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if {"data", "shape", "step"} <= set(value):
            key = hashlib.sha256(value["data"].encode()).hexdigest()[:16]
            stored[key] = value["data"]
            return {**value, "data": key}
        return {name: shared(item) for name, item in value.items()}

    results = [
        {
            "name": r.name,
            "verdict": r.verdict,
            "headline": headline(r),
            "measures": r.measures,
            **shared(r.evidence),
        }
        for r in report
        if "influence" in r.evidence
    ]
    data = {
        "results": results,
        "maps": stored,
        "first": [result.name for result in contrast(report)],
        "code": {"levels": maps.LEVELS, "crossed": maps.CROSSED, "perDecade": maps.PER_DECADE},
        "colours": {"own": OWN, "crossed": CROSSED, "filled": FILLED},
    }
    return gzip.compress(to_json(data).encode(), 6, mtime=0) if results else None


def _loss(record: Record, images: dict[str, bytes]) -> dict[str, Any] | None:
    shown = with_loss(Report.from_dict(record)) if "loss.png" in images else None
    return None if shown is None else shown.evidence["loss"] | {"image": images["loss.png"]}


def _environment_tables(environment: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A table for each group, such as the versions, and one for all that stands alone."""
    groups = {key.capitalize(): value for key, value in environment.items() if isinstance(value, dict) and value}
    alone = {key: value for key, value in environment.items() if not isinstance(value, dict)}
    return {**groups, "This run": alone}


def page(record: Record, images: dict[str, bytes]) -> str:
    explorer = _explorer(record)
    return _TEMPLATES.get_template("page.html").render(
        summary=summarize(record),
        images={} if explorer else {name: image for name, image in images.items() if name != "loss.png"},
        loss=_loss(record, images),
        samples=record.get("samples"),
        explorer=explorer,
        plotly=_plotly() if explorer else None,
        markdown=markdown(record),
        environment=_environment_tables(record["environment"]),
        census=record.get("kind") == "census",
    )


def notebook_view(record: Record) -> str:
    """The summary and the lead figures, with no script, so that it stays small and shows on GitHub."""
    figures = figures_for(record)
    images = {name: png(figure, 70) for name, figure in figures.items() if name not in ("attention", "tokens")}
    template = _TEMPLATES.get_template("notebook.html")
    census = record.get("kind") == "census"
    return template.render(summary=summarize(record), images=images, samples=record.get("samples"), census=census)
