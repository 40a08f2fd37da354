"""A record as a table and a few sentences. The terminal, the page and the Markdown all show this."""

from ..results import Record
from .census_summary import census_summary
from .reading_notes import read_notes
from .study_summaries import ab_summary, data_summary
from .text import printable
from .verdict_summary import verdict_summary
from .wording import Summary

_BY_KIND = {"census": census_summary, "data": data_summary, "ab": ab_summary}


def summarize(record: Record) -> Summary:
    """Return the summary of any kind of record, with the user's text made safe to print."""
    build_summary = _BY_KIND.get(record.get("kind", "leak"), verdict_summary)
    summary = build_summary(record)
    if record["environment"].get("interrupted"):
        summary.conclusion = f"The run was interrupted, so this is only what it had found. {summary.conclusion}"
    summary.title = printable(summary.title)
    summary.setting = printable(summary.setting)
    summary.conclusion = printable(summary.conclusion)
    summary.rows = [[printable(cell) for cell in row] for row in summary.rows]
    summary.calls = [[printable(cell) for cell in row] for row in summary.calls]
    summary.notes = [printable(note) for note in summary.notes]
    summary.notes += read_notes(record["environment"].get("read", []))
    return summary
