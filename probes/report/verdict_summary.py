"""The summary of a survey's modes, or of a trainer's phases."""

from collections import Counter
from dataclasses import replace

from ..layout.mode_names import ALL_MODES, MODES, TREE
from ..measures import percent
from ..results import Record, Report, Result
from .recipes import CALLS, CALLS_KEY, collator_code, next_steps, trainer_setting
from .text import cause, gaps, is_weighted_otherwise, lines, modules_at_fault, printable, reach, verdict_words
from .wording import CoverageRow, Summary, inputs_in_words, packing_setting, setting_of

#: What is said of one mode, and of several, in the order in which it is said.
_STATE_PHRASES = {
    "leaks": ("leaks", "leak"),
    "differs": ("differs from unpacked", "differ from unpacked"),
    "error": ("has another error", "have another error"),
    "unsupported": ("is refused by the model", "are refused by the model"),
    "inconclusive": ("is inconclusive", "are inconclusive"),
    "isolated": ("is isolated", "are isolated"),
}
#: The states of coverage with their labels, what was left out first.
_COVERAGE_LABELS = {"not-covered": "not covered", "stand-in": "substitute", "probed": "probed"}
#: Findings on how a survey was run, which are noted whatever the verdict.
_ABOUT_THE_SURVEY = ("stand-in", "quick", "crafted-batch")
_ABOUT_THE_LEAK = (
    "Leak: take the gradient of the worst example's outputs with respect to all input embeddings. This is the share "
    "of it on other examples' tokens. It should be 0."
)
_ABOUT_THE_LOSS = (
    "Loss per token: packed against alone, for the one example that changes most. The batch's mean may move the other "
    "way. Lower is a symptom, not a gain: a trained model copies from the neighbours."
)
_ABOUT_THE_BATCHES = (
    "Audited: a batch's inputs and labels were compared with its examples. Probed: the model was run on it, which is "
    "done for one batch of each kind."
)
_ABOUT_THE_REPAIR = (
    "probes.isolate(model) changes the model in place, so that the modules which leak run on one example at a time. "
    "Call it once, after loading the model and before training."
)


def verdict_summary(record: Record) -> Summary:
    report = Report.from_dict(record)
    is_survey = all(result.name in ALL_MODES for result in report)
    has_loss_change = any(result.measures.get("loss_change") is not None for result in report)

    columns = ["Mode" if is_survey else "Batch", "Verdict", "Leak"]
    notes = []
    if has_loss_change:
        columns.append("Loss per token")
    columns.append("Call" if is_survey else "Inputs")
    if any(result.measures.get("gradient_share") for result in report):
        notes.append(_ABOUT_THE_LEAK)
    if has_loss_change:
        notes.append(_ABOUT_THE_LOSS)
    if any(map(reach, report)):
        notes.append(_ABOUT_THE_BATCHES)
    if any(finding.fix_key in ("isolate", "positions-and-isolate") for result in report for finding in result.findings):
        notes.append(_ABOUT_THE_REPAIR)
    if is_survey:
        notes.append(CALLS_KEY)
        notes += _survey_remarks(report)
    notes += _shared_diagnosis_notes(report)
    if is_survey:
        notes += _native_kernel_notes(report)
    notes += _planted_fact_notes(report)

    rows = []
    details = []
    for result in report:
        row = [result.name, result.verdict, _leak_size(result)]
        if has_loss_change:
            row.append(_loss_change(result))
        row.append(CALLS[result.name] if is_survey else _inputs(result))
        rows.append(row)
        if result.status or not is_survey:
            details.append((printable(result.name), lines(result, notes=not is_survey)))

    model = report.environment.get("model")
    summary = Summary(
        title=f"Are packed examples kept apart on {model}?" if model else "Are packed examples kept apart?",
        setting=setting_of(report.environment),
        columns=columns,
        rows=rows,
        finding=printable(packing_setting(report.environment)),
        conclusion=_overall(report),
        details=details,
        notes=list(dict.fromkeys(notes)),
        coverage=_coverage_rows(report),
        calls=_call_rows(report),
        modules={printable(result.name): modules_at_fault(result) for result in report},
    )
    if is_survey:
        summary.finding = _count_of_modes(report)
        flat = [result for result in report if result.name != TREE]
        if flat:
            _advise(summary, replace(report, results=flat))
        if len(flat) < len(report.results):
            advice = _advice_on_trees(report[TREE])
            summary.conclusion = f"{summary.conclusion} {advice}" if flat else advice
    else:
        summary.finding_is_setting = True
        causes = (cause(result) for result in report if result.status == 1)
        summary.how = next((printable(f"To fix it: {why.fix}") for why in causes if why is not None), "")
    for finding in report.results[0].findings:
        if finding.code in ("other-versions", "versions-unknown"):  # The last lines must not read as the run's verdict.
            summary.conclusion += f" {finding.message}"
            summary.how = f"{summary.how}\n{printable(finding.fix)}".strip()
    return summary


