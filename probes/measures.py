"""The keys of `Result.measures`. docs/reports.md explains each; a key is absent where it was not measured."""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict

THE_LOSS = "the loss"
WEIGHT_GRADIENTS = "the weights' gradients against unpacked"


#: The parts whose gap another probe can close.
CoverageKey = Literal["loss", "end-of-forward", "output"]


class _Keyed(TypedDict, total=False):
    #: What code goes by. `part` is a phrase for the reader.
    key: CoverageKey


class Coverage(_Keyed):
    """One part of the training step, and how far the verdict speaks for it."""

    part: str
    state: Literal["probed", "stand-in", "not-covered"]
    note: str


def probed(part: str, note: str) -> Coverage:
    return Coverage(part=part, state="probed", note=note)


def stand_in(part: str, used: str) -> Coverage:
    """`used` completes "Probed with ..."."""
    return Coverage(part=part, state="stand-in", note=used)


def not_covered(part: str, note: str, *, key: CoverageKey | None = None) -> Coverage:
    entry = Coverage(part=part, state="not-covered", note=note)
    if key is not None:
        entry["key"] = key
    return entry


def distinct(coverage: Iterable[Coverage]) -> list[Coverage]:
    """Return every part once for each state, in the order that it was first named."""
    return list({(entry["part"], entry["state"]): entry for entry in coverage}.values())


def stand_in_notes(coverage: Iterable[Coverage]) -> list[str]:
    return [entry["note"] for entry in coverage if entry["state"] == "stand-in"]


class Measures(TypedDict, total=False):
    # The call.
    examples: int
    tokens: int
    shape: list[int]
    lengths: list[list[int]]
    arguments: list[str]
    backend: str | None
    dtype: str
    training: bool
    causal: bool | None
    returns_loss: bool
    side_inputs: dict[str, list[int]]
    source_lengths: list[list[int]]
    # What ran.
    coverage: list[Coverage]
    stand_ins: list[str]
    skipped: list[str]
    passes: dict[str, int]
    same_as: str
    pairs: int
    gradient_pairs: int
    swap_pairs: int
    future_cuts: list[list[int]]
    control: str
    # What the probes saw.
    gradient_share: float
    gradient_stray: float
    swap_change: float
    swap_floor: float
    parameter_change: float
    solo_difference: float
    solo_floor: float
    solo_ratio: float
    # Where.
    modules: list[str]
    leaking_pairs: list[list[int]]
    leaking_pairs_complete: bool
    worst_pair: list[int]
    worst_tokens: dict[str, list[int]]
    reach: int
    # The census.
    repaired: dict[str, Any]
    # The figures.
    attention_crossing: float
    attention_on_sinks: float
    attention_if_uniform: float
    loss_change: float
    kl_divergence: float
    planted_fact: dict[str, Any]
    # The loss.
    packed_loss: float
    unpacked_loss: float
    gradient_gap: float
    gradient_floor: float
    loss_weight_ratios: list[float]
    # Trainers.
    calls: list[dict[str, Any]]
    packed: bool
    separation: str
    boundaries: list[str]
    truncated: int
    split: int
    tokens_lost: int
    dataset: str
    rank: int
    probed: list[dict[str, Any]]
