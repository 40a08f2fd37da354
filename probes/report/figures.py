"""Which figures a record gets."""

from io import BytesIO
from typing import Any

from matplotlib.figure import Figure

from ..results import Report
from .leak_figures import attention_figure, contrast, lead_figure, tokens_figure
from .style import styled


def figures_for(record: dict[str, Any]) -> dict[str, Figure]:
    report, figures = Report.from_dict(record), {}
    for result in contrast(report)[:1]:
        figures["leak"] = lead_figure(report)
        if "attention" in result.evidence:
            figures["attention"] = attention_figure(result)
        if "attributions" in result.evidence:
            figures["tokens"] = tokens_figure(result)
    return figures


def png(figure: Figure, dpi: int = 130) -> bytes:
    buffer = BytesIO()
    with styled():
        figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
