"""What the loss probe has found."""

from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ..codes import finding
from ..evidence import Evidence, numbered
from ..measures import Coverage, Measures
from ..results import Finding
from ..runtime.call import Call
from ..runtime.labels import end_tokens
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

    def report(self, code: str, tokens: dict[Key, Tensor], message: str, **more: Any) -> None:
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
        forwards = [forward for forward in self.run.forwards if forward.role == role]
        order = [key for forward in forwards for key in forward.keys]
        examples = [number for number, key in enumerate(order) if key in told]
        message = message.format(examples=numbered(examples), count=sum(int(told[order[e]].sum()) for e in examples))
        if not forwards[0].grad:
            message += " This is in what it takes from a call made without gradients."
        earlier = [replace(each, message=message) for each in self.findings if each.code == code]
        self.findings = [each for each in self.findings if each.code != code]
        self.findings += earlier or [finding(code, message, **more)]

    def clears_head_of(self, call: Call) -> bool:
        """Return whether all that follows this model's last hidden state was shown to match unpacked training."""
        if self.reference is None or self.reference.wrong:
            return False
        forwards = self.reference.run.forwards
        return any(forward.call.model is call.model and forward.hidden_grad is not None for forward in forwards)

    def pools_hidden_states(self, call: Call) -> bool:
        """Return whether the loss takes each example's result from the hidden states, not from the model's output."""
        if self.run is None:
            return False
        forwards = [forward for forward in self.run.forwards if forward.call.model is call.model]
        if all(forward.hidden_grad is None for forward in forwards):
            return bool(call.batch.get("output_hidden_states"))
        keys = [key for forward in forwards for row in forward.rows for key in row[:-1]]
        return any(self.run.grads[key].trained.any() for key in keys if key in self.run.grads)

    def confirms(self, audited: Finding) -> bool:
        """Return whether the loss does what this finding of the label audit predicts. Other findings always stand."""
        run = self.run
        if run is None:
            return True
        if audited.code == "labels-cross-boundary":
            return "loss-crosses-boundary" in self.codes or _trains_a_last_token(run, self)
        if audited.code == "labels-on-padding":
            # A decoder's padding shows only in its labels, so labelled padding passes for part of the target.
            return _trains_towards_padding(run) or any(forward.call.has_source for forward in run.forwards)
        if audited.code == "eos-labels-lost":
            return not _trains_towards_eos(run)
        return True

    def figure_data(self, *, quote_tokens: bool) -> dict[str, Any] | None:
        if self.run is None:
            return None
        reference = self.shown
        scale = 1.0
        if reference is not None and reference.kind in ("alone", "padded in parts") and reference.comparison.ratios:
            scale = abs(median(reference.comparison.ratios.values()))
        temperature = 1.0 if self.unpacked is None else self.unpacked.objective.temperature
        found = picture(
            self.run, None if reference is None else reference.run, scale, self.marked, temperature, quotes=quote_tokens
        )
        return found and found | {"unpacked": reference and REFERENCES[reference.kind]}


def _trains_a_last_token(run: LossRun, judged: LossResult) -> bool:
    """Where there was no unpacked run to go by."""
    lessons = [run.grads.get(key) for forward in run.forwards for row in forward.rows for key in row[:-1]]
    return judged.reference is None and any(lesson.trained[-1] for lesson in lessons if lesson is not None)


def _trains_towards_padding(run: LossRun) -> bool:
    return any((forward.trained & forward.padding.roll(-1)).any() for forward in run.forwards)


def _trains_towards_eos(run: LossRun) -> bool:
    for forward in run.forwards:
        eos = torch.isin(forward.ids.flatten(), torch.tensor(sorted(end_tokens(forward.call)), dtype=forward.ids.dtype))
        if forward.hidden_grad is not None and (forward.trained & (eos & ~forward.padding).roll(-1)).any():
            return True
    return False
