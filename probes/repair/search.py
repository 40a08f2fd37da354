"""`isolate`: finding the lightest remedy that the probes confirm."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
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
from .arguments import BoundaryMarks
from .per_example import long_scans
from .remedy import RUNS_UNPACKED, Remedy, RemedyLevel, Repair, Site
from .trial_batches import ROW_LIMITS, limits_not_passed, limits_out_of_reach, switches_not_passed, token_batch
from .trials import RemedyTrials, TrialResult
from .trusted_batches import BatchStyle, MaskKind, PaddingSide, PositionKind, TrustedBatches

#: Mending some modules may show others at fault, as a difference shows only once a leak is gone.
_MOST_ROUNDS = 4
_FAULT_WORDING = {
    "leaks": "carries information across a boundary",
    "differs": "gives an example different outputs packed than alone",
    "unsupported": "refuses a packed row",
}
_HARDEST_PADDING_FIRST: tuple[PaddingSide, ...] = ("before", "after", "none")
_MARKS_WORDING = {
    "position-ids": "restarting positions",
    "varlen": "offsets and seq_idx",
    "block-mask": "a block-diagonal mask",
}


def isolate(model: nn.Module, *, causal: bool | None = None, embedding: nn.Module | str | None = None) -> Repair:
    """Change the model, in place, so that each example of a packed batch computes as it does alone.

    It probes the model, and takes the lightest remedy that the probes confirm. Unpacked batches, `generate` and the
    weights stay as they are. A sharded model needs every rank to call this. It warns if the whole model has to run
    unpacked.

    The repaired forward raises `RepairError` on a packed batch with any of these:

    - a cache object; or prompt tuning, p-tuning or prefix tuning, which add tokens or a cache
    - a 2D mask that hides a token inside an example, or a 4D mask with a pattern of its own
    - positions that fall back as a tree's do, with no mask to say so or one that contradicts them
    - M-RoPE images without four rows of positions; or any images in a tree, or under the remedy "backbone"
    - an example past a limit in the config, other than a sliding window, that no trial could reach

    Under gradient checkpointing, up to 2,048 forward passes may come before a backward pass, on one thread and with no
    checkpoint inside a reentrant one. On a sharded model, a module that gathers weights and needs a call for each
    example is refused. A model of your own must run on token ids alone.

    Args:
        causal: whether later tokens stay unseen. By default, what the head and config declare.
        embedding: the module that embeds the tokens, or its name, if the model does not declare one.

    Raises:
        RepairError: if no remedy is confirmed. The model is then as it was.
    """
    repair = repair_model(model, causal=causal, embedding=embedding)
    if repair.remedy == "backbone":
        warnings.warn(f"probes.isolate found no faster repair for this model. {RUNS_UNPACKED}", stacklevel=2)
    return repair


def repair_model(model: nn.Module, *, causal: bool | None = None, embedding: nn.Module | str | None = None) -> Repair:
    """Do what `isolate` does without its warning, for callers that report the repair themselves."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    call = _call_of(model, causal, embedding)
    if getattr(call.config, "is_encoder_decoder", False) and introspect.part(call.core, "get_decoder") is not None:
        raise RepairError(
            "probes.isolate cannot repair an encoder-decoder. probes.check names the masks that one needs."
        )
    if call.replicas > 1:
        raise RepairError("nn.DataParallel's replicas cannot carry a repair. Launch with torchrun, or use one GPU.")
    search = Search(call)
    remedy = search.lightest()
    remedy = replace(remedy, trust=search.trust(remedy))
    if not remedy.is_unpacking and not search.twin_confirmed:
        remedy = replace(remedy, limits=switches_not_passed(call.config))
    remedy = replace(remedy, for_trees=search.for_trees(remedy))
    search.site.apply(remedy)
    return _described(remedy, search, call)


