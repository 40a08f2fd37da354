"""The cause of a fault that lies in the model itself, as far as watching its modules shows it."""

import inspect
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

from torch import nn

from ..checks.attention_calls import AttentionCall, WatchAttention
from ..checks.locate import Location
from ..checks.probe import ProbeState
from ..layout.layout import Layout
from ..layout.unpack import alone
from ..runtime.call import Call
from ..runtime.kernels import reference_kernels
from ..runtime.passes import Conditions
from ..runtime.rounding import DIFFERENT
from ..runtime.runner import Runner
from ..runtime.solo_runs import SoloRuns

#: By the name that is imported, the name that is installed.
_KERNEL_PACKAGES = {"causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm", "fla": "flash-linear-attention"}


@dataclass(frozen=True)
class Cause:
    code: str
    why: str
    how: str | None


def unknown(known: str, how: str | None = None) -> Cause:
    return Cause("cause-unknown", f"The cause was not found. {known}", how)


def cause_in_model(state: ProbeState, location: Location) -> Cause:
    """Return the cause of a fault that no batch removes, as far as the passes show it."""
    modules = location.modules
    if not state.leaks:
        return _cause_of_difference(state, kinds_of(modules))
    if location.mixers:
        why = f"{kinds_of(location.mixers)} mixes the {aux_input_names(state.layout)} of different examples."
        return Cause(
            "side-inputs-mixed",
            why,
            "Make that module keep the examples' inputs apart, or give it one example at a time",
        )
    if _only_join_tower_and_text(state.call, modules):
        inputs = aux_input_names(state.layout)
        why = f"{kinds_of(modules)} hands an example features that come from another example's {inputs}."
        return Cause("side-inputs-mixed", why, "Look for what reorders or repeats them between the tower and the text")
    violations = state.violations("gradient", "crossed", "future")
    if not violations:
        why = f"{kinds_of(modules)} mixes tokens by a path with no gradient: detached, routed, or read from the ids."
        return Cause("leak-without-gradient", why, "Make that module stop at each boundary")

    attention = _Attention(state.runner, violations[0].conditions)
    unread = [module for module in modules if module not in attention.open and attention.may_attend_unseen(module)]
    others = [module for module in modules if module not in attention.open and module not in unread]
    if others:
        why = f"{kinds_of(others)} mixes tokens outside attention, where no mask reaches."
        return Cause(
            "state-carried-over", why, "Reset its state at each boundary, with kernels that take seq_idx or offsets"
        )
    if unread:
        known = f"The leak is in {kinds_of(unread)}, which may attend in a form that the probes cannot read."
        return unknown(known, "Check which tokens that module lets each token see")
    if not modules:
        return unknown("The leak is in none of the model's modules, so look at the code around them.")
    if len(modules) < len(attention.attending):
        why = f"The boundaries hold in all but {len(modules)} of {len(attention.attending)} attention modules."
        return Cause(
            "boundaries-lost", why, "Look for a wrapper or hook that drops or replaces their mask or positions"
        )
    why = f"{kinds_of(modules)} attends across the boundaries that it is given."
    return Cause("attention-ignores-boundaries", why, "Check the mask that reaches it, or use another backend")


def _only_join_tower_and_text(call: Call, modules: list[nn.Module]) -> bool:
    """Return whether each holds both a tower and the text model, and so does little but join the two."""
    inside = [set(module.modules()) for module in modules]
    return bool(inside) and all(call.embedding in parts and parts & call.aux_modules for parts in inside)


def _cause_of_difference(state: ProbeState, kinds: str) -> Cause:
    """Run the example alone with the packing arguments and without: if those agree, the row is what matters."""
    runner = state.runner
    violations = state.violations("solo", "differs")
    if state.violations("gradient", "padding") or not violations:
        return unknown(f"{kinds} reads the padding.")
    violation = violations[0]
    layout = runner.call.layout
    solo = SoloRuns(runner, violation.conditions)
    example = layout.examples_at(violation.tokens)[0]
    with_arguments = alone(runner.call.batch | solo.restored, layout, layout.tokens[example])
    given = runner.forward(with_arguments, solo.layout_of(example), conditions=violation.conditions)
    if runner.output_diff(given, solo.output(example)).max() > DIFFERENT * violation.floor:
        why = f"Given {', '.join(sorted(solo.left_out))}, {kinds} computes even a single example differently."
        return Cause("packed-path-differs", why, "Make its packed path compute what its plain path does")
    why = (
        f"{kinds} gives an example different outputs packed than alone. They depend on its place in the row, the "
        "row's length or its neighbours' special tokens."
    )
    return Cause("depends-on-row", why, "Make that module count from each example's start")


def aux_input_names(layout: Layout) -> str:
    words = {"image": "images", "video": "videos", "audio": "audio", "source": "sources"}
    return " and ".join(
        dict.fromkeys(words.get(aux.medium, key) for key, aux in layout.aux_inputs.items() if aux.is_content)
    )


def kinds_of(modules: list[nn.Module]) -> str:
    return ", ".join(dict.fromkeys(type(module).__name__ for module in modules)) or "The model"


def kernel_packages(modules: list[nn.Module], refusals: list[str]) -> str:
    """Name the missing packages whose kernels these modules would use, going by their source or their refusals."""
    sources = [*refusals]
    for kind in dict.fromkeys(map(type, modules)):
        with suppress(OSError, TypeError):
            sources.append(inspect.getsource(sys.modules[kind.__module__]))
    named = [name for name in _KERNEL_PACKAGES if any(re.search(rf"\b{name}\b", text) for text in sources)]
    return " and ".join(f"{name} (pip install {_KERNEL_PACKAGES[name]})" for name in named if not find_spec(name))


class _Attention:
    """Which modules attend in one pass, and which of them leave a forbidden cell open."""

    def __init__(self, runner: Runner, conditions: Conditions) -> None:
        self.call = call = runner.call
        self.attending = set[nn.Module]()
        self.open = set[nn.Module]()
        self._watcher = WatchAttention(call, self._note)
        # Fused kernels never show their mask, so the reference kernel takes their arguments.
        with reference_kernels(call.backend, call.tokens.device, force=True, shows_maps=True):
            runner.raw_pass(conditions=conditions, graph=True, watchers=[self._watcher])

    def _note(self, attention: AttentionCall) -> None:
        self.attending.add(attention.module)
        layout = self.call.layout
        tokens = attention.tokens
        device = attention.output.device
        real = layout.real.flatten()[tokens].to(device)
        for queries, cells in attention.open_cells():
            allowed = layout.may_read(tokens[:, queries], tokens, causal=bool(self.call.causal), device=device)
            if (cells & ~allowed & real[:, queries, None] & real[:, None]).any():
                self.open.add(attention.module)
                return

    def may_attend_unseen(self, module: nn.Module) -> bool:
        """Return whether the module may attend out of sight. A kernel of its own shows no softmax at all."""
        named = bool(re.search("attention|attn", type(module).__name__, re.IGNORECASE))
        return module in self._watcher.unread or (named and module not in self.attending)
