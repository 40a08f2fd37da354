"""The arguments with which TRL describes a tree to its own attention. Their names all begin with `tree_`.

The row is cut into chains, and the queries of each chain read the keys at its slice of `tree_kv_index`.
"""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .layout import Layout

_CHAIN_KEYS = ("tree_kv_index", "tree_cu_chains_q", "tree_cu_chains_k")


def describes_the_tree(key: str) -> bool:
    return re.match(r"tree_(kv_index|cu_|max_seqlen|segment_|level_sizes|n_chunks|paths|sizes)", key) is not None


def has_chains(batch: Mapping[str, Any]) -> bool:
    return all(isinstance(batch.get(key), Tensor) for key in _CHAIN_KEYS)


def tree_keys(batch: Mapping[str, Any]) -> frozenset[str]:
    """Return the arguments that describe the tree. They hold for the whole row, and for no part of it."""
    return frozenset(filter(describes_the_tree, batch))


def depths_by_chains(batch: Mapping[str, Any]) -> Tensor | None:
    """Return [1, tokens]: how many keys before its own each token is given. None if the batch has no chains."""
    if not has_chains(batch):
        return None
    sizes, key_counts = (batch[key].flatten().cpu().long().diff() for key in _CHAIN_KEYS[1:])
    ranges = [torch.arange(keys - size, keys) for size, keys in zip(sizes, key_counts, strict=False) if size > 0]
    return torch.cat(ranges)[None] if ranges else None


def has_wrong_chains(batch: Mapping[str, Any], layout: Layout) -> bool:
    """Return whether some chain is given other keys than those on its path."""
    if not has_chains(batch) or layout.shape[0] != 1:
        return False
    index, query_edges, key_edges = (batch[key].flatten().tolist() for key in _CHAIN_KEYS)
    parents = layout.parent[0].tolist()
    for (start, stop), (first, last) in zip(pairwise(query_edges), pairwise(key_edges), strict=False):
        if stop <= start:  # The rest pads this rank's batch to the size of another's.
            break
        keys = index[first:last]
        if stop > len(parents) or keys != _path_to(stop - 1, parents) or keys[start - stop :] != [*range(start, stop)]:
            return True
    return max(query_edges) != int(layout.real.sum())


def true_chains(batch: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """Return the arguments that give each chain the keys on its path, for a row with no padding."""
    parents = layout.parent[0].tolist()
    edges = [*layout.starts[0].nonzero()[:, 0].tolist(), len(parents)]
    paths = [_path_to(stop - 1, parents) for stop in edges[1:]]
    values = ([column for path in paths for column in path], edges, [0, *accumulate(map(len, paths))])
    chains = {key: batch[key].new_tensor(value) for key, value in zip(_CHAIN_KEYS, values, strict=True)}
    longest_chain = int(torch.tensor(edges).diff().max())
    return chains | {"tree_max_seqlen_q": longest_chain, "tree_max_seqlen_k": max(map(len, paths))}


def _path_to(column: int, parents: list[int]) -> list[int]:
    path = [column]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path[::-1]
