"""Keeping the guard's record current, and telling the user what it holds."""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..progress import listening
from ..report.files import update_report, write_report
from ..report.progress import Display
from ..report.quoting import without_text
from ..report.text import gaps, printable, reach_sentence, verdict_words
from ..results import Report, Result
from .launch.real_run import note_record

_LOGGED = ("examples", "gradient_share", "gradient_gap", "tokens_lost")
#: Between two writes, the run goes on for at least this many times as long as the last one took.
_PAUSE = 500


class GuardRecord:
    """The record in a folder. Only the first process `writes` it, and never with the examples' text."""

    def __init__(self, folder: Path, *, writes: bool) -> None:
        self.folder = folder
        self.writes = writes
        #: When the data, and the page with its figures, are next worth writing.
        self._next_data = 0.0
        self._next_page = 0.0
        self._drawn: dict[str, bytes] = {}

    @property
    def is_stale(self) -> bool:
        return self.writes and time.perf_counter() >= self._next_data

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Show the stages of a check, on the first process. If it is interrupted, tell and write what it found."""
        if not self.writes:
            yield
            return
        with Display(prefix="probes: ") as display, listening(display):
            try:
                yield
            except KeyboardInterrupt:
                display.stop_bar()
                so_far = display.so_far()
                if so_far is not None:
                    report = without_text(Report.from_dict(so_far))
                    self.write_verdict(report)
                    for result in report:
                        print_result(result)
                raise

    def write_verdict(self, report: Report) -> None:
        """Write all of a report whose verdict is new."""
        self._drawn.clear()
        self.write(report, whole=True)

    def write(self, report: Report, *, whole: bool = False) -> None:
        """Write the record and its summary. The page is drawn again when that is worth the time, or if `whole`."""
        if not self.writes:
            return
        start = time.perf_counter()
        whole |= start >= self._next_page
        record = without_text(report).to_dict()
        try:
            if whole:
                write_report(record, self.folder, drawn=self._drawn)
                note_record(self.folder)
            else:
                update_report(record, self.folder)
        except Exception as error:  # The verdict must reach every rank all the same, and the run go on.
            warnings.warn(f"The packing record was not written. {error}", stacklevel=2)
        end = time.perf_counter()
        if whole:
            self._next_page = end + _PAUSE * (end - start)
        else:
            self._next_data = end + _PAUSE * (end - start)


def logs_of(report: Report) -> dict[str, Any]:
    """Return the figures for the trainer's logs."""
    logs: dict[str, Any] = {f"probes/{result.name}_isolated": float(not result.status) for result in report}
    for result in report:
        for key in _LOGGED:
            if key in result.measures:
                logs[f"probes/{result.name}_{key}"] = result.measures.get(key)
    return logs


def print_result(result: Result) -> None:
    verdict = "error" if result.verdict == "isolated" and result.status else verdict_words(result)
    lines = [" ".join(filter(None, [f"{verdict}.", reach_sentence(result), gaps(result)]))]
    lines += [f"{item.message} [{item.code}]" for item in result.findings if item.severity != "info"]
    for line in lines:
        print(printable(f"probes, {result.name}: {line}"), file=sys.stderr)
