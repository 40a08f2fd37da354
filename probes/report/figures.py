"""Which figures a record gets."""

from io import BytesIO

from matplotlib.figure import Figure

from ..results import Record, Report
from .data_figures import census_figure, lengths_figure, losses_figure, rows_figure
from .leak_figures import attention_figure, contrast, lead_figure, tokens_figure
from .loss_figure import loss_figure, with_loss
from .reach_figure import reach_figure
from .style import styled


def figures_for(record: Record) -> dict[str, Figure]:
    if record["kind"] == "data":
        return {"lengths": lengths_figure(record), "rows": rows_figure(record)}
    if record["kind"] == "ab":
        return {"losses": losses_figure(record)}
    if record["kind"] == "census":
        return {"census": census_figure(record)}
    report = Report.from_dict(record)
    figures = {}
    for result in contrast(report)[:1]:
        figures["leak"] = lead_figure(report)
        if any("side_reach" in each.evidence for each in contrast(report)):
            figures["reach"] = reach_figure(report)
        if "attention" in result.evidence:
            figures["attention"] = attention_figure(result)
        if "attributions" in result.evidence:
            figures["tokens"] = tokens_figure(result)
    shown = with_loss(report)
    if shown is not None:
        figures["loss"] = loss_figure(shown)
    return figures


def png(figure: Figure, dpi: int = 130) -> bytes:
    buffer = BytesIO()
    with styled():
        figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
