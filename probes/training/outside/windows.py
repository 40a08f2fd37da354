"""Changing a part of each example: its earlier tokens must not move, and its later ones must, on whatever rank."""

import random
from dataclasses import dataclass

import numpy as np

from ...codes import finding
from ...evidence import Evidence
from ...measures import not_covered, percent
from ...runtime import introspect
from .lineup import Lineup
from .pieces import Pieces
from .settling import ChangedRuns, TokenChange, settle

_LATER_TOKENS = "seeing later tokens"


@dataclass(frozen=True, eq=False)
class Windows:
    #: Whether the hidden states that are watched depend on other tokens, and so come from past the embedding.
    hidden_has_context: bool
    #: Whether no token was seen to read a later one.
    is_causal: bool
    #: The tokens of which that holds.
    steady: np.ndarray
    evidence: Evidence


def probe_windows(packed: Lineup, pieces: Pieces, *, trains_next_tokens: bool) -> Windows:
    subject = packed.subject
    examples = subject.examples
    causal = subject.options.causal
    if causal is None:
        causal = introspect.declared_causal(introspect.find_core(subject.stepper.model))
    if not packed.tables.has_forward:
        gaps = [] if causal is False else [not_covered(_LATER_TOKENS, "No module shows the model's hidden states.")]
        return Windows(
            False, False, np.zeros(len(examples.ids), dtype=bool), Evidence.from_findings("windows", coverage=gaps)
        )

    draw = random.Random(int(subject.options.seed))
    steady = np.full(len(examples.ids), causal is not False)
    if causal is None and trains_next_tokens:  # A prompt that is not trained may be read both ways.
        steady = packed.tables.nonzero("top")
    changes = []
    ways = (False, True) if pieces.split else (False,)
    for is_last in ways:
        window = np.zeros(len(examples.ids), dtype=bool)
        for example in subject.everyone:
            window[_window(pieces, example, draw, is_last=is_last)] = True
        ids = examples.swapped(window, draw.randrange(1 << 30))
        earlier = _running_count(ids != examples.ids, pieces) == 0
        changes.append(TokenChange(ids, earlier & steady, np.zeros_like(earlier)))
    observations = [packed.observe(change.ids) for change in changes]

    by_token = packed.moved_in(observations[0]).by_token
    moved = (by_token["hidden"] + by_token["scored"]) > 0
    changed = changes[0].ids != examples.ids
    evidence = [_context_lost(packed, pieces, changed, moved)]
    if pieces.split and not evidence[0].findings and (moved & ~changed).any():
        evidence.append(_gradient_lost(packed, pieces))
    runs = ChangedRuns.of(packed, changes, observations)
    if causal or trains_next_tokens:
        evidence.append(future_evidence(runs, pieces))
    elif runs.above(0):
        note = "Tokens of this model read later ones. If they must not, pass causal=True; if they may, causal=False."
        evidence.append(Evidence.from_findings("windows", coverage=[not_covered(_LATER_TOKENS, note)]))
    gravest = max(reversed(evidence), key=lambda item: (len(item.findings), len(item.coverage)))
    is_causal = bool(causal) or (causal is None and not gravest.coverage)
    return Windows(bool((moved & ~changed).any()), is_causal, steady & is_causal, gravest)


