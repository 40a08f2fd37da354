"""A tree as the figures draw it: its stretches of tokens, and which examples pass through each."""

from typing import Any

import torch

from ...layout.layout import Layout


def branches_of(layout: Layout) -> list[dict[str, Any]]:
    """Return each run of neighbouring tokens that the same examples pass through, in the order of the batch.

    `start` and `end` index the flattened batch. `parent` is the place in the list of the branch before it, or None.
    """
    counts = layout.paths_through.flatten()
    opens = layout.starts.flatten() | (counts != counts.roll(1))
    starts = opens.nonzero()[:, 0].tolist()
    real = layout.real.flatten().tolist()
    parents = layout.parent.flatten().tolist()
    spans = [(start, end) for start, end in zip(starts, [*starts[1:], layout.size], strict=True) if real[start]]
    by_last_token = {end - 1: place for place, (_, end) in enumerate(spans)}
    branches: dict[int, dict[str, Any]] = {
        start: {"start": start, "end": end, "parent": by_last_token.get(parents[start]), "examples": []}
        for start, end in spans
    }
    for number, path in enumerate(layout.tokens, 1):
        for start in path[opens[path]].tolist():
            branches[start]["examples"].append(number)
    return list(branches.values())


def last_branches(layout: Layout, examples: list[int]) -> torch.Tensor:
    """Return, as [rows, tokens] Booleans, the tokens of these examples that the fewest others share.

    Those are an example's own, unless it is another's prefix or twin.
    """
    counts = layout.paths_through.flatten()
    paths = [layout.tokens[example] for example in examples]
    lasts = [path[counts[path] == counts[path[-1]]] for path in paths]
    return layout.marked(torch.cat([torch.zeros(0, dtype=torch.long), *lasts]))


def containing(layout: Layout, examples: list[int]) -> list[list[bool]]:
    """Return, as [reader, source], whether the whole source lies on the reader's path."""
    ends = layout.last_tokens[examples]
    return layout.may_read(ends, ends, causal=True).tolist()
