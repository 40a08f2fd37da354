"""What `Layout` says may read what, compared with a plain loop."""

import random
from itertools import product

import pytest
import torch

from probes.layout.layout import Layout

SEEDS = range(40)
both_directions = pytest.mark.parametrize("causal", [True, False])


def random_layout(seed):
    """Up to three rows of short stretches. Each is padding or part of any example, and is text, image or video."""
    rng = random.Random(seed)
    rows = rng.randint(1, 3)
    width = rng.randint(1, 12)
    numbers = []
    modality = []
    while len(numbers) < rows * width:
        numbers += [rng.randint(-1, 2)] * rng.randint(1, 4)
    while len(modality) < rows * width:
        modality += [rng.choice([0, 0, 1, 2])] * rng.randint(1, 4)
    numbers[rng.randrange(rows * width)] = 0

    def as_rows(values):
        return torch.tensor(values[: rows * width]).view(rows, width)

    return Layout(Layout.parse(as_rows(numbers), (rows, width)).owner, modality=as_rows(modality))


def reads(layout, query, key, *, causal, two_way=True):
    """Whether one token may read another. Both index the flattened batch."""
    owner = layout.owner.flatten().tolist()
    modality = layout.modality.flatten().tolist()
    if owner[query] < 0 or owner[query] != owner[key]:
        return False
    if not causal or key <= query:
        return True
    between = {(owner[token], modality[token]) for token in range(query, key + 1)}
    in_one_image = modality[query] > 0 and len(between) == 1
    return two_way and in_one_image


def token_sets(layout, seed):
    """No token, each single token, a few random sets, and all tokens."""
    rng = random.Random(seed)
    tokens = list(range(layout.size))
    samples = [rng.sample(tokens, rng.randint(1, layout.size)) for _ in range(3)]
    return [[], *([token] for token in tokens), *samples, tokens]


def marked(layout, tokens):
    return layout.marked(torch.tensor(tokens, dtype=torch.long))


def test_the_random_layouts_hold_the_hard_cases():
    layouts = [random_layout(seed) for seed in SEEDS]
    assert any(layout.shape[0] > 1 for layout in layouts)
    assert any((~layout.real[:, :-1] & layout.real[:, 1:]).any() for layout in layouts)
    assert any(layout.owner[layout.real].diff().lt(0).any() for layout in layouts)
    assert any((layout.horizon > torch.arange(layout.shape[1]))[layout.real].any() for layout in layouts)


@both_directions
@pytest.mark.parametrize("two_way", [True, False])
def test_may_read(causal, two_way):
    for seed in SEEDS:
        layout = random_layout(seed)
        rng = random.Random(seed)
        queries = rng.sample(range(layout.size), layout.size)
        keys = rng.choices(range(layout.size), k=layout.size + 2)
        expected = [[reads(layout, query, key, causal=causal, two_way=two_way) for key in keys] for query in queries]
        actual = layout.may_read(torch.tensor(queries), torch.tensor(keys), causal=causal, two_way=two_way)
        assert actual.tolist() == expected, seed


@both_directions
def test_context_of(causal):
    for seed in SEEDS:
        layout = random_layout(seed)
        for queries in token_sets(layout, seed):
            pairs = product(queries, range(layout.size))
            keys = [key for query, key in pairs if reads(layout, query, key, causal=causal)]
            assert torch.equal(layout.context_of(marked(layout, queries), causal=causal), marked(layout, keys)), seed


@both_directions
def test_readers_of(causal):
    for seed in SEEDS:
        layout = random_layout(seed)
        for keys in token_sets(layout, seed):
            pairs = product(range(layout.size), keys)
            queries = [query for query, key in pairs if reads(layout, query, key, causal=causal)]
            assert torch.equal(layout.readers_of(marked(layout, keys), causal=causal), marked(layout, queries)), seed


@both_directions
@pytest.mark.parametrize("two_way", [True, False])
def test_allowed_is_may_read_in_each_row_and_lets_padding_see_itself(causal, two_way):
    for seed in SEEDS:
        layout = random_layout(seed)
        rows, width = layout.shape
        expected = torch.eye(width, dtype=torch.bool).repeat(rows, 1, 1)
        for row, query, key in product(range(rows), range(width), range(width)):
            if reads(layout, row * width + query, row * width + key, causal=causal, two_way=two_way):
                expected[row, query, key] = True
        assert torch.equal(layout.allowed(causal=causal, two_way=two_way), expected), seed
        queries = slice(width // 2, width // 2 + 3)
        assert torch.equal(layout.allowed(causal=causal, two_way=two_way, queries=queries), expected[:, queries]), seed
