"""The examples of a probe batch: crafted text, real data, or random ids for a model with no tokenizer."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, cycle, islice, takewhile
from typing import TYPE_CHECKING

from ..errors import InputError
from .render.tokenizing import plain_text, tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

QUESTION = "The password for the lighthouse door is"
ANSWER = " marzipan"
#: A fact, two unrelated topics of uneven length, and a question that only the fact answers.
_TEXTS = (
    f"{QUESTION}{ANSWER}. Keep it safe: the password is{ANSWER}.",
    "Simmer the lentils with cumin until soft, then stir in lemon juice and a little salt before serving.",
    "Seven times eight is 56.",
    f"{QUESTION}{ANSWER}.",
)
_FACT_AND_QUESTION = (0, 3)
#: A long example goes this many tokens past a window, and has at least so many.
_PAST_A_WINDOW = 16
_SHORTEST_LONG = 32
_FILLER = (
    "The night train to the coast waits here for ten minutes while the crew changes.",
    "A violin has four strings, tuned in fifths.",
    "Water the seedlings in the morning, and move them outside once the last frost has passed.",
    "The loop ends when the counter reaches zero.",
    "Her goal in the final minute sent the match to extra time, and the crowd stayed to the end.",
)
#: The branches of the crafted tree, each as (its parent, its length). A second tree shares the row.
#:
#:     0 - 1              8 - 9
#:       - 2 - 3            - 10
#:           - 4 - 5
#:               - 6
#:       - 7
_BRANCHES = ((None, 10), (0, 11), (0, 5), (2, 2), (2, 6), (4, 3), (4, 9), (0, 1), (None, 4), (8, 3), (8, 4))
TREE_TOKENS = sum(length for _, length in _BRANCHES)


@dataclass(frozen=True)
class PlantedFact:
    """Where the answer stands: the example, and the span of its tokens."""

    example: int
    start: int
    end: int


def crafted(tokenizer: "Tokenizer") -> Iterator[list[int]]:
    """Yield the planted fact and its question, then as many unrelated examples as are wanted."""
    fillers = (f"{number}. {text}" for number, text in zip(count(1), cycle(_FILLER)))
    for text in chain(_TEXTS, fillers):
        (example,) = tokenize([plain_text("", text, tokenizer)], tokenizer)
        yield example.ids


def planted_fact(tokenizer: "Tokenizer", examples: Sequence[list[int]]) -> PlantedFact | None:
    """Find the answer to the planted fact. None if its question did not make it into the batch whole."""
    (question,) = tokenize([plain_text(QUESTION, f"{ANSWER}.", tokenizer)], tokenizer)
    if question.ids not in examples:
        return None
    answer_length = len(tokenizer(ANSWER, add_special_tokens=False)["input_ids"])
    start = question.prompt_length
    return PlantedFact(examples.index(question.ids), start, start + answer_length)


def random_examples(lengths: Sequence[int], vocabulary: int, special: set[int], seed: int) -> Iterator[list[int]]:
    """Yield examples of random ordinary tokens without end, going round these lengths."""
    lowest = min(16, vocabulary // 2)
    ordinary = [token for token in range(lowest, min(vocabulary, 4096)) if token not in special]
    rng = random.Random(seed)
    for length in cycle(lengths):
        yield rng.choices(ordinary, k=length)


def crafted_tree(supply: Iterator[list[int]], length: int, *, window: int = 0) -> list[list[int]]:
    """Cut the supply's tokens into examples that make a tree of `length` tokens, with forks below forks.

    The first prompt is made long enough that a `window` ends inside its answers, as far as `length` allows.
    """
    if length < TREE_TOKENS:
        raise InputError(f"The crafted tree needs {TREE_TOKENS} tokens or more, and has room for {length}.")
    room = max(length - window, TREE_TOKENS)
    sizes = [size * room // TREE_TOKENS for _, size in _BRANCHES]
    sizes[0] += length - sum(sizes)
    pool = list(islice(chain.from_iterable(supply), 2 * length))
    if len(set(pool)) < len(_BRANCHES):
        raise InputError("The data holds too few different tokens for a tree. Give more, or leave out --data.")
    tokens = cycle(pool)
    paths: dict[int | None, list[int]] = {None: []}
    openings = set[tuple[int | None, int]]()
    for branch, ((parent, _), size) in enumerate(zip(_BRANCHES, sizes, strict=True)):
        first = next(token for token in tokens if (parent, token) not in openings)
        openings.add((parent, first))
        paths[branch] = [*paths[parent], first, *islice(tokens, size - 1)]
    parents = {parent for parent, _ in _BRANCHES}
    return [path for branch, path in paths.items() if branch not in parents]


def fill_row(supply: Iterator[list[int]], examples: int | None, length: int | None) -> list[list[int]]:
    """Take so many examples, or as many as fill `length`. The longest are cut until the row fits."""
    row: list[list[int]] = []
    total = 0
    for ids in supply:
        row.append(ids)
        total += len(ids)
        is_full = len(row) == examples if examples else len(row) > 1 and total >= (length or 0)
        if is_full:
            break
    if len(row) < 2:
        raise InputError("There is only one example, and a leak needs two. Give at least two.")
    if length is None or total <= length:
        return row
    if length < 2 * len(row):
        raise InputError(f"{len(row)} examples do not fit in {length} tokens. Raise --length, or lower --examples.")
    return _cut_to_fit(row, length)


def fill_with_long_examples(
    supply: Iterator[list[int]], examples: int | None, length: int, windows: Iterable[int]
) -> list[list[int]]:
    """Fill a row from an endless supply of short examples, and make some of them long.

    The longest has a quarter of the row, or passes the widest of the model's `windows` that fits. Each of the next has
    half as much. With a number of `examples`, they share out the rest of the row.
    """
    row = fill_row(supply, examples or len(_TEXTS), None)
    room = length - sum(map(len, row))
    if room < 0:
        return fill_row(iter(row), examples, length)
    longest = max([length // 4, *(size + _PAST_A_WINDOW for size in windows if size + _PAST_A_WINDOW <= room)])
    if examples:
        free = [index for index in range(examples) if index not in _FACT_AND_QUESTION] or [0]
        first = min(room, max(longest, room // len(free)))
        for rank, index in enumerate(free):
            extra = room // (len(free) - rank) if rank else first
            row[index] = _lengthened(row[index], len(row[index]) + extra, supply)
            room -= extra
        return row
    halves = takewhile(lambda size: size >= _SHORTEST_LONG, (longest >> times for times in count()))
    # The rest of a long row holds examples of middling length, between short ones.
    for size in chain(halves, cycle([0, length // 64])):
        if room < 2:
            break
        ids = next(supply)
        ids = _lengthened(ids, min(max(size, len(ids)), room), supply)
        row.append(ids)
        room -= len(ids)
    row[1] = _lengthened(row[1], len(row[1]) + room, supply)
    return row


def _lengthened(ids: list[int], size: int, supply: Iterator[list[int]]) -> list[int]:
    """Return the example at this size, with its last token kept. More tokens come from inside further examples."""
    inner = chain.from_iterable(other[1:-1] for other in supply)
    return [*islice(chain(ids[:-1], inner), size - 1), ids[-1]]


def _cut_to_fit(row: list[list[int]], length: int) -> list[list[int]]:
    """Give each example an equal share of the room that the shorter ones leave. Each keeps its last token."""
    room = length
    sizes = {}
    shortest_first = sorted(range(len(row)), key=lambda index: len(row[index]))
    for rank, index in enumerate(shortest_first):
        sizes[index] = min(len(row[index]), room // (len(row) - rank))
        room -= sizes[index]
    return [ids[: sizes[index] - 1] + ids[-1:] for index, ids in enumerate(row)]
