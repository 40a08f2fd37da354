"""Tiny twins of many model types, each in a process of its own so that one failure stops no other."""

import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import torch

from ..codes import finding
from ..errors import InputError, RepairError, quote
from ..layout.mode_names import MODES
from ..measures import Measures
from ..models.loading import environment
from ..models.twins.tiny import twin_with_any_images
from ..repair.search import repair_model
from ..results import Report, Result, Verdict
from .survey import survey

_KEPT = ("modules", "backend", "lengths", "swap_change", "solo_ratio", "stand_ins", "side_inputs")


def causal_model_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def image_text_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def every_model_type() -> list[str]:
    return sorted({*causal_model_types(), *image_text_types()})


def judge_type(model_type: str, modes: Sequence[str]) -> list[Result]:
    twin = twin_with_any_images(model_type)
    report = survey(twin, modes=modes, explain=False, try_fixes=False)
    results = {
        each.name: replace(each, name=f"{model_type}/{each.name}", measures=_brief(each.measures)) for each in report
    }
    if "position-ids" in results and not twin.config.is_encoder_decoder:
        results["position-ids"].measures["repaired"] = _repaired(twin, results["position-ids"].verdict)
    return list(results.values())


def _repaired(twin: Any, before: Verdict) -> dict[str, Any]:
    """The verdict on the same batch, which is none of those by which the repair is chosen."""
    try:
        repair = repair_model(twin)
    except RepairError as error:
        return {"verdict": before, "remedy": None, "modules": [], "reason": str(error)}
    (result,) = survey(twin, modes=["position-ids"], explain=False, try_fixes=False)
    return {"verdict": result.verdict, "remedy": repair.remedy, "modules": list(repair.modules)}


def _brief(measures: Measures) -> Measures:
    """A census holds nearly two thousand results, so each keeps only what is not the same for all."""
    brief = cast(Measures, {key: value for key, value in measures.items() if key in _KEPT})
    brief["coverage"] = [entry for entry in measures["coverage"] if entry["state"] != "probed"]
    return brief


Judge = Callable[[str, Sequence[str]], list[Result]]


def _child(judge: Judge, model_type: str, modes: Sequence[str], pipe: Connection) -> None:
    import transformers

    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    try:
        pipe.send(judge(model_type, modes))
    except Exception as error:
        pipe.send(str(error) if isinstance(error, InputError) else quote(error))


def take_census(
    model_types: Sequence[str] = (),
    modes: Sequence[str] = tuple(MODES),
    *,
    jobs: int = 2,
    timeout: float = 400,
    judge: Judge = judge_type,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """One result for each type (by default, all) and mode. One that fails, crashes or hangs is `inconclusive`."""
    model_types = list(dict.fromkeys(model_types or every_model_type()))
    modes = list(dict.fromkeys(modes))
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    if sys.platform != "win32":  # Import once, in the server, instead of once a type.
        context.set_forkserver_preload([__name__, "transformers.modeling_layers", "transformers.generation.utils"])
    waiting = list(model_types)
    done = {}
    running: dict[Any, tuple[str, Any, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(judge, waiting[0], modes, sender), daemon=True)
                process.start()
                sender.close()
                running[receiver] = (waiting.pop(0), process, time.monotonic() + timeout)
            ready = wait(list(running), timeout=0.5)
            for pipe, (name, process, deadline) in list(running.items()):
                if pipe not in ready and time.monotonic() < deadline:
                    continue
                try:
                    outcome = pipe.recv() if pipe in ready else f"It took over {timeout:g} s. Raise --timeout."
                except EOFError:
                    outcome = "Its process crashed."
                process.kill()
                process.join()
                del running[pipe]
                if isinstance(outcome, str):
                    failure = finding("not-judged", outcome)
                    outcome = [Result(f"{name}/{mode}", "inconclusive", [failure]) for mode in modes]
                done[name] = outcome
                progress(f"{name} ({len(done)} of {len(model_types)})")
    finally:
        for _, process, _ in running.values():
            process.kill()
    results = [result for name in model_types for result in done[name]]
    with_towers = sorted(set(model_types) & set(image_text_types()))
    found = environment(dtype="float32", device="cpu", seed=0, tiny=True, image_text_types=with_towers)
    return Report(found, results, "census")
