"""Summaries of the data audit and the A/B."""

from typing import Any

from ..results import Record
from .text import printable
from .wording import Summary, setting_of, share

#: The data audit's table: each column's title, its key in a strategy's entry, and its format.
_STRATEGY_COLUMNS = [
    ("Strategy", "name", ""),
    ("Rows", "rows", ","),
    ("Real tokens", "efficiency", ".1%"),
    ("Speed-up vs fixed", "speedup", ".2f"),
    ("Speed-up vs dynamic", "speedup_over_dynamic", ".2f"),
    ("Truncated", "truncated", ","),
    ("Split", "split", ","),
    ("Tokens lost", "tokens_lost", ","),
    ("No labels left", "untrained", ","),
]
#: Prefix trees are named in the conclusion if they save this share of the tokens.
_WORTH_SHARING = 0.1
#: Neighbours are called similar if the data's order makes this share more of the tokens copyable than shuffling.
_SIMILAR = 0.02
_ARM_COLUMNS = [
    "Run",
    "Leak check",
    "Training loss",
    "Held-out loss",
    "Held-out minus unpacked",
    "± over seeds",
    "Tokens/s",
    "Peak GiB",
]
#: How a run is batched, by its mode.
_BATCHES = {
    "naive": "packed, with only EOS between the examples",
    "position-ids": "packed, with position_ids that restart at each example and no attention_mask",
    "varlen": "packed, with restarting position_ids and cu_seq_lens_q and cu_seq_lens_k",
    "block-mask": "packed, with restarting position_ids and a block-diagonal 4D attention_mask",
}
_ORDERS = {
    "shuffled": "The examples were shuffled. If you pack yours in the file's order, try --order data.",
    "data": "Each step took examples that are neighbours in the data (--order data).",
    "groups": "The examples of a group were packed together (--order groups).",
}
#: Advice to pack needs a word of explanation beside a speed-up under this.
_SMALL_GAIN = 1.1


def data_summary(record: Record) -> Summary:
    environment = record["environment"]
    rows = []
    for strategy in record["strategies"]:
        rows.append([format(strategy[key], spec) for _, key, spec in _STRATEGY_COLUMNS])
    dynamic = record["dynamic_padding"]
    notes = [
        "Strategy: padding is packing=False, and the others are values of TRL's packing_strategy. wrapped drops the "
        "boundaries, so its examples attend to each other. To check your own script for leaks, run probes trainer.",
        f"Speed-up vs fixed: against padding every example to {record['length']:,} tokens. Rows with no padding at "
        f"all would give {record['speedup_limit']:.4f}.",
        f"Speed-up vs dynamic: against padding each batch of {dynamic['batch_size']} to its longest example, as most "
        f"unpacked runs do ({dynamic['efficiency']:.0%} real tokens). Both are estimated from token counts, and leave "
        "out attention's cost in a longer row.",
        "The columns Truncated, Split and No labels left are numbers of examples. If your data holds chats, all their "
        "tokens have a label unless you pass --assistant-only-loss.",
    ]
    overlap = record.get("overlap")
    if overlap:
        notes.append(_overlap_note(overlap))
    sharing = record.get("sharing")
    if sharing:
        notes.append(_sharing_note(sharing, record["length"]))
    for finding in record["findings"]:
        notes.append(f"{finding['severity'].upper()}: {finding['message']} {finding['fix'] or ''}")
    return Summary(
        title=f"Is packing worth it on {environment.get('data', 'this data')}?",
        setting=f"{record['examples']:,} examples, {record['tokens']:,} tokens, {setting_of(environment)}",
        columns=[title for title, _, _ in _STRATEGY_COLUMNS],
        rows=rows,
        conclusion=_advice_on_packing(record) + _advice_on_sharing(sharing),
        notes=notes,
    )


def _advice_on_packing(record: Record) -> str:
    advice = record["recommended"]
    packing = f'packing=True, packing_strategy="{advice["strategy"]}"'
    if advice["strategy"] == "padding":
        packing = "packing=False"
    sentence = f"Use {packing}, max_length={advice['length']}: {advice['why']}."
    if advice["length"] != record["length"]:
        return (
            f"{sentence} That length is the shortest power of two that holds 99.9% of the examples and twice their "
            f"mean, within the model's context. The table is for max_length={record['length']}."
        )
    gains = {strategy["name"]: strategy["speedup_over_dynamic"] for strategy in record["strategies"]}
    gain = gains.get(advice["strategy"], 1.0)
    without_padding = 1 / record["dynamic_padding"]["efficiency"]
    if advice["strategy"] == "padding" or gain >= _SMALL_GAIN:
        return sentence
    return (
        f"{sentence} Expect at most {without_padding:.2f} times the speed of padding each batch. The table's "
        f"{gain:.2f} counts each row's empty end, which TRL leaves out when it flattens a batch."
    )


def _overlap_note(overlap: dict[str, Any]) -> str:
    note = (
        f"Similar neighbours: in rows of {overlap['length']:,} filled in the data's order, {overlap['in_order']:.1%} "
        f"of the trained tokens could be copied from an earlier example (they end a shared {overlap['ngram']}-gram). "
        f"Shuffled, {overlap['shuffled']:.1%} could."
    )
    if overlap["in_order"] - overlap["shuffled"] < _SIMILAR:
        return note
    return (
        f"{note} In this order, a leak would make the training loss look better than it is. "
        "The share does not predict the cost on held-out examples: measure that with probes ab --order data."
    )


def _sharing_note(sharing: dict[str, int], length: int) -> str:
    def saved(key: str) -> str:
        return f"{sharing[key]:,} ({sharing[key] / sharing['tokens']:.1%})"

    return (
        f"Shared prefixes: packing each common prefix once, as a prefix tree, saves {saved('saved_in_full_rows')} of "
        f"{sharing['tokens']:,} tokens in rows of {length:,} filled in the data's order. Sharing only within a record, "
        f"such as a preference pair, saves {saved('saved_within_records')}."
    )


