"""A guard's verdict so far, and what it does about it: keep the record, and stop the run, warn or tell."""

import time
import warnings
from dataclasses import replace

from ..checks.decide import worst_first
from ..report.quoting import without_text
from ..results import Report, Result
from ..runtime.distributed.lockstep import from_every_rank
from .guard_record import GuardRecord, print_result
from .provenance.doubts import has_doubt_about_data
from .watch.run_watch import RunWatch


class PackingError(RuntimeError):
    """The guard stopped the run. `report` says why."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class GuardVerdict:
    """The report of the first check, with any worse result that came later. Every rank must make the same calls."""

    def __init__(self, first: Report, record: GuardRecord, *, warn: bool, strict: bool) -> None:
        self.latest = first
        self.record = record
        self.watch: RunWatch | None = None
        self._warn = warn
        self._strict = strict

    @property
    def report(self) -> Report:
        """The verdict so far, with all that has been watched."""
        if self.watch is None:
            return self.latest
        results = [self.watch.described(result) if result.name == "train" else result for result in self.latest]
        return replace(self.latest, results=results)

    def announce_first(self) -> None:
        self._announce(self.latest, "Stopped before the first update.")

    def take_in(self, results: list[Result], step: int) -> bool:
        """Announce the results of a later probe that are worse than what is known. Return whether there were any."""
        news = {result.name: result for result in results if self._is_news(result)}
        if news:
            self.latest = replace(self.latest, results=[news.get(result.name, result) for result in self.latest])
            ending = f"Stopped before the update of step {step:,}."
            self._announce(replace(self.latest, results=list(news.values())), ending)
        return bool(news)

    def keep_record_current(self, *, whole: bool = False) -> None:
        if self.watch is not None:
            start = time.perf_counter()
            self.record.write(self.report, whole=whole)
            self.watch.charge(time.perf_counter() - start)

    def _is_news(self, result: Result) -> bool:
        earlier = self.latest[result.name]
        is_new_doubt = has_doubt_about_data(result) and earlier.status != 1 and not has_doubt_about_data(earlier)
        return is_new_doubt or worst_first(result) < worst_first(earlier)

    def _announce(self, news: Report, ending: str) -> None:
        """Write the record, and then stop the run, warn, or say what was found."""
        report = self.report
        self.record.write_verdict(report)
        from_every_rank(None)  # A launcher kills every rank when one exits, so wait for the record.
        shown = repr(without_text(news))  # A tracker may upload what is printed.
        if self._stops(news):
            raise PackingError(f"{ending} The record is in {self.record.folder}.\n\n{shown}", report)
        if news.status:
            warnings.warn(f"Packed examples are not shown to be isolated.\n\n{shown}", stacklevel=2)
        if self.record.writes:  # Training scripts often silence Python's warnings.
            for result in news:
                print_result(result)

    def _stops(self, report: Report) -> bool:
        if self._warn or not report.status:
            return False
        return report.status == 1 or self._strict or any(map(has_doubt_about_data, report))
