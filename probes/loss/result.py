"""What the loss probe has found, and the questions that the rest of the diagnosis asks of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import torch

from ..codes import finding
from ..evidence import Evidence, numbered
from ..measures import Coverage, Measures
from ..results import Finding, Severity
from ..runtime.call import Call
from ..runtime.labels import end_tokens
from .figure_data import TreeWeights, loss_figure_data
from .reference import LossReference, UnpackedRuns
from .token_grads import ExampleKey, LossRun, TokenMasks, last_token_mask


@dataclass
class LossResult:
    """The findings on one loss, with the runs that they came from."""

    #: The step as it is. None if it could not be run.
    run: LossRun | None = None
    #: None where the loss cannot be run again.
    unpacked: UnpackedRuns | None = None
    tree_weights: TreeWeights = field(default_factory=dict)
    #: What the packed run was compared with, if anything.
    reference: LossReference | None = None
    findings: list[Finding] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    measures: Measures = field(default_factory=Measures)
    #: The tokens that the findings are about.
    marked: TokenMasks = field(default_factory=dict)
    #: By code, the template of the finding's message, and its tokens so far.
    _reported: dict[str, tuple[str, TokenMasks]] = field(default_factory=dict)

    @property
    def evidence(self) -> Evidence:
        return Evidence.from_findings("loss", self.findings, measures=self.measures, coverage=self.coverage)

    @property
    def codes(self) -> set[str]:
        return {finding.code for finding in self.findings}

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def shown_reference(self) -> LossReference | None:
        """The unpacked side of the figure and of the gap."""
        if self.unpacked is None or self.reference is None:
            return None
        if self.has_error and self.reference.run.is_packed:  # A pair by itself may have the fault too.
            return self.unpacked.stock or self.reference
        return self.reference

    def report(
        self, code: str, tokens: TokenMasks, template: str, *, fix: str | None = None, severity: Severity | None = None
    ) -> None:
        """Add these tokens, less those that already have a finding, to the one finding with this code.

        `template` may use {examples} and {count}. The first template, fix and severity given for a code stay.
        """
        new_tokens = {}
        for key, mask in tokens.items():
            if key in self.marked:
                mask = mask & ~self.marked[key]
            if mask.any():
                new_tokens[key] = mask
        if not new_tokens:
            return
        template, reported = self._reported.setdefault(code, (template, {}))
        for key, mask in new_tokens.items():
            reported[key] = mask | reported.get(key, False)
            self.marked[key] = mask | self.marked.get(key, False)

        message = self._fill_in(template, reported)
        updated = [replace(earlier, message=message) for earlier in self.findings if earlier.code == code]
        self.findings = [other for other in self.findings if other.code != code]
        self.findings += updated or [finding(code, message, fix=fix, severity=severity)]

    def _fill_in(self, template: str, tokens: TokenMasks) -> str:
        """Return the message for these tokens, with the examples numbered as the first model among them sees them."""
        assert self.run is not None
        role = next(iter(tokens)).role
        forwards = [forward for forward in self.run.forwards if forward.role == role]
        order = [key for forward in forwards for key in forward.keys]
        numbers = [number for number, key in enumerate(order) if key in tokens]
        count = sum(int(tokens[order[number]].sum()) for number in numbers)
        message = template.format(examples=numbered(numbers), count=count)
        if not forwards[0].grad_enabled:
            message += " This is in what it takes from a call made without gradients."
        return message

    def report_crossing(self, keys: Iterable[ExampleKey]) -> None:
        """Report that these examples' last tokens are trained on the next example."""
        message = "The loss trains the last token of {examples} to predict the example that follows."
        fix = "Mask every target that lies in another example (label -100), in each term of the loss."
        self.report("loss-crosses-boundary", {key: last_token_mask(key) for key in keys}, message, fix=fix)

    def report_wrong_offsets(self, tokens: TokenMasks) -> None:
        """Report that these tokens are summed with another example."""
        message = "The loss sums at the wrong offsets: {count} token(s) of {examples} get another example's weight."
        fix = "Take each example's sum between its own boundaries, after the labels are shifted."
        self.report("loss-wrong-offsets", tokens, message, fix=fix)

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
        keys = [key for forward in forwards for key in forward.keys_with_successor]
        return any(self.run.grads[key].trained.any() for key in keys if key in self.run.grads)

    def confirms(self, audited: Finding) -> bool:
        """Return whether the loss does what this finding of the label audit predicts. Other findings always stand."""
        run = self.run
        if run is None:
            return True
        if audited.code == "labels-cross-boundary":
            if "loss-crosses-boundary" in self.codes:
                return True
            return self.reference is None and _trains_a_last_token(run)
        if audited.code == "labels-on-padding":
            # A decoder's padding shows only in its labels, so labelled padding passes for part of the target.
            return _trains_towards_padding(run) or any(forward.call.has_source for forward in run.forwards)
        if audited.code == "eos-labels-lost":
            return not _trains_towards_eos(run)
        return True

    def figure_data(self, *, quote_tokens: bool) -> dict[str, Any] | None:
        """Return the record's data for the figure of each token's weight."""
        if self.run is None:
            return None
        reference = None if self.run.has_a_tree else self.shown_reference  # A shared token's bar is a sum.
        unpacked_run = None
        scale = 1.0
        if reference is not None:
            unpacked_run = reference.run
            if reference.kind in ("alone", "padded in parts") and reference.comparison.ratios:
                scale = abs(median(reference.comparison.ratios.values()))
        temperature = 1.0 if self.unpacked is None else self.unpacked.objective.temperature
        data = loss_figure_data(
            self.run, unpacked_run, scale, self.marked, temperature, self.tree_weights, quote=quote_tokens
        )
        if data is not None:
            data["unpacked"] = None if reference is None else reference.description
        return data


def _trains_a_last_token(run: LossRun) -> bool:
    """Return whether the last token of an example that another follows gets a gradient."""
    keys = [key for forward in run.forwards for key in forward.keys_with_successor]
    return any(run.grads[key].trained[-1] for key in keys if key in run.grads)


def _trains_towards_padding(run: LossRun) -> bool:
    return any((forward.trained & forward.padding.roll(-1)).any() for forward in run.forwards)


def _trains_towards_eos(run: LossRun) -> bool:
    for forward in run.forwards:
        eos_ids = torch.tensor(sorted(end_tokens(forward.call)), dtype=forward.ids.dtype)
        is_eos = torch.isin(forward.ids.flatten(), eos_ids) & ~forward.padding
        if forward.hidden_grad is not None and (forward.trained & is_eos.roll(-1)).any():
            return True
    return False


def never_learns_to_stop() -> Finding:
    """Return the warning for a gradient in which no example's EOS is a target. Its labels may mean that."""
    message = "No example is trained on its last token, so the model does not learn to stop."
    fix = "If that is EOS and also the pad token, mask padding by its position in the row, not by its id."
    return finding("eos-labels-lost", message, severity="warning", fix=fix)