def _window(pieces: Pieces, example: int, draw: random.Random, *, is_last: bool) -> slice:
    """Return the tokens to change: a whole shard of a split example, and otherwise a part of the second half."""
    stretches = pieces.of(example)
    if example in pieces.split:
        return (stretches[-1] if is_last else draw.choice(stretches[:-1])).tokens
    span = pieces.examples.span(example)
    length = span.stop - span.start
    start = span.start + draw.randint((length + 2) // 3, max(2 * length // 3, 1))
    return slice(min(start, span.stop), min(start + max(length // 6, 1), span.stop))


def _running_count(tokens: np.ndarray, pieces: Pieces) -> np.ndarray:
    """Return how many of these tokens each token's example holds, up to and with that token."""
    examples = pieces.examples
    counts = tokens.cumsum()
    return counts - (counts - tokens)[examples.starts][examples.owner]


def future_evidence(runs: ChangedRuns, pieces: Pieces) -> Evidence:
    settled = settle(runs)
    for reading in sorted(settled.moved):
        _, moved = settled.runs.worst(reading)
        example = int(pieces.examples.owner[moved.argmax()])
        tokens = moved > settled.thresholds[reading]
        message = (
            f"Tokens can see later tokens. When later ones change, example {pieces.number(example)} "
            f"({pieces.where(example, tokens)}) moves by up to {percent(float(moved.max()))}. It should not move."
        )
        measures = pieces.fault(example, tokens)
        return Evidence.from_findings("windows", [finding("sees-future", message)], measures=measures)
    gaps = [not_covered(_LATER_TOKENS, "The step's own noise is too large to tell.")] if settled.unclear else []
    return Evidence.from_findings("windows", coverage=gaps)


def _context_lost(packed: Lineup, pieces: Pieces, changed: np.ndarray, moved: np.ndarray) -> Evidence:
    """Look for a shard that does not move when the shard before it changes, in a model whose tokens read each other."""
    examples = pieces.examples
    seen = packed.tables.seen["hidden"] | packed.tables.seen["scored"]
    is_after = (_running_count(changed, pieces) > 0) & ~changed & seen
    for example in pieces.split:
        stretches = pieces.of(example)
        for before, after in zip(stretches, stretches[1:], strict=False):
            is_tested = changed[before.tokens][-2:].any() and is_after[after.token] and before.rank != after.rank
            if is_tested and not moved[after.tokens].any() and _reads_context(packed):
                tokens = np.zeros(len(examples.ids), dtype=bool)
                tokens[after.tokens] = True
                message = (
                    f"{pieces.named(example, tokens)} cannot see its own earlier tokens, "
                    f"which are on rank {before.rank}."
                )
                fix = "Let attention reach across the ranks that share a row, or keep each example on one rank."
                lost = finding("differs-from-solo", message, fix=fix)
                return Evidence.from_findings("windows", [lost], measures=pieces.fault(example, tokens))
    return Evidence.from_findings("windows")


def _reads_context(packed: Lineup) -> bool:
    """Return whether any hidden state moves with the token before it. One that is taken too early does not."""
    examples = packed.subject.examples
    some = examples.offset == 0  # A regular pattern might be just the tokens of one rank.
    some |= np.random.default_rng(0).random(len(some)) < 0.5
    by_token = packed.moved_in(packed.observe(examples.swapped(some, 1))).by_token
    return bool(((by_token["hidden"] + by_token["scored"]) * ~some).any())


def _gradient_lost(packed: Lineup, pieces: Pieces) -> Evidence:
    """Stop the loss's gradient on one rank. Its tokens must still get one, from the later tokens that read them."""
    examples = pieces.examples
    peers = packed.subject.stepper.peers
    is_trained = packed.tables.nonzero("top")
    for example in pieces.split:
        stretches = pieces.of(example)
        for before, after in zip(stretches, stretches[1:], strict=False):
            if before.rank == after.rank or not is_trained[after.token] or before.tokens.stop != after.token:
                continue
            stopped = packed.tables_of(packed.observe(examples.ids, stops_top=peers.rank == before.rank))
            if stopped.nonzero("gradient")[before.tokens].any() or not stopped.nonzero("gradient")[after.token]:
                return Evidence.from_findings("windows")
            tokens = np.zeros(len(examples.ids), dtype=bool)
            tokens[before.tokens] = True
            message = (
                f"{pieces.named(example, tokens)} is read by its later tokens on rank "
                f"{after.rank}, but gets no gradient from them."
            )
            fix = "Exchange keys and values with a collective that has a backward pass, as torch.distributed.nn does."
            lost = finding("gradients-differ", message, fix=fix)
            return Evidence.from_findings("windows", [lost], measures=pieces.fault(example, tokens))
    return Evidence.from_findings("windows")
