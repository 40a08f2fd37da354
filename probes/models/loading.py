"""Loading a model, its config and its tokenizer by name, with errors that say what to do."""

import atexit
import json
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from typing import Any, cast

import torch

from .. import __version__
from ..errors import InputError, out_of_memory, quote
from . import anatomy
from .kernels import is_flash, needs_reference, set_backend

#: The options of `from_pretrained` that say which files to read.
_WHERE = ("revision", "subfolder", "cache_dir", "token", "local_files_only")
#: The Hub's cache keeps each commit of a model in a folder of its own.
_SNAPSHOT = re.compile(r"(?:^|/)models--[^/]+/snapshots/([0-9a-f]{40})(?:/|$)")


@dataclass(frozen=True)
class Adapter:
    """A peft adapter, in a folder or on the Hub."""

    name: str
    #: The commit of an adapter from the Hub.
    commit: str | None
    #: The model under it. A folder that holds a whole model beside the adapter is its own base.
    base: str
    base_revision: str | None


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


def _commit_in(path: str | None) -> str | None:
    found = _SNAPSHOT.search(Path(path or "").as_posix())
    return found[1] if found else None


def find_adapter(name: str, **where: Any) -> Adapter | None:
    """The adapter that this folder or Hub name holds, if it holds one."""
    from transformers.utils import find_adapter_config_file

    with _explained(name, "config"):
        if (file := find_adapter_config_file(name, **where)) is None:
            return None
    if util.find_spec("peft") is None:
        raise InputError(f"{name} holds an adapter, which needs peft. Run `pip install peft`.")
    with _explained(name, "adapter_config.json"):
        settings = json.loads(Path(file).read_text(encoding="utf-8"))
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if Path(name).is_dir() and Path(file).with_name("config.json").exists():
        base, revision = name, None
    if not base or not isinstance(base, str):
        raise InputError(f"The adapter {name} names no base model. Set base_model_name_or_path in adapter_config.json.")
    return Adapter(name, _commit_in(file), base, revision)


def _where_base(adapter: Adapter | None, where: dict[str, Any]) -> dict[str, Any]:
    """A revision and a subfolder that come with an adapter's name are the adapter's."""
    if adapter is None or adapter.base == adapter.name:
        return where
    return {**where, "revision": adapter.base_revision, "subfolder": ""}


@contextmanager
def _as_base_of(adapter: Adapter | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if adapter is None or adapter.base == adapter.name:
            raise
        hint = "base_model_name_or_path in its adapter_config.json names that model."
        raise InputError(f"{adapter.name} is an adapter, and needs its base model. {error} {hint}") from error


def load_config(name: str, *, trust_remote_code: bool = False, allow_type: bool = True, **where: Any) -> Any:
    """The config of a Hub name or a folder, or the default config of a model type. An adapter has its base's."""
    from transformers import AutoConfig
    from transformers.utils import cached_file

    if allow_type and is_model_type(name):
        with _explained(name, "config"):
            return AutoConfig.for_model(name)
    adapter = find_adapter(name, **where)
    name, where = adapter.base if adapter else name, _where_base(adapter, where)
    with _as_base_of(adapter), _explained(name, "config"):
        commit = None if Path(name).exists() else _commit_in(cached_file(name, "config.json", **where))
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **_pinned(where, commit))
    config._commit_hash = commit  # transformers no longer sets this, and still leaves it out of a saved config.
    return config


def _pinned(where: dict[str, Any], commit: str | None) -> dict[str, Any]:
    """So that the commit on record is the one that is read, even if its branch moves meanwhile."""
    return {**where, "revision": commit} if commit else where


