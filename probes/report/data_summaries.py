"""Summaries of the data audit and the A/B."""

from ..results import Record
from .text import printable
from .wording import Summary, setting_of, share


def data_summary(record: Record) -> Summary:
    counts = ("truncated", "split", "tokens_lost", "untrained")
    rows = [
        [
            s["name"],
            f"{s['rows']:,}",
            f"{s['efficiency']:.1%}",
            f"{s['speedup']:.2f}",
            f"{s['speedup_over_dynamic']:.2f}",
        ]
        + [f"{s[name]:,}" for name in counts]
        for s in record["strategies"]
    ]
    columns = [
        "Strategy",
        "Rows",
        "Full",
        "Speed-up",
        "Over dynamic",
        "Cut",
        "Split",
        "Tokens lost",
        "Nothing to train",
    ]
    dynamic = record["dynamic_padding"]
    advice = record["recommended"]
    notes = [
        f"Speed-up: over padding every row to {record['length']:,} tokens. Its limit is {record['speedup_limit']:.4f}.",
        f"Over dynamic: over padding each batch of {dynamic['batch_size']} to its longest example, which is "
        f"{dynamic['efficiency']:.0%} full. Both count tokens, and leave out attention's cost in a longer row.",
        "Nothing to train: no token with a label is kept. All of a chat has labels, unless --assistant-only-loss.",
        "wrapped keeps no boundaries for the model to use. Check any strategy with probes.trainer.",
        *(f"{f['severity'].upper()}: {f['message']} {f['fix'] or ''}" for f in record["findings"]),
    ]
    title = f"Is packing worth it on {record['environment'].get('data', 'this data')}?"
    setting = f"{record['examples']:,} examples, {record['tokens']:,} tokens, {setting_of(record['environment'])}"
    conclusion = f"Use {advice['strategy']} at length {advice['length']}: {advice['why']}."
    return Summary(title, setting, columns, rows, conclusion, notes=notes)


def ab_summary(record: Record) -> Summary:
    def spread(bounds: list[float] | None) -> str:
        return "" if bounds is None else f"± {(bounds[1] - bounds[0]) / 2:.3f}"

    arms = record["arms"]
    counts = record["examples"]
    settings = record["environment"]["settings"]
    rows = []
    details = []
    for arm in arms:
        compared = [f"{arm['delta']:+.3f} {spread(arm['interval'])}", spread(arm["seed_interval"])]
        losses = [
            f"{arm['train_loss']:.3f}",
            f"{arm['eval_loss']:.3f}",
            *(compared if arm is not arms[0] else ["", ""]),
        ]
        cost = [f"{arm['tokens_per_second']:,.0f}", f"{arm['peak_memory'] / 2**30:.1f}"]
        rows.append([arm["name"], arm["verdict"] or "not packed", *losses, *cost])
        seen = {key: share(value) or "unknown" for key, value in arm["symptoms"].items()}
        speed = arm["tokens_per_second"] / arms[0]["tokens_per_second"]
        found = [
            (
                "result",
                f"{arm['outcome']}, at {speed:.2f} times the speed" + (f" (mode {arm['mode']})" if arm["mode"] else ""),
            ),
            (
                "stopping",
                f"fails to stop after {seen['fails_to_stop']} of answers; "
                f"runs on to another topic after {seen['runs_off_topic']}",
            ),
            (
                "context",
                f"{seen['changes_after_unrelated']} of its answers change after an unrelated example",
            ),
            (
                "eval",
                f"packing the held-out set with no separation moves its loss by {arm['packed_eval_change']:+.3f}",
            ),
            *(("unlike", printable(text)) for text in arm["differences"] or ()),
        ]
        found += [("repair", printable(line)) for line in (arm.get("repair") or "").splitlines()]
        details.append((printable(arm["name"]), found))
    columns = [
        "Arm",
        "Verdict",
        "Train loss",
        "Held-out",
        "Minus unpacked",
        "Over seeds",
        "Tokens/s",
        "Peak GiB",
    ]
    seeds = record["environment"]["seeds"]
    notes = [
        f"{settings['steps']} steps of {settings['batch_size']} examples, {seeds} seed(s). Held-out loss began at "
        f"{record['start_loss']:.3f}. Intervals are 95%, paired, over {counts['held_out']} held-out examples"
        + (" and over seeds. Symptoms are from the first seed." if seeds > 1 else "; --seeds 3 adds one over seeds."),
        f"Of {counts['read']:,} examples, {counts['truncated']:,} were cut to {settings['example_length']} tokens, "
        f"and {counts['untrained']:,} were left out for having no token to train on.",
    ]
    if arms[1]["verdict"] != "isolated":
        notes.append(
            "No mode is isolated on this model, so the arm named isolated is not, and differs by more than speed."
        )
    conclusion = "Against unpacked: " + "; ".join(f"{arm['name']}, {arm['outcome']}" for arm in arms[1:]) + "."
    title = f"What does a leak cost {record['environment'].get('model', 'this model')}?"
    return Summary(title, setting_of(record["environment"]), columns, rows, conclusion, details, notes)
