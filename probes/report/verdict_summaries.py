"""Summaries of the records that hold verdicts: modes, trainer phases and the census."""

from collections import Counter

from ..layout.mode_names import MODES
from ..results import Record, Report, Result
from .recipes import collator_code, trainer_setting
from .text import cause, gaps, lines, modules_at_fault, printable, verdict_words
from .wording import Summary, setting_of, share

#: What is said of one mode, and of several, in the order in which it is said.
_STATES = {
    "leaks": ("leaks", "leak"),
    "differs": ("differs from unpacked", "differ from unpacked"),
    "error": ("has another error", "have another error"),
    "unsupported": ("is refused by the model", "are refused by the model"),
    "inconclusive": ("is inconclusive", "are inconclusive"),
    "isolated": ("is isolated", "are isolated"),
}


def _size(result: Result) -> str:
    measures = result.measures
    if result.verdict != "leaks":
        return "none" if result.verdict in ("isolated", "differs") else ""
    if measures.get("gradient_share"):
        return f"{share(measures['gradient_share'])} of gradient"
    if "crosses-boundary" not in result.codes and "sees-future" not in result.codes:
        return "in a weight's gradient" if "parameter-gradient-crosses" in result.codes else "in the loss"
    return f"{share(measures['swap_change'])} of output" if measures.get("swap_change") else "the future"


def results_summary(record: Record) -> Summary:
    report = Report.from_dict(record)
    by_mode = all(result.name in MODES for result in report)
    rows = []
    for result in report:
        change = result.measures.get("loss_change")
        about = MODES[result.name] if by_mode else ", ".join(result.measures.get("arguments", []))
        shown = "" if change is None else f"{change:+.3f}" if abs(change) >= 5e-4 else "0.000"
        rows.append([result.name, result.verdict, _size(result), shown, result.measures.get("separation", about)])
    columns = ["Mode" if by_mode else "Batch", "Verdict", "Leak", "Loss change", "What the model gets"]
    if not any(row[3] for row in rows):
        columns = columns[:3] + columns[4:]
        rows = [row[:3] + row[4:] for row in rows]
    details = [(printable(r.name), lines(r, notes=not by_mode)) for r in report if r.status or not by_mode]
    remarks = [f for r in report for f in r.findings if by_mode and f.severity != "error" and not r.status]
    notes = [each.message for each in remarks if each.code != "same-computation"]
    notes += [
        f.message for r in report for f in r.findings if by_mode and f.code in ("stand-in", "quick", "crafted-batch")
    ]
    kernels = [f"{f.message} {f.fix}" for r in report for f in r.findings if by_mode and f.code == "native-kernel"]
    notes += _shared_probes(report)
    notes += sorted(kernels, key=len)[-1:]  # A refusal names only the first package that is missing.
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
    conclusion = _overall(report)
    setting = setting_of(report.environment)
    notes = list(dict.fromkeys(notes))
    several = [result for result in report if len(result.measures.get("calls", [])) > 1]
    calls = [[result.name, call["name"], call["verdict"]] for result in several for call in result.measures["calls"]]
    summary = Summary(title, setting, columns, rows, conclusion, details, notes, _coverage(report), calls)
    if by_mode:
        summary.finding = _count_of_modes(report)
        _advise(summary, report)
    summary.modules = {printable(result.name): modules_at_fault(result) for result in report}
    return summary


def _count_of_modes(report: Report) -> str:
    """Such as "4 of 9 modes leak; 5 are isolated."."""
    counts = Counter("error" if each.verdict == "isolated" and each.status else each.verdict for each in report)
    said = [
        (counts[state], one if counts[state] == 1 else many) for state, (one, many) in _STATES.items() if counts[state]
    ]
    if not said:
        return ""
    (count, first) = said[0]
    total = len(report.results)
    if total == 1:
        return f"The mode {report.results[0].name} {first}."
    if count == total:
        return f"{'Both' if total == 2 else f'All {total}'} modes {first}."
    return "; ".join([f"{count} of {total} modes {first}", *(f"{count} {words}" for count, words in said[1:])]) + "."


def _shared_probes(report: Report) -> list[str]:
    groups: dict[str, list[str]] = {}
    for result in report:
        if "same_as" in result.measures:
            groups.setdefault(result.measures["same_as"], []).append(result.name)
    return [
        f"Diagnosed once, since the model behaves alike under each: {', '.join([first, *others])}."
        for first, others in groups.items()
    ]


def _coverage(report: Report) -> list[list[str]]:
    """[state, part, note, the results that it holds for], what was left out first. A fault needs no such caveat."""
    results = [result for result in report if result.verdict in ("isolated", "inconclusive")]
    names: dict[tuple[str, str, str], list[str]] = {}
    for state in ("not-covered", "stand-in", "probed"):
        for result in results:
            for entry in result.measures.get("coverage", []):
                if entry["state"] == state:
                    note = f"Probed with {entry['note']}." if state == "stand-in" else entry["note"]
                    names.setdefault((state.replace("not-", "not "), entry["part"], note), []).append(result.name)
    return [[*row, ", ".join(each)] for row, each in names.items()]