def _described(remedy: Remedy, search: "Search", call: Call) -> Repair:
    """Build the `Repair` that tells the user what `remedy` changed."""
    reasons = remedy.per_example
    if remedy.level == "arguments":
        marks = _MARKS_WORDING[remedy.marks.form]
        if remedy.marks.first_position:
            marks += f", counted from {remedy.marks.first_position}"
        reasons = {search.site.backbone: f"It keeps examples apart when it is handed {marks}."}
    modules = {name: reasons[module] for module, name in call.names.items() if module in reasons}
    not_tried = []
    if call.placeholders:
        not_tried.append("images or audio")
    if limits_not_passed(call.config) and not remedy.is_unpacking and not search.twin_confirmed:
        not_tried.append("examples longer than the model's windows")
    tree_remedy = remedy.for_trees.level if remedy.for_trees else None
    return Repair(call.model, remedy.level, modules, tuple(not_tried), tree_remedy)


def _call_of(model: nn.Module, causal: bool | None, embedding: nn.Module | str | None = None) -> Call:
    batch, layout = token_batch(introspect.unwrap(model), [[2, 2]])
    return new_call(model, batch, layout.row_lengths, causal=causal, embedding=embedding)


class Search:
    """Tries remedies on the model of `call`, and leaves it as it was."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._trials = RemedyTrials(call)
        self._failures: dict[RemedyLevel, TrialResult] = {}
        #: What each module was seen to do.
        self._faulty: dict[nn.Module, str] = {}
        #: Whether the last remedy that was tried on a twin held there.
        self.twin_confirmed = False

    @property
    def site(self) -> Site:
        return self._trials.site

    def lightest(self) -> Remedy:
        """Return the first remedy that the probes confirm, or raise with what was tried."""
        try:
            return next(self._confirmed())
        except CannotProbe as reason:
            raise RepairError(str(reason)) from reason
        except StopIteration:
            tried = ", ".join(f"{level} gives {result.verdict}" for level, result in self._failures.items())
            last = list(self._failures.values())[-1].reason
            raise RepairError(
                f"No repair was shown to work, and the model is unchanged. Tried: {tried}. {last}"
            ) from None

    def for_trees(self, flat: Remedy) -> Remedy | None:
        """Return the lightest remedy that makes a prefix tree exact, if any, given the one for flat packs."""
        if self.call.causal is False:
            return None
        if flat.level == "backbone" and self.call.causal:  # A path is then an example like any other.
            return replace(flat, marks=replace(flat.marks, for_trees=True))
        search = copy.copy(self)
        search._failures = {}
        # A model of one's own may have lacked only the mask, which a tree brings.
        is_guilty_anyway = self.call.core is not None and flat.level != "backbone"
        search._faulty = dict(self._faulty) if is_guilty_anyway and flat.per_example else {}
        try:
            remedy = next(search._confirmed_on_trees(replace(flat.marks, causal=True, for_trees=True)), None)
        except CannotProbe:
            return None
        if remedy is None or remedy.is_unpacking or search.twin_confirmed:
            return remedy
        return replace(remedy, limits=limits_out_of_reach(self.call.config))

    def trust(self, remedy: Remedy) -> TrustedBatches:
        """Find the styles of batch, with one example a row, that the model computes right without `remedy`."""
        config = self.call.config

        def is_right(mask: MaskKind, positions: PositionKind, padding: PaddingSide) -> bool:
            return self._trials.is_right_untouched(BatchStyle(mask, positions, padding), remedy)

        paddings = list(dropwhile(lambda padding: not is_right("flat", "own", padding), _HARDEST_PADDING_FIRST))
        styles = {BatchStyle("flat", "own", padding) for padding in paddings}
        others: list[tuple[MaskKind, PositionKind]] = [("flat", "shifted")]
        # A square mask replaces the model's own, and with it any window. Flash attention takes none.
        if remedy.level == "nothing" and not limits_not_passed(config) and not is_flash(self.call.backend):
            others += [("boolean", "own"), ("additive", "own"), ("boolean", "absent"), ("additive", "absent")]
        for mask, positions in others:
            if paddings and is_right(mask, positions, paddings[0]):
                styles.update(BatchStyle(mask, positions, padding) for padding in paddings)
        reach = min(switches_not_passed(config).values(), default=math.inf)
        return TrustedBatches(frozenset(styles), remedy.marks.first_position, reach)

    def _confirmed(self) -> Iterator[Remedy]:
        """Try the remedies from the lightest to the heaviest, and yield those that work."""
        plain = BoundaryMarks(causal=self.call.causal)
        remedy = Remedy("nothing", plain)
        if self._confirms(remedy, locating=True):
            yield remedy
        for marks in self._other_marks(plain):
            remedy = Remedy("arguments", marks)
            if self._confirms(remedy):
                yield remedy
        yield from self._on_parts("modules", self._part_of_layer, plain)
        yield from self._on_parts("layers", self._layer, plain)
        yield from self._on_the_backbone(plain)

    def _confirmed_on_trees(self, marks: BoundaryMarks) -> Iterator[Remedy]:
        """Do the same for trees. Flash attention takes no mask of ancestors, and a model with no attention may not."""
        if not is_flash(self.call.backend):
            masked = replace(marks, form="block-mask")
            remedy = Remedy("arguments", masked)
            if not self._faulty and self._confirms(remedy, locating=True):
                yield remedy
            yield from self._on_parts("modules", self._part_of_layer, masked)
            if any(result.verdict == "unsupported" for result in self._failures.values()):
                yield from self._on_parts("modules", self._part_of_layer, replace(marks, form="position-ids"))
            else:
                yield from self._on_parts("layers", self._layer, masked)
        yield from self._on_the_backbone(marks)

    def _on_the_backbone(self, marks: BoundaryMarks) -> Iterator[Remedy]:
        if not self._trials.backbone_makes_the_loss:
            per_example = {self.site.backbone: f"No faster repair keeps the examples apart. {RUNS_UNPACKED}"}
            whole = Remedy("backbone", replace(marks, form="none"), per_example)
            yield from filter(self._confirms, self._variants(whole))

    def _other_marks(self, plain: BoundaryMarks) -> Iterator[BoundaryMarks]:
        if self.call.core is None:
            return
        yield replace(plain, form="varlen")
        # A square mask would replace the model's own, and with it a window that no trial can pass.
        masks = [] if limits_not_passed(self.call.config) else [replace(plain, form="block-mask")]
        yield from masks
        start = introspect.position_after_pad(self.call.config)
        if start and any(result.verdict == "differs" for result in self._failures.values()):
            yield from (replace(marks, first_position=start) for marks in (plain, *masks))

    def _variants(self, remedy: Remedy) -> Iterator[Remedy]:
        """Yield the ways to run a remedy, fastest first."""
        # Right padding is exact for a causal module, and for a backbone that is given a mask.
        if self.call.causal or (remedy.level == "backbone" and self.call.core is not None):
            if any(map(long_scans, remedy.per_example)):
                yield replace(remedy, pads=True, short_chunks=True)
            yield replace(remedy, pads=True)
        yield remedy

    def _on_parts(
        self, level: RemedyLevel, around: Callable[[nn.Module], nn.Module], marks: BoundaryMarks
    ) -> Iterator[Remedy]:
        """Yield the working remedies that run the part `around` each faulty module an example at a time."""
        if level == "layers" and all(self._layer(module) is self._part_of_layer(module) for module in self._faulty):
            return
        for _ in range(_MOST_ROUNDS):
            parts = self._outermost(around)
            holds_an_entry = any(not set(part.modules()).isdisjoint(self.site.entries) for part in parts)
            if not parts or holds_an_entry:
                return
            are_layers = all(self._paths[part].rpartition(".")[2].isdigit() for part in parts)
            for remedy in self._variants(Remedy("layers" if are_layers else level, marks, parts)):
                if self._confirms(remedy, locating=True):
                    yield remedy
                if self._outermost(around).keys() != parts.keys():  # The trial showed more modules at fault.
                    break
            else:
                return

    def _outermost(self, around: Callable[[nn.Module], nn.Module]) -> dict[nn.Module, str]:
        """Return the part `around` each faulty module with its reason, less those that lie inside another."""
        reasons: dict[nn.Module, str] = {}
        for module, fault in self._faulty.items():
            part = around(module)
            subject = "It" if part is module else f"Its {type(module).__name__}"
            reasons.setdefault(part, f"{subject} {fault}, so it now runs on each example separately.")
        nested = {inner for part in reasons for inner in part.modules() if inner is not part}
        return {part: reason for part, reason in reasons.items() if part not in nested}

    def _layer(self, module: nn.Module) -> nn.Module:
        return self._below_list(module, 0)

    def _part_of_layer(self, module: nn.Module) -> nn.Module:
        return self._below_list(module, 1)

    def _below_list(self, module: nn.Module, depth: int) -> nn.Module:
        """Return the ancestor of `module` that lies `depth` below its layer, or else the module itself.

        A layer is an item of the outermost list that holds the module.
        """
        path = self._paths[module].split(".")
        layer = next((index for index, name in enumerate(path) if name.isdigit()), None)
        if layer is None:
            return module
        for end in range(layer + 1 + depth, len(path)):
            ancestor = self.call.model.get_submodule(".".join(path[:end]))
            is_called = ancestor in self.site.shapes  # A list never is.
            if is_called and not self._is_wrapped(ancestor, depth):
                return ancestor
        return module

    def _is_wrapped(self, module: nn.Module, depth: int) -> bool:
        """Return whether this is a wrapper that shards or checkpoints, or, below a layer, the module that one wraps."""
        is_wrapper = any(name.endswith("_wrapped_module") for name in module._modules)
        return is_wrapper or (depth > 0 and self._paths[module].endswith("_wrapped_module"))

    @cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.call.model.named_modules()}

    def _confirms(self, remedy: Remedy, *, locating: bool = False) -> bool:
        """Try a remedy. If it fails, keep why, and which modules were at fault."""
        result = self._trials.tried(remedy, locating=locating)
        if result.verdict == "isolated" and not remedy.is_unpacking and self._twin is not None:
            result = self._on_the_twin(self._twin, remedy, locating) or result
        if result.verdict != "isolated":
            self._failures[remedy.level] = result
            fault = _FAULT_WORDING.get(result.verdict, "breaks a pack")
            self._faulty = dict.fromkeys(result.modules, fault) | self._faulty
        return result.verdict == "isolated"

    @cached_property
    def _twin(self) -> RemedyTrials | None:
        """The trials of a tiny twin, whose windows and top-k selections are short enough for our examples to pass."""
        if not limits_not_passed(self.call.config) or sharding.is_sharded(self.call.model):
            return None
        config = copy.deepcopy(self.call.config)
        for name in ROW_LIMITS:
            if introspect.setting(config, name):
                setattr(introspect.text_config(config), name, shrink_config.WINDOW)
        if "max_position_embeddings" in introspect.thresholds(config):  # Dynamic RoPE
            introspect.text_config(config).max_position_embeddings = 4 * shrink_config.WINDOW
        try:
            twin = tiny_twin(config, attn=self.call.backend)
            return RemedyTrials(_call_of(twin, self.call.causal))
        except InputError:
            return None

    def _on_the_twin(self, twin: RemedyTrials, remedy: Remedy, locating: bool) -> TrialResult | None:
        """Return any fault that the remedy leaves in the twin. Modules are matched by their class."""

        def of_same_class(modules: Iterable[nn.Module], trials: RemedyTrials) -> list[nn.Module]:
            kinds = {type(module).__name__ for module in modules}
            return [module for module in trials.site.shapes if type(module).__name__ in kinds]

        per_example = [twin.site.backbone] if remedy.level == "backbone" else of_same_class(remedy.per_example, twin)
        for_the_twin = replace(remedy, per_example=dict.fromkeys(per_example, ""), short_chunks=False)
        result = twin.tried(for_the_twin, locating=locating)
        self.twin_confirmed = result.verdict == "isolated"
        if result.verdict in ("isolated", "unsupported"):  # The twin is on a CPU, without the user's kernels.
            return None
        return replace(result, modules=of_same_class(result.modules, self._trials))