def _advice_on_sharing(sharing: dict[str, int] | None) -> str:
    if not sharing:
        return ""
    saved = sharing["saved_in_full_rows"] / sharing["tokens"]
    if saved < _WORTH_SHARING:
        return ""
    return (
        f" Prefix trees would save {saved:.0%} of the tokens. "
        "To see whether your model can take them, run probes leak --mode tree."
    )


def ab_summary(record: Record) -> Summary:
    arms = record["arms"]
    baseline = arms[0]
    outcomes = "; ".join(f"{arm['name']}, {_held_out_change(arm)}" for arm in arms[1:])
    return Summary(
        title=f"What does a leak cost {record['environment'].get('model', 'this model')}?",
        setting=setting_of(record["environment"]),
        columns=_ARM_COLUMNS,
        rows=[_arm_row(arm, is_baseline=arm is baseline) for arm in arms],
        conclusion=f"Held-out loss per token, against unpacked training: {outcomes}.",
        details=[(printable(arm["name"]), _arm_details(arm, baseline)) for arm in arms],
        notes=_ab_notes(record),
    )


def _held_out_change(arm: dict[str, Any]) -> str:
    if arm["outcome"] not in ("worse", "better"):
        return arm["outcome"]
    meaning = "no leak: probably rounding" if _should_match_unpacked(arm) else arm["outcome"]
    return f"{_higher_or_lower(arm['delta'])} ({meaning})"


def _should_match_unpacked(arm: dict[str, Any]) -> bool:
    return arm["verdict"] == "isolated" and not arm["differences"]


def _higher_or_lower(change: float) -> str:
    return f"{abs(change):.3f} {'lower' if change < 0 else 'higher'}"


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
    if arm is baseline:
        lines = [("batches", "one example per row, padded to the longest")]
    else:
        batches = _BATCHES.get(arm["mode"], "as your config sets them")
        speed = arm["tokens_per_second"] / baseline["tokens_per_second"]
        lines = [("batches", f"{batches}; {speed:.2f} times the speed of unpacked")]
    if arm["verdict"] == "leaks" and arm["train_loss"] < baseline["train_loss"] and not arm["differences"]:
        lower = _higher_or_lower(arm["train_loss"] - baseline["train_loss"])
        lines.append(("training", f"loss per token is {lower} than unpacked. A leak lets examples copy each other."))
    symptoms = {key: share(value) or "an unknown share" for key, value in arm["symptoms"].items()}
    stopping = (
        f"does not predict EOS after {symptoms['fails_to_stop']} of the held-out answers, "
        f"and runs on to another topic after {symptoms['runs_off_topic']}"
    )
    context = f"{symptoms['changes_after_unrelated']} of its answers change if another example is put before the prompt"
    packed_eval = f"held-out loss would read {_higher_or_lower(arm['packed_eval_change'])} if evaluation leaked too"
    lines += [("stopping", stopping), ("context", context), ("eval", packed_eval)]
    if arm["differences"]:
        lines += [("caveat", printable(text)) for text in arm["differences"]]
    if arm.get("repair"):
        lines += [("repair", printable(line)) for line in arm["repair"].splitlines()]
    return lines


def _ab_notes(record: Record) -> list[str]:
    counts = record["examples"]
    settings = record["environment"]["settings"]
    seeds = record["environment"]["seeds"]
    if seeds > 1:
        on_seeds = f"and over {seeds} seeds. The lines on stopping, context and eval are from the first seed."
    else:
        on_seeds = "and leaves out the luck of one seed. Pass --seeds 3 to measure that too."
    notes = [
        f"Each run trained a copy of the model for {settings['steps']} steps of {settings['batch_size']} examples. "
        + _ORDERS[settings.get("order", "shuffled")],
        f"Losses are per token, and lower is better. Held-out examples are scored each alone, and began at "
        f"{record['start_loss']:.3f}. ± is a 95% interval over the {counts['held_out']} of them, {on_seeds}",
        f"Of {counts['read']:,} examples, {counts['truncated']:,} were truncated to {settings['example_length']} "
        f"tokens, and {counts['untrained']:,} were left out for having no label." + _groups_note(record),
    ]
    if any(arm["outcome"] == "no detectable difference" and arm["verdict"] == "leaks" for arm in record["arms"]):
        notes.append('"No detectable difference" does not show that a leak is harmless: the run may be too small.')
    if any(_should_match_unpacked(arm) and arm["outcome"] in ("worse", "better") for arm in record["arms"]):
        notes.append(
            "A run that passed the leak check should match unpacked, but training can amplify rounding. Take its gap "
            "as the noise of this comparison, or pass --dtype float64 to see whether it goes away."
        )
    if record["arms"][1]["verdict"] != "isolated":
        notes.append(
            "WARNING: No way of packing passed the leak check on this model, so the run named isolated may not be. "
            "Pass --repair to add a run on the repaired model."
        )
    return notes


def _groups_note(record: Record) -> str:
    counts = record["examples"]
    if "training_groups" not in counts:
        return ""
    column = record["environment"].get("group_column")
    if counts["training_groups"] == counts["training"] and not counts["unscored"]:
        if column or record["environment"]["settings"]["order"] == "shuffled":
            return ""
        return " No two share a prompt. If some belong together, pass --group-column, so that they are held out as one."
    alike = f"the same value in the column {column!r}" if column else "the same prompt or text"
    return (
        f" Examples with {alike} form a group. {counts['training_groups']:,} groups were for training, and one "
        f"example was scored from each of {counts['held_out']} others."
    )