def _advise(summary: Summary, report: Report) -> None:
    """Say which mode to use, and how."""
    in_order = sorted(report, key=lambda result: list(MODES).index(result.name))
    good = [result for result in in_order if not result.status]
    held_back = [result for result in in_order if "not-covered" in result.codes]
    fixes = {result.name: why.fix for result in in_order if (why := cause(result)) and why.tried == "isolated"}
    if good:
        best = good[0]
        backend = best.measures.get("backend")
        under = f', under attn_implementation="{backend}"' if backend else ""
        advice = f"Use {best.name}: all examples in one row, with {MODES[best.name]}{under}."
        summary.conclusion = f"{advice} {gaps(best)}".strip()
        summary.how = printable(trainer_setting(best))
        summary.code = collator_code(best, _float_type(report))
    elif held_back:
        first = held_back[0]
        summary.conclusion = f"Nothing crosses under {first.name}, but --strict asks for more. {gaps(first)}"
    elif fixes:
        mode = "position-ids" if "position-ids" in fixes else next(iter(fixes))
        start = f"Start from {mode} ({MODES[mode]}), and make this change:"
        summary.conclusion = f"No mode probed here is isolated. {start} {fixes[mode]}"
    else:
        summary.conclusion = "No mode probed here is shown to be isolated. Put one example in each row."
    if any(map(_has_images, report)) and any(result.status for result in report):
        summary.conclusion += " That is for a row with images. If you train on text alone, run again with --text-only."


def _float_type(report: Report) -> str:
    """The model's dtype. It goes into code, so a record's own word is taken only if it is a known one."""
    dtype = report.environment.get("dtype")
    return dtype if dtype in ("bfloat16", "float16", "float64") else "float32"


def _has_images(result: Result) -> bool:
    return bool(result.measures.get("side_inputs", {}).keys() - {"input_ids"})


def _overall(report: Report) -> str:
    def state(result: Result) -> str:
        errors = [finding.code for finding in result.findings if finding.severity == "error"]
        if result.verdict == "isolated" and errors:
            return f"isolated, but with {', '.join(errors)}"
        if not result.status and {"loss-weights", "loss-couples-examples"} & set(result.codes):
            return "isolated, but weighted otherwise than unpacked"
        return verdict_words(result)

    states = "; ".join(f"{result.name}: {state(result)}" for result in report)
    left_out = dict.fromkeys(part for r in report if r.verdict not in ("leaks", "differs") for part in r.not_covered)
    return f"{states}. Not covered: {'; '.join(left_out)}." if left_out else f"{states}."


def census_repairs(record: Record) -> dict[str, tuple[str, str]]:
    """For each type, (the verdict under position-ids after `isolate`, its remedy). Empty if none was tried."""
    results = [each for each in Report.from_dict(record) if each.name.endswith("/position-ids")]
    if not any("repaired" in each.measures for each in results):
        return {}
    found = {}
    for each in results:
        repaired = each.measures.get("repaired", {"verdict": each.verdict, "remedy": ""})
        found[each.name.rpartition("/")[0]] = (
            repaired["verdict"],
            "none found" if "reason" in repaired else repaired["remedy"],
        )
    return found


def census_summary(record: Record) -> Summary:
    types: dict[str, dict[str, Result]] = {}
    for result in Report.from_dict(record):
        name, _, mode = result.name.rpartition("/")
        types.setdefault(name, {})[mode] = result
    modes = list(next(iter(types.values())))
    repairs = census_repairs(record)
    rows = []
    judged = 0
    for name, results in types.items():
        judged += any(result.verdict in ("isolated", "leaks", "differs") for result in results.values())
        rows.append([name, *(results[mode].verdict for mode in modes), *repairs.get(name, ()), _census_remark(results)])
    safe = sum(any(result.verdict == "isolated" for result in results.values()) for results in types.values())
    conclusion = f"Judged {judged} of {len(types)} model types; {safe} have a mode that is isolated."
    notes = ["Each verdict is for a tiny random twin of the type's default config."]
    with_towers = record["environment"].get("image_text_types")
    if with_towers:
        shown = sum(any(map(_is_judged_with_images, types[name].values())) for name in with_towers)
        conclusion += f" Of the {len(with_towers)} image-text types, {shown} were judged with pictures in the pack."
    columns = ["Model type", *modes, "Where"]
    if repairs:
        mended = sum(verdict == "isolated" for verdict, _ in repairs.values())
        conclusion += f" After probes.isolate(model), {mended} are isolated under position-ids."
        columns[-1:-1] = ["Repaired", "Remedy"]
    return Summary(
        "Which architectures keep packed examples apart?",
        setting_of(record["environment"]),
        columns,
        rows,
        conclusion,
        notes=notes,
    )


def _is_judged_with_images(result: Result) -> bool:
    return _has_images(result) and result.verdict in ("isolated", "leaks", "differs")


def _census_remark(results: dict[str, Result]) -> str:
    """The modules that fail even when the batch is right, or why there is no answer."""
    sound = [results[mode] for mode in ("block-mask", "position-ids", "varlen") if mode in results]
    sound = sound or list(results.values())
    for verdict in ("leaks", "differs"):
        for result in sound:
            if result.verdict == verdict and (modules := result.measures.get("modules")):
                kinds = {"".join("*" if c.isdigit() else c for c in name).replace("**", "*") for name in modules}
                return f"{result.name.rpartition('/')[2]}: {', '.join(sorted(kind or 'forward' for kind in kinds))}"
    return next((r.findings[0].message[:160] for r in sound if r.verdict == "inconclusive" and r.findings), "")
