"""Trying a remedy on a model, with batches of our own. The model is left as it was."""

import inspect
import random
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..codes import CODES
from ..errors import RepairError, quote
from ..models import anatomy, shrinking
from ..models.call import Call, State
from ..models.head import LogitsNeeded
from ..models.kernels import is_compiled_kernel
from ..models.loading import input_device
from ..packing.crafted import random_examples
from ..packing.layout import Layout
from ..packing.modes import Batch, positions
from ..repair.apart import SHORT_CHUNK
from ..repair.remedy import Remedy, Site, remove_from
from ..results import Verdict
from .decide import decide
from .locate import locate
from .options import Options
from .probing import probe

#: Examples of one token, of equal length, and too unlike to share a group. The second batch has padding too.
_ONE_ROW, _ROWS = [11, 1, 21, 2, 6, 6], [[2, 19, 5], [7, 1, 10]]
LONGEST = 21
#: A top-k breaks ties by the length of its row. Many tokens of few ids are sure to hold some.
_WITH_TIES, _FEW_IDS = [[60, 33, 47], [40, 54, 36]], 12
#: Rows and tokens that no axis of a model is likely to equal.
_ODD_SHAPE = (5, 23)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""
    #: The modules at fault, as far as they were sought.
    modules: list[nn.Module] = field(default_factory=list)


def token_batch(
    model: nn.Module, lengths: list[list[int]], *, packed: bool = True, distinct: int | None = None
) -> tuple[Batch, Layout]:
    """Random ids, under the name by which the model takes them."""
    config, embedding = getattr(anatomy.find_core(model), "config", None), anatomy.find_embedding(model)
    if embedding is None:
        raise RepairError("isolate needs a model that embeds token ids, and found no embedding in this one.")
    size = anatomy.setting(config, "vocab_size") or getattr(embedding, "num_embeddings", shrinking.VOCABULARY)
    layout = Layout.parse(lengths, (len(lengths), max(map(sum, lengths))))
    ids = next(random_examples([layout.owner.numel()], size, anatomy.token_ids(config), seed=0))
    if distinct:
        ids = random.Random(0).choices(ids[:distinct], k=len(ids))
    batch: Batch = {_token_key(model): torch.tensor(ids).view(layout.shape), "use_cache": False}
    if packed:
        batch["position_ids"] = positions(layout)
    if not layout.real.all():
        batch["attention_mask"] = layout.real.long()
    device = input_device(model)
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}, layout


def _token_key(model: nn.Module) -> str:
    names = [
        each.name for each in inspect.signature(model.forward).parameters.values() if each.kind < each.VAR_POSITIONAL
    ]
    return "input_ids" if "input_ids" in names or not names else names[0]


def _with_mode(state: State, *, training: bool) -> State:
    """`model.train()` may do more than switch, so it is not called."""
    switches = [(live, held | {"training": training} if "training" in held else held) for live, held in state.switches]
    return replace(state, switches=switches, grad=True)


class _Selections(TorchFunctionMode):
    """Notes whether the model picks the best of a row's tokens. An experts' router works on a flat list of them."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("topk", "sort", "argsort") and args and args[0].ndim > 2:
            self.seen = True
        return func(*args, **(kwargs or {}))


class Bench:
    """`call` gives the model and its state. Its batch is not used."""

    def __init__(self, call: Call) -> None:
        self.call = replace(call, forward=None, state=replace(call.state, grad=True))
        self._selections = _Selections()

    @cached_property
    def site(self) -> Site:
        rows, width = _ODD_SHAPE
        call = self.call.with_batch(*token_batch(self.call.model, [[width]] * rows, packed=False))

        def plain_pass() -> Site:
            remove_from(call.model)
            with nullcontext() if is_compiled_kernel(call.backend, call.tokens.device) else self._selections:
                return Site.of(call)

        try:
            return replace(call, state=_with_mode(call.state, training=False)).borrowing(plain_pass)
        except Exception as error:
            raise RepairError(f"isolate could not run the model on token ids alone. {quote(error)}") from error

    @property
    def backbone_makes_the_loss(self) -> bool:
        names = inspect.signature(self.site.backbone.forward).parameters
        return any(name in names for name in ("labels", "label", "targets", "target"))

    def tried(self, remedy: Remedy, *, locating: bool = False) -> Outcome:
        for call in self._calls(remedy):
            if (outcome := self._probed(call, remedy, locating)).verdict != "isolated":
                break
        return outcome

    def _calls(self, remedy: Remedy) -> Iterator[Call]:
        """One row in training, and padded rows in evaluation. Models take other paths for each."""
        call, evaluating = self.call, _with_mode(self.call.state, training=False)
        training = call.state if call.model.training else _with_mode(call.state, training=True)
        one_row = [*_ONE_ROW, SHORT_CHUNK + 3] if remedy.short_chunks else _ONE_ROW
        yield replace(call.with_batch(*token_batch(call.model, [one_row])), state=training)
        yield replace(call.with_batch(*token_batch(call.model, _ROWS)), state=evaluating)
        if self._selections.seen:
            yield replace(call.with_batch(*token_batch(call.model, _WITH_TIES, distinct=_FEW_IDS)), state=evaluating)

    def _probed(self, call: Call, remedy: Remedy, locating: bool) -> Outcome:
        site = self.site

        def work() -> Outcome:
            site.apply(remedy)
            found, modules = probe(call, Options(), stop_early=True), []
            if locating and any(each.sightings for each in found.evidence):
                with suppress(Exception, LogitsNeeded):  # A heavier remedy needs to know no module.
                    modules = locate(found)
            faults = [new for each in found.evidence for new in each.findings if CODES[new.code].shows != "clean"]
            return Outcome(decide(found.evidence), faults[0].message if faults else "", modules)

        return call.borrowing(work)
