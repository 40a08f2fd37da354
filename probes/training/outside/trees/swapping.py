"""The swap in a tree. All forks with equally many forks above them share their runs."""

import numpy as np

from ....checks.plans import separating_codes
from ..settling import TokenChange
from ..subject import Subject
from .branches import Branches


def between_branches(branches: Branches, subject: Subject) -> list[TokenChange]:
    """Return changes that separate every two branches of each fork. `subject` has the caller's examples."""
    changes: list[TokenChange] = []
    for level in range(int(branches.level.max()) + 1):
        forks = [fork for fork in branches.forks if branches.level[fork[0]] == level]
        members = np.concatenate(forks)
        places = np.concatenate([np.arange(len(fork)) for fork in forks])
        places = places % 2 if subject.options.quick else places
        for column in separating_codes(max(int(places.max()) + 1, 2)).numpy()[places].T:
            swapped = members[column].tolist()
            tokens = branches.of(swapped) | branches.below(swapped)
            if tokens.any():
                coupled = branches.on_paths(subject.with_their_groups(branches.examples_with(swapped)))
                ids = branches.swapped(tokens, int(subject.options.seed) + len(changes))
                changes.append(TokenChange(ids, ~tokens, ~branches.of(coupled)))
    return changes


def within_branches(branches: Branches, seed: int) -> list[TokenChange]:
    """Return changes to the second half of each last branch, and of each other one. Earlier tokens must not move."""
    is_late = 2 * branches.offset >= branches.lengths[branches.owner]
    changes = []
    for chosen in (branches.is_leaf, ~branches.is_leaf):
        ids = branches.swapped(is_late & chosen[branches.owner], seed)
        changed = np.unique(branches.owner[ids != branches.ids]).tolist()
        later = (is_late & branches.of(changed)) | branches.below(changed)
        if changed:
            changes.append(TokenChange(ids, ~later, np.zeros_like(later)))
    return changes
