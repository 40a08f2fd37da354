"""Loading a model, its config and its tokenizer by name, with errors that say what to do."""

import atexit
import platform
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import torch

from .. import __version__
from ..errors import InputError, out_of_memory, quote
from . import anatomy
from .kernels import needs_reference, set_backend


@contextmanager
def _explained(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        text, cause = "", cast(BaseException | None, error)
        while cause is not None:
            text += f" {type(cause).__name__} {cause}"
            cause = cause.__cause__ or cause.__context__
        if out_of_memory(error):
            reason = "it does not fit in memory. Try --tiny, or --device auto."
        elif "trust_remote_code" in text:
            reason = "it ships its own code. If you trust that code, pass --trust-remote-code."
        elif Path(name).exists():
            reason = quote(error)
        elif "GatedRepo" in text:
            reason = "it is gated. Ask for access and run `hf auth login`, or pass its model type with --tiny."
        elif any(word in text for word in ("RepositoryNotFound", "HFValidation", "403", "404")):
            reason = "there is no such folder, and the Hub has no such model that you may read. Check the spelling."
        elif any(word in text for word in ("Connect", "Offline", "LocalEntryNotFound")):
            reason = "the Hub cannot be reached, and the model is not in the cache. Connect, or pass a folder."
        else:
            reason = quote(error)
        raise InputError(f"Cannot load the {what} of {name}: {reason}") from error


def is_model_type(name: str) -> bool:
    from transformers import CONFIG_MAPPING

    return name in CONFIG_MAPPING and not Path(name).exists()


def load_config(name: str, *, trust_remote_code: bool = False, allow_type: bool = True) -> Any:
    """The config of a Hub name or a folder, or the default config of a model type."""
    from transformers import AutoConfig

    with _explained(name, "config"):
        if allow_type and is_model_type(name):
            return AutoConfig.for_model(name)
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    with _explained(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if not tokenizer("a word", add_special_tokens=False)["input_ids"] or len(tokenizer) < 8:
        raise InputError(f"Cannot load the tokenizer of {name}: its files are missing. --tiny needs none.")
    return tokenizer


def choose_device(name: str | None) -> torch.device:
    """The named device, if it exists. By default, a GPU where there is one."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
        return probe.device
    except Exception as error:
        raise InputError(f"The device {name!r} is not available here. Pass --device cpu.") from error


def choose_dtype(name: str | None, config: Any, device: torch.device) -> torch.dtype:
    """By default float32 on a CPU, where half precision is slow, and the checkpoint's own elsewhere."""
    if name:
        return getattr(torch, name)
    own = vars(config).get("dtype") or vars(config).get("torch_dtype")
    return own if device.type != "cpu" and isinstance(own, torch.dtype) else torch.float32


def loadable_backend(attn: str | None, device: torch.device) -> str | None:
    """The backend to load with. One that needs a reference kernel is switched to afterwards."""
    return "eager" if needs_reference(attn, device) else attn


def check_backend(model: Any, attn: str | None) -> None:
    flags = {
        "flash_attention_2": ("_supports_flash_attn", "_supports_flash_attn_2"),
        "flex_attention": ("_supports_flex_attn",),
    }
    if attn in flags and not any(getattr(model, flag, False) for flag in flags[attn]):
        raise InputError(f"{type(model).__name__} does not support {attn}. Choose another --attn.")


def auto_class(config: Any) -> Any:
    """The head that the config declares: masked for an encoder, else causal."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, AutoModelForMaskedLM

    decoder = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decoder
    return AutoModelForMaskedLM if masked else AutoModelForCausalLM


def load(
    name: str,
    *,
    attn: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    """(model, tokenizer) from a Hub name or a folder. `options` go to `from_pretrained`."""
    import transformers

    place = choose_device(device)
    config = load_config(name, trust_remote_code=trust_remote_code, allow_type=False)
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. The commands take decoders and encoders.")
    renamed = hasattr(transformers.PretrainedConfig(), "dtype")
    options |= {"dtype" if renamed else "torch_dtype": choose_dtype(dtype, config, place)}
    if device == "auto":
        scratch = tempfile.mkdtemp(prefix="probes-offload-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        options = {"device_map": "auto", "offload_folder": scratch} | options
    backend = loadable_backend(attn, place)
    with _explained(name, "weights"):
        model = auto_class(config).from_pretrained(
            name, attn_implementation=backend, trust_remote_code=trust_remote_code, **options
        )
        model = model if "device_map" in options else model.to(place)
    check_backend(model, attn)
    if attn and attn != backend:
        set_backend(model, attn)
    return model.eval(), tokenizer


def input_device(model: Any) -> torch.device:
    """Where a batch should go. An offloaded model's hooks move it on from the CPU."""
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def environment(model: Any = None, *, packages: Sequence[str] = (), **more: Any) -> dict[str, Any]:
    """The versions and settings that a verdict depends on."""
    versions = {"probes": __version__, "python": platform.python_version()}
    usual = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "captum", "flash-attn")
    for package in (*usual, *packages):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    found: dict[str, Any] = {"versions": versions}
    if model is not None:
        core, device = anatomy.find_core(model), input_device(model)
        config = getattr(core, "config", None)
        found |= {
            "model": getattr(config, "_name_or_path", "") or type(core or model).__name__,
            "model_type": getattr(config, "model_type", None),
            "revision": getattr(config, "_commit_hash", None),
            "backend": anatomy.backend(core),
            "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "tiny": hasattr(core, "probes_stand_ins"),
        }
    return found | more
