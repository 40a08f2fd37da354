"""Loading a model onto a device under a backend, and recording what was loaded."""

import atexit
import platform
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..errors import InputError, quote
from ..runtime import introspect
from ..runtime.introspect import input_device
from ..runtime.kernels import is_flash, needs_reference, set_backend
from .model_files import (
    WHERE,
    PeftAdapter,
    as_base_of,
    commit_in,
    explained,
    find_adapter,
    load_config,
    load_tokenizer,
    pinned,
    where_base,
)


def choose_device(name: str | None) -> torch.device:
    """Return the named device, if it exists. By default, a GPU where there is one."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except Exception as error:
        raise InputError(f"The device {name!r} is not available here. Pass --device cpu.") from error


def choose_dtype(name: str | None, config: Any, device: torch.device) -> torch.dtype:
    """Return the named dtype.

    The default is float32 on a CPU, where half precision is slow, and the checkpoint's own elsewhere.
    """
    if name:
        return getattr(torch, name)
    own = vars(config).get("dtype") or vars(config).get("torch_dtype")
    return own if device.type != "cpu" and isinstance(own, torch.dtype) else torch.float32


def loadable_backend(attn: str | None, device: torch.device) -> str | None:
    """Return the backend to load with. One that needs a reference kernel is switched to afterwards."""
    if needs_reference(attn, device):
        return "eager"
    if _is_hub_kernel(attn) and device.type == "cpu":
        raise InputError(
            f"{attn} is no flash kernel, so nothing stands in for it on a CPU or a twin. Choose another --attn."
        )
    return attn


def _is_hub_kernel(attn: str | None) -> bool:
    return "/" in (attn or "")


def check_backend(model: Any, attn: str | None) -> None:
    """Raise `InputError` if the model declares no support for this backend."""
    flags = []
    if is_flash(attn):
        flags = ["_supports_flash_attn", "_supports_flash_attn_2"]
    elif attn == "flex_attention":
        flags = ["_supports_flex_attn"]
    if flags and not any(getattr(model, flag, False) for flag in flags):
        raise InputError(f"{type(model).__name__} does not support {attn}. Choose another --attn.")


def with_backend(build: Callable[[str | None], Any], attn: str | None, device: torch.device) -> Any:
    """Return the model that `build(backend)` makes, under `attn`: with a real kernel where one can be had.

    On CUDA without flash-attn, transformers fetches the Hub's flash kernel if it has the `kernels` package.
    """
    backend = loadable_backend(attn, device)
    if backend != attn and device.type == "cuda":
        with suppress(ImportError, ValueError):  # It raises these before it reads any weights.
            return build(attn)
    try:
        model = build(backend)
    except (ImportError, ValueError) as error:
        if _is_hub_kernel(backend) and "kernel" in str(error).lower():
            raise InputError(f"Cannot load the kernel {attn}. {quote(error)} Or choose another --attn.") from error
        raise
    check_backend(model, attn)
    if attn and attn != backend:
        set_backend(model, attn)
    return model


def is_image_text(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def auto_class(config: Any, *, images: bool = False) -> Any:
    """Return the class for the head that the config declares: masked for an encoder, else causal.

    With `images`, it is one that takes them.
    """
    import transformers

    is_causal_too = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_image_text(config) and (images or not is_causal_too):
        return transformers.AutoModelForImageTextToText
    is_seq2seq = config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    # BART and its kin are causal models too. Only a checkpoint's config says that the encoder is there.
    if is_seq2seq and (config.architectures or not is_causal_too):
        return transformers.AutoModelForSeq2SeqLM
    has_decoder = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not has_decoder:
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM


def load(
    name: str,
    *,
    attn: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    images: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    """Load (model, tokenizer) from a Hub name or a folder, which may hold an adapter.

    `options` go to `from_pretrained`.

    With `images`, a model that can also be loaded for text alone gets its vision tower.
    """
    import transformers

    target_device = choose_device(device)
    where = {key: options.pop(key) for key in WHERE if key in options}
    adapter = find_adapter(name, **where)
    config = load_config(name, trust_remote_code=trust_remote_code, allow_type=False, **where)
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code, **where)
    model_class = auto_class(config, images=images)
    if config.is_encoder_decoder and model_class is transformers.AutoModelForCausalLM:
        raise InputError(f"{name} is an encoder-decoder model that reads no text. Load it yourself, and use check.")
    dtype_option = "dtype" if hasattr(transformers.PretrainedConfig(), "dtype") else "torch_dtype"
    options[dtype_option] = choose_dtype(dtype, config, target_device)
    if device == "auto":
        scratch = tempfile.mkdtemp(prefix="probes-offload-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        options = {"device_map": "auto", "offload_folder": scratch} | options
    base = adapter.base if adapter else name
    options |= {"trust_remote_code": trust_remote_code, **pinned(where_base(adapter, where), config._commit_hash)}

    def build(backend: str | None) -> Any:
        return model_class.from_pretrained(base, attn_implementation=backend, **options)

    with as_base_of(adapter), explained(base, "weights"):
        model = with_backend(build, attn, target_device)
        if "device_map" not in options:
            model = model.to(target_device)
    model.config._commit_hash = config._commit_hash
    if adapter is not None:
        _load_adapter(adapter, model, len(tokenizer), where)
    return model.eval(), tokenizer


def _load_adapter(adapter: PeftAdapter, model: Any, vocabulary: int, where: dict[str, Any]) -> None:
    """Load the adapter, and leave it active and trainable, as it is in training."""
    with explained(adapter.name, "adapter"):
        if adapter.base != adapter.name:  # transformers has already loaded one that lies beside its model.
            if vocabulary > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(vocabulary, mean_resizing=False)
            loaded = model.load_adapter(adapter.name, adapter_kwargs=dict(pinned(where, adapter.commit)))
            missing = sorted(key for key in getattr(loaded, "missing_keys", ()) if ".lora_" in key)
            if missing:
                raise InputError(f"The adapter {adapter.name} has no weights for {missing[0]} of {adapter.base}.")
        model.set_adapter(model.active_adapters())
    model.probes_adapter = adapter


def environment(model: Any = None, *, packages: Sequence[str] = (), **more: Any) -> dict[str, Any]:
    """Return the versions and settings that a verdict depends on."""
    versions = {"probes": __version__, "python": platform.python_version()}
    usual = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "captum", "flash-attn")
    for package in (*usual, *packages):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    record: dict[str, Any] = {"versions": versions}
    if model is not None:
        core = introspect.find_core(model)
        device = input_device(model)
        config = getattr(core, "config", None)
        record |= {
            "model": getattr(config, "_name_or_path", "") or type(core or model).__name__,
            "model_type": getattr(config, "model_type", None),
            "revision": _revision(config),
            "backend": introspect.backend(core),
            "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "tiny": hasattr(core, "probes_stand_ins"),
        }
        adapter = getattr(core, "probes_adapter", None)
        if adapter is not None:
            record |= {"base_model": adapter.base, "base_revision": record["revision"]}
            record |= {"model": adapter.name, "revision": adapter.commit}
    return record | more


def _revision(config: Any) -> str | None:
    """Return the commit that a model was read from. What its name points to by now would be a guess."""
    return getattr(config, "_commit_hash", None) or commit_in(getattr(config, "_name_or_path", None))
