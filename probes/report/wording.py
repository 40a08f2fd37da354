"""The shape of a summary, and the phrases that every kind of record shares."""

from dataclasses import dataclass, field
from typing import Any

#: A census has a column for each mode, which fits only in letters.
LETTERS = {"isolated": "I", "leaks": "L", "differs": "D", "unsupported": "U", "inconclusive": "?"}


@dataclass
class CoverageRow:
    """One part of the step, and how far the verdicts speak for it."""

    #: As in `measures["coverage"]`. `label` is the same for the reader.
    state: str
    label: str
    part: str
    note: str
    #: The names of the results that it holds for.
    results: str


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
    coverage: list[CoverageRow] = field(default_factory=list)
    #: [result, call, verdict], where a step makes several model calls.
    calls: list[list[str]] = field(default_factory=list)
    #: What was found, where the conclusion only says what to do about it.
    finding: str = ""
    #: How to follow the conclusion: the trainer's setting, and a collator to paste.
    how: str = ""
    code: str = ""
    #: For each name in `details`, all the modules of which its line "where" names the first.
    modules: dict[str, list[str]] = field(default_factory=dict)
    #: The columns that may be shown as one letter for each verdict, by index.
    verdict_columns: list[int] = field(default_factory=list)
    #: The columns that a terminal keeps on one line, by index.
    unwrapped_columns: list[int] = field(default_factory=lambda: [0])


def share(value: float | None) -> str:
    """Format a fraction, with an exact zero told apart from a small one."""
    if value is None:
        return ""
    if value == 0:
        return "0%"
    return f"{value:.0%}" if value >= 0.01 else f"{value:.1e}"


def setting_of(environment: dict[str, Any]) -> str:
    """Say in one line what was run: the batch, the backend and the versions."""
    parts = []
    layout = environment.get("layout")
    if layout:
        parts.append(f"{sum(map(len, layout))} examples in {sum(map(sum, layout)):,} tokens")
    tree = environment.get("tree")
    if tree:
        parts.append(f"a tree of {tree['examples']} examples in {tree['tokens']:,} tokens")
    parts += [str(environment[key]) for key in ("backend", "dtype", "device") if environment.get(key)]
    libraries = ["transformers", "torch"]
    if "layout" not in environment and not tree:
        libraries += ["trl", "llamafactory", "ms-swift", "axolotl"]
    versions = environment.get("versions", {})
    parts += [f"{name} {versions[name]}" for name in libraries if name in versions]
    return ", ".join(parts)