def load_tokenizer(name: str, *, trust_remote_code: bool = False, **where: Any) -> Any:
    """An adapter that was saved without a tokenizer has its base's."""
    from transformers import AutoTokenizer

    adapter = find_adapter(name, **where)
    if adapter is not None and _has_tokenizer(name, where):
        adapter = None
    name, where = adapter.base if adapter else name, _where_base(adapter, where)
    with _as_base_of(adapter):
        with _explained(name, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **where)
        if not tokenizer("a word", add_special_tokens=False)["input_ids"] or len(tokenizer) < 8:
            raise InputError(f"Cannot load the tokenizer of {name}: its files are missing. --tiny needs none.")
    return tokenizer


def _has_tokenizer(name: str, where: dict[str, Any]) -> bool:
    from transformers.utils import cached_file

    try:
        return cached_file(name, "tokenizer_config.json", **where) is not None
    except OSError:
        return False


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
    flags = ["_supports_flex_attn"] if attn == "flex_attention" else []
    if is_flash(attn):
        flags = ["_supports_flash_attn", "_supports_flash_attn_2"]
    if flags and not any(getattr(model, flag, False) for flag in flags):
        raise InputError(f"{type(model).__name__} does not support {attn}. Choose another --attn.")


def with_backend(build: Callable[[str | None], Any], attn: str | None, device: torch.device) -> Any:
    """The model that `build(backend)` makes, under `attn`: with a real kernel where one can be had.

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
    """(model, tokenizer) from a Hub name or a folder, which may hold an adapter. `options` go to `from_pretrained`."""
    import transformers

    place, where = choose_device(device), {key: options.pop(key) for key in _WHERE if key in options}
    adapter = find_adapter(name, **where)
    config = load_config(name, trust_remote_code=trust_remote_code, allow_type=False, **where)
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code, **where)
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder model. The commands take decoders and encoders.")
    renamed = hasattr(transformers.PretrainedConfig(), "dtype")
    options |= {"dtype" if renamed else "torch_dtype": choose_dtype(dtype, config, place)}
    if device == "auto":
        scratch = tempfile.mkdtemp(prefix="probes-offload-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        options = {"device_map": "auto", "offload_folder": scratch} | options
    base = adapter.base if adapter else name
    options |= {"trust_remote_code": trust_remote_code, **_pinned(_where_base(adapter, where), config._commit_hash)}

    def build(backend: str | None) -> Any:
        return auto_class(config).from_pretrained(base, attn_implementation=backend, **options)

    with _as_base_of(adapter), _explained(base, "weights"):
        model = with_backend(build, attn, place)
        model = model if "device_map" in options else model.to(place)
    model.config._commit_hash = config._commit_hash
    if adapter is not None:
        _apply(adapter, model, len(tokenizer), where)
    return model.eval(), tokenizer


def _apply(adapter: Adapter, model: Any, vocabulary: int, where: dict[str, Any]) -> None:
    """Leave the adapter active and trainable, as it is in training."""
    with _explained(adapter.name, "adapter"):
        if adapter.base != adapter.name:  # transformers has already loaded one that lies beside its model.
            if vocabulary > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(vocabulary, mean_resizing=False)
            loaded = model.load_adapter(adapter.name, adapter_kwargs=dict(_pinned(where, adapter.commit)))
            if missing := sorted(key for key in getattr(loaded, "missing_keys", ()) if ".lora_" in key):
                raise InputError(f"The adapter {adapter.name} has no weights for {missing[0]} of {adapter.base}.")
        model.set_adapter(model.active_adapters())
    model.probes_adapter = adapter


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
            "revision": _revision(config),
            "backend": anatomy.backend(core),
            "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "tiny": hasattr(core, "probes_stand_ins"),
        }
        if (adapter := getattr(core, "probes_adapter", None)) is not None:
            found |= {"base_model": adapter.base, "base_revision": found["revision"]}
            found |= {"model": adapter.name, "revision": adapter.commit}
    return found | more


def _revision(config: Any) -> str | None:
    """The commit that a model was read from. What its name points to by now would be a guess."""
    return getattr(config, "_commit_hash", None) or _commit_in(getattr(config, "_name_or_path", None))
