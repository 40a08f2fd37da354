"""The keys of `Result.measures`. docs/reports.md explains each; a key is absent where it was not measured."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypedDict

CoverageKey = Literal[
    "loss",
    "unpacked-loss",
    "source-labels",
    "unpacked-gradients",
    "parameter-gradients",
    "end-of-forward",
    "output",
    "loss-at-forks",
]


class KeyedPart(NamedTuple):
    """A part of the step that some code asks about. Code goes by the key, and the reader gets the phrase."""

    key: CoverageKey
    phrase: str


THE_LOSS = KeyedPart("loss", "the loss")
LOSS_AT_FORKS = KeyedPart("loss-at-forks", "the loss at the forks")
UNPACKED_LOSS = KeyedPart("unpacked-loss", "the loss against unpacked")
SOURCE_LABELS = KeyedPart("source-labels", "the source's labels")
WEIGHT_GRADIENTS = KeyedPart("unpacked-gradients", "the weights' gradients against unpacked")
PARAMETER_GRADIENTS = KeyedPart("parameter-gradients", "parameter gradients")
END_OF_FORWARD = KeyedPart("end-of-forward", "the end of the model's forward")

CoverageState = Literal["probed", "stand-in", "not-covered"]


class _Keyed(TypedDict, total=False):
    key: CoverageKey


class Coverage(_Keyed):
    """One part of the training step, and how far the verdict speaks for it."""

    part: str
    state: CoverageState
    note: str


def probed(part: str | KeyedPart, note: str) -> Coverage:
    return _entry(part, "probed", note)


def stand_in(part: str | KeyedPart, used: str) -> Coverage:
    """Name what stood in for this part, in words that complete "Probed with ..."."""
    return _entry(part, "stand-in", used)


def not_covered(part: str | KeyedPart, note: str) -> Coverage:
    return _entry(part, "not-covered", note)


def _entry(part: str | KeyedPart, state: CoverageState, note: str) -> Coverage:
    if isinstance(part, KeyedPart):
        return Coverage(part=part.phrase, state=state, note=note, key=part.key)
    return Coverage(part=part, state=state, note=note)


def distinct(coverage: Iterable[Coverage]) -> list[Coverage]:
    """Return every part once for each state, in the order that it was first named."""
    return list({(entry["part"], entry["state"]): entry for entry in coverage}.values())


def stand_in_notes(coverage: Iterable[Coverage]) -> list[str]:
    return [entry["note"] for entry in coverage if entry["state"] == "stand-in"]


def percent(share: float) -> str:
    """Write a share as "59%", or with its first digit that is not 0, as in "0.003%"."""
    if not 0 < share < 0.01:
        return f"{share:.0%}"
    if share < 1e-8:
        return f"{100 * share:.0e}%"
    decimals = -int(f"{100 * share:.0e}".partition("e")[2])
    return f"{share:.{decimals}%}"


class Measures(TypedDict, total=False):
    # The call.
    examples: int
    tokens: int
    shared_tokens: int
    shape: list[int]
    lengths: list[list[int]]
    arguments: list[str]
    backend: str | None
    dtype: str
    autocast: str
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
    fault: dict[str, Any]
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
    lost: int
    repeated: int
    examples_per_row: float
    batches: dict[str, int | None]
    watched: dict[str, Any]
    dataset: str
    rank: int
    probed: list[dict[str, Any]]
    # A finished run.
    backends: dict[str, str]
    symptoms: dict[str, Any]
    made_up_data: bool
