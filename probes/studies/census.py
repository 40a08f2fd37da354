"""Tiny twins of many model types, each in a process of its own so that one failure stops no other."""

import multiprocessing
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, cast

import torch
from torch import nn

from ..codes import finding
from ..errors import InputError, RepairError, quote
from ..layout.mode_names import ALL_MODES
from ..measures import Measures
from ..models.loading import environment
from ..models.twins.tiny import twin_with_any_images
from ..progress import Agenda
from ..repair.search import repair_model
from ..results import Report, Result, Verdict
from .survey import survey

#: The measures that a census keeps of each result.
_KEPT_MEASURES = ("modules", "backend", "lengths", "swap_change", "solo_ratio", "stand_ins", "side_inputs")


def causal_model_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def image_text_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def every_model_type() -> list[str]:
    return sorted({*causal_model_types(), *image_text_types()})


def judge_type(model_type: str, modes: Sequence[str]) -> list[Result]:
    """Survey a tiny twin of one model type, and try to repair it."""
    twin = twin_with_any_images(model_type)
    report = survey(twin, modes=modes, explain=False, try_fixes=False)
    results = {}
    for result in report:
        results[result.name] = replace(result, name=f"{model_type}/{result.name}", measures=_brief(result.measures))
    if "position-ids" in results and not twin.config.is_encoder_decoder:
        results["position-ids"].measures["repaired"] = _try_repair(twin, results["position-ids"].verdict)
    return list(results.values())


def _try_repair(twin: nn.Module, before: Verdict) -> dict[str, Any]:
    """Repair the twin and judge the same batch again. It is none of those by which the repair is chosen."""
    try:
        repair = repair_model(twin)
    except RepairError as error:
        return {"verdict": before, "remedy": None, "modules": [], "reason": str(error)}
    (result,) = survey(twin, modes=["position-ids"], explain=False, try_fixes=False)
    return {"verdict": result.verdict, "remedy": repair.remedy, "modules": list(repair.modules)}


def _brief(measures: Measures) -> Measures:
    """Keep only the measures that are not the same for all. A census holds nearly two thousand results."""
    brief = cast(Measures, {key: value for key, value in measures.items() if key in _KEPT_MEASURES})
    brief["coverage"] = [entry for entry in measures.get("coverage", []) if entry["state"] != "probed"]
    return brief


TypeJudge = Callable[[str, Sequence[str]], list[Result]]


@dataclass
class _Worker:
    """A process that judges one model type."""

    model_type: str
    process: BaseProcess
    pipe: Connection
    deadline: float


def take_census(
    model_types: Sequence[str] = (),
    modes: Sequence[str] = tuple(ALL_MODES),
    *,
    jobs: int = 2,
    timeout: float = 400,
    judge: TypeJudge = judge_type,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """Return a result for each type (by default, all) and mode. One that fails, crashes or hangs is `inconclusive`."""
    model_types = list(dict.fromkeys(model_types or every_model_type()))
    modes = list(dict.fromkeys(modes))
    waiting = list(model_types)
    workers: list[_Worker] = []
    results_by_type: dict[str, list[Result]] = {}

    def report(**notes: bool) -> Report:
        results = [result for model_type in model_types for result in results_by_type.get(model_type, ())]
        with_images = sorted(set(results_by_type) & set(image_text_types()))
        settings = environment(dtype="float32", device="cpu", seed=0, tiny=True, image_text_types=with_images)
        return Report(settings | notes, results, "census")

    with ExitStack() as stack:
        stack.callback(_kill_all, workers)
        agenda = stack.enter_context(Agenda({}))
        agenda.keep(lambda: report(interrupted=True).to_dict() if results_by_type else None)
        agenda.begin(f"probing {len(model_types)} model type(s)", 1)
        while waiting or workers:
            while waiting and len(workers) < jobs:
                workers.append(_start_worker(judge, waiting.pop(0), modes, timeout))
            ready = wait([worker.pipe for worker in workers], timeout=0.5)
            for worker in list(workers):
                if worker.pipe in ready:
                    outcome = _receive(worker.pipe)
                elif time.monotonic() >= worker.deadline:
                    outcome = f"It took over {timeout:g} s. Raise --timeout."
                else:
                    continue
                worker.process.kill()
                worker.process.join()
                workers.remove(worker)
                if isinstance(outcome, str):
                    failure = finding("not-judged", outcome)
                    outcome = [Result(f"{worker.model_type}/{mode}", "inconclusive", [failure]) for mode in modes]
                results_by_type[worker.model_type] = outcome
                progress(f"{worker.model_type} ({len(results_by_type)} of {len(model_types)})")
                agenda.advance(len(results_by_type) / len(model_types))
    return report()


def _kill_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()


def _start_worker(judge: TypeJudge, model_type: str, modes: Sequence[str], timeout: float) -> _Worker:
    if sys.platform == "win32":
        context = multiprocessing.get_context("spawn")
    else:
        context = multiprocessing.get_context("forkserver")
        # Import once, in the server, instead of once for each type.
        context.set_forkserver_preload([__name__, "transformers.modeling_layers", "transformers.generation.utils"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_worker, args=(judge, model_type, modes, sender), daemon=True)
    process.start()
    sender.close()
    return _Worker(model_type, process, receiver, deadline=time.monotonic() + timeout)


def _run_worker(judge: TypeJudge, model_type: str, modes: Sequence[str], pipe: Connection) -> None:
    """Judge one type, and send its results or the reason why there are none."""
    import transformers

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command kills it.
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    try:
        pipe.send(judge(model_type, modes))
    except Exception as error:  # A model's own code may raise anything.
        pipe.send(str(error) if isinstance(error, InputError) else quote(error))


def _receive(pipe: Connection) -> list[Result] | str:
    try:
        return pipe.recv()
    except EOFError:
        return "Its process crashed."
