"""A record in the terminal. Everything is printed as `Text`, so that no user's text is read as markup."""

import os
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..results import Record
from .summary import summarize
from .text import printable
from .wording import LETTERS, Summary

STYLES = {"isolated": "bold blue", "leaks": "bold dark_orange", "differs": "bold magenta", "error": "bold"}
#: A census with more columns than this is shown in letters.
_WIDE = 8


def show(record: Record, folder: Path | None = None) -> None:
    """Print a record, with its conclusion last. `folder` is where its report was written."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120
    summary = summarize(record)
    console.print(Text(f"\n{summary.title}", "bold"))
    console.print(Text(summary.setting, "dim"))
    _print_table(console, summary)
    for name, lines in summary.details:
        _print_details(console, name, lines)
    if record.get("samples"):
        _print_samples(console, record["samples"])
    for note in summary.notes:
        console.print(Text(note))
    if summary.code:
        console.print(Text("\nA collator that packs as advised below:", "bold"))
        console.print(Text(f"{summary.code}\n"), soft_wrap=True)
    if folder is not None:
        if folder.absolute().is_relative_to(Path.cwd()):
            folder = Path(os.path.relpath(folder))
        console.print(Text(printable(f"Report: {folder / 'report.html'}"), "dim"), soft_wrap=True)
    console.print()
    for line in (summary.finding, summary.conclusion):
        if line:
            console.print(Text(line, "bold"), soft_wrap=True)
    if summary.how:
        console.print(Text(summary.how), soft_wrap=True)


def _print_table(console: Console, summary: Summary) -> None:
    lettered = summary.verdict_columns if len(summary.columns) > _WIDE else []
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(summary.columns):
        title = str(index) if index in lettered else column
        table.add_column(Text(title), no_wrap=index in summary.unwrapped_columns, overflow="fold")
    for row in summary.rows:
        cells = []
        for index, cell in enumerate(row):
            text = LETTERS[cell] if index in lettered else cell
            cells.append(Text(text, STYLES.get(cell, "")))
        table.add_row(*cells)
    console.print(table)
    if lettered:
        console.print(Text(", ".join(f"{index} {summary.columns[index].lower()}" for index in lettered)))
        console.print(Text(", ".join(f"{letter} {verdict}" for verdict, letter in LETTERS.items())))


def _print_details(console: Console, name: str, lines: list[tuple[str, str]]) -> None:
    console.print(Text(name, "bold underline"))
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in lines:
        grid.add_row(Text(label, STYLES.get(label.lower(), "dim")), Text(text))
    console.print(grid)
    console.print()


def _print_samples(console: Console, samples: list[dict[str, str]]) -> None:
    """Print the ends of the A/B's first two sample answers."""
    columns = [Column(Text(printable(name))) for name in samples[0]]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, leading=1)
    for sample in samples[:2]:
        cells = [Text(printable(text[-120:]), overflow="fold") for text in sample.values()]
        table.add_row(*cells)
    console.print(table)
