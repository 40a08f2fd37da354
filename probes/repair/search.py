"""`isolate`: finding the lightest remedy that the probes confirm."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile

from torch import nn

from ..errors import CannotProbe, InputError, RepairError
from ..models.twins import shrink_config
from ..models.twins.tiny import tiny_twin
from ..runtime import introspect
from ..runtime.build_call import new_call
from ..runtime.call import Call
from ..runtime.distributed import sharding
from ..runtime.kernels import is_flash
from .apart import long_scans
from .arguments import BoundaryMarks
from .remedy import RUNS_UNPACKED, Remedy, RemedyLevel, Repair, Site
from .trial_batches import ROW_LIMITS, limits_not_passed, switches_not_passed, token_batch
from .trials import RemedyTrials, TrialResult
from .trust import Mask, Padding, Positions, Style, Trust

#: Mending some modules may show others at fault, as a difference shows only once a leak is gone.
_MOST_ROUNDS = 4
_DOES = {
    "leaks": "carries information across a boundary",
    "differs": "computes an example differently in a row",
    "unsupported": "refuses a packed row",
}
_HARDEST_PADDING_FIRST: tuple[Padding, ...] = ("before", "after", "none")
_GIVEN = {
    "position-ids": "restarting positions",
    "varlen": "offsets and seq_idx",
    "block-mask": "a block-diagonal mask",
}


def isolate(model: nn.Module, *, causal: bool | None = None, embedding: nn.Module | str | None = None) -> Repair:
    """Change the model, in place, so that each example of a packed batch computes as it does alone.

    It probes the model, and takes the lightest remedy that the probes confirm. Unpacked batches, `generate` and the
    weights stay as they are. A sharded model needs every rank to call this. It warns if the whole model has to run
    unpacked.

    Args:
        causal: whether later tokens stay unseen. By default, what the head and config declare.
        embedding: the module that embeds the tokens, or its name, if the model does not declare one.

    Raises:
        RepairError: if no remedy is confirmed. The model is then as it was.
    """
    repair = repair_model(model, causal=causal, embedding=embedding)
    if repair.remedy == "backbone":
        warnings.warn(f"probes.isolate found no lighter remedy for this model. {RUNS_UNPACKED}", stacklevel=2)
    return repair


def repair_model(model: nn.Module, *, causal: bool | None = None, embedding: nn.Module | str | None = None) -> Repair:
    """`isolate` without its warning, for callers that report the repair themselves."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    call = _call_of(model, causal, embedding)
    if getattr(call.config, "is_encoder_decoder", False) and introspect.part(call.core, "get_decoder") is not None:
        raise RepairError("isolate takes no encoder-decoder. probes.check names the masks that one needs.")
    if call.replicas > 1:
        raise RepairError("nn.DataParallel's replicas cannot carry a repair. Launch with torchrun, or use one GPU.")
    search = Search(call)
    remedy = search.lightest()
    remedy = replace(remedy, trust=search.trust(remedy))
    if not remedy.is_unpacking and not search.twin_confirmed:
        remedy = replace(remedy, limits=switches_not_passed(call.config))
    search.site.apply(remedy)
    return _described(remedy, search, call)


def _described(remedy: Remedy, search: "Search", call: Call) -> Repair:
    changed = remedy.apart
    site = search.site
    if remedy.level == "arguments":
        start = f", counted from {remedy.marks.first_position}" if remedy.marks.first_position else ""
        changed = {site.backbone: f"It keeps examples apart when it is handed {_GIVEN[remedy.marks.form]}{start}."}
    modules = {name: changed[each] for each, name in call.names.items() if each in changed}
    not_tried = ["images or audio"] if call.placeholders else []
    if limits_not_passed(call.config) and not remedy.is_unpacking and not search.twin_confirmed:
        not_tried.append("examples longer than the model's windows")
    return Repair(call.model, remedy.level, modules, tuple(not_tried))


def _call_of(model: nn.Module, causal: bool | None, embedding: nn.Module | str | None = None) -> Call:
    batch, layout = token_batch(introspect.unwrap(model), [[2, 2]])
    return new_call(model, batch, layout.row_lengths, causal=causal, embedding=embedding)


