"""Trying a remedy on a model, with batches of our own. The model is left as it was."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from ..errors import RepairError, quote
from ..models import anatomy, shrinking
from ..models.call import Call, State
from ..models.head import LogitsNeeded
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
_ONE_ROW, _ROWS = [[11, 1, 21, 2, 6, 6]], [[2, 19, 5], [7, 1, 10]]
LONGEST = 21
#: Rows and tokens that no axis of a model is likely to equal.
_ODD_SHAPE = (5, 23)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""
    #: The modules at fault, as far as they were sought.
    modules: list[nn.Module] = field(default_factory=list)


def token_batch(model: nn.Module, lengths: list[list[int]], *, packed: bool = True) -> tuple[Batch, Layout]:
    """Random ids, under the name by which the model takes them."""
    config, embedding = getattr(anatomy.find_core(model), "config", None), anatomy.find_embedding(model)
    if embedding is None:
        raise RepairError("isolate needs a model that embeds token ids, and found no embedding in this one.")
    size = anatomy.setting(config, "vocab_size") or getattr(embedding, "num_embeddings", shrinking.VOCABULARY)
    layout = Layout.parse(lengths, (len(lengths), max(map(sum, lengths))))
    ids = next(random_examples([layout.owner.numel()], size, anatomy.token_ids(config), seed=0))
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


class Bench:
    """`call` gives the model and its state. Its batch is not used."""

    def __init__(self, call: Call) -> None:
        self.call = replace(call, forward=None, state=replace(call.state, grad=True))

    @cached_property
    def site(self) -> Site:
        rows, width = _ODD_SHAPE
        call = self.call.with_batch(*token_batch(self.call.model, [[width]] * rows, packed=False))

        def plain_pass() -> Site:
            remove_from(call.model)
            return Site.of(call)

        try:
            return replace(call, state=_with_mode(call.state, training=False)).borrowing(plain_pass)
        except Exception as error:
            raise RepairError(f"isolate could not run the model on token ids alone. {quote(error)}") from error

    @property
    def backbone_makes_the_loss(self) -> bool:
        return bool(
            {"labels", "label", "targets", "target"} & set(inspect.signature(self.site.backbone.forward).parameters)
        )

    def tried(self, remedy: Remedy, *, locating: bool = False) -> Outcome:
        """One row in training, and padded rows in evaluation. Models take other paths for each."""
        call, first = self.call, _ONE_ROW
        if remedy.short_chunks:
            first = [[*first[0], SHORT_CHUNK + 3]]
        training = call.state if call.model.training else _with_mode(call.state, training=True)
        for lengths, state in ((first, training), (_ROWS, _with_mode(call.state, training=False))):
            outcome = self._probed(
                replace(call.with_batch(*token_batch(call.model, lengths)), state=state), remedy, locating
            )
            if outcome.verdict != "isolated":
                break
        return outcome

    def _probed(self, call: Call, remedy: Remedy, locating: bool) -> Outcome:
        site = self.site

        def work() -> Outcome:
            site.apply(remedy)
            found, modules = probe(call, Options(), stop_early=True), []
            if locating and any(each.sightings for each in found.evidence):
                with suppress(Exception, LogitsNeeded):  # A heavier remedy needs to know no module.
                    modules = locate(found)
            faults = [new for each in found.evidence if each.outcome != "clean" for new in each.findings]
            return Outcome(decide(found.evidence), faults[0].message if faults else "", modules)

        return call.borrowing(work)
