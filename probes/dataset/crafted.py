"""The examples of a probe batch: crafted text, real data, or random ids for a model with no tokenizer."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

from ..errors import InputError
from .formats import plain, tokenize

QUESTION = "The password for the lighthouse door is"
ANSWER = " marzipan"
#: A fact, two unrelated topics of uneven length, and a question that only the fact answers.
_TEXTS = (
    f"{QUESTION}{ANSWER}. Keep it safe: the password is{ANSWER}.",
    "Simmer the lentils with cumin until soft, then stir in lemon juice and a little salt before serving.",
    "Seven times eight is 56.",
    f"{QUESTION}{ANSWER}.",
)
_FILLER = (
    "The night train to the coast waits here for ten minutes while the crew changes.",
    "A violin has four strings, tuned in fifths.",
    "Water the seedlings in the morning, and move them outside once the last frost has passed.",
    "The loop ends when the counter reaches zero.",
    "Her goal in the final minute sent the match to extra time, and the crowd stayed to the end.",
)


@dataclass(frozen=True)
class PlantedFact:
    """Where the answer stands: the example, and the span of its tokens."""

    example: int
    start: int
    end: int


def crafted(tokenizer: Any) -> Iterator[list[int]]:
    """The planted fact and its question, then as many unrelated examples as are wanted."""
    fillers = (f"{number}. {text}" for number, text in zip(count(1), cycle(_FILLER)))
    for texts in (_TEXTS, fillers):
        for text in texts:
            yield tokenize([plain("", text, tokenizer)], tokenizer)[0].ids


def planted_fact(tokenizer: Any, examples: Sequence[list[int]]) -> PlantedFact | None:
    """None if the question did not make it into the batch whole."""
    asked = tokenize([plain(QUESTION, f"{ANSWER}.", tokenizer)], tokenizer)[0]
    if asked.ids not in examples:
        return None
    size = len(tokenizer(ANSWER, add_special_tokens=False)["input_ids"])
    return PlantedFact(examples.index(asked.ids), asked.prompt_length, asked.prompt_length + size)


def random_examples(lengths: Sequence[int], vocabulary: int, special: set[int], seed: int) -> Iterator[list[int]]:
    ordinary = [token for token in range(min(16, vocabulary // 2), min(vocabulary, 4096)) if token not in special]
    draw = random.Random(seed)
    for length in cycle(lengths):
        yield draw.choices(ordinary, k=length)


def fill_row(supply: Iterator[list[int]], examples: int | None, length: int | None) -> list[list[int]]:
    """So many examples, or as many as fill `length`. The longest are cut until the row fits."""
    taken: list[list[int]] = []
    total = 0
    for ids in supply:
        taken.append(ids)
        total += len(ids)
        if len(taken) == examples or (not examples and len(taken) > 1 and total >= (length or 0)):
            break
    if len(taken) < 2:
        raise InputError("There is only one example, and a leak needs two. Give at least two.")
    if length is None or total <= length:
        return taken
    if length < 2 * len(taken):
        raise InputError(f"{len(taken)} examples do not fit in {length} tokens. Raise --length, or lower --examples.")
    room = length
    sizes = {}
    for rank, index in enumerate(sorted(range(len(taken)), key=lambda i: len(taken[i]))):
        sizes[index] = min(len(taken[index]), room // (len(taken) - rank))
        room -= sizes[index]
    return [ids[: sizes[index] - 1] + ids[-1:] for index, ids in enumerate(taken)]
