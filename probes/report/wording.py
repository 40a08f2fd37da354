"""The shape of a summary, and the phrases that every kind of record shares."""

from dataclasses import dataclass, field
from typing import Any

#: A census has a column for each mode, which fits only in letters.
LETTERS = {"isolated": "I", "leaks": "L", "differs": "D", "unsupported": "U", "inconclusive": "?"}


@dataclass
class Summary:
    title: str
    setting: str
    columns: list[str]
    rows: list[list[str]]
    conclusion: str
    #: (name, [(label, text)]) for each result that has something to explain.
    details: list[tuple[str, list[tuple[str, str]]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: [state, part, note, results] for each part of the step.
    coverage: list[list[str]] = field(default_factory=list)
    #: [result, call, verdict], where a step makes several model calls.
    calls: list[list[str]] = field(default_factory=list)
    #: What was found, where the conclusion only says what to do about it.
    finding: str = ""
    #: How to follow the conclusion: the trainer's setting, and a collator to paste.
    how: str = ""
    code: str = ""
    #: For each name in `details`, all the modules of which its line "where" names the first.
    modules: dict[str, list[str]] = field(default_factory=dict)


def share(value: float | None) -> str:
    """A fraction, with an exact zero told apart from a small one."""
    return "" if value is None else "0%" if value == 0 else f"{value:.0%}" if value >= 0.01 else f"{value:.1e}"


def setting_of(environment: dict[str, Any]) -> str:
    versions = environment.get("versions", {})
    parts = [environment.get(key) for key in ("backend", "dtype", "device")]
    parts += [f"{name} {versions[name]}" for name in ("transformers", "torch") if name in versions]
    if "layout" not in environment:
        parts += [
            f"{name} {versions[name]}" for name in ("trl", "llamafactory", "ms-swift", "axolotl") if name in versions
        ]
    layout = environment.get("layout")
    if layout:
        parts.insert(0, f"{sum(map(len, layout))} examples in {sum(map(sum, layout)):,} tokens")
    return ", ".join(str(part) for part in parts if part)
