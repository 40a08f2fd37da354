"""What happens in each Python process of the user's run. Nothing heavy is imported before the run imports it."""

import os
import sys
import warnings
from functools import partial
from types import TracebackType
from typing import Any

from ...errors import InputError, missing, out_of_memory, quote
from ...results import Report
from ..adapters import ADAPTERS
from ..loops.session import SESSION, claiming
from . import dry_run
from .config import LaunchConfig, inherited_config
from .file_hooks import FileHooks
from .import_hooks import ImportHooks, Original, skipped
from .programs import follow
from .publishing import is_tracker, publish_nothing
from .sources import read_sources

_ON_TRAIN_BEGIN = "transformers.trainer_callback:CallbackHandler.on_train_begin"
_EXTRAS = {"trl": "trl", "peft": "lora"}


def install() -> None:
    """Install the hooks of a guarded run or of a dry run. Python calls this as it starts."""
    config = inherited_config()
    hooks = ImportHooks()
    sys.meta_path.insert(0, hooks)
    follow(config, hooks)
    SESSION.follow(config, hooks)
    _hook_plain_loop(hooks)
    if config.scratch is None:
        _hook_guard(config, hooks)
    else:
        _hook_dry_run(config, hooks)


def _hook_plain_loop(hooks: ImportHooks) -> None:
    """Follow the run as a plain loop from when it makes an optimizer, until a Trainer or a stack claims it."""
    is_following = False

    def follow_loop(original: Original, *args: Any, **kwargs: Any) -> None:
        nonlocal is_following
        original(*args, **kwargs)
        if is_following or SESSION.is_claimed:
            return
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        from ..loops.plain import PlainLoop

        is_following = True
        loop = PlainLoop()
        register_optimizer_step_pre_hook(loop.optimizer_hook())
        SESSION.on_claim = loop.close

    def note_tokenizer(original: Original, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        original(tokenizer, *args, **kwargs)
        SESSION.tokenizer = tokenizer

    hooks.wrap("torch.optim.optimizer:Optimizer.__init__", follow_loop)
    hooks.wrap("transformers.tokenization_utils_base:PreTrainedTokenizerBase.__init__", note_tokenizer)
    hooks.wrap("transformers.trainer:Trainer.train", claiming)


def _hook_guard(config: LaunchConfig, hooks: ImportHooks) -> None:
    """Add the guard to any Trainer that begins to train."""

    def on_train_begin(original: Original, handler: Any, *args: Any, **kwargs: Any) -> Any:
        from ..guard import PackingGuard

        SESSION.claim()
        guards = [callback for callback in handler.callbacks if isinstance(callback, PackingGuard)]
        if not guards:
            rows, _ = read_sources(config)
            handler.add_callback(PackingGuard(source=rows or None, **config.options))
        for guard in guards:
            guard.repair |= config.options.get("repair", False)
        return original(handler, *args, **kwargs)

    hooks.wrap(_ON_TRAIN_BEGIN, on_train_begin)


def _hook_dry_run(config: LaunchConfig, hooks: ImportHooks) -> None:
    """Keep the run from changing, publishing or training anything, and check its first step."""

    def stop_unjudged(optimizer: Any, *_: object) -> None:
        from ..loops.plain import has_gradients

        if has_gradients(optimizer):
            config.end(error="The run made an update that probes did not see coming. Use probes.check_step.")

    def train_without_resuming(original: Original, trainer: Any, *_: Any, **kwargs: Any) -> Any:
        kwargs.pop("resume_from_checkpoint", None)
        return original(trainer, **kwargs)

    config.post("processes", str(os.getpid()))
    sys.excepthook = partial(_post_failure, config)
    files = FileHooks(config)
    files.install(hooks)
    SESSION.changed_unseen = files.changed_unseen
    publish_nothing(config, hooks)
    arguments = partial(dry_run.checked_arguments, tiny=config.tiny, folder=str(config.path("output")))
    hooks.wrap("transformers.training_args:TrainingArguments.__post_init__", arguments)
    loading = dry_run.loaded_twin if config.tiny else dry_run.loaded_model
    hooks.wrap("transformers.modeling_utils:PreTrainedModel.from_pretrained", loading)
    hooks.wrap("transformers.trainer:Trainer.train", train_without_resuming)
    for name in ("save_model", "save_state", "push_to_hub"):
        hooks.wrap(f"transformers.trainer:Trainer.{name}", skipped)
    hooks.wrap("transformers.trainer_callback:CallbackHandler.call_event", _without_trackers)
    hooks.wrap(_ON_TRAIN_BEGIN, partial(_check_first_step, config, files))
    hooks.after("torch.optim.optimizer", lambda module: module.register_optimizer_step_post_hook(stop_unjudged))
    for adapter in ADAPTERS:
        for target, wrapper in adapter.dry_run_hooks(config.path("output"), tiny=config.tiny).items():
            hooks.wrap(target, wrapper)


def _without_trackers(original: Original, handler: Any, *args: Any, **kwargs: Any) -> Any:
    handler.callbacks = [callback for callback in handler.callbacks if not is_tracker(callback)]
    return original(handler, *args, **kwargs)


def _check_first_step(
    config: LaunchConfig, files: FileHooks, original: Original, handler: Any, *args: Any, **kwargs: Any
) -> None:
    """Check the trainer that is about to begin, and end the run with the answer."""
    import transformers

    from ...checks.options import Options
    from ..guard import PackingGuard, calling_trainer, check_trainer_and_repair
    from ..hf.trainer_check import TrainerCheck

    guards = [callback for callback in handler.callbacks if isinstance(callback, PackingGuard)]
    unwanted = (PackingGuard, transformers.ProgressCallback)
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, unwanted)]
    original(handler, *args, **kwargs)  # The run's own callbacks go first, since they may change the model.
    handler.on_epoch_begin(*args, **kwargs)
    handler.on_step_begin(*args, **kwargs)
    warnings.simplefilter("ignore")  # Their warnings about packing mislead either way, and bury the answer.
    transformers.logging.set_verbosity_error()

    def check_trainer() -> Report:
        rows, accounts = read_sources(config)
        source = rows or (guards[0].source if guards else None)
        flags: dict[str, Any] = dict(config.options)
        audit_all = flags.pop("audit_all", False)
        options = Options(causal=guards[0].options.causal if guards else None, **flags)
        trainer = calling_trainer()
        dry_run.note_unsharded(trainer)
        dry_run.note_old_data(files.changed_unseen())
        check = TrainerCheck(trainer, source, options, audit_all=audit_all)
        repairs = any(guard.repair for guard in guards)  # The real run would then train the repaired model.
        report = check_trainer_and_repair(check) if repairs else check.run()
        if accounts:
            report.environment["read"] = accounts
        return report

    dry_run.end_with(config, check_trainer)


def _post_failure(
    config: LaunchConfig, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Tell the supervisor of an uncaught exception, in place of printing its traceback."""
    if os.environ.get("PROBES_DEBUG"):
        sys.__excepthook__(kind, error, trace)
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        error = missing(error.name, _EXTRAS[error.name])
    if out_of_memory(error):
        reason = "It ran out of memory. Use --tiny."
    elif isinstance(error, InputError):
        reason = str(error)
    else:
        reason = quote(error, 600)
    config.post("failures", reason)
