"""What the loss probe has found."""

from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from torch import Tensor

from ..codes import finding
from ..evidence import Evidence, numbered
from ..measures import Coverage, Measures
from ..results import Finding
from .figure_data import picture
from .token_grads import Key, LossRun
from .unpacked import Reference, Unpacked

REFERENCES = {
    "padded": "in a padded batch",
    "padded in parts": "in padded batches",
    "stock": "under the library's own trainer",
    "alone": "one at a time",
}


@dataclass
class LossResult:
    """What the probe has found so far, and what the rest of the diagnosis goes on from."""

    #: The step as it is. None if it could not be run.
    run: LossRun | None = None
    unpacked: Unpacked | None = None
    reference: Reference | None = None
    findings: list[Finding] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    measures: Measures = field(default_factory=Measures)
    #: The tokens that the errors are about.
    marked: dict[Key, Tensor] = field(default_factory=dict)
    _told: dict[str, tuple[str, dict[Key, Tensor]]] = field(default_factory=dict)

    @property
    def evidence(self) -> Evidence:
        return Evidence.from_findings("loss", self.findings, measures=self.measures, coverage=self.coverage)

    @property
    def codes(self) -> set[str]:
        return {each.code for each in self.findings}

    @property
    def has_error(self) -> bool:
        return any(each.severity == "error" for each in self.findings)

    @property
    def shown(self) -> Reference | None:
        """The unpacked side of the figure and of the gap."""
        if self.unpacked is None or self.reference is None:
            return None
        return self.unpacked.to_show(self.reference, faulty=self.has_error)

    def tell(self, code: str, tokens: dict[Key, Tensor], message: str, **more: Any) -> None:
        """Add these tokens, less those already told of, to the finding with this code.

        `message` may use {examples} and {count}.
        """
        assert self.run is not None
        new = {key: each & ~self.marked[key] if key in self.marked else each for key, each in tokens.items()}
        new = {key: each for key, each in new.items() if each.any()}
        if not new:
            return
        message, told = self._told.setdefault(code, (message, {}))
        for marks in (told, self.marked):
            marks |= {key: each | marks.get(key, False) for key, each in new.items()}
        role = next(iter(told)).role
        visits = [visit for visit in self.run.visits if visit.role == role]
        order = [key for visit in visits for key in visit.keys]
        examples = [number for number, key in enumerate(order) if key in told]
        message = message.format(examples=numbered(examples), count=sum(int(told[order[e]].sum()) for e in examples))
        if not visits[0].grad:
            message += " This is in what it takes from a call made without gradients."
        earlier = [replace(each, message=message) for each in self.findings if each.code == code]
        self.findings = [each for each in self.findings if each.code != code]
        self.findings += earlier or [finding(code, message, **more)]

    def picture(self, *, quotes: bool) -> dict[str, Any] | None:
        if self.run is None:
            return None
        reference = self.shown
        scale = 1.0
        if reference is not None and reference.kind in ("alone", "padded in parts") and reference.comparison.ratios:
            scale = abs(median(reference.comparison.ratios.values()))
        temperature = 1.0 if self.unpacked is None else self.unpacked.objective.temperature
        found = picture(
            self.run, None if reference is None else reference.run, scale, self.marked, temperature, quotes=quotes
        )
        return found and found | {"unpacked": reference and REFERENCES[reference.kind]}
