"""Letting a set-up that was written for GPUs start anywhere. Each function wraps one of transformers'."""

from typing import Any

from ...errors import InputError, quote


def on_a_cpu() -> bool:
    from ...models.loading import choose_device

    return choose_device(None).type == "cpu"


def checked_arguments(original: Any, args: Any, *, tiny: bool = False, folder: str | None = None) -> None:
    """For `TrainingArguments.__post_init__`."""
    args.report_to, args.push_to_hub = "none", False
    if folder is not None:
        args.output_dir, args.resume_from_checkpoint = folder, None
        if getattr(args, "logging_dir", None):
            args.logging_dir = folder
    if on_a_cpu():
        args.use_cpu, args.tf32 = True, None
        if getattr(args, "ddp_backend", None) == "nccl":
            args.ddp_backend = None
    if tiny:
        args.optim, args.deepspeed, args.use_liger_kernel = "adamw_torch", None, False
    original(args)


def loaded_model(original: Any, cls: Any, name: Any, *args: Any, **options: Any) -> Any:
    """For `from_pretrained`: a backend with no kernel here is switched to after loading."""
    from ...models import loading

    attn, device = _backend(options), loading.choose_device(None)
    if attn is None or attn == loading.loadable_backend(attn, device):
        return original(cls, name, *args, **options)

    def build(backend: str | None) -> Any:
        return original(cls, name, *args, **{**options, "attn_implementation": backend})

    return loading.with_backend(build, attn, device)


def switch_if_it_runs(model: Any, backend: str) -> None:
    """Undo a framework's fall back from a backend that is not installed. If that fails, the model says why."""
    import torch

    from ...models import anatomy, kernels, loading
    from ...models.state import preserved

    core, device = anatomy.find_core(model), loading.input_device(model)
    fallback = anatomy.backend(core)
    try:
        loading.check_backend(core, backend)
        kernels.set_backend(model, backend)
        with preserved(model), kernels.reference_kernels(backend, device), torch.no_grad():
            model(input_ids=torch.arange(4, device=device)[None], use_cache=False)
    except Exception as error:
        kernels.set_backend(model, fallback or "eager")
        core.probes_backend_error = quote(error)


def loaded_twin(original: Any, cls: Any, name: Any, *args: Any, **options: Any) -> Any:
    """For `from_pretrained`, under --tiny."""
    import inspect

    import torch

    from ...models.model_files import load_config
    from ...models.twins import tiny_twin, twin_with_any_images

    if not cls.can_generate():
        raise InputError(f"No twin can stand in for {cls.__name__}. Leave out --tiny.")
    trust = bool(options.get("trust_remote_code")) or "transformers_modules" in cls.__module__
    config = options.get("config") or load_config(str(name), trust_remote_code=trust, allow_type=False)
    dtype = options.get("dtype") or options.get("torch_dtype")
    dtype = (getattr(torch, dtype, None) if isinstance(dtype, str) else dtype) or torch.float32
    build = twin_with_any_images if "pixel_values" in inspect.signature(cls.forward).parameters else tiny_twin
    twin = build(config, attn=_backend(options), dtype=dtype, keep_vocabulary=True, trust_remote_code=trust)
    twin.config._name_or_path = twin.name_or_path = str(name)
    return twin


def _backend(options: dict[str, Any]) -> str | None:
    return options.get("attn_implementation") or getattr(options.get("config"), "_attn_implementation_internal", None)
