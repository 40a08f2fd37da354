"""What happens in each Python process of the user's run. Nothing heavy is imported before the run imports it."""

import json
import os
import sys
import warnings
from functools import partial
from typing import Any

from ...errors import InputError, missing, out_of_memory, quote
from ..adapters import ADAPTERS
from . import dry_run
from .config import LaunchConfig, received
from .diverting import Diversion
from .imports import ImportHooks, skipped
from .programs import follow
from .publishing import is_tracker, publish_nothing

_BEGINNING = "transformers.trainer_callback:CallbackHandler.on_train_begin"
_EXTRAS = {"trl": "trl", "peft": "lora"}


def install() -> None:
    orders = received()
    hooks = ImportHooks()
    sys.meta_path.insert(0, hooks)
    follow(orders, hooks)
    if orders.scratch is None:
        _guard(orders, hooks)
    else:
        _rehearse(orders, hooks)


def _guard(orders: LaunchConfig, hooks: ImportHooks) -> None:
    began = []

    def beginning(original: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
        from ..guard import PackingGuard

        began.append(True)
        guards = [callback for callback in handler.callbacks if isinstance(callback, PackingGuard)]
        if not guards:
            handler.add_callback(PackingGuard(source=_sources(orders)[0] or None, **orders.options))
        for guard in guards:
            guard.repair |= orders.options.get("repair", False)
        return original(handler, *args, **kwargs)

    def stepping(*_: Any) -> None:
        if not began:
            began.append(True)
            message = "This run trains without a transformers Trainer, so its packing is not checked."
            if orders.options.get("strict") and not orders.options.get("warn"):
                raise InputError(message)
            print(f"probes: {message}", file=sys.stderr)

    hooks.wrap(_BEGINNING, beginning)
    hooks.after("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(stepping))


def _rehearse(orders: LaunchConfig, hooks: ImportHooks) -> None:
    def own_loop(*_: Any) -> None:
        orders.end(error="The run began to train without a Trainer. For a loop of your own, use probes.capture.")

    def from_the_start(original: Any, trainer: Any, *_: Any, **kwargs: Any) -> Any:
        return original(trainer, **{key: value for key, value in kwargs.items() if key != "resume_from_checkpoint"})

    orders.note("processes", str(os.getpid()))
    sys.excepthook = partial(_failed, orders)
    files = Diversion(orders)
    files.install(hooks)
    publish_nothing(orders, hooks)
    arguments = partial(dry_run.checked_arguments, tiny=orders.tiny, folder=str(orders.path("output")))
    hooks.wrap("transformers.training_args:TrainingArguments.__post_init__", arguments)
    loading = dry_run.loaded_twin if orders.tiny else dry_run.loaded_model
    hooks.wrap("transformers.modeling_utils:PreTrainedModel.from_pretrained", loading)
    hooks.wrap("transformers.trainer:Trainer.train", from_the_start)
    for name in ("save_model", "save_state", "push_to_hub"):
        hooks.wrap(f"transformers.trainer:Trainer.{name}", skipped)
    hooks.wrap("transformers.trainer_callback:CallbackHandler.call_event", _without_trackers)
    hooks.wrap(_BEGINNING, partial(_first_step, orders, files))
    hooks.after("torch.optim.optimizer", lambda module: module.register_optimizer_step_pre_hook(own_loop))
    for adapter in ADAPTERS:
        for target, wrapper in adapter.rehearsal(orders.path("output"), tiny=orders.tiny).items():
            hooks.wrap(target, wrapper)


def _without_trackers(original: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
    handler.callbacks = [callback for callback in handler.callbacks if not is_tracker(callback)]
    return original(handler, *args, **kwargs)


def _first_step(orders: LaunchConfig, files: Diversion, original: Any, handler: Any, *args: Any, **kwargs: Any) -> None:
    """The run's own callbacks go first, since they may change the model."""
    import transformers

    from ...report.files import to_json
    from ...runtime.distributed.lockstep import from_every_rank
    from ..guard import PackingGuard, calling_trainer
    from ..hf.repairing import check_and_repair
    from ..hf.trainer_check import check_trainer

    guards = [callback for callback in handler.callbacks if isinstance(callback, PackingGuard)]
    unwanted = (PackingGuard, transformers.ProgressCallback)
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, unwanted)]
    original(handler, *args, **kwargs)
    handler.on_epoch_begin(*args, **kwargs)
    handler.on_step_begin(*args, **kwargs)
    print("probes: probing the first step", file=sys.stderr, flush=True)
    warnings.simplefilter("ignore")  # Their warnings about packing mislead either way, and bury the answer.
    transformers.logging.set_verbosity_error()
    try:
        given, accounts = _sources(orders)
        of_guard = guards[0].options if guards else {}
        options: dict[str, Any] = {"source": given or of_guard.get("source"), "causal": of_guard.get("causal")}
        options |= orders.options
        trainer = calling_trainer()
        dry_run.note_unsharded(trainer)
        dry_run.note_old_data(files.changed_unseen())
        repairs = any(guard.repair for guard in guards)  # The real run would train the repaired model.
        report = check_and_repair(trainer, options) if repairs else check_trainer(trainer, **options)
        report.environment |= {"read": accounts} if accounts else {}
        from_every_rank(None)  # The first answer ends every rank.
    except InputError as error:
        orders.end(error=str(error))
    except Exception as error:
        orders.end(error=quote(error), crashed=True)
    orders.end(record=json.loads(to_json(report.to_dict())))


def _sources(orders: LaunchConfig) -> tuple[dict[str, list[Any]], list[dict[str, Any]]]:
    """The rows by phase, and the account of each reading. A real run writes no record, so it prints them."""
    from ...dataset.source import Source
    from ...dataset.trainer_rows import trainer_rows
    from ...report.reading_notes import read_notes

    sources = {phase: Source(**arguments) for phase, arguments in orders.sources.items()}
    rows = {phase: trainer_rows(source) for phase, source in sources.items()}
    accounts = [source.account.record() | {"phase": phase} for phase, source in sources.items()]
    if orders.scratch is None and not int(os.environ.get("RANK", 0)):
        for note in read_notes(accounts):
            print(f"probes: {note}", file=sys.stderr, flush=True)
    return rows, accounts


def _failed(orders: LaunchConfig, kind: Any, error: BaseException, trace: Any) -> None:
    if os.environ.get("PROBES_DEBUG"):
        sys.__excepthook__(kind, error, trace)
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        error = missing(error.name, _EXTRAS[error.name])
    reason = str(error) if isinstance(error, InputError) else quote(error, 600)
    orders.note("failures", "It ran out of memory. Use --tiny." if out_of_memory(error) else reason)
