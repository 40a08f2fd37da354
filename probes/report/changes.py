"""What changed between two records."""

from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from ..results import Record, Report, Result
from .text import headline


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
    if old.verdict != new.verdict:
        label = "BETTER" if new.verdict == "isolated" else "FLIPPED"
        lines.append(f"{label:<8}{new.name}: {old.verdict} -> {new.verdict}. {headline(new)}")
    lines += [f"ERROR   {new.name}: {errors(new)[code]} [{code}]" for code in sorted(added)]
    lines += [f"MENDED  {new.name}: {code}" for code in sorted(errors(old).keys() - errors(new).keys())]
    watched = ("separation", "arguments", "truncated", "split", "tokens_lost")
    lines += _differences(f"{new.name}.", *({key: r.measures.get(key) for key in watched} for r in (old, new)))
    flipped = old.verdict != new.verdict and new.verdict != "isolated"
    return lines, new.status if added or flipped else 0


def _differences(prefix: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(f"{prefix}{key}.", before, after)
        elif before != after and key != "command":
            yield f"changed {prefix}{key}: {str(before)[:100]} -> {str(after)[:100]}"