class Search:
    """Tries remedies on the model of `call`, and leaves it as it was."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._bench = RemedyTrials(call)
        self._failures: dict[RemedyLevel, TrialResult] = {}
        #: What each module was seen to do.
        self._guilty: dict[nn.Module, str] = {}
        #: Whether the last remedy that was tried on a twin held there.
        self.twin_confirmed = False

    @property
    def site(self) -> Site:
        return self._bench.site

    def lightest(self) -> Remedy:
        try:
            return next(self._confirmed())
        except CannotProbe as reason:
            raise RepairError(str(reason)) from reason
        except StopIteration:
            tried = ", ".join(f"{level} gives {outcome.verdict}" for level, outcome in self._failures.items())
            last = list(self._failures.values())[-1].reason
            raise RepairError(f"No remedy was confirmed, and the model is as it was. Tried: {tried}. {last}") from None

    def trust(self, remedy: Remedy) -> Trust:
        """Find the styles of batch, with one example a row, that the model computes right without `remedy`."""
        config = self.call.config

        def is_right(mask: Mask, positions: Positions, padding: Padding) -> bool:
            return self._bench.is_right_untouched(Style(mask, positions, padding), remedy)

        paddings = list(dropwhile(lambda padding: not is_right("flat", "own", padding), _HARDEST_PADDING_FIRST))
        styles = {Style("flat", "own", padding) for padding in paddings}
        others: list[tuple[Mask, Positions]] = [("flat", "shifted")]
        # A square mask replaces the model's own, and with it any window. Flash attention takes none.
        if remedy.level == "nothing" and not limits_not_passed(config) and not is_flash(self.call.backend):
            others += [("boolean", "own"), ("additive", "own"), ("boolean", "absent"), ("additive", "absent")]
        for mask, positions in others:
            if paddings and is_right(mask, positions, paddings[0]):
                styles.update(Style(mask, positions, padding) for padding in paddings)
        reach = min(switches_not_passed(config).values(), default=math.inf)
        return Trust(frozenset(styles), remedy.marks.first_position, reach)

    def _confirmed(self) -> Iterator[Remedy]:
        plain = BoundaryMarks(causal=self.call.causal)
        if self._holds(remedy := Remedy("nothing", plain), locating=True):
            yield remedy
        yield from filter(self._holds, (Remedy("arguments", marks) for marks in self._other_marks(plain)))
        yield from self._on_parts("modules", self._part_of_layer, plain)
        yield from self._on_parts("layers", self._layer, plain)
        if not self._bench.backbone_makes_the_loss:
            apart = {self.site.backbone: f"No lighter remedy keeps the examples apart. {RUNS_UNPACKED}"}
            whole = Remedy("backbone", replace(plain, form="none"), apart)
            yield from filter(self._holds, self._ways(whole))

    def _other_marks(self, plain: BoundaryMarks) -> Iterator[BoundaryMarks]:
        if self.call.core is None:
            return
        yield replace(plain, form="varlen")
        # A square mask would replace the model's own, and with it a window that no trial can pass.
        masks = [] if limits_not_passed(self.call.config) else [replace(plain, form="block-mask")]
        yield from masks
        start = introspect.position_after_pad(self.call.config)
        if start and any(outcome.verdict == "differs" for outcome in self._failures.values()):
            yield from (replace(marks, first_position=start) for marks in (plain, *masks))

    def _ways(self, remedy: Remedy) -> Iterator[Remedy]:
        """The fastest first. Right padding is exact for a causal module, and for a backbone that is given a mask."""
        if self.call.causal or (remedy.level == "backbone" and self.call.core is not None):
            if any(map(long_scans, remedy.apart)):
                yield replace(remedy, pads=True, short_chunks=True)
            yield replace(remedy, pads=True)
        yield remedy

    def _on_parts(
        self, level: RemedyLevel, around: Callable[[nn.Module], nn.Module], marks: BoundaryMarks
    ) -> Iterator[Remedy]:
        if level == "layers" and all(self._layer(each) is self._part_of_layer(each) for each in self._guilty):
            return
        for _ in range(_MOST_ROUNDS):
            apart = self._outermost(around)
            if not apart or any(entry in set(each.modules()) for each in apart for entry in self.site.entries):
                return
            are_layers = all(self._paths[each].rpartition(".")[2].isdigit() for each in apart)
            for remedy in self._ways(Remedy("layers" if are_layers else level, marks, apart)):
                if self._holds(remedy, locating=True):
                    yield remedy
                if self._outermost(around).keys() != apart.keys():
                    break
            else:
                return

    def _outermost(self, around: Callable[[nn.Module], nn.Module]) -> dict[nn.Module, str]:
        found: dict[nn.Module, str] = {}
        for module, does in self._guilty.items():
            who = "It" if around(module) is module else f"Its {type(module).__name__}"
            found.setdefault(around(module), f"{who} {does}, so it gets each example as a row.")
        inner = {part for module in found for part in module.modules() if part is not module}
        return {module: why for module, why in found.items() if module not in inner}

    def _layer(self, module: nn.Module) -> nn.Module:
        return self._below_list(module, 0)

    def _part_of_layer(self, module: nn.Module) -> nn.Module:
        return self._below_list(module, 1)

    def _below_list(self, module: nn.Module, depth: int) -> nn.Module:
        """A layer is an item of the outermost list that holds the module. Outside any, the module stands for itself."""
        path = self._paths[module].split(".")
        layer = next((place for place, name in enumerate(path) if name.isdigit()), None)
        if layer is None:
            return module
        called = (self.call.model.get_submodule(".".join(path[:end])) for end in range(layer + 1 + depth, len(path)))
        # Wrappers that shard or checkpoint a layer are named with an underscore, and lists are never called.
        return next((each for each in called if each in self.site.seen and not self._is_wrapped(each, depth)), module)

    def _is_wrapped(self, module: nn.Module, depth: int) -> bool:
        is_wrapper = any(name.endswith("_wrapped_module") for name in module._modules)
        return is_wrapper or (bool(depth) and self._paths[module].endswith("_wrapped_module"))

    @cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.call.model.named_modules()}

    def _holds(self, remedy: Remedy, *, locating: bool = False) -> bool:
        outcome = self._bench.tried(remedy, locating=locating)
        if outcome.verdict == "isolated" and not remedy.is_unpacking and self._twin is not None:
            outcome = self._on_the_twin(self._twin, remedy, locating) or outcome
        if outcome.verdict != "isolated":
            self._failures[remedy.level] = outcome
            self._guilty = dict.fromkeys(outcome.modules, _DOES.get(outcome.verdict, "breaks a pack")) | self._guilty
        return outcome.verdict == "isolated"

    @cached_property
    def _twin(self) -> RemedyTrials | None:
        """A twin's windows and top-k selections are short enough for our examples to pass, as the user's will."""
        if not limits_not_passed(self.call.config) or sharding.is_sharded(self.call.model):
            return None
        config = copy.deepcopy(self.call.config)
        for name in ROW_LIMITS:
            if introspect.setting(config, name):
                setattr(introspect.text_config(config), name, shrink_config.WINDOW)
        if "max_position_embeddings" in introspect.thresholds(config):  # Dynamic RoPE
            introspect.text_config(config).max_position_embeddings = 4 * shrink_config.WINDOW
        with suppress(InputError):
            return RemedyTrials(_call_of(tiny_twin(config, attn=self.call.backend), self.call.causal))
        return None

    def _on_the_twin(self, twin: RemedyTrials, remedy: Remedy, locating: bool) -> TrialResult | None:
        """A fault that the remedy leaves there. Modules are matched by their class."""

        def like(modules: Iterable[nn.Module], bench: RemedyTrials) -> list[nn.Module]:
            kinds = {type(module).__name__ for module in modules}
            return [module for module in bench.site.seen if type(module).__name__ in kinds]

        apart = [twin.site.backbone] if remedy.level == "backbone" else like(remedy.apart, twin)
        outcome = twin.tried(replace(remedy, apart=dict.fromkeys(apart, ""), short_chunks=False), locating=locating)
        self.twin_confirmed = outcome.verdict == "isolated"
        if outcome.verdict in ("isolated", "unsupported"):  # The twin is on a CPU, without the user's kernels.
            return None
        return replace(outcome, modules=like(outcome.modules, self._bench))
