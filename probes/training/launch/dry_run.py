"""Letting a set-up that was written for GPUs start anywhere, by wrapping transformers' functions, and ending it.

A twin follows the `revision`, `subfolder`, `token` and config settings that `from_pretrained` is given, and is in
float32 unless a dtype is named there.
"""

import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import InputError, quote
from ...progress import SoFar, listening
from .config import LaunchConfig
from .import_hooks import Original

if TYPE_CHECKING:
    from torch import nn
    from transformers import PretrainedConfig, Trainer

    from ...results import Report

#: What this process's run asked for and the dry run left out, with what to do. Each result names these.
LEFT_OUT: dict[str, str] = {}
WITHOUT_TINY = "Leave out --tiny, or use the guard."
ON_A_GPU = "Check on a GPU, or use the guard."
#: The arguments that --tiny switches off. Old versions of TRL have the second.
_NOT_UNDER_TINY = {"use_liger_kernel": "Liger's kernels", "use_liger": "Liger's kernels", "deepspeed": "DeepSpeed"}
#: The options of `from_pretrained` that a twin does without.
_NOT_IN_A_TWIN = {
    **dict.fromkeys(("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file"), "quantization"),
    **dict.fromkeys(("use_kernels", "kernel_config"), "kernels from the Hub"),
    **dict.fromkeys(("tp_plan", "tp_size", "distributed_config"), "the model's parallel plan"),
    "fusion_config": "fused modules",
    "experts_implementation": "the experts' kernel",
}


class _Messenger:
    """A `Listener` that posts the first rank's news for the command. An interrupted run is killed without a word."""

    def __init__(self, config: LaunchConfig) -> None:
        self._config = config
        self._is_first_rank = int(os.environ.get("RANK", 0)) == 0

    def show(self, stages: Sequence[str], seconds_left: float | None) -> None:
        if self._is_first_rank:
            self._config.post("news", json.dumps({"stages": stages, "seconds_left": seconds_left}))

    def keep(self, so_far: SoFar) -> None:
        from ...report.files import to_json

        record = so_far() if self._is_first_rank else None
        if record is not None:
            self._config.post("news", json.dumps({"so_far": json.loads(to_json(record))}))


def end_with(config: LaunchConfig, check: Callable[[], "Report"]) -> NoReturn:
    """End the run with the report of this check, or with why there is none. Every rank must call this."""
    from ...report.files import to_json
    from ...runtime.distributed.lockstep import from_every_rank

    try:
        with listening(_Messenger(config)):
            report = check()
        from_every_rank(None)  # The first answer ends every rank.
    except InputError as error:
        config.end(error=str(error))
    except Exception as error:
        config.end(error=quote(error), crashed=True)
    config.end(record=json.loads(to_json(report.to_dict())))


def on_a_cpu() -> bool:
    from ...models.loading import choose_device

    return choose_device(None).type == "cpu"


def checked_arguments(original: Original, args: Any, *, tiny: bool = False, folder: str | None = None) -> None:
    """Wrap `TrainingArguments.__post_init__`: publish nothing, write to `folder`, and ask for no absent device."""
    args.report_to = "none"
    args.push_to_hub = False
    if folder is not None:
        args.output_dir = folder
        args.resume_from_checkpoint = None
        if getattr(args, "logging_dir", None):
            args.logging_dir = folder
    if on_a_cpu():
        args.use_cpu = True
        args.tf32 = None
        if getattr(args, "ddp_backend", None) == "nccl":
            args.ddp_backend = None
    if tiny:
        args.optim = "adamw_torch"
        for name, part in _NOT_UNDER_TINY.items():
            if getattr(args, name, None):
                LEFT_OUT[part] = WITHOUT_TINY
                setattr(args, name, None if name == "deepspeed" else False)
    original(args)


def note_unsharded(trainer: "Trainer") -> None:
    """Note any sharding that was asked for and left out. With `use_cpu`, Accelerate ignores the request."""
    for name, part in (("deepspeed", "DeepSpeed"), ("fsdp", "FSDP")):
        is_asked = getattr(trainer.args, name, None) or os.environ.get(f"ACCELERATE_USE_{name.upper()}") == "true"
        if is_asked and on_a_cpu() and not getattr(trainer, f"is_{name}_enabled", False):
            LEFT_OUT[part] = ON_A_GPU


