"""The guard of a loop that has no Trainer: it judges the first step in full, and then watches every other."""

import atexit
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...checks.decide import apply_strict, worst_first
from ...checks.options import Options
from ...codes import finding
from ...diagnosis.merge import with_evidence
from ...errors import InputError, require_flags, require_share
from ...evidence import Evidence
from ...measures import stand_in
from ...models.loading import environment
from ...progress import Agenda
from ...results import Report, Result
from ...runtime.distributed.lockstep import from_every_rank, leaving_together
from ...runtime.distributed.sharding import has_ranks
from ..advice import in_own_settings
from ..audit import failed_audit
from ..guard_record import GuardRecord
from ..guard_verdict import GuardVerdict, PackingError
from ..launch.config import LaunchConfig
from ..launch.sources import read_sources
from ..provenance.doubts import has_doubt_about_data
from ..repairing import check_and_repair
from .step import LoopRun, LoopStep
from .watch import LoopWatch

#: Where the record goes if the run has no folder of its own.
_FOLDER = "probes-guard"
_DEFAULT_BUDGET = 0.02


@dataclass(frozen=True)
class GuardSettings:
    """The options of `PackingGuard`, the `tokenizer` of a source that is text, and where the record goes."""

    warn: bool = False
    source: Any = None
    quick: bool = False
    strict: bool = False
    explain: bool = False
    repair: bool = False
    causal: bool | None = None
    budget: float = _DEFAULT_BUDGET
    tokenizer: Any = None
    output_dir: str | Path | None = None
    #: The account of reading each file that a command named.
    accounts: tuple[dict[str, Any], ...] = ()

    def __post_init__(self) -> None:
        require_flags(warn=self.warn, repair=self.repair, quick=self.quick, strict=self.strict, causal=self.causal)
        require_share("budget", self.budget)
        if isinstance(self.source, str | Path):
            raise InputError("source takes a dataset or a list of token lists, not a name or a path.")

    @property
    def options(self) -> Options:
        return Options(quick=self.quick, strict=self.strict, explain=self.explain, causal=self.causal)

    def under(self, config: LaunchConfig, loaded_tokenizer: Any) -> "GuardSettings":
        """Return these settings, with all that the command's flags set."""
        flags = {name: value for name, value in config.options.items() if value and name != "audit_all"}
        if config.scratch is not None:  # The script's own guard is not what is asked for.
            flags = {"quick": False, "strict": False, "warn": False} | flags
        budget = config.options.get("budget", _DEFAULT_BUDGET)
        flags["budget"] = self.budget if budget == _DEFAULT_BUDGET else budget
        rows, accounts = read_sources(config)
        tokenizers = (config.tokenizer, self.tokenizer, loaded_tokenizer)
        tokenizer = next((one for one in tokenizers if one is not None), None)
        source = rows.get("train", self.source)
        return replace(self, **flags, source=source, tokenizer=tokenizer, accounts=tuple(accounts))


