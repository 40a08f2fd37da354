"""Hidden states and gradients stay on their device. These bring a few numbers a token to the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

#: Tokens that are held in float64 at one time.
_CHUNK = 1024


def kept(values: Tensor) -> Tensor:
    """Where they are, except on Apple's GPUs, which have no float64 to compare them in."""
    return values.detach().cpu() if values.is_mps else values.detach()


def fetched(parts: Sequence[Tensor]) -> list[Tensor]:
    """These tensors on the host, for one wait on the device. They may differ in their first axis alone."""
    if not parts:
        return []
    whole = torch.cat([part.to(parts[0].device) for part in parts]).cpu()
    return list(whole.split([len(part) for part in parts]))


def products(first: Tensor, second: Tensor) -> Tensor:
    """[tokens, 3] in float64: the size of each token's vector on either side, and their dot product."""
    found = []
    for ours, theirs in zip(first.split(_CHUNK), second.split(_CHUNK), strict=True):
        ours = ours.double()
        theirs = theirs.double()
        found.append(torch.stack([ours.norm(dim=-1), theirs.norm(dim=-1), (ours * theirs).sum(-1)], -1))
    return torch.cat(found)


def as_index(tokens: Tensor) -> Tensor | slice:
    """A slice where these rising indices have no gap. It copies nothing, and sends the device no index."""
    first = int(tokens[0])
    last = int(tokens[-1])
    return slice(first, last + 1) if last - first + 1 == len(tokens) else tokens
