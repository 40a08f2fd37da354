"""Which examples the A/B holds out, and which it trains on side by side."""

import random
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice

from ...dataset.examples import Example
from ...errors import InputError
from .arms import Settings

ORDERS = ("shuffled", "data", "groups")


@dataclass
class Split:
    """The examples, split so that no group is both trained on and held out."""

    settings: Settings
    #: One example of each held-out group, so that their losses are independent.
    held_out: list[Example]
    #: The examples to train on, and the same ones by group.
    training: list[Example]
    groups: list[list[Example]]

    @classmethod
    def of(cls, examples: list[Example], settings: Settings) -> "Split":
        """Hold out whole groups, up to a third of the examples."""
        if settings.order not in ORDERS:
            raise InputError(f"--order must be one of {', '.join(ORDERS)}, not {settings.order!r}.")
        room = len(examples) // 3
        groups = _groups(examples, largest_by_prompt=room // 2)
        random.Random(0).shuffle(groups)
        held_out: list[Example] = []
        trained_groups = []
        for group in groups:
            if len(held_out) < settings.held_out and len(group) <= room:
                held_out.append(examples[group[len(held_out) % len(group)]])
                room -= len(group)
            else:
                trained_groups.append(group)
        trained = list(chain.from_iterable(trained_groups))
        if len(held_out) < 2 or len(trained) < settings.batch_size:
            raise InputError(_too_few(len(examples), len(groups), settings))
        if settings.order == "data":
            trained.sort()
        return cls(
            settings,
            held_out,
            training=[examples[index] for index in trained],
            groups=[[examples[index] for index in group] for group in trained_groups],
        )

    def steps(self, seed: int) -> list[list[Example]]:
        """Return the examples of each step, from as many epochs as it takes."""
        rng = random.Random(seed)
        stream = chain.from_iterable(self._epoch(rng) for _ in count())
        return [list(islice(stream, self.settings.batch_size)) for _ in range(self.settings.steps)]

    def _epoch(self, rng: random.Random) -> Iterator[Example]:
        """Shuffle the runs of examples that stay together."""
        if self.settings.order == "groups":
            runs = self.groups
        elif self.settings.order == "data":
            runs = self._consecutive_batches(rng)
        else:
            runs = [[example] for example in self.training]
        return chain.from_iterable(rng.sample(runs, len(runs)))

    def _consecutive_batches(self, rng: random.Random) -> list[list[Example]]:
        """Cut the data into full batches. Those examples that are left over differ from epoch to epoch."""
        size = self.settings.batch_size
        first = rng.randint(0, len(self.training) % size)
        return [self.training[start : start + size] for start in range(first, len(self.training) - size + 1, size)]


def _groups(examples: list[Example], *, largest_by_prompt: int) -> list[list[int]]:
    """Return the indices of each group: the examples with one `group`, or else one prompt, or else the same tokens.

    A prompt that more than `largest_by_prompt` examples have is a template, and makes no group.
    """
    prompts = [tuple(example.ids[: example.prompt_length]) for example in examples]
    prompt_counts = Counter(prompts)
    groups: dict[Hashable, list[int]] = {}
    for index, (example, prompt) in enumerate(zip(examples, prompts, strict=True)):
        key: Hashable
        if example.group is not None:
            key = example.group
        elif prompt and prompt_counts[prompt] <= largest_by_prompt:
            key = prompt
        else:
            key = tuple(example.ids)
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _too_few(examples: int, groups: int, settings: Settings) -> str:
    problem = f"{examples} example(s) have a token to train on within {settings.example_length}"
    need = f"too few for batches of {settings.batch_size} and a held-out set"
    if groups == examples:
        return f"{problem}, {need}. Give more, or lower --batch-size."
    return (
        f"{problem}, in {groups} group(s): {need} of two whole groups. "
        "Give more, lower --batch-size, or name smaller groups with --group-column."
    )
