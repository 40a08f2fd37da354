"""`check_run`: have `check_trainer` judge a run's rebuilt trainer, and hold back a pass that the folder cannot earn."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...checks.decide import apply_strict, verdict_shown, worst_first
from ...codes import finding
from ...errors import CannotProbe, InputError
from ...evidence import Evidence
from ...measures import Coverage, distinct, not_covered, stand_in, stand_in_notes
from ...models.loading import environment
from ...report.text import headline
from ...results import VERDICTS, Finding, Report, Result
from ..hf.trainer_check import check_trainer
from .folder import ARGUMENTS, FinishedRun
from .rebuild import Rebuild, RunFacts
from .settings import loading_options, settings_doubts
from .trainer_kind import CHECK_THE_SCRIPT, obstacles, recorded, trainer_kind
from .versions import run_versions, version_doubts, version_stand_ins

#: Where the backend is not recorded, each of these that the model supports is probed.
_USUAL_BACKENDS = ("sdpa", "flash_attention_2", "eager")
_THE_SCRIPT = not_covered(
    "the script's own code (a trainer subclass, a collator, patches, packing beforehand)",
    f"A folder does not record it, so the stock trainer was probed. {CHECK_THE_SCRIPT}",
)


def check_run(
    run: FinishedRun, facts: RunFacts, options: Mapping[str, bool], progress: Callable[[str], None]
) -> Report:
    """Return the verdict on each phase of a finished run. `options` are those of `check_trainer`."""
    facts = replace(facts, collator=facts.collator or recorded(run, "collator"))
    kind = trainer_kind(run)
    versions = run_versions(run, facts.versions)
    of_versions = list(version_doubts(versions, _deciding_packages(run)))
    findings = list(obstacles(run, facts.collator))
    coverage: list[Coverage] = []
    report = Report(environment(), [Result("train", "inconclusive")], "trainer")

    if kind is not None and not findings:
        try:
            rebuild = Rebuild(run, kind, facts)
            report = _check_backends(rebuild, options, progress)
            findings += settings_doubts(run, kind, same_versions=not of_versions)
            coverage = [*rebuild.coverage, *version_stand_ins(versions), _THE_SCRIPT]
        except (CannotProbe, InputError) as error:
            # Other versions may be why the files or the settings are refused, so that is no bad input.
            if not any(doubt.code == "other-versions" for doubt in of_versions):
                raise InputError(str(error)) from error
            of_versions.append(finding("cannot-probe", str(error)))

    findings += [*of_versions, *_folder_findings(run)]
    known = Evidence.from_findings("folder", findings, coverage=distinct(coverage))
    results = [_with_evidence(result, known) for result in report]
    if "train" not in facts.sources:
        for result in results:
            result.measures["made_up_data"] = True
    if options.get("strict"):
        results = list(map(apply_strict, results))
    about = {"arguments": run.arguments.name, "packing": run.packing(), "versions": versions}
    return Report(report.environment | {"model": str(run.saved), "run": about}, results, "trainer")


def _deciding_packages(run: FinishedRun) -> list[str]:
    """Return the packages whose versions must be known for a pass."""
    packages = ["transformers"] if trainer_kind(run) == "Trainer" else ["trl", "transformers"]
    return [*packages, "peft"] if run.adapter else packages


def _check_backends(rebuild: Rebuild, options: Mapping[str, bool], progress: Callable[[str], None]) -> Report:
    """Check the trainer under the run's backend, or under each that it may have had."""
    attn = _known_backend(rebuild)
    backends = [attn] if attn else list(filter(rebuild.supports, _USUAL_BACKENDS))
    reports = {}
    for backend in backends:
        progress(f"probing a small random copy of {rebuild.run.saved} under {backend}")
        with tempfile.TemporaryDirectory(prefix="probes-") as output_dir:
            trainer = rebuild.trainer(backend, output_dir)
            reports[backend] = check_trainer(trainer, source=rebuild.source(trainer), **options)
    first = reports[backends[0]]
    if attn:
        return first
    used = f"{', '.join(backends)}, since the folder does not record the backend (--attn names it)"
    rebuild.coverage.append(stand_in("the attention backend", used))
    results = [_agreed({backend: report[result.name] for backend, report in reports.items()}) for result in first]
    return Report(first.environment | {"backend": " or ".join(backends)}, results, "trainer")


def _known_backend(rebuild: Rebuild) -> str | None:
    run = rebuild.run
    if rebuild.facts.attn:
        return rebuild.facts.attn
    by_origin: dict[str, Any] = {
        "the guard's record": run.guard.environment.get("backend") if run.guard is not None else None,
        "model_init_kwargs": loading_options(run).get("attn_implementation"),
    }
    for origin, backend in by_origin.items():
        if isinstance(backend, str):
            rebuild.coverage.append(stand_in("the attention backend", f"{backend}, which {origin} names"))
            return backend
    return None


def _agreed(by_backend: Mapping[str, Result]) -> Result:
    """Return the worst result if all backends pass or all fail. Otherwise the answer hangs on the run's backend."""
    backend, worst = min(by_backend.items(), key=lambda item: worst_first(item[1]))
    verdicts = {name: _state(result) for name, result in by_backend.items()}
    if len({result.status for result in by_backend.values()}) == 1:
        coverage = [entry for result in by_backend.values() for entry in result.measures.get("coverage", [])]
        worst.measures.update({"backends": verdicts, "coverage": distinct(coverage)})
        return worst
    listed = "; ".join(f"{name}: {verdict}" for name, verdict in verdicts.items())
    message = (
        f"The answer depends on the attention backend, which the folder does not record ({listed}). "
        f"Under {backend}: {headline(worst)}"
    )
    fix = f"Pass the run's attn_implementation as --attn. If its script set none, that is {next(iter(by_backend))}."
    return Result(worst.name, "inconclusive", [finding("backend-unknown", message, fix=fix)], {"backends": verdicts})


def _state(result: Result) -> str:
    return "error" if result.verdict == "isolated" and result.status else result.verdict


def _folder_findings(run: FinishedRun) -> Iterator[Finding]:
    """Yield what the folder's other files say: a guard's verdict, and checkpoints that were packed otherwise."""
    if run.guard is not None:
        verdicts = "; ".join(f"{result.name}: {_state(result)}" for result in run.guard)
        message = f"A guard checked a real run in this folder ({verdicts})."
        fix = f"Its record is {run.root / 'probes' / 'report.json'}. Move it away if it is of an earlier run."
        if run.guard.status:
            yield finding("guard-did-not-pass", message, fix=fix)
        else:
            yield finding("guard-passed", message)
    if run.unlike:
        message = f"This is for {run.saved}. Other packing settings were saved in {', '.join(run.unlike[:5])}."
        yield finding("several-runs", message, fix=f"Check each save by itself, by passing its {ARGUMENTS}.")


def _with_evidence(result: Result, known: Evidence) -> Result:
    """Add what is known of the folder to a result. It can take a pass away, and never gives one."""
    verdict = min(result.verdict, verdict_shown([known]) or "isolated", key=VERDICTS.index)
    remarks = [finding("stand-in", f"Probed with {used}.") for used in stand_in_notes(known.coverage)]
    coverage = distinct([*result.measures.get("coverage", []), *known.coverage])
    measures = result.measures.copy()
    measures.update({"coverage": coverage, "stand_ins": stand_in_notes(coverage)})
    return replace(result, verdict=verdict, findings=[*known.findings, *result.findings, *remarks], measures=measures)
