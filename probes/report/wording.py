"""The shape of a summary, and the phrases that every kind of record shares."""

import re
from dataclasses import dataclass, field
from typing import Any

from ..measures import percent

#: A census has a column for each mode, which fits only in letters.
LETTERS = {"isolated": "I", "leaks": "L", "differs": "D", "unsupported": "U", "inconclusive": "?"}
#: The phrases of `measures["separation"]`, which records are compared by, as the model's own arguments.
_INPUTS_BY_PHRASE = {
    "one example a row": "one example per row",
    "no mark of the boundaries": "no position_ids",
    "positions that restart at each example": "position_ids that restart at each example",
    "positions that do not follow the examples": "position_ids that do not follow the examples",
    "depths as positions": "depths in the tree as position_ids",
    "the keys of each branch": "tree_kv_index",
    "offsets for varlen kernels": "cu_seq_lens",
    "a 4D mask": "a 4D attention_mask",
    "a 2D mask": "a 2D attention_mask",
    "cache on": "use_cache=True",
    "cache off": "use_cache=False",
}
#: The settings by which trainers and frameworks turn packing on.
_PACKING_SWITCHES = (
    "packing",
    "neat_packing",
    "sample_packing",
    "padding_free",
    "batch_flattening",
    "use_remove_padding",
    "packing_samples",
)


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
    #: Whether `finding` only quotes the user's settings, so that the conclusion holds the verdict.
    finding_is_setting: bool = False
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
    return "" if value is None else percent(value)


def inputs_in_words(separation: str) -> str:
    """Name the model's inputs that a result's `measures["separation"]` stands for."""
    phrases = re.split(", | and ", separation)
    return ", ".join(_INPUTS_BY_PHRASE.get(phrase, phrase) for phrase in phrases)


def packing_setting(environment: dict[str, Any]) -> str:
    """Quote the user's own packing settings, or else name their collator. Empty where a record has neither."""
    settings = environment.get("packing") or {}
    quoted = [f"{name}=True" for name in _PACKING_SWITCHES if settings.get(name)]
    if settings.get("packing") and settings.get("packing_strategy"):
        quoted.insert(1, f'packing_strategy="{settings["packing_strategy"]}"')
    if "token_budget" in settings:  # It packs by itself, and does not use its collator.
        quoted.append(f"token_budget={settings['token_budget']}")
    if not quoted and settings.get("collator"):
        quoted = [f"{name}=False" for name in _PACKING_SWITCHES if settings.get(name) is False]
        quoted.append(f"data_collator={settings['collator']}")
    return f"Your settings: {', '.join(quoted)}." if quoted else ""


def setting_of(environment: dict[str, Any]) -> str:
    """Say in one line what was run: the batch, the backend and the versions."""
    parts = []
    layout = environment.get("layout")
    if layout:
        parts.append(f"{sum(map(len, layout))} examples in {sum(map(sum, layout)):,} tokens")
    tree = environment.get("tree")
    if tree:
        parts.append(f"a tree of {tree['examples']} examples in {tree['tokens']:,} tokens")
    parts += [str(environment[key]) for key in ("backend", "dtype") if environment.get(key)]
    if environment.get("autocast"):
        parts.append(f"autocast to {environment['autocast']}")
    if environment.get("device"):
        parts.append(str(environment["device"]))
    libraries = ["transformers", "torch"]
    if "layout" not in environment and not tree:
        libraries += ["trl", "llamafactory", "ms-swift", "axolotl"]
    versions = environment.get("versions", {})
    parts += [f"{name} {versions[name]}" for name in libraries if name in versions]
    return ", ".join(parts)
