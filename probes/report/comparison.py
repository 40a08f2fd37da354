"""What changed between two records."""

from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from ..results import Finding, Record, Report, Result
from .keys import coverage_states
from .text import headline

#: The codes of the loss and its labels, beside those that begin with `loss-` or `labels-`.
_OTHER_LOSS_CODES = ("eos-labels-lost", "token-count", "gradients-differ")
_READ_AT_FORKS = ("loss-crosses-boundary", "loss-wrong-offsets", "loss-on-padding", "loss-unlike-source")
_READ_UNDER_EVEN_WEIGHTS = ("loss-trains-other-tokens",)
#: The measures whose change is listed.
_WATCHED = ("separation", "arguments", "shared_tokens", "truncated", "split", "tokens_lost")
_WATCHED_IF_IN_BOTH = ("lost", "repeated", "examples_per_row")
#: What is said of a result that fails with this verdict in both records.
_STILL = {
    "leaks": "still leaks",
    "differs": "still differs from unpacked",
    "isolated": "still has an error",
    "unsupported": "is still refused by the model",
    "inconclusive": "still has no answer",
}
#: More results than this are counted, not named.
_NAMED = 5
_LONGEST_VALUE = 150


def compare_records(old: Record, new: Record) -> tuple[list[str], int]:
    """Return the changes as lines, and a status: 1 if a result got worse, 3 if one lost its answer, else 0."""
    body = next(key for key in ("results", "strategies", "arms") if key in old)
    if body not in new:
        raise InputError(f"A {old['kind']} record cannot be compared with a {new['kind']} record.")
    lines = list(_differences("", old["environment"], new["environment"]))
    if body != "results":
        old_entries = {entry["name"]: entry for entry in old[body]}
        new_entries = {entry["name"]: entry for entry in new[body]}
        lines += _differences("", old_entries, new_entries)
        return lines, 0

    old_results = {result.name: result for result in Report.from_dict(old)}
    new_results = {result.name: result for result in Report.from_dict(new)}
    statuses = {0}
    for name in old_results | new_results:
        if name not in new_results:
            lines.append(f"GONE    {name}: was {old_results[name].verdict}, and is not in the new record")
            statuses.add(3)
        elif name not in old_results:
            lines.append(f"NEW     {name}: {new_results[name].verdict}")
            statuses.add(new_results[name].status)
        else:
            changes, status = _compare_results(old_results[name], new_results[name])
            lines += changes
            statuses.add(status)
    return lines, 1 if 1 in statuses else max(statuses)


def lasting_faults(old: Record, new: Record) -> list[str]:
    """Return a sentence for each way in which results fail in both records, such as "train still leaks."."""
    if "results" not in old or "results" not in new:
        return []
    old_results = {result.name: result for result in Report.from_dict(old)}
    names_by_verdict: dict[str, list[str]] = {verdict: [] for verdict in _STILL}
    for result in Report.from_dict(new):
        before = old_results.get(result.name)
        if before is not None and before.status and result.status and before.verdict == result.verdict:
            names_by_verdict[result.verdict].append(result.name)
    sentences = []
    for verdict, names in names_by_verdict.items():
        if len(names) > _NAMED:
            sentences.append(f"Each of {len(names)} results {_STILL[verdict]}.")
        else:
            sentences += [f"{name} {_STILL[verdict]}." for name in names]
    return sentences


def newly_lost_tokens(old: Record, new: Record) -> list[str]:
    """Return a sentence for each result in which more tokens are never trained on. That changes no verdict."""
    before = {result["name"]: result.get("measures", {}).get("tokens_lost") for result in old.get("results", [])}
    sentences = []
    for result in new.get("results", []):
        lost = result.get("measures", {}).get("tokens_lost", 0)
        earlier = before.get(result["name"])
        if earlier is not None and lost > earlier:
            sentences.append(f"But {result['name']} now leaves {lost:,} tokens untrained, where it left {earlier:,}.")
    return sentences


