"""Offering `isolate` as the fix, where no other batch helps. It is tried like any other fix."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from ..checks.decide import decide
from ..checks.loop import run_probes
from ..checks.options import Options
from ..errors import RepairError
from ..repair.boundaries import read_spans
from ..repair.remedy import Remedy, Site
from ..repair.search import Search
from ..repair.spans import TreeSpans
from ..results import FixKey
from ..runtime.call import Call
from ..runtime.state import preserved
from .changes import repacked

CALL = "probes.isolate(model)"
_FLAT_MARKS = ("position-ids", "position_ids that restart at each example")
_TREE_MARKS = ("block-mask", "each token's depth as its position_ids, and an additive 4D mask of its ancestors")


@dataclass(frozen=True)
class RepairOffer:
    """What to do, which was tried and gave `isolated`."""

    how: str
    key: FixKey


class RepairFinder:
    """One model's repair. It is sought once, however many of its batches are at fault."""

    def __init__(self) -> None:
        self._search: Search | None = None
        self._remedy: Remedy | None = None
        self._has_tried_trees = False

    def offer_for(self, call: Call, options: Options) -> RepairOffer | None:
        """Try the repair on this call. Call inside `call.run_preserving_state`."""
        if not call.layout.is_packed or call.replicas > 1 or call.has_source:
            return None
        how = f"Call {CALL}"
        key: FixKey = "isolate"
        if not _marks_its_examples(call):
            if call.core is None:
                return None
            mode, marks = _TREE_MARKS if call.layout.is_tree else _FLAT_MARKS
            marked = repacked(call, mode)
            how = f"Pass {marks}{_in_place_of(call, marked)}, and call {CALL}"
            key = "positions-and-isolate"
            call = marked
        repair = self._repair_for(call)
        if repair is None:
            return None
        site, remedy = repair
        with preserved(call.model):
            site.apply(remedy)
            verdict = decide(run_probes(call, options, stop_early=True).evidence)
        if verdict != "isolated":
            return None
        if remedy.level == "backbone" and not call.layout.is_tree:
            how += ". The whole model then runs unpacked, so most of packing's speed is lost"
        return RepairOffer(how, key)

    def _repair_for(self, call: Call) -> tuple[Site, Remedy] | None:
        if self._search is None:
            self._search = Search(call)
            with suppress(RepairError):
                self._remedy = self._search.lightest()
        if self._remedy is None:
            return None
        if call.layout.is_tree:
            if not self._has_tried_trees:
                self._remedy = replace(self._remedy, for_trees=self._search.for_trees(self._remedy))
                self._has_tried_trees = True
            # With the whole model run along each path, a tree would save nothing.
            if self._remedy.for_trees is None or self._remedy.for_trees.level == "backbone":
                return None
        return self._search.site, self._remedy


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
    layout = call.layout
    if layout.is_tree or isinstance(spans, TreeSpans):
        tree = spans.layout()
        return bool(tree.real[layout.real].all()) and torch.equal(tree.parent[layout.real], layout.parent[layout.real])
    read = spans.owner()
    starts = read.diff(prepend=torch.full((len(read), 1), -2)) != 0
    return bool((read[layout.real] >= 0).all()) and torch.equal(starts[layout.real], layout.starts[layout.real])
