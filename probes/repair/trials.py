"""Trying a remedy on a model, with batches of our own. The model is left as it was."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from torch import nn

from ..checks.decide import decide, verdict_shown
from ..checks.locate import locate
from ..checks.loop import run_probes, run_solo_alone
from ..checks.options import Options
from ..checks.probe import ProbeState
from ..codes import CODES
from ..errors import RepairError, quote
from ..results import Verdict
from ..runtime.call import Call
from ..runtime.distributed.lockstep import together
from ..runtime.distributed.sharding import is_sharded
from ..runtime.model_state import ModelState
from ..runtime.runner import fresh
from ..runtime.skip_logits import LogitsNeeded
from .module_shapes import ODD_SHAPE
from .remedy import Remedy, Site, remove_from
from .trial_batches import ONE_ROW, PADDED_ROWS, long_row, long_trees, one_example_rows, short_tree, token_batch
from .trusted_batches import BatchStyle


@dataclass(frozen=True)
class TrialResult:
    verdict: Verdict
    reason: str = ""
    #: The modules at fault, as far as they were sought.
    modules: list[nn.Module] = field(default_factory=list)


def _with_mode(state: ModelState, *, training: bool) -> ModelState:
    """Return `state` in training or evaluation mode. `model.train()` may do more than switch, so it is not called."""
    switches = []
    for live, saved in state.switches:
        if "training" in saved:
            saved = saved | {"training": training}
        switches.append((live, saved))
    return replace(state, switches=switches, grad=True)


def _trainable(call: Call) -> frozenset[str]:
    """Return the parameters whose gradients are probed: of a frozen model, all of them.

    It is repaired in order to be trained, and a leak behind a weight of 0 shows only in that weight's gradient.
    """
    if call.trainable or is_sharded(call.model):
        return call.trainable
    parameters = call.model.named_parameters()
    return frozenset(name for name, weight in parameters if type(weight) is nn.Parameter and weight.is_floating_point())


def _refusers(call: Call, site: Site) -> list[nn.Module]:
    """Return the modules of the class that raises on the batch. The first to raise keeps the others from running."""
    try:
        with together("a plain call"):
            call.invoke(fresh(call.batch))
    except Exception as error:  # A model may refuse with any exception.
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        called = [owner for owner in owners if isinstance(owner, nn.Module) and owner in site.shapes]
        if called and set(called[-1].modules()).isdisjoint(site.entries):
            return [module for module in site.shapes if type(module) is type(called[-1])]
    return []


def _modules_at_fault(call: Call, state: ProbeState) -> list[nn.Module]:
    if any(evidence.violations for evidence in state.evidence):
        # The model may raise anything under the hooks that trace it, and a heavier remedy needs to know no module.
        with suppress(Exception, LogitsNeeded):
            return locate(state).modules
    named = state.measures.get("modules", [])  # The parameter probe names its own.
    return [module for module, name in call.names.items() if name in named]


def _verdict(state: ProbeState, *, solo_only: bool) -> Verdict:
    if solo_only:  # `decide` would miss the other probes.
        return verdict_shown(state.evidence) or "isolated"
    return decide(state.evidence)


def _first_fault(state: ProbeState) -> str:
    """Return the message of the first finding that shows a fault, or an empty string."""
    for evidence in state.evidence:
        for finding in evidence.findings:
            if CODES[finding.code].shows != "clean":
                return finding.message
    return ""


class RemedyTrials:
    """Tries remedies on the model of `call`, in its state. Its batch is not used."""

    def __init__(self, call: Call) -> None:
        self.call = replace(call, forward=None, state=replace(call.state, grad=True), trainable=_trainable(call))

    @cached_property
    def site(self) -> Site:
        rows, width = ODD_SHAPE
        call = self.call.with_batch(*token_batch(self.call.model, [[width]] * rows, packed=False))

        def plain_pass() -> Site:
            remove_from(call.model)
            return Site.of(call)

        try:
            return replace(call, state=_with_mode(call.state, training=False)).run_preserving_state(plain_pass)
        except Exception as error:
            raise RepairError(f"isolate could not run the model on token ids alone. {quote(error)}") from error

    @property
    def backbone_makes_the_loss(self) -> bool:
        names = inspect.signature(self.site.backbone.forward).parameters
        return any(name in names for name in ("labels", "label", "targets", "target"))

    def tried(self, remedy: Remedy, *, locating: bool = False) -> TrialResult:
        """Run the trials with `remedy` up to the first that fails. With `locating`, find the modules at fault."""
        if remedy.pads and any(map(self.site.minds_padding, remedy.per_example)):
            return TrialResult("differs", "Padding would change what a module computes.")
        for call, run in self._trials(remedy):
            result = self._probed(call, run, remedy, locating)
            if result.verdict != "isolated":
                break
        return result

    def is_right_untouched(self, style: BatchStyle, remedy: Remedy) -> bool:
        """Return whether rows of one example in this style need no repair. `remedy` must still trust every style."""
        rows = self.call.with_batch(*one_example_rows(self.call.model, style, remedy.marks))
        modes = [False]
        if remedy.per_example and style == BatchStyle("flat", "own", "before"):
            modes.append(True)  # A scan's fused kernel runs only in training, and may let the padding in.
        for training in modes:
            call = replace(rows, state=_with_mode(rows.state, training=training))
            if self._probed(call, run_solo_alone, remedy, locating=False).verdict != "isolated":
                return False
        return True

    def _trials(self, remedy: Remedy) -> Iterator[tuple[Call, Callable[[Call], ProbeState]]]:
        """Yield each call that a remedy must pass, with its probes."""
        # Models take other paths in training and in evaluation, and for one row and for several.
        call = self.call
        evaluating = _with_mode(self.call.state, training=False)
        training = call.state if call.model.training else _with_mode(call.state, training=True)
        every_probe = partial(run_probes, options=Options(), stop_early=True)
        if remedy.marks.for_trees:
            call = replace(call, causal=True)
            # In a transformers model, the modules that leak however faintly are known from the flat trials.
            on_the_short = every_probe if call.core is None else run_solo_alone
            yield replace(call.with_batch(*short_tree(call.model)), state=training), on_the_short
            yield replace(call.with_batch(*long_trees(call.model)), state=evaluating), run_solo_alone
            return
        yield replace(call.with_batch(*token_batch(call.model, ONE_ROW)), state=training), every_probe
        yield replace(call.with_batch(*token_batch(call.model, PADDED_ROWS)), state=evaluating), every_probe
        if not remedy.is_unpacking:
            yield replace(call.with_batch(*long_row(call.model)), state=evaluating), run_solo_alone

    def _probed(self, call: Call, run: Callable[[Call], ProbeState], remedy: Remedy, locating: bool) -> TrialResult:
        """Apply `remedy`, probe `call` with `run`, and take the remedy off again."""
        site = self.site

        def work() -> TrialResult:
            site.apply(remedy)
            state = run(call)
            verdict = _verdict(state, solo_only=run is run_solo_alone)
            reason = _first_fault(state)
            if not locating:
                return TrialResult(verdict, reason)
            if verdict == "unsupported":
                return TrialResult(verdict, reason, _refusers(call, site))
            return TrialResult(verdict, reason, _modules_at_fault(call, state))

        return call.run_preserving_state(work)
