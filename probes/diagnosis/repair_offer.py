"""Offering `isolate` as the fix, where no other batch helps. It is tried like any other fix."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..errors import RepairError
from ..repair.boundaries import read_spans
from ..repair.remedy import Remedy, Site
from ..repair.search import Search
from ..results import Verdict
from ..runtime.call import Call
from ..runtime.state import preserved
from .changes import repacked

CALL = "probes.isolate(model)"
_MARKS = "position_ids that restart at each example"


def is_repair_alone(fix: str | None) -> bool:
    """Whether this fix is the repair, with the batch as it is."""
    return CALL in (fix or "") and _MARKS not in (fix or "")


@dataclass
class Offer:
    """One model's repair. It is sought once, however many of its batches are at fault."""

    _found: list[tuple[Site, Remedy] | None] = field(default_factory=list)

    def tried(self, call: Call, verdict_of: Callable[[Call], Verdict]) -> str | None:
        """What to do, if doing it gives `isolated`. Call inside `call.run_preserving_state`."""
        if not call.layout.is_packed or call.replicas > 1 or call.has_source:
            return None
        how = f"Call {CALL}"
        if not _marks_its_examples(call):
            if call.core is None:
                return None
            marked = repacked(call, "position-ids")
            how = f"Pass {_MARKS}{_in_place_of(call, marked)}, and call {CALL}"
            call = marked
        found = self._remedy(call)
        if found is None:
            return None
        site, remedy = found
        if remedy.level == "backbone":
            how += ". The whole model then runs unpacked, so most of packing's speed is lost"
        with preserved(call.model):
            site.apply(remedy)
            return how if verdict_of(call) == "isolated" else None

    def _remedy(self, call: Call) -> tuple[Site, Remedy] | None:
        if not self._found:
            search = Search(call)
            try:
                self._found.append((search.site, search.lightest()))
            except RepairError:
                self._found.append(None)
        return self._found[0]


def _in_place_of(call: Call, marked: Call) -> str:
    """Name the arguments that the trial dropped, since the advice holds only without them."""
    dropped = [key for key, value in call.batch.items() if value is not None and key not in marked.batch]
    return f" in place of {' and '.join(dropped)}" if dropped else ""


def _marks_its_examples(call: Call) -> bool:
    """Whether the repair would read the true boundaries. It may take padding for examples, which does no harm."""
    try:
        spans = read_spans(call.batch, call.causal)
    except RepairError:
        return False
    if spans is None:
        return False
    read = spans.owner()
    layout = call.layout
    starts = read.diff(prepend=torch.full((len(read), 1), -2)) != 0
    return bool((read[layout.real] >= 0).all()) and torch.equal(starts[layout.real], layout.starts[layout.real])
