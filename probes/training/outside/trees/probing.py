"""The probes of a tree, in order. Each runs only if those before it found no fault."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from ....codes import finding
from ....errors import CannotProbe
from ....evidence import Evidence, numbered
from ....layout.paths import Paths
from ....layout.tree_align import TreeFinder
from ....measures import Measures, not_covered
from ..comparing import Contrasts
from ..coupling import Coupling, explain_gradients
from ..crossing import crossing_evidence, run_swaps, settle_swaps, swap_remarks
from ..lineup import Lineup
from ..pieces import Pieces
from ..placing import PlacedVisit
from ..settling import ChangedRuns
from ..subject import Subject
from ..tap import FORWARD
from ..targets import read_targets
from ..windows import future_evidence
from .branches import Branches
from .parts import compare_parts
from .swapping import between_branches, within_branches


class TreeTrial:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        try:
            self._swap(Branches(subject.examples))
        except CannotProbe:  # The step may sort the branches by their tokens.
            self._swap(Branches(subject.examples, keeps_order=True))

    def _swap(self, branches: Branches) -> None:
        subject = self._subject
        self._branches = branches
        step = branches.step_on(subject.step, subject.everyone)
        groups = [[branch] for branch in range(branches.count)]
        of_branches = replace(subject, step=step, examples=branches, groups=groups, takes="as given")
        self._changes = between_branches(branches, subject)
        first = Lineup(of_branches, of_branches.everyone, keeps_vectors=True)
        self.packed, self._runs = run_swaps(first, self._changes)
        self.pieces = Pieces(self.packed)

    def probes(self) -> Iterator[Evidence]:
        subject = self._subject
        branches = self._branches
        packed = self.packed
        pieces = self.pieces
        yield self._account()
        if not packed.tables.has_forward:
            raise CannotProbe("The step packs a tree, and no module shows the model's hidden states.")
        has_children = np.isin(np.arange(len(branches.ids)), branches.ends[~branches.is_leaf] - 1)
        targets = read_targets(packed, pieces, exempt=has_children)
        swaps = settle_swaps(packed, self._changes, self._runs)
        self._runs = []
        leaking = next((channel for channel in FORWARD if channel in swaps.moved), None)
        if leaking is not None:
            yield crossing_evidence(swaps, leaking, pieces, "crosses-boundary")
        yield targets.evidence
        if targets.are_next_tokens:
            yield self._untrained_forks(has_children)
        later = within_branches(branches, int(subject.options.seed))
        if later:
            yield future_evidence(ChangedRuns.of(packed, later), pieces)
        yield swap_remarks(swaps)
        coupling = Coupling(Evidence.from_findings("coupling"))
        if subject.unpacked is None:
            coupling = explain_gradients(packed, pieces, swaps, hidden_has_context=True)
        yield coupling.evidence
        yield compare_parts(subject, Contrasts(packed, coupling.ignored), pieces)
        if subject.options.quick:
            gap = not_covered("leaks between branches that are not neighbours", "Leave out quick=True.")
            yield Evidence.from_findings("reach", coverage=[gap])
        fixed = branches.examples_with(branches.with_a_fixed_first_token)
        if fixed:
            note = "The step sorts its branches, and no other id would keep that one's place. Pass other examples."
            gap = not_covered(f"leaks from the first token of a branch in {numbered(fixed)}", note)
            yield Evidence.from_findings("reach", coverage=[gap])
        if not packed.is_live.any():
            message = "No gradient reaches the embedding. The step must call backward(), or return its loss."
            yield Evidence.from_findings("reach", [finding("dead-gradient", message)])

    def _untrained_forks(self, has_children: np.ndarray) -> Evidence:
        """Warn if the labelled tokens that get no gradient are all at forks. The step may treat one example so too."""
        tables = self.packed.tables
        is_untrained = self._branches.is_labelled & tables.seen["top"] & ~tables.nonzero("top")
        if not is_untrained.any() or (is_untrained & ~has_children).any():
            return Evidence.from_findings("forks")
        message = f"At {is_untrained.sum()} fork(s), no branch is trained on its first token, though the labels say so."
        fix = "Score each branch's first token from its parent. To compare the whole loss, pass unpacked=."
        gap = not_covered("the first token of each branch", message)
        return Evidence.from_findings("forks", [finding("loss-unlike-source", message, fix=fix)], coverage=[gap])

    def _account(self) -> Evidence:
        branches = self._branches
        lost = branches.examples_with(self.pieces.lost)
        shared = int(branches.lengths[branches.shares > 1].sum())
        measures = Measures(tokens=len(branches.ids), shared_tokens=shared, packed=True, lost=len(lost))
        if not lost:
            return Evidence.from_findings("pieces", measures=measures)
        message = f"The step never gives the model a branch of {numbered(lost)}."
        return Evidence("pieces", "differs", [finding("examples-lost", message)], measures)

    def paths_in(self, placed: PlacedVisit, ids: np.ndarray, is_live: np.ndarray) -> tuple[Paths, list[int]] | None:
        """Return the paths of one model call, and the example of each."""
        whole = self._branches.whole
        rows = [whole.ids[whole.span(example)].tolist() for example in range(whole.count)]
        ids = ids.ravel()[placed.grid]
        is_placed = placed.tokens[placed.grid] >= 0
        finder = TreeFinder(rows, set(ids[~is_placed].tolist()))
        is_special = np.isin(ids, whole.ids[~whole.changeable])
        return finder.find(torch.from_numpy(ids), torch.from_numpy(is_placed | is_live[placed.grid] | is_special))