class LoopGuard:
    """Takes each step of a run before its update. Every rank must make the same calls."""

    def __init__(self, run: LoopRun, settings: GuardSettings) -> None:
        self.run = run
        self.settings = settings
        #: Whether a step is being judged. An adapter's hooks let the calls that this makes pass.
        self.is_probing = False
        self._step = 0
        self._gaps: dict[str, str] = {}
        self._verdict: GuardVerdict | None = None
        self._watch: LoopWatch | None = None

    @property
    def report(self) -> Report | None:
        """The verdict so far, with all that has been watched. None before the first step."""
        return None if self._verdict is None else self._verdict.report

    def before_update(self, step: LoopStep, number: int | None = None) -> None:
        """Judge or audit a step, and raise `PackingError` on a fault. `number` is the stack's own count, from 1."""
        self._step = self._step + 1 if number is None else number
        try:
            if self._verdict is None or self._watch is None or self._is_first_packed(step):
                self._begin(step)
                return
            self._verdict.take_in(self._watch.before_update(self._step, step), self._step)
        except PackingError:
            atexit.unregister(self.close)
            raise
        if self._verdict.record.is_stale:
            self._verdict.keep_record_current()

    def note_gap(self, part: str, note: str) -> None:
        """Name a part of the run that the guard does not see, such as its evaluation."""
        self._gaps[part] = note

    def charge(self, seconds: float) -> None:
        """Count time that an adapter spent on the watch outside `before_update`."""
        if self._watch is not None:
            self._watch.charge(seconds)

    def close(self) -> None:
        """Write the record as it stands at the end of the run."""
        atexit.unregister(self.close)
        if self._verdict is not None:
            self._verdict.keep_record_current(whole=True)

    def _is_first_packed(self, step: LoopStep) -> bool:
        """Return whether the run still has no verdict for want of a packed row, and this step has one."""
        if self._verdict is None or "one-example" not in self._verdict.latest["train"].codes:
            return False
        return any(from_every_rank(any(batch.spans is not None and batch.spans.is_packed for batch in step.batches)))

    def _begin(self, step: LoopStep) -> None:
        settings = self.settings
        start = time.perf_counter()
        output_dir = settings.output_dir or self.run.output_dir
        folder = Path(_FOLDER) if output_dir is None else Path(output_dir, "probes")
        record = GuardRecord(folder.absolute(), writes=not has_ranks() or dist.get_rank() == 0)
        with record.showing_progress():
            report = self._first_report(step)
        seconds = time.perf_counter() - start
        first = report["train"]
        self._watch = LoopWatch(
            self.run.models, self._judge_later, settings.options, settings.budget, self._step, first
        )
        self._watch.timeline.gaps = self._gaps
        self._watch.note_first(step, seconds)
        self._verdict = GuardVerdict(report, record, warn=settings.warn, strict=settings.strict)
        self._verdict.watch = self._watch
        atexit.unregister(self.close)
        atexit.register(self.close)
        self._verdict.announce_first()

    def _first_report(self, step: LoopStep) -> Report:
        if not self.settings.repair or not self.run.models:
            return self._check(step)
        report = check_and_repair(lambda: self._check(step), self.run.models)
        if "repairs" in report.environment:
            for model in self.run.models.values():
                model.zero_grad()  # If the step's backward pass has run, it ran without the repair.
        return report

    def _check(self, step: LoopStep) -> Report:
        run = self.run
        packing = {"stack": run.stack, **run.setup.settings}
        recorded = environment(run.models.get("model"), packages=run.packages, packing=packing)
        with Agenda({}) as agenda:
            agenda.keep_results("trainer", lambda: recorded, ["train"])
            agenda.begin("checking the first step", 1)
            result = self._judge(step, self.settings.options)
        audited = sum(from_every_rank(sum(batch.spans is not None for batch in step.batches)))
        probed = result.measures.pop("batches", {}).get("probed") or audited
        if "coverage" in result.measures and "cannot-probe" not in result.codes:  # The step could be run.
            result.measures["batches"] = {"audited": audited, "probed": probed, "total": run.total_batches}
        stand_ins = [stand_in(part, used) for part, used in run.setup.stand_ins.items()]
        result = with_evidence(result, [Evidence.from_findings("stack", coverage=stand_ins)])
        if self.settings.accounts:
            recorded["read"] = list(self.settings.accounts)
        return Report(recorded, [result], "trainer")

    def _judge(self, step: LoopStep, options: Options) -> Result:
        """Return the worst rank's verdict, with its fixes in the stack's own settings."""
        result = self._worst_of_ranks(step, options)
        if result.status == 1 and options.diagnose:
            trial = replace(options, quick=True, strict=False, diagnose=False, explain=False, known_unpacked=True)
            result.findings = in_own_settings(result, self.run.setup, lambda: self._worst_of_ranks(step, trial))
        return apply_strict(result) if options.strict else result

    def _judge_later(self, step: LoopStep, options: Options) -> Result:
        result = self._judge(step, options)
        result.measures.pop("batches", None)  # From here on the watch counts them.
        return result

    def _worst_of_ranks(self, step: LoopStep, options: Options) -> Result:
        refusal = None
        self.is_probing = True
        try:
            with leaving_together():
                own = replace(step.judge(options), name="train")
        except Exception as error:  # Whatever the user's step raises, every rank must arrive at the exchange below.
            own = failed_audit("train", error)
            if isinstance(error, InputError) and not self.settings.warn and self._watch is None:
                refusal = str(error)
        finally:
            self.is_probing = False
        results, refusals = zip(*from_every_rank((own, refusal)), strict=True)
        if any(refusals):
            raise InputError(next(filter(None, refusals)))
        worst: Result = min(results, key=lambda result: (worst_first(result), not has_doubt_about_data(result)))
        if len({result.verdict for result in results}) > 1:
            rank = next(rank for rank, result in enumerate(results) if result is worst)
            worst.measures["rank"] = rank
            worst.findings.append(finding("worst-of-several", f"This is the worst of the ranks: rank {rank}."))
        gaps = [entry for result in results for entry in result.measures.get("coverage", [])]
        gaps = [entry for entry in gaps if entry["state"] == "not-covered"]
        return with_evidence(worst, [Evidence.from_findings("ranks", coverage=gaps)]) if gaps else worst
