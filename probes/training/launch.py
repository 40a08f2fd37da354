"""Running someone's training script, or TRL's own, as far as its first step."""

import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments

from ..errors import InputError, out_of_memory, quote, require
from ..models import loading
from ..models.kernels import set_backend
from ..models.state import replaced
from ..models.twins import tiny_twin
from .guard import calling_trainer
from .truth.sources import remembering_sources


class _Reached(BaseException):
    """Ends the script. Not an Exception, so that the script's own handlers let it through."""


def run_script(path: str, arguments: list[str], visit: Callable[[Any], Any], *, tiny: bool) -> Any:
    """Run the script until a trainer is about to take its first step, and return `visit(trainer)`."""
    if not Path(path).is_file():
        raise InputError(f"There is no script {path}.")
    with replaced(sys, path=[str(Path(path).resolve().parent), *sys.path]):
        return _run(lambda: runpy.run_path(path, run_name="__main__"), [path, *arguments], path, visit, tiny)


def run_config(path: str, visit: Callable[[Any], Any], *, tiny: bool) -> Any:
    """The same for `trl sft --config path`, through the script that the installed TRL ships."""
    if not Path(path).is_file():
        raise InputError(f"There is no config {path}.")
    require("trl", "trl")
    argv = ["trl sft", "--config", path]
    return _run(lambda: runpy.run_module("trl.scripts.sft", run_name="__main__"), argv, path, visit, tiny)


def _run(start: Callable[[], Any], argv: list[str], name: str, visit: Callable[[Any], Any], tiny: bool) -> Any:
    outcome, train = [], Trainer.train

    class Stop(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            outcome.append(visit(calling_trainer()))
            raise _Reached

    def train_until_first_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        for callback in list(self.callback_handler.callbacks):
            if type(callback).__name__ in ("PackingGuard", "ProgressCallback"):
                self.remove_callback(callback)
        self.add_callback(Stop())
        return train(self) if tiny else train(self, *args, **kwargs)  # A twin cannot resume a checkpoint.

    try:
        with ExitStack() as stack:
            stack.enter_context(replaced(sys, argv=argv))
            stack.enter_context(replaced(Trainer, train=train_until_first_step))
            savers = dict.fromkeys(("save_model", "save_state", "push_to_hub"), lambda *_, **__: None)
            stack.enter_context(replaced(Trainer, **savers))
            stack.enter_context(rehearsal(tiny=tiny))
            stack.enter_context(remembering_sources())
            start()
    except _Reached:
        pass
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("trl", "peft"):
            require(error.name, {"trl": "trl", "peft": "lora"}[error.name])
        if not outcome:
            if isinstance(error, InputError) or out_of_memory(error):
                raise
            raise InputError(f"{name} stopped before its first step. {quote(error, 600)}") from error
    if not outcome:
        raise InputError(f"{name} ended without calling Trainer.train(). For a loop of your own, use probes.capture.")
    return outcome[0]


@contextmanager
def rehearsal(*, tiny: bool) -> Iterator[None]:
    """Let a set-up written for GPUs start anywhere, and publish nothing."""
    check_arguments, load = TrainingArguments.__post_init__, vars(PreTrainedModel)["from_pretrained"].__func__
    device = loading.choose_device(None)

    def adapted_arguments(args: Any) -> None:
        args.report_to, args.push_to_hub = "none", False
        if device.type == "cpu":
            args.use_cpu, args.tf32 = True, None
        if tiny:
            args.optim, args.deepspeed, args.use_liger_kernel = "adamw_torch", None, False
        check_arguments(args)

    def adapted_load(cls: Any, name: Any, *args: Any, **options: Any) -> Any:
        config = options.get("config")
        attn = options.get("attn_implementation") or getattr(config, "_attn_implementation_internal", None)
        if tiny:
            if not cls.can_generate():
                raise InputError(f"No twin can stand in for {cls.__name__}. Leave out --tiny.")
            trust = bool(options.get("trust_remote_code")) or "transformers_modules" in cls.__module__
            config = config or loading.load_config(str(name), trust_remote_code=trust, allow_type=False)
            dtype = options.get("dtype") or options.get("torch_dtype")
            dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
            twin = tiny_twin(
                config, attn=attn, dtype=dtype or torch.float32, keep_vocabulary=True, trust_remote_code=trust
            )
            twin.config._name_or_path = twin.name_or_path = str(name)
            return twin
        if attn is None or attn == loading.loadable_backend(attn, device):
            return load(cls, name, *args, **options)
        model = load(cls, name, *args, **{**options, "attn_implementation": "eager"})
        loading.check_backend(model, attn)
        set_backend(model, attn)
        return model

    with (
        replaced(TrainingArguments, __post_init__=adapted_arguments),
        replaced(PreTrainedModel, from_pretrained=classmethod(adapted_load)),
    ):
        yield