def _compare_results(old: Result, new: Result) -> tuple[list[str], int]:
    old_errors = _errors_by_code(old)
    new_errors = _errors_by_code(new)
    added = sorted(new_errors.keys() - old_errors.keys())
    gone = sorted(old_errors.keys() - new_errors.keys())
    mended = [code for code in gone if _was_looked_for(old_errors[code], old, new)]
    unknown = [code for code in gone if code not in mended]

    lines = []
    if old.verdict != new.verdict:
        label = "BETTER" if not new.status and not unknown else "FLIPPED"
        lines.append(f"{label:<8}{new.name}: {old.verdict} -> {new.verdict}. {headline(new)}")
    lines += [f"ERROR   {new.name}: {new_errors[code].message} [{code}]" for code in added]
    lines += [f"MENDED  {new.name}: {code}" for code in mended]
    lines += [f"UNKNOWN {new.name}: {code} is gone, but the new check did not look for it" for code in unknown]
    watched = [*_WATCHED, *(key for key in _WATCHED_IF_IN_BOTH if key in old.measures and key in new.measures)]
    old_measures = {key: old.measures.get(key) for key in watched}
    new_measures = {key: new.measures.get(key) for key in watched}
    lines += _differences(f"{new.name}.", old_measures, new_measures)

    if _packs_less(old, new):
        before, after = (result.measures.get("examples_per_row", 1) for result in (old, new))
        lines.append(f"WORSE   {new.name}: a row holds {after:g} examples, and held {before:g} [packs-little]")
        return lines, 1
    flipped = old.verdict != new.verdict and new.verdict != "isolated"
    if (added or flipped) and new.status:
        return lines, new.status
    return lines, 3 if unknown else 0


def _packs_less(old: Result, new: Result) -> bool:
    """Return whether packing is on in both, and has stopped doing its job."""
    return "examples_per_row" in old.measures and "packs-little" in set(new.codes) - set(old.codes)


def _errors_by_code(result: Result) -> dict[str, Finding]:
    return {finding.code: finding for finding in result.findings if finding.severity == "error"}


def _was_looked_for(error: Finding, old: Result, new: Result) -> bool:
    """Return whether the new check ran the probe that would have shown this error again."""
    if error.code.startswith(("loss-", "labels-")) or error.code in _OTHER_LOSS_CODES:
        return _loss_was_checked(error.code, new)
    if error.code in ("examples-lost", "examples-repeated"):
        needs_source = "tokens_lost" in old.measures
        return ("tokens_lost" if needs_source else "lost") in new.measures
    if error.code == "parameter-gradient-crosses":
        return coverage_states(new).get("parameter-gradients") == "probed"
    if new.measures.get("skipped") and not old.measures.get("skipped"):
        return False
    call_verdicts = [call["verdict"] for call in new.measures.get("calls", [])]
    if error.call is not None and len(call_verdicts) < len(old.measures.get("calls", [])):
        return False
    # Examples that still leak are not run alone, and a check with no answer may have stopped anywhere.
    answers = {"isolated", "differs"} if old.verdict == "leaks" else {"isolated"}
    return set(call_verdicts or [new.verdict]) <= answers


def _loss_was_checked(code: str, result: Result) -> bool:
    """Return whether the check went far enough into the loss to show an error of this code."""
    states = coverage_states(result)
    if states.get("loss") == "probed":
        if code == "loss-trains-other-tokens" and "source-labels" in states:
            return False  # The batch's own labels stood in for the source's.
        return "unpacked-loss" not in states
    if states.get("loss-at-forks") == "probed" and code.startswith("loss-"):
        # Whether a shared token weighs enough shows only where all examples weigh alike.
        return code in _READ_AT_FORKS or (code in _READ_UNDER_EVEN_WEIGHTS and "unpacked-loss" not in states)
    needs_the_loss = code.startswith(("loss-", "gradients-"))
    arguments = result.measures.get("arguments", [])
    labels_were_audited = "labels" in arguments or "shift_labels" in arguments
    return labels_were_audited and not needs_the_loss


def _differences(prefix: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each value that differs between two nested dicts."""
    for key in old | new:
        before = old.get(key)
        after = new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(f"{prefix}{key}.", before, after)
        elif before != after and key != "command":
            yield f"changed {prefix}{key}: {_shortened(before)} -> {_shortened(after)}"


def _shortened(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
