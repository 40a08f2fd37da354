"""Which figures a record gets."""

from io import BytesIO

from matplotlib.figure import Figure

from ..results import Record, Report
from .leak_figures import attention_figure, contrast, lead_figure, tokens_figure
from .loss_figure import loss_figure, result_with_loss
from .reach_figure import reach_figure
from .study_figures import census_figure, lengths_figure, losses_figure, rows_figure
from .style import styled
from .watch_figure import watch_figure, watched_result


def figures_for(record: Record) -> dict[str, Figure]:
    if record["kind"] == "data" and "evidence" not in record:  # As --json prints it.
        return {}
    if record["kind"] == "data":
        return {"lengths": lengths_figure(record), "rows": rows_figure(record)}
    if record["kind"] == "ab":
        return {"losses": losses_figure(record)}
    if record["kind"] == "census":
        return {"census": census_figure(record)}
    report = Report.from_dict(record)
    figures = {}
    contrasted = contrast(report)
    if contrasted:
        worst = contrasted[0]
        figures["leak"] = lead_figure(report)
        if any("side_reach" in result.evidence for result in contrasted):
            figures["reach"] = reach_figure(report)
        if "attention" in worst.evidence:
            figures["attention"] = attention_figure(worst)
        if "attributions" in worst.evidence:
            figures["tokens"] = tokens_figure(worst)
    loss_result = result_with_loss(report)
    if loss_result is not None:
        figures["loss"] = loss_figure(loss_result)
    return figures | watch_figures(record)


def watch_figures(record: Record) -> dict[str, Figure]:
    watched = watched_result(Report.from_dict(record))
    return {} if watched is None else {"watch": watch_figure(watched)}


def png(figure: Figure, dpi: int = 130) -> bytes:
    buffer = BytesIO()
    with styled():
        figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
