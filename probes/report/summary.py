"""What a record says, as a table and a few sentences. The terminal, the page and the Markdown all show this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..packing.names import MODES
from ..results import Report, Result
from .text import cause, lines, printable

Record = dict[str, Any]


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


def summarize(record: Record) -> Summary:
    summary = _BY_KIND.get(record.get("kind", "leak"), _results)(record)
    summary.title, summary.setting, summary.conclusion = map(
        printable, (summary.title, summary.setting, summary.conclusion)
    )
    summary.rows = [[printable(cell) for cell in row] for row in summary.rows]
    summary.notes = [printable(note) for note in summary.notes]
    return summary


def share(value: float | None) -> str:
    """A fraction, with an exact zero told apart from a small one."""
    return "" if value is None else "0" if value == 0 else f"{value:.0%}" if value >= 0.01 else f"{value:.1e}"


def _setting(environment: Record) -> str:
    versions = environment.get("versions", {})
    parts = [environment.get(key) for key in ("backend", "dtype", "device")]
    parts += [f"{name} {versions[name]}" for name in ("transformers", "torch") if name in versions]
    parts += [f"trl {versions['trl']}"] if "trl" in versions and "layout" not in environment else []
    if layout := environment.get("layout"):
        parts.insert(0, f"{sum(map(len, layout))} examples in {sum(map(sum, layout)):,} tokens")
    return ", ".join(str(part) for part in parts if part)


def _size(result: Result) -> str:
    measures = result.measures
    if result.verdict != "leaks":
        return "none" if result.verdict in ("isolated", "differs") else ""
    if measures.get("gradient_share"):
        return f"{share(measures['gradient_share'])} of gradient"
    return f"{share(measures['swap_change'])} of output" if measures.get("swap_change") else "the future"


def _results(record: Record) -> Summary:
    report = Report.from_dict(record)
    by_mode = all(result.name in MODES for result in report)
    rows = []
    for result in report:
        change = result.measures.get("loss_change")
        about = MODES[result.name] if by_mode else ", ".join(result.measures.get("arguments", []))
        shown = "" if change is None else f"{change:+.3f}" if abs(change) >= 5e-4 else "0.000"
        rows.append(
            [result.name, result.verdict, _size(result), shown, result.measures.get("separation", about)]
        )
    columns = ["Mode" if by_mode else "Batch", "Verdict", "Leak", "Loss change", "What the model gets"]
    if not any(row[3] for row in rows):
        columns, rows = columns[:3] + columns[4:], [row[:3] + row[4:] for row in rows]
    details = [(printable(r.name), lines(r, notes=not by_mode)) for r in report if r.status or not by_mode]
    notes = [
        f.message for r in report for f in r.findings if by_mode and f.severity != "error" and not r.status
    ]
    notes += [f.message for r in report for f in r.findings if by_mode and f.code in ("stand-in", "quick")]
    if any(result.measures.get("gradient_share") for result in report):
        notes.insert(0, "Leak: how much of the worst example's gradient lands on other examples.")
    if "Loss change" in columns:
        notes.insert(0, "Loss change: packed minus alone, in nats a token, for the example that moves most.")
    facts = [(r.name, r.measures["planted_fact"]) for r in report if "planted_fact" in r.measures]
    for name, fact in sorted(facts, key=lambda entry: entry[0] != "naive")[:1]:
        notes.append(
            f'Planted fact: example 1 gives a password. In a later example, after EOS, "{fact["question"]}" is '
            f'followed by "{fact["answer"]}" with probability {share(fact["packed"])} under {name}, '
            f"and {share(fact['alone'])} alone."
        )
    model = report.environment.get("model")
    title = "Are packed examples kept apart" + (f" on {model}?" if model else "?")
    conclusion = _which_mode(report) if by_mode else _overall(report)
    return Summary(
        title, _setting(report.environment), columns, rows, conclusion, details, list(dict.fromkeys(notes))
    )


def _which_mode(report: Report) -> str:
    good = sorted((result.name for result in report if not result.status), key=list(MODES).index)
    if good:
        cache = "" if good[0] == "position-ids-cached" else ", with use_cache=False"
        return f"Use {good[0]}: {MODES[good[0]]}{cache}."
    fixes = [why for result in report if (why := cause(result)) and why.tried == "isolated"]
    if fixes:
        return f"No mode probed here is isolated. {fixes[0].fix}"
    return "No mode probed here is shown to be isolated. Put one example in each row."


def _overall(report: Report) -> str:
    def state(result: Result) -> str:
        errors = [finding.code for finding in result.findings if finding.severity == "error"]
        if result.verdict == "isolated" and errors:
            return f"isolated, but with {', '.join(errors)}"
        return "not packed" if "not-packed" in result.codes and not result.status else result.verdict

    return "; ".join(f"{result.name}: {state(result)}" for result in report) + "."


def _census(record: Record) -> Summary:
    types: dict[str, dict[str, Result]] = {}
    for result in Report.from_dict(record):
        name, _, mode = result.name.rpartition("/")
        types.setdefault(name, {})[mode] = result
    modes = list(next(iter(types.values())))
    rows, judged = [], 0
    for name, results in types.items():
        judged += any(result.verdict in ("isolated", "leaks", "differs") for result in results.values())
        rows.append([name, *(results[mode].verdict for mode in modes), _census_remark(results)])
    safe = sum(any(result.verdict == "isolated" for result in results.values()) for results in types.values())
    conclusion = f"Judged {judged} of {len(types)} model types; {safe} have a mode that is isolated."
    notes = ["Each verdict is for a tiny random twin of the type's default config."]
    columns = ["Model type", *modes, "Where"]
    return Summary(
        "Which architectures keep packed examples apart?",
        _setting(record["environment"]),
        columns,
        rows,
        conclusion,
        notes=notes,
    )


def _census_remark(results: dict[str, Result]) -> str:
    """The modules that fail even when the batch is right, or why there is no answer."""
    sound = [results[mode] for mode in ("block-mask", "position-ids", "varlen") if mode in results]
    sound = sound or list(results.values())
    for verdict in ("leaks", "differs"):
        for result in sound:
            if result.verdict == verdict and (modules := result.measures.get("modules")):
                kinds = {
                    "".join("*" if c.isdigit() else c for c in name).replace("**", "*") for name in modules
                }
                return f"{result.name.rpartition('/')[2]}: {', '.join(sorted(kind or 'forward' for kind in kinds))}"
    return next(
        (r.findings[0].message[:160] for r in sound if r.verdict == "inconclusive" and r.findings), ""
    )


def _data(record: Record) -> Summary:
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
    dynamic, advice = record["dynamic_padding"], record["recommended"]
    notes = [
        f"Speed-up: over padding every row to {record['length']:,} tokens. Its limit is {record['speedup_limit']:.4f}.",
        f"Over dynamic: over padding each batch of {dynamic['batch_size']} to its longest example, which is "
        f"{dynamic['efficiency']:.0%} full. Both count tokens, and leave out attention's cost in a longer row.",
        "wrapped hands the model no boundaries, so it leaks on any model.",
        *(f"{f['severity'].upper()}: {f['message']} {f['fix'] or ''}" for f in record["findings"]),
    ]
    title = f"Is packing worth it on {record['environment'].get('data', 'this data')}?"
    setting = (
        f"{record['examples']:,} examples, {record['tokens']:,} tokens, {_setting(record['environment'])}"
    )
    conclusion = f"Use {advice['strategy']} at length {advice['length']}: {advice['why']}."
    return Summary(title, setting, columns, rows, conclusion, notes=notes)


def _ab(record: Record) -> Summary:
    def spread(bounds: list[float] | None) -> str:
        return "" if bounds is None else f"± {(bounds[1] - bounds[0]) / 2:.3f}"

    arms, counts, settings = record["arms"], record["examples"], record["environment"]["settings"]
    rows, details = [], []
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
                f"{arm['outcome']}, at {speed:.2f} times the speed"
                + f" (mode {arm['mode']})" * bool(arm["mode"]),
            ),
            (
                "stopping",
                f"fails to stop after {seen['fails_to_stop']} of answers; runs on to another topic after {seen['runs_off_topic']}",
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
        + (
            " and over seeds. Symptoms are from the first seed."
            if seeds > 1
            else "; --seeds 3 adds one over seeds."
        ),
        f"Of {counts['read']:,} examples read, {counts['truncated']:,} were cut to {settings['example_length']} tokens, "
        f"and {counts['untrained']:,} were left out for having no token to train on.",
    ]
    if arms[1]["verdict"] != "isolated":
        notes.append(
            "No mode is isolated on this model, so the arm named isolated is not, and differs by more than speed."
        )
    conclusion = (
        "Against unpacked: " + "; ".join(f"{arm['name']}, {arm['outcome']}" for arm in arms[1:]) + "."
    )
    title = f"What does a leak cost {record['environment'].get('model', 'this model')}?"
    return Summary(title, _setting(record["environment"]), columns, rows, conclusion, details, notes)


_BY_KIND: dict[str, Callable[[Record], Summary]] = {"census": _census, "data": _data, "ab": _ab}