def has_images(result: Result) -> bool:
    """Return whether the batch held an input beside the tokens, other than an encoder's source."""
    return any(name != "input_ids" for name in result.measures.get("side_inputs", {}))


def _inputs(result: Result) -> str:
    if "separation" in result.measures:
        return inputs_in_words(result.measures["separation"])
    return ", ".join(result.measures.get("arguments", []))


def _leak_size(result: Result) -> str:
    measures = result.measures
    if result.verdict in ("isolated", "differs"):
        return "none"
    if result.verdict != "leaks":
        return ""
    if measures.get("gradient_share"):
        return f"{percent(measures['gradient_share'])} of input gradient"
    if "crosses-boundary" not in result.codes and "sees-future" not in result.codes:
        return "in a weight's gradient" if "parameter-gradient-crosses" in result.codes else "in the loss"
    if measures.get("swap_change"):
        return f"outputs change by {percent(measures['swap_change'])}"
    return "sees later tokens"


def _loss_change(result: Result) -> str:
    change = result.measures.get("loss_change")
    if change is None:
        return ""
    size = abs(change)
    if size < 5e-4:
        return "same as alone"
    if result.verdict == "isolated":
        return "same, within rounding"
    amount = f"{size:.1f}" if size >= 1 else f"{size:.2g}"
    return f"{amount} {'lower' if change < 0 else 'higher'} than alone"


def _survey_remarks(report: Report) -> list[str]:
    """Return the remarks on the modes that pass, which get no details, and then those on how the survey was run."""
    on_passing_modes = []
    on_the_survey = []
    for result in report:
        for finding in result.findings:
            if not result.status and finding.code != "same-computation":
                on_passing_modes.append(finding.message)
            if finding.code in _ABOUT_THE_SURVEY:
                on_the_survey.append(finding.message)
    return on_passing_modes + on_the_survey


def _shared_diagnosis_notes(report: Report) -> list[str]:
    groups: dict[str, list[str]] = {}
    for result in report:
        if "same_as" in result.measures:
            groups.setdefault(result.measures["same_as"], []).append(result.name)
    return [f"These modes give the same results: {', '.join([first, *others])}." for first, others in groups.items()]


def _native_kernel_notes(report: Report) -> list[str]:
    """Return the longest such note, since a refusal names only the first package that is missing."""
    notes = []
    for result in report:
        notes += [f"{finding.message} {finding.fix}" for finding in result.findings if finding.code == "native-kernel"]
    return sorted(notes, key=len)[-1:]


def _planted_fact_notes(report: Report) -> list[str]:
    """Return a note on the planted fact: under `naive`, or else under the first mode that measured it."""
    facts = {result.name: result.measures["planted_fact"] for result in report if "planted_fact" in result.measures}
    if not facts:
        return []
    name = "naive" if "naive" in facts else next(iter(facts))
    fact = facts[name]
    return [
        f'Password test: example 1 states a password. In a later example, "{fact["question"]}" is '
        f'followed by "{fact["answer"]}" with probability {percent(fact["packed"])} in the mode {name}, '
        f"and {percent(fact['alone'])} alone. The two should be equal."
    ]


def _call_rows(report: Report) -> list[list[str]]:
    rows = []
    for result in report:
        calls = result.measures.get("calls", [])
        if len(calls) > 1:
            rows += [[result.name, call["name"], call["verdict"]] for call in calls]
    return rows


def _coverage_rows(report: Report) -> list[CoverageRow]:
    """List each part of the step once, with the results that it holds for. A fault needs no such caveat."""
    results = [result for result in report if result.verdict in ("isolated", "inconclusive")]
    rows = []
    for state, label in _COVERAGE_LABELS.items():
        names_by_entry: dict[tuple[str, str], list[str]] = {}
        for result in results:
            for entry in result.measures.get("coverage", []):
                if entry["state"] == state:
                    names_by_entry.setdefault((entry["part"], entry["note"]), []).append(result.name)
        for (part, note), names in names_by_entry.items():
            if state == "stand-in":
                note = f"Probed with {note}."
            rows.append(CoverageRow(state, label, printable(part), printable(note), printable(", ".join(names))))
    return rows


