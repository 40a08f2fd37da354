"""Finding, Result and Report: plain data that can be saved, loaded and shown."""

import contextlib
import json
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from .errors import CoverageWarning, InputError, quote
from .measures import Measures

SCHEMA = 1
Severity = Literal["error", "warning", "info"]
Verdict = Literal["leaks", "differs", "unsupported", "inconclusive", "isolated"]
#: Where several verdicts apply, the first of these stands.
VERDICTS: tuple[Verdict, ...] = ("leaks", "differs", "unsupported", "inconclusive", "isolated")
#: `probes.isolate` on the batch as it is, or together with restarting positions; or giving up a tree's sharing.
FixKey = Literal["isolate", "positions-and-isolate", "unpack"]


class Record(dict[str, Any]):
    """What report.json holds, for any command."""

    def save(self, folder: str | Path) -> list[Path]:
        """Write report.json, report.html, summary.md and the figures into `folder`."""
        from .report.files import write_report

        return write_report(self, Path(folder))

    def figures(self) -> dict[str, Any]:
        """Return the matplotlib figures, by name."""
        from .report.figures import figures_for

        return figures_for(self)

    def __repr__(self) -> str:
        from .report.markdown import markdown

        return markdown(self)

    def _repr_html_(self) -> str:
        from .report.page import notebook_view

        return notebook_view(self)


@dataclass(frozen=True)
class Finding:
    """One thing that was seen. `tried` is the verdict of the batch with `fix` applied.

    `call` names the model call that it was seen in, as in `measures["calls"]`, where a step makes several.
    `fix_key` is what code goes by, where it treats some fixes otherwise: `fix` is a sentence for the reader.
    """

    code: str
    severity: Severity
    message: str
    module: str | None = None
    fix: str | None = None
    tried: Verdict | None = None
    call: str | None = None
    fix_key: FixKey | None = None


@dataclass(repr=False)
class Result:
    """The verdict on one batch. Examples are numbered from 1; rows and columns from 0."""

    name: str
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    measures: Measures = field(default_factory=Measures)
    #: The data behind the figures.
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> int:
        """0 fine; 1 a leak, a difference or another error; 3 no answer."""
        if self.verdict in ("leaks", "differs") or any(f.severity == "error" for f in self.findings):
            return 1
        return 0 if self.verdict == "isolated" else 3

    @property
    def codes(self) -> list[str]:
        return [finding.code for finding in self.findings]

    @property
    def not_covered(self) -> list[str]:
        """The parts of the step that the verdict does not speak for."""
        return [entry["part"] for entry in self.measures.get("coverage", []) if entry["state"] == "not-covered"]

    def __bool__(self) -> bool:
        """True only for `isolated` with no error, so that `assert check(...)` cannot pass on a leak."""
        return self.status == 0

    def __repr__(self) -> str:
        from .report.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        return Report({}, [self])._repr_html_()


@dataclass(repr=False)
class Report:
    """Results with the environment that produced them. `report["train"]` picks one by name."""

    environment: dict[str, Any]
    results: list[Result]
    kind: str = "leak"

    def __post_init__(self) -> None:
        # Autocast is on only around the model's calls, so only the results have seen it.
        for result in self.results:
            if "autocast" in result.measures:
                self.environment = self.environment | {"autocast": result.measures["autocast"]}
                break

    def __getitem__(self, name: str) -> Result:
        for result in self.results:
            if result.name == name:
                return result
        raise KeyError(f"No result is named {name!r}; there are {[r.name for r in self.results]}.")

    def __iter__(self) -> Any:
        return iter(self.results)

    def __bool__(self) -> bool:
        return self.status == 0

    @property
    def status(self) -> int:
        statuses = {result.status for result in self.results}
        if 1 in statuses:
            return 1
        return 0 if statuses == {0} else 3

    def to_dict(self) -> Record:
        """Return the record, as `read_record` gives it back from report.json."""
        results = [
            {
                "name": result.name,
                "verdict": result.verdict,
                "findings": [asdict(finding) for finding in result.findings],
                "measures": result.measures,
            }
            for result in self.results
        ]
        evidence = {result.name: result.evidence for result in self.results if result.evidence}
        return new_record(self.kind, self.environment, results=results, evidence=evidence)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Report":
        from .report.storage import restored

        known = {entry.name for entry in fields(Finding)}
        record = restored(record)
        results = [
            Result(
                entry["name"],
                entry["verdict"],
                [Finding(**{key: f[key] for key in known & set(f)}) for f in entry.get("findings", [])],
                entry.get("measures", {}),
                record.get("evidence", {}).get(entry["name"], {}),
            )
            for entry in record["results"]
        ]
        return cls(record["environment"], results, record.get("kind", "leak"))

    def save(self, folder: str | Path) -> list[Path]:
        return self.to_dict().save(folder)

    def figures(self) -> dict[str, Any]:
        return self.to_dict().figures()

    def __repr__(self) -> str:
        from .report.text import describe, printable
        from .report.wording import packing_setting

        if self.kind == "census":
            return repr(self.to_dict())
        blocks = [printable(packing_setting(self.environment)), *map(describe, self.results)]
        return "\n\n".join(filter(None, blocks))

    def _repr_html_(self) -> str:
        return self.to_dict()._repr_html_()


class IsolationError(AssertionError):
    """What `assert_isolated` raises. `result` says why."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


def warn_of_gaps(results: Iterable[Result]) -> None:
    """Warn once of all that these results call isolated without having covered it."""
    from .report.text import printable

    parts = dict.fromkeys(part for result in results if not result.status for part in result.not_covered)
    if parts:
        message = printable(f"No leak was found in what was checked. Not covered: {'; '.join(parts)}.")
        warnings.warn(message, CoverageWarning, stacklevel=_levels_to_caller())


def _levels_to_caller() -> int:
    """Return the `stacklevel` at which a warning from our caller points at the user's own line."""
    ours = (str(Path(__file__).parent), contextlib.__file__)
    files = [frame.filename for frame in reversed(traceback.extract_stack()[:-1])]
    return 1 + next((level for level, file in enumerate(files) if not file.startswith(ours)), 0)


def new_record(kind: str, environment: dict[str, Any], **body: Any) -> Record:
    return Record(schema=SCHEMA, kind=kind, environment=environment, **body)


def read_record(path: str | Path) -> Record:
    """Read a saved report.json, given the file or its folder."""
    from .report.storage import restored

    path = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}. Give a report.json, or its folder.") from error
    if not isinstance(record, dict) or not isinstance(record.get("environment"), dict):
        raise InputError(f'{path} is not a probes record: it has no "environment".')
    if record.get("schema") != SCHEMA:
        raise InputError(f"{path} has schema {record.get('schema')!r}; this version reads schema {SCHEMA}.")
    kinds = {"results": "leak", "strategies": "data", "arms": "ab"}
    body = next((key for key in kinds if isinstance(record.get(key), list) and record[key]), None)
    if body is None:
        raise InputError(f"{path} holds no results, strategies or arms.")
    record.setdefault("kind", kinds[body])
    if body == "results":
        try:
            record = restored(record)
            for result in Report.from_dict(record):
                VERDICTS.index(result.verdict)
                if not isinstance(result.measures, dict):
                    raise TypeError(f"the measures of {result.name} are not an object")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path} has a damaged result ({quote(error)}).") from error
    return Record(record)
