"""What the guard saw and did at each step, in a size that does not grow with the run."""

from typing import Any, Literal

#: The most points of the curve, and about the most events that are kept.
_MOST_POINTS = 512
_MOST_EVENTS = 256
EventKind = Literal["check", "spot check", "probe", "doubt"]


class Timeline:
    def __init__(self, step: int = 0) -> None:
        #: The step that the run is at.
        self.step = step
        #: What could not be watched, by part.
        self.gaps: dict[str, str] = {}
        self.steps = 0
        self.batches = 0
        self.audited = 0
        #: Each point stands for `stride` steps: [its first step, its steps, their examples, their audited batches].
        self._points: list[list[int]] = []
        self._stride = 1
        self._events: list[dict[str, Any]] = []

    def add_step(self, step: int, batches: int, audited: int, examples: int) -> None:
        if step != self.step or not self.steps:  # A step may come in parts.
            self.steps += 1
        self.step = step
        self.batches += batches
        self.audited += audited
        if not self._points or self._points[-1][1] >= self._stride:
            if len(self._points) == _MOST_POINTS:
                self._halve()
            self._points.append([step, 0, 0, 0])
        point = self._points[-1]
        point[1] += 1
        point[2] += examples
        point[3] += audited

    def _halve(self) -> None:
        pairs = zip(self._points[::2], self._points[1::2], strict=True)
        self._points = [
            [first[0], *(a + b for a, b in zip(first[1:], second[1:], strict=True))] for first, second in pairs
        ]
        self._stride *= 2

    def add_event(self, step: int, kind: EventKind, verdict: str, reason: str = "") -> None:
        self._events.append({"step": step, "kind": kind, "verdict": verdict, "reason": reason})
        if len(self._events) > _MOST_EVENTS:  # Keep one of those that would be drawn in one place.
            span = step - self._events[0]["step"] + 1
            by_place: dict[tuple[int, str, str], dict[str, Any]] = {}
            for event in self._events:
                place = event["step"] * (_MOST_EVENTS // 4) // span
                by_place.setdefault((place, event["kind"], event["verdict"]), event)
            self._events = list(by_place.values())

    def figure_data(self) -> dict[str, Any]:
        columns = ("step", "steps", "examples", "audited")
        curve = {name: [point[number] for point in self._points] for number, name in enumerate(columns)}
        return {**curve, "events": list(self._events)}
