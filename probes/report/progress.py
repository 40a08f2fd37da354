"""Verdicts on standard error as they become known: under a bar in a terminal, and as plain lines elsewhere."""

from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from .terminal import STYLES
from .text import printable


class VerdictBar:
    """A progress bar over the modes, used as a context manager. `log` takes the lines where there is no terminal."""

    def __init__(self, names: list[str], log: Callable[[str], None]) -> None:
        self._log = log
        self._width = max(map(len, names))
        description = TextColumn("{task.description}", markup=False)
        columns = [BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description]
        console = Console(stderr=True, highlight=False)
        self._is_live = console.is_terminal and not console.is_dumb_terminal
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2)
        self._task = self._bar.add_task("", total=len(names))

    def __enter__(self) -> "VerdictBar":
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_live:
            self._bar.stop()

    def status(self, message: str) -> None:
        """Say what is being done now."""
        if self._is_live:
            self._bar.update(self._task, description=printable(message), refresh=True)
        else:
            self._log(message)

    def verdict(self, name: str, verdict: str) -> None:
        """Print one mode's verdict, and move the bar on."""
        label = f"{printable(name):<{self._width}}  "
        if self._is_live:
            self._bar.console.print(Text.assemble(label, (verdict, STYLES.get(verdict, ""))))
            self._bar.update(self._task, advance=1, description=f"explaining {printable(name)}", refresh=True)
        else:
            self._log(label + verdict)
