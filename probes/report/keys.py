"""The keys that a report goes by. Where a record has none, the exact phrase that stands in its place gives it."""

from typing import Any

from ..measures import Coverage
from ..results import Result

#: As records without keys spell them.
_KEYS_BY_PHRASE = {
    "the loss": "loss",
    "the loss against unpacked": "unpacked-loss",
    "the source's labels": "source-labels",
    "the weights' gradients against unpacked": "unpacked-gradients",
    "parameter gradients": "parameter-gradients",
}
_UNIT_OF_LOSS = "nats a token"


def coverage_key(entry: Coverage) -> str | None:
    """Return the key of a coverage entry, or None for a part that no code asks about."""
    return entry.get("key") or _KEYS_BY_PHRASE.get(entry["part"])


def coverage_states(result: Result) -> dict[str | None, str]:
    """Return `probed`, `stand-in` or `not-covered` for each key. Of several entries, the last stands."""
    return {coverage_key(entry): entry["state"] for entry in result.measures.get("coverage", [])}


def is_not_covered(result: Result, key: str) -> bool:
    coverage = result.measures.get("coverage", [])
    return any(coverage_key(entry) == key and entry["state"] == "not-covered" for entry in coverage)


def influence_quantity(influence: dict[str, Any]) -> str:
    """Return what an influence matrix measures the change in: `loss` or `output`."""
    if "quantity" in influence:
        return influence["quantity"]
    return "loss" if influence["unit"] == _UNIT_OF_LOSS else "output"