def note_old_data(changed: list[str]) -> None:
    """Note that native code may have read these files as they were before the run changed them."""
    if changed:
        names = ", ".join(map(os.path.relpath, changed[:3]))
        if len(changed) > 3:
            names += f" and {len(changed) - 3} more"
        advice = "The run changed only a copy. If such a file holds training data, delete it and check again."
        LEFT_OUT[f"whether native code read the old {names}"] = advice


def loaded_model(original: Original, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Wrap `from_pretrained`: load with a backend that exists here, and then switch to the one asked for."""
    from ...models import loading

    name = pretrained_model_name_or_path
    attn = _backend(options)
    device = loading.choose_device(None)
    if attn is None or attn == loading.loadable_backend(attn, device):
        return original(cls, name, *args, **options)

    def build(backend: str | None) -> Any:
        return original(cls, name, *args, **{**options, "attn_implementation": backend})

    return loading.with_backend(build, attn, device)


def switch_if_it_runs(model: "nn.Module", backend: str) -> None:
    """Undo a framework's fall back from a backend that is not installed. If that fails, the model says why."""
    import torch

    from ...models import loading
    from ...runtime import introspect, kernels
    from ...runtime.state import preserved

    core = introspect.find_core(model)
    device = introspect.input_device(model)
    fallback = introspect.backend(core)
    try:
        loading.check_backend(core, backend)
        kernels.set_backend(model, backend)
        with preserved(model), kernels.reference_kernels(backend, device), torch.no_grad():
            model(input_ids=torch.arange(4, device=device)[None], use_cache=False)
    except Exception as error:
        kernels.set_backend(model, fallback or "eager")
        core.probes_backend_error = quote(error)


def loaded_twin(original: Original, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    """Wrap `from_pretrained` under --tiny: build a twin in place of the model."""
    import inspect

    import torch

    from ...models.loading import choose_device
    from ...models.twins.tiny import tiny_twin, twin_with_any_images

    if not cls.can_generate():
        raise InputError(f"--tiny cannot build a small random copy of {cls.__name__}. Leave it out.")
    trust = bool(options.get("trust_remote_code")) or "transformers_modules" in cls.__module__
    name = str(pretrained_model_name_or_path)
    config = _config(name, options, trust_remote_code=trust)
    dtype = options.get("dtype") or options.get("torch_dtype")
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, None)  # None for "auto".
    dtype = dtype or torch.float32
    build = twin_with_any_images if "pixel_values" in inspect.signature(cls.forward).parameters else tiny_twin
    device = choose_device(None)  # The twin is tried where the trainer will put it.
    attn = _backend(options)
    twin = build(config, attn=attn, dtype=dtype, device=device, keep_vocabulary=True, trust_remote_code=trust).cpu()
    twin.config._name_or_path = name
    twin.name_or_path = name
    _note_what_a_twin_lacks(config, options)
    if not isinstance(twin, cls):
        LEFT_OUT[f"the code of {cls.__name__}"] = WITHOUT_TINY
    return twin


def _note_what_a_twin_lacks(config: "PretrainedConfig", options: dict[str, Any]) -> None:
    asked = {"quantization_config": getattr(config, "quantization_config", None)}
    asked |= {option: value for option, value in options.items() if value is not None}
    for option, part in _NOT_IN_A_TWIN.items():
        if asked.get(option):
            LEFT_OUT[part] = WITHOUT_TINY
    adapter_options = options.get("adapter_kwargs") or {}
    if adapter_options.get("_adapter_model_path"):
        LEFT_OUT["the checkpoint's adapter"] = WITHOUT_TINY


def _config(name: str, options: dict[str, Any], *, trust_remote_code: bool) -> "PretrainedConfig":
    """Return the config that `from_pretrained` would build the model from."""
    from ...models.model_files import WHERE, load_config

    given = options.get("config")
    if given is not None and not isinstance(given, str | os.PathLike):
        return given
    where = {option: options[option] for option in WHERE if options.get(option) is not None}
    config = load_config(str(given or name), trust_remote_code=trust_remote_code, allow_type=False, **where)
    overridable = config.to_dict().keys() - {"dtype", "torch_dtype", "quantization_config"}
    for option in options.keys() & overridable:
        setattr(config, option, options[option])
    return config


def _backend(options: dict[str, Any]) -> str | None:
    return options.get("attn_implementation") or getattr(options.get("config"), "_attn_implementation_internal", None)
