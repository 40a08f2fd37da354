"""Where long work stands: its stage, the time left, and what it has found so far. It imports nothing heavy.

Work describes itself with an `Agenda`, and agendas nest. Unless a command or the guard is `listening`, they do nothing.

    with Agenda({"reading": 1, "probing": 3}) as agenda:
        agenda.begin("reading")
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .codes import finding
from .results import Record, Report, Result

#: Builds the record of what is known, or returns None if that is nothing yet.
SoFar = Callable[[], Record | None]
#: `advance` tells the listener at most this often, in seconds.
_PAUSE = 0.5


class Listener(Protocol):
    def show(self, stages: Sequence[str], seconds_left: float | None) -> None:
        """Take the stage of each agenda under way, the outermost first."""

    def keep(self, so_far: SoFar) -> None:
        """Take what to report if the work is interrupted."""


@dataclass
class _Work:
    listener: Listener
    agendas: list["Agenda"] = field(default_factory=list)
    last_shown: float = 0.0

    def show(self) -> None:
        seconds_left = None
        for agenda in reversed(self.agendas):
            seconds_left = agenda.seconds_left(seconds_left)
        self.last_shown = time.monotonic()
        self.listener.show([agenda.stage for agenda in self.agendas if agenda.stage], seconds_left)


_WORK: ContextVar[_Work | None] = ContextVar("work", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell the listener of this thread's agendas, for the block."""
    token = _WORK.set(_Work(listener))
    try:
        yield
    finally:
        _WORK.reset(token)


def current_listener() -> Listener | None:
    work = _WORK.get()
    return None if work is None else work.listener


def show_stages(stages: Sequence[str], seconds_left: float | None) -> None:
    """Tell the listener of stages that have no agenda in this process."""
    listener = current_listener()
    if listener is not None:
        listener.show(stages, seconds_left)


class Agenda:
    """Stages in their order, each with its expected share of the time.

    The stages that are done give the pace. One whose time says nothing of the others' has a share of 0.
    """

    def __init__(self, shares: Mapping[str, float]) -> None:
        self.stage = ""
        #: By name, the results that have been `found` under this agenda.
        self.results: dict[str, Result] = {}
        self.so_far: SoFar | None = None
        self._waiting = dict(shares)
        self._share = 0.0
        self._share_done = 0.0
        self._seconds_done = 0.0
        #: How much of the present stage is done, if it says so.
        self._fraction = 0.0
        self._stage_start = time.monotonic()
        self._work = _WORK.get()

    def __enter__(self) -> "Agenda":
        if self._work is not None:
            self._work.agendas.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        if self._work is not None:
            self._work.agendas.remove(self)

    def begin(self, stage: str, share: float = 0.0) -> None:
        """Begin a stage, and drop those that were listed before it. One that was not listed needs its `share`."""
        while stage in self._waiting:
            share = self._waiting.pop(next(iter(self._waiting)))
        if self._share:
            self._share_done += self._share
            self._seconds_done += time.monotonic() - self._stage_start
        self._share = share
        self._fraction = 0.0
        self._stage_start = time.monotonic()
        self.stage = stage
        if self._work is not None:
            self._work.show()

    def advance(self, fraction: float) -> None:
        """Say how much of the present stage is done."""
        is_first = not self._fraction
        self._fraction = min(fraction, 1.0)
        if self._work is not None and (is_first or time.monotonic() - self._work.last_shown > _PAUSE):
            self._work.show()

    def keep(self, so_far: SoFar) -> None:
        """Say what to report if the work is interrupted. Only the outermost agenda that says so is heard."""
        self.so_far = so_far
        if self._work is not None and self is next(agenda for agenda in self._work.agendas if agenda.so_far):
            self._work.listener.keep(so_far)

    def keep_results(self, kind: str, environment: Callable[[], dict[str, Any]], names: Sequence[str]) -> None:
        """If the work is interrupted, report the results that are `found`. The other names get `inconclusive`."""

        def so_far() -> Record | None:
            if not self.results.keys() & set(names):
                return None
            results = [self.results.get(name, _not_reached(name)) for name in names]
            return Report(environment() | {"interrupted": True}, results, kind).to_dict()

        self.keep(so_far)

    def seconds_left(self, of_inner_agenda: float | None) -> float | None:
        """Estimate the time that is left, given what the agenda inside the present stage expects."""
        if not self._share:
            return None if self._waiting else of_inner_agenda
        spent = time.monotonic() - self._stage_start
        estimates = [] if of_inner_agenda is None else [of_inner_agenda]
        if self._fraction:
            estimates.append(spent / self._fraction - spent)
        elif self._share_done:
            estimates.append(max(self._seconds_done / self._share_done * self._share - spent, 0.0))
        if not estimates:
            return None
        in_stage = max(estimates)
        pace = (self._seconds_done + spent + in_stage) / (self._share_done + self._share)
        return in_stage + pace * sum(self._waiting.values())


def found(result: Result, *, is_explained: bool = True) -> None:
    """Hand a result to the nearest agenda that keeps what is found. It replaces any earlier one of its name."""
    work = _WORK.get()
    agendas = [] if work is None else work.agendas
    agenda = next((agenda for agenda in reversed(agendas) if agenda.so_far), None)
    if agenda is None or agenda.so_far is None:
        return
    if not is_explained:
        unexplained = finding("interrupted", "The check was interrupted before it had found the cause.")
        result = replace(result, findings=[*result.findings, unexplained], measures=result.measures.copy(), evidence={})
    agenda.results[result.name] = result
    agenda.keep(agenda.so_far)


def _not_reached(name: str) -> Result:
    return Result(name, "inconclusive", [finding("interrupted", "The check was interrupted before this was judged.")])
