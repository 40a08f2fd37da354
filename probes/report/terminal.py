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
from .wording import LETTERS

STYLES = {"isolated": "bold blue", "leaks": "bold dark_orange", "differs": "bold magenta", "error": "bold"}
#: A census with more columns than this is shown in letters.
_WIDE = 8


def show(record: Record, folder: Path | None = None) -> None:
    console = Console(highlight=False)
    summary = summarize(record)
    if not console.is_terminal:
        console.width = 120
    console.print(Text(f"\n{summary.title}", "bold"))
    console.print(Text(summary.setting, "dim"))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    brief = record.get("kind") == "census" and len(summary.columns) > _WIDE
    lettered = [i for i, column in enumerate(summary.columns) if brief and i and column not in ("Remedy", "Where")]
    for index, column in enumerate(summary.columns):
        title = str(index) if index in lettered else column
        table.add_column(Text(title), no_wrap=not index or column == "Remedy", overflow="fold")
    for row in summary.rows:
        cells = [LETTERS[cell] if i in lettered else cell for i, cell in enumerate(row)]
        table.add_row(*(Text(cell, STYLES.get(whole, "")) for cell, whole in zip(cells, row, strict=True)))
    console.print(table)
    if brief:
        console.print(Text(", ".join(f"{index} {summary.columns[index].lower()}" for index in lettered)))
        console.print(Text(", ".join(f"{letter} {verdict}" for verdict, letter in LETTERS.items())))
    for name, lines in summary.details:
        console.print(Text(name, "bold underline"))
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for label, text in lines:
            grid.add_row(Text(label, STYLES.get(label.lower(), "dim")), Text(text))
        console.print(grid)
        console.print()
    samples = record.get("samples")
    if samples:
        answers = Table(
            *(Column(Text(printable(name))) for name in samples[0]),
            box=box.SIMPLE_HEAD,
            pad_edge=False,
            leading=1,
        )
        for sample in samples[:2]:
            answers.add_row(*(Text(printable(text[-120:]), overflow="fold") for text in sample.values()))
        console.print(answers)
    for note in summary.notes:
        console.print(Text(note))
    if summary.code:
        console.print(Text("\nA collator that packs in the advised way:", "bold"))
        console.print(Text(f"{summary.code}\n"), soft_wrap=True)
    if folder is not None:
        shown = os.path.relpath(folder) if folder.absolute().is_relative_to(Path.cwd()) else folder
        console.print(Text(printable(f"Report: {Path(shown, 'report.html')}"), "dim"), soft_wrap=True)
    console.print()
    for line in filter(None, (summary.finding, summary.conclusion)):
        console.print(Text(line, "bold"), soft_wrap=True)
    if summary.how:
        console.print(Text(summary.how), soft_wrap=True)