def _count_of_modes(report: Report) -> str:
    """Return a sentence such as "4 of 9 modes leak; 5 are isolated."."""
    states = Counter("error" if result.verdict == "isolated" and result.status else result.verdict for result in report)
    counts = []
    for state, (singular, plural) in _STATE_PHRASES.items():
        if states[state]:
            counts.append((states[state], singular if states[state] == 1 else plural))
    if not counts:
        return ""
    first_count, first_phrase = counts[0]
    total = len(report.results)
    if total == 1:
        return f"The mode {report.results[0].name} {first_phrase}."
    if first_count == total:
        return f"Both modes {first_phrase}." if total == 2 else f"All {total} modes {first_phrase}."
    clauses = [f"{first_count} of {total} modes {first_phrase}"]
    clauses += [f"{count} {phrase}" for count, phrase in counts[1:]]
    return "; ".join(clauses) + "."


def _advise(summary: Summary, report: Report) -> None:
    """Say which mode to use, and how."""
    in_order = sorted(report, key=lambda result: list(MODES).index(result.name))
    passing = [result for result in in_order if not result.status]
    held_back = [result for result in in_order if "not-covered" in result.codes]
    tried_fixes = {}
    for result in in_order:
        finding = cause(result)
        if finding and finding.tried == "isolated":
            tried_fixes[result.name] = finding.fix

    if passing:
        best = passing[0]
        backend = best.measures.get("backend")
        under = f', and load the model with attn_implementation="{backend}"' if backend else ""
        advice = f"Use {trainer_setting(best)}{under}. That is the mode {best.name}: {MODES[best.name]}."
        summary.conclusion = f"{advice} {gaps(best)}".strip()
        summary.how = next_steps(best)
        summary.code = collator_code(best, _dtype(report))
    elif held_back:
        first = held_back[0]
        summary.conclusion = (
            f"No leak was found in the mode {first.name}, but --strict needs all to be checked. {gaps(first)}"
        )
    elif tried_fixes:
        mode = "position-ids" if "position-ids" in tried_fixes else next(iter(tried_fixes))
        start = f"Start from {MODES[mode]} (the mode {mode}), and make this change:"
        summary.conclusion = f"No mode probed here is isolated. {start} {tried_fixes[mode]}"
    else:
        summary.conclusion = "No mode probed here is shown to be isolated. Put one example in each row."
    if any(map(has_images, report)) and any(result.status for result in report):
        summary.conclusion += " That is for a row with images. If you train on text alone, run again with --text-only."


def _advice_on_trees(result: Result) -> str:
    """Say whether the model can be tree-packed, and with what."""
    batch = ALL_MODES[TREE]
    if not result.status:
        return f"This model can be tree-packed: {batch}. {gaps(result)}".strip()
    fixes = [finding.fix for finding in result.findings if finding.fix and finding.tried == "isolated"]
    only_unpacks = any(finding.fix_key == "unpack" for finding in result.findings)
    if fixes and not only_unpacks:
        return f"This model can be tree-packed, but not with the plain batch ({batch}). Change this: {' '.join(fixes)}"
    if result.verdict == "inconclusive":
        return f"Whether this model can be tree-packed is not known. {gaps(result)}".strip()
    return "Do not tree-pack this model: nothing that was tried makes a tree exact. Give each example its whole prefix."


def _dtype(report: Report) -> str:
    """Return the model's dtype. It goes into code, so a record's own word is taken only if it is a known one."""
    dtype = report.environment.get("dtype")
    return dtype if dtype in ("bfloat16", "float16", "float64") else "float32"


def _overall(report: Report) -> str:
    """Give each result's state, how far it reaches, and what those without a fault do not cover."""
    states = "; ".join(f"{result.name}: {_state(result)}" for result in report)
    left_out = []
    for result in report:
        if result.verdict not in ("leaks", "differs"):
            left_out += result.not_covered
    sentences = [f"{states}."]
    sentences += [f"In {result.name}, {reach(result)}." for result in report if reach(result)]
    if left_out:
        sentences.append(f"Not covered: {'; '.join(dict.fromkeys(left_out))}.")
    return " ".join(sentences)


def _state(result: Result) -> str:
    errors = [finding.code for finding in result.findings if finding.severity == "error"]
    if result.verdict == "isolated" and errors:
        return f"isolated, but with {', '.join(errors)}"
    if not result.status and is_weighted_otherwise(result):
        return "isolated, but weighted differently than unpacked"
    return verdict_words(result)
