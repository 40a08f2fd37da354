"""Summaries of the data audit and the A/B."""

from typing import Any

from ..results import Record
from .text import printable
from .wording import Summary, setting_of, share

#: The data audit's table: each column's title, its key in a strategy's entry, and its format.
_STRATEGY_COLUMNS = [
    ("Strategy", "name", ""),
    ("Rows", "rows", ","),
    ("Full", "efficiency", ".1%"),
    ("Speed-up", "speedup", ".2f"),
    ("Over dynamic", "speedup_over_dynamic", ".2f"),
    ("Cut", "truncated", ","),
    ("Split", "split", ","),
    ("Tokens lost", "tokens_lost", ","),
    ("Nothing to train", "untrained", ","),
]
#: Prefix trees are named in the conclusion if they save this share of the tokens.
_WORTH_SHARING = 0.1
_ARM_COLUMNS = ["Arm", "Verdict", "Train loss", "Held-out", "Minus unpacked", "Over seeds", "Tokens/s", "Peak GiB"]


def data_summary(record: Record) -> Summary:
    environment = record["environment"]
    rows = []
    for strategy in record["strategies"]:
        rows.append([format(strategy[key], spec) for _, key, spec in _STRATEGY_COLUMNS])
    dynamic = record["dynamic_padding"]
    notes = [
        f"Speed-up: over padding every row to {record['length']:,} tokens. Its limit is {record['speedup_limit']:.4f}.",
        f"Over dynamic: over padding each batch of {dynamic['batch_size']} to its longest example, which is "
        f"{dynamic['efficiency']:.0%} full. Both count tokens, and leave out attention's cost in a longer row.",
        "Nothing to train: no token with a label is kept. All of a chat has labels, unless --assistant-only-loss.",
        "wrapped keeps no boundaries for the model to use. Check any strategy with probes.trainer.",
    ]
    sharing = record.get("sharing")
    if sharing:
        notes.append(_sharing_note(sharing, record["length"]))
    for finding in record["findings"]:
        notes.append(f"{finding['severity'].upper()}: {finding['message']} {finding['fix'] or ''}")
    advice = record["recommended"]
    conclusion = f"Use {advice['strategy']} at length {advice['length']}: {advice['why']}."
    return Summary(
        title=f"Is packing worth it on {environment.get('data', 'this data')}?",
        setting=f"{record['examples']:,} examples, {record['tokens']:,} tokens, {setting_of(environment)}",
        columns=[title for title, _, _ in _STRATEGY_COLUMNS],
        rows=rows,
        conclusion=conclusion + _advice_on_sharing(sharing),
        notes=notes,
    )


def _sharing_note(sharing: dict[str, int], length: int) -> str:
    def saved(key: str) -> str:
        return f"{sharing[key]:,} ({sharing[key] / sharing['tokens']:.1%})"

    return (
        f"Prefix trees: of {sharing['tokens']:,} tokens, sharing saves {saved('saved_within_records')} within the "
        f"data's own rows, such as preference pairs, and {saved('saved_in_full_rows')} in rows of {length:,} that are "
        "filled in the data's order."
    )


def _advice_on_sharing(sharing: dict[str, int] | None) -> str:
    if not sharing:
        return ""
    saved = sharing["saved_in_full_rows"] / sharing["tokens"]
    if saved < _WORTH_SHARING:
        return ""
    return f" Prefix trees would save {saved:.0%} of the tokens; probes.leak --mode tree tells if the model takes them."


def ab_summary(record: Record) -> Summary:
    arms = record["arms"]
    baseline = arms[0]
    outcomes = "; ".join(f"{arm['name']}, {arm['outcome']}" for arm in arms[1:])
    return Summary(
        title=f"What does a leak cost {record['environment'].get('model', 'this model')}?",
        setting=setting_of(record["environment"]),
        columns=_ARM_COLUMNS,
        rows=[_arm_row(arm, is_baseline=arm is baseline) for arm in arms],
        conclusion=f"Against unpacked: {outcomes}.",
        details=[(printable(arm["name"]), _arm_details(arm, baseline)) for arm in arms],
        notes=_ab_notes(record),
    )


def _arm_row(arm: dict[str, Any], *, is_baseline: bool) -> list[str]:
    return [
        arm["name"],
        arm["verdict"] or "not packed",
        f"{arm['train_loss']:.3f}",
        f"{arm['eval_loss']:.3f}",
        "" if is_baseline else f"{arm['delta']:+.3f} {_half_width(arm['interval'])}",
        "" if is_baseline else _half_width(arm["seed_interval"]),
        f"{arm['tokens_per_second']:,.0f}",
        f"{arm['peak_memory'] / 2**30:.1f}",
    ]


def _half_width(interval: list[float] | None) -> str:
    if interval is None:
        return ""
    low, high = interval
    return f"± {(high - low) / 2:.3f}"


def _arm_details(arm: dict[str, Any], baseline: dict[str, Any]) -> list[tuple[str, str]]:
    speed = arm["tokens_per_second"] / baseline["tokens_per_second"]
    outcome = f"{arm['outcome']}, at {speed:.2f} times the speed"
    if arm["mode"]:
        outcome += f" (mode {arm['mode']})"
    symptoms = {key: share(value) or "unknown" for key, value in arm["symptoms"].items()}
    stopping = (
        f"fails to stop after {symptoms['fails_to_stop']} of answers; "
        f"runs on to another topic after {symptoms['runs_off_topic']}"
    )
    lines = [
        ("result", outcome),
        ("stopping", stopping),
        ("context", f"{symptoms['changes_after_unrelated']} of its answers change after an unrelated example"),
        ("eval", f"packing the held-out set with no separation moves its loss by {arm['packed_eval_change']:+.3f}"),
    ]
    if arm["differences"]:
        lines += [("unlike", printable(text)) for text in arm["differences"]]
    if arm.get("repair"):
        lines += [("repair", printable(line)) for line in arm["repair"].splitlines()]
    return lines


def _ab_notes(record: Record) -> list[str]:
    counts = record["examples"]
    settings = record["environment"]["settings"]
    seeds = record["environment"]["seeds"]
    on_seeds = " and over seeds. Symptoms are from the first seed." if seeds > 1 else "; --seeds 3 adds one over seeds."
    notes = [
        f"{settings['steps']} steps of {settings['batch_size']} examples, {seeds} seed(s). Held-out loss began at "
        f"{record['start_loss']:.3f}. Intervals are 95%, paired, over {counts['held_out']} held-out examples{on_seeds}",
        f"Of {counts['read']:,} examples, {counts['truncated']:,} were cut to {settings['example_length']} tokens, "
        f"and {counts['untrained']:,} were left out for having no token to train on.",
    ]
    isolated_arm = record["arms"][1]
    if isolated_arm["verdict"] != "isolated":
        notes.append(
            "No mode is isolated on this model, so the arm named isolated is not, and differs by more than speed."
        )
    return notes
