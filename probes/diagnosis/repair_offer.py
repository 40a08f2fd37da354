"""Offering `isolate` as the fix, where no other batch helps. It is tried like any other fix."""

from dataclasses import dataclass

import torch

from ..checks.decide import decide
from ..checks.loop import run_probes
from ..checks.options import Options
from ..errors import RepairError
from ..repair.boundaries import read_spans
from ..repair.remedy import Remedy, Site
from ..repair.search import Search
from ..results import FixKey
from ..runtime.call import Call
from ..runtime.state import preserved
from .changes import repacked

CALL = "probes.isolate(model)"


@dataclass(frozen=True)
class RepairOffer:
    """What to do, which was tried and gave `isolated`."""

    how: str
    key: FixKey


class RepairFinder:
    """One model's repair. It is sought once, however many of its batches are at fault."""

    def __init__(self) -> None:
        self._has_searched = False
        self._repair: tuple[Site, Remedy] | None = None

    def offer_for(self, call: Call, options: Options) -> RepairOffer | None:
        """Try the repair on this call. Call inside `call.run_preserving_state`."""
        if not call.layout.is_packed or call.replicas > 1 or call.has_source or call.layout.is_tree:
            return None
        how = f"Call {CALL}"
        key: FixKey = "isolate"
        if not _marks_its_examples(call):
            if call.core is None:
                return None
            marked = repacked(call, "position-ids")
            how = f"Pass position_ids that restart at each example{_in_place_of(call, marked)}, and call {CALL}"
            key = "positions-and-isolate"
            call = marked
        repair = self._search(call)
        if repair is None:
            return None
        site, remedy = repair
        with preserved(call.model):
            site.apply(remedy)
            verdict = decide(run_probes(call, options, stop_early=True).evidence)
        if verdict != "isolated":
            return None
        if remedy.level == "backbone":
            how += ". The whole model then runs unpacked, so most of packing's speed is lost"
        return RepairOffer(how, key)

    def _search(self, call: Call) -> tuple[Site, Remedy] | None:
        if not self._has_searched:
            search = Search(call)
            try:
                self._repair = (search.site, search.lightest())
            except RepairError:
                self._repair = None
            self._has_searched = True
        return self._repair


def _in_place_of(call: Call, marked: Call) -> str:
    """Name the arguments that the trial dropped, since the advice holds only without them."""
    dropped = [key for key, value in call.batch.items() if value is not None and key not in marked.batch]
    return f" in place of {' and '.join(dropped)}" if dropped else ""


def _marks_its_examples(call: Call) -> bool:
    """Return whether the repair would read the true boundaries. It may take padding for examples, harmlessly."""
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
