"""A record as a table and a few sentences. The terminal, the page and the Markdown all show this."""

from ..results import Record
from .data_summaries import ab_summary, data_summary
from .reading_notes import read_notes
from .text import printable
from .verdict_summaries import census_summary, results_summary
from .wording import Summary

_BY_KIND = {"census": census_summary, "data": data_summary, "ab": ab_summary}


def summarize(record: Record) -> Summary:
    summary = _BY_KIND.get(record.get("kind", "leak"), results_summary)(record)
    summary.title, summary.setting, summary.conclusion = map(
        printable, (summary.title, summary.setting, summary.conclusion)
    )
    summary.rows = [[printable(cell) for cell in row] for row in summary.rows]
    summary.coverage = [[printable(cell) for cell in row] for row in summary.coverage]
    summary.calls = [[printable(cell) for cell in row] for row in summary.calls]
    summary.notes = [printable(note) for note in summary.notes] + read_notes(record["environment"].get("read", []))
    return summary
