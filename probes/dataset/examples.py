"""A tokenized example, and the limits on its size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..errors import InputError

#: The most that one example may hold. A tokenizer that runs out of memory aborts the process, so it is never let.
MAX_TOKENS = 1 << 20
MAX_CHARACTERS = 1 << 23


@dataclass
class Example:
    ids: list[int]
    #: The tokens before the first that is trained on.
    prompt_length: int = 0
    place: str = ""
    #: (start, end) of each later stretch that is not trained on, such as a user's second turn.
    gaps: tuple[tuple[int, int], ...] = ()
    #: The row's value in the source's `group_column`.
    group: str | None = None

    @classmethod
    def masked(cls, ids: list[int], trained: np.ndarray) -> "Example":
        """Build an example from a loss mask, which is True for each token that has a label."""
        edges = np.flatnonzero(np.diff(trained, prepend=True, append=True)).tolist()
        gaps = tuple(zip(edges[::2], edges[1::2], strict=True))
        if gaps and gaps[0][0] == 0:
            return cls(ids, prompt_length=gaps[0][1], gaps=gaps[1:])
        return cls(ids, gaps=gaps)

    def trained(self) -> np.ndarray:
        """Return the loss mask: for each token, whether it has a label."""
        mask = np.ones(len(self.ids), dtype=bool)
        mask[: self.prompt_length] = False
        for start, end in self.gaps:
            mask[start:end] = False
        return mask

    @property
    def first_target(self) -> int:
        """The token at which the loss begins. Token 0 never counts, since nothing comes before it."""
        if not self.prompt_length and self.gaps and self.gaps[0][0] == 1:
            return self.gaps[0][1]
        return max(self.prompt_length, 1)


def refuse_many_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise InputError(f"{count:,} characters are past the limit of {MAX_CHARACTERS:,} in an example. Split it.")


def refuse_many_tokens(count: int) -> None:
    if count > MAX_TOKENS:
        raise InputError(f"the example is past the limit of {MAX_TOKENS:,} tokens. Split it.")


def within_vocabulary(examples: Iterator[Example], size: int | None) -> Iterator[Example]:
    """Yield the examples, and raise at the first that holds a token id past the vocabulary."""
    for example in examples:
        if size and max(example.ids) >= size:
            raise InputError(f"{example.place}: token id {max(example.ids)} is past the vocabulary of {size}.")
        yield example
