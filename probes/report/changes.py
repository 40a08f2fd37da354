"""What changed between two records."""

from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from ..measures import THE_LOSS
from ..results import Finding, Record, Report, Result
from .text import headline

_OF_THE_LOSS = ("eos-labels-lost", "token-count", "gradients-differ")


def compare_records(old: Record, new: Record) -> tuple[list[str], int]:
    """The changes as lines, and a status: 1 if a result got worse, 3 if one lost its answer, else 0."""
    body = next(key for key in ("results", "strategies", "arms") if key in old)
    if body not in new:
        raise InputError(f"A {old['kind']} record cannot be compared with a {new['kind']} record.")
    lines = list(_differences("", old["environment"], new["environment"]))
    if body != "results":
        before, after = ({entry["name"]: entry for entry in record[body]} for record in (old, new))
        return lines + list(_differences("", before, after)), 0
    earlier, later = ({result.name: result for result in Report.from_dict(record)} for record in (old, new))
    statuses = {0}
    for name in earlier | later:
        if name not in later:
            lines.append(f"GONE    {name}: was {earlier[name].verdict}, and is not in the new record")
            statuses.add(3)
        elif name not in earlier:
            lines.append(f"NEW     {name}: {later[name].verdict}")
            statuses.add(later[name].status)
        else:
            found, status = _result_changes(earlier[name], later[name])
            lines += found
            statuses.add(status)
    return lines, 1 if 1 in statuses else max(statuses)


def _result_changes(old: Result, new: Result) -> tuple[list[str], int]:
    def errors(result: Result) -> dict[str, str]:
        return {finding.code: finding.message for finding in result.findings if finding.severity == "error"}

    lines, added = [], errors(new).keys() - errors(old).keys()
    gone = {each.code: each for each in old.findings if each.severity == "error" and each.code not in errors(new)}
    unknown = sorted(code for code, each in gone.items() if not _was_looked_for(each, old, new))
    if old.verdict != new.verdict:
        label = "BETTER" if not new.status and not unknown else "FLIPPED"
        lines.append(f"{label:<8}{new.name}: {old.verdict} -> {new.verdict}. {headline(new)}")
    lines += [f"ERROR   {new.name}: {errors(new)[code]} [{code}]" for code in sorted(added)]
    lines += [f"MENDED  {new.name}: {code}" for code in sorted(gone.keys() - set(unknown))]
    lines += [f"UNKNOWN {new.name}: {code} is gone, but the new check did not look for it" for code in unknown]
    watched = ("separation", "arguments", "truncated", "split", "tokens_lost")
    lines += _differences(f"{new.name}.", *({key: r.measures.get(key) for key in watched} for r in (old, new)))
    flipped = old.verdict != new.verdict and new.verdict != "isolated"
    if (added or flipped) and new.status:
        return lines, new.status
    return lines, 3 if unknown else 0


def _was_looked_for(found: Finding, old: Result, new: Result) -> bool:
    """Whether the new check ran the probe that would have shown this again."""
    states = {entry["part"]: entry["state"] for entry in new.measures.get("coverage", [])}
    quicker = bool(new.measures.get("skipped")) and not old.measures.get("skipped")
    if found.code.startswith(("loss-", "labels-")) or found.code in _OF_THE_LOSS:
        if states.get(THE_LOSS) == "probed":
            took_own_labels = "the source's labels" in states and found.code == "loss-trains-other-tokens"
            return not took_own_labels and "the loss against unpacked" not in states
        is_audited = not found.code.startswith(("loss-", "gradients-"))
        return is_audited and bool({"labels", "shift_labels"} & set(new.measures.get("arguments", [])))
    if found.code == "parameter-gradient-crosses":
        return states.get("parameter gradients") == "probed"
    calls = [call["verdict"] for call in new.measures.get("calls", [])]
    if quicker or (found.call is not None and len(calls) < len(old.measures.get("calls", []))):
        return False
    # Examples that still leak are not run alone, and a check with no answer may have stopped anywhere.
    answers = {"isolated", "differs"} if old.verdict == "leaks" else {"isolated"}
    return set(calls or [new.verdict]) <= answers


def _differences(prefix: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in old | new:
        before = old.get(key)
        after = new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(f"{prefix}{key}.", before, after)
        elif before != after and key != "command":
            yield f"changed {prefix}{key}: {str(before)[:100]} -> {str(after)[:100]}"
