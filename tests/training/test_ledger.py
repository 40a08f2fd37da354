"""Counting examples, and finding them in rows, against packers whose every step is known."""

import random
from collections import Counter
from itertools import chain, groupby

from hypothesis import given, settings
from hypothesis import strategies as st

from probes.layout.align import ExampleIndex, split_row
from probes.layout.token_search import as_key
from probes.training.epoch.ledger import Ledger, fates_of
from probes.training.provenance.hints import BoundaryHints

EOS = 2
HINTS = BoundaryHints({EOS}, {0}, {1}, {EOS})


def documents(seed):
    """They share an opening, as chats do, and some come twice."""
    draw = random.Random(seed)
    made = [[7, 8, 9, *draw.choices(range(10, 5000), k=draw.randint(2, 40)), EOS] for _ in range(draw.randint(5, 60))]
    return made + draw.choices(made, k=3)


def wrapped(docs, width):
    """Each row, as its pieces."""
    tagged = [(number, token) for number, doc in enumerate(docs) for token in doc]
    rows = [tagged[start : start + width] for start in range(0, len(tagged), width)]
    return [[[token for _, token in run] for _, run in groupby(row, key=lambda pair: pair[0])] for row in rows]


def fates(docs, pieces):
    index = ExampleIndex(docs)
    return fates_of(Ledger.of(Counter(map(as_key, pieces)), index, HINTS), index, HINTS)


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.integers(5, 64))
def test_a_stream_that_is_cut_into_rows_is_taken_apart_and_loses_nothing(seed, width):
    docs = documents(seed)
    rows = wrapped(docs, width)
    index = ExampleIndex(docs)
    for row in rows:
        assert split_row(index, list(chain(*row)), closers={EOS}).lengths == list(map(len, row))
    counted = fates(docs, chain(*rows))
    assert (counted.cut, counted.lost, counted.repeated, counted.unclaimed_tokens) == ([], [], [], 0)
    assert len(counted.split) == len(docs) - sum(piece in docs for piece in chain(*rows))


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.booleans())
def test_each_fate_is_counted(seed, adds_tokens):
    draw = random.Random(seed)
    docs = list(map(list, dict.fromkeys(map(tuple, documents(seed)))))
    chosen = [draw.choice(["whole", "lost", "repeated", "cut", "split"]) for _ in docs]
    pieces = []
    for doc, fate in zip(docs, chosen, strict=True):
        pieces += {"whole": [doc], "lost": [], "repeated": [doc, doc], "cut": [doc[:-2]], "split": [doc[:4], doc[4:]]}[
            fate
        ]
    if adds_tokens:
        pieces = [[1, *piece, 0, 0] for piece in pieces]
    counted = fates(docs, pieces)
    for fate in ("lost", "repeated", "cut", "split"):
        assert len(getattr(counted, fate)) == chosen.count(fate)


@given(st.integers(0, 10**6), st.integers(5, 64))
def test_a_stream_that_starts_again_loses_the_rest(seed, width):
    docs = list(map(list, dict.fromkeys(map(tuple, documents(seed)))))
    half = len(docs) // 2
    counted = fates(docs, chain(*wrapped(docs[:half] * 2, width)))
    # Pieces of the opening that all share may be dealt otherwise.
    assert len(counted.lost) + len(counted.cut) == len(docs) - half and len(counted.cut) <= 2
    assert 0.7 * half <= len(counted.repeated) <= half
