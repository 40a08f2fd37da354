"""Finding a model's config, tokenizer and adapter by name, with errors that say what to do."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any

from ..errors import InputError, did_you_mean, out_of_memory, quote

#: The options of `from_pretrained` that say which files to read.
WHERE = ("revision", "subfolder", "cache_dir", "token", "local_files_only")
#: The Hub's cache keeps each commit of a model in a folder of its own.
_SNAPSHOT = re.compile(r"(?:^|/)models--[^/]+/snapshots/([0-9a-f]{40})(?:/|$)")
_GGUF = (
    "GGUF is a format for inference, and is not what gets trained. "
    "Pass the model that it was converted from: its name on the Hub, or a folder with its config.json."
)
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class PeftAdapter:
    """A peft adapter, in a folder or on the Hub."""

    name: str
    #: The commit of an adapter from the Hub.
    commit: str | None
    #: The model under it. A folder that holds a whole model beside the adapter is its own base.
    base: str
    base_revision: str | None


@contextmanager
def explained(name: str, what: str) -> Iterator[None]:
    """Turn any failure to load `what` of the model `name` into an `InputError` that says what to do."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load the {what} of {name}: {_reason(name, error)}") from error


def _reason(name: str, error: Exception) -> str:
    text = ""
    cause: BaseException | None = error
    while cause is not None:
        text += f" {type(cause).__name__} {cause}"
        cause = cause.__cause__ or cause.__context__
    if out_of_memory(error):
        return "it does not fit in memory. Try --tiny, or --device auto."
    if "trust_remote_code" in text:
        return "it ships its own code. If you trust that code, pass --trust-remote-code."
    if "GatedRepo" in text:
        return (
            f"it is gated. Ask for access at https://huggingface.co/{name}, and then run `hf auth login` or set "
            "HF_TOKEN. Without access, the leak command can check its model type, such as llama, with --tiny."
        )
    if _is_gguf(name):
        return _GGUF
    if Path(name).is_file() and name.endswith(_WEIGHTS_SUFFIXES):
        return "it is one file of weights. Pass the folder that holds it and its config.json."
    if Path(name).exists():
        return quote(error)
    if any(word in text for word in ("RepositoryNotFound", "HFValidation", "403", "404")):
        reason = "there is no such folder, and the Hub has no such model that you may read."
        advice = "Check the spelling, or run `hf auth login` if it is private."
    elif any(word in text for word in ("Connect", "Offline", "LocalEntryNotFound")):
        reason = "the Hub cannot be reached, and the model is not in the cache."
        advice = "Connect, or pass a folder."
    else:
        reason = quote(error)
        advice = ""
    return f"{reason} {_advice_on_types(name) or advice}".strip()


def _is_gguf(name: str) -> bool:
    """Return whether this is a GGUF file, or a folder or a Hub repository of them."""
    path = Path(name)
    if path.is_dir():
        return any(path.glob("*.gguf")) and not (path / "config.json").exists()
    return bool(re.search(r"[-._]gguf(:\w+)?$", name.lower()))


def _advice_on_types(name: str) -> str:
    """Say what to do if a name that could not be loaded is a model type, or nearly one. Some, as gpt2, are both."""
    from transformers import CONFIG_MAPPING

    if is_model_type(name):
        return (
            f"{name} is a model type, which has no weights or tokenizer. Pass a Hub name or a folder, or check a "
            f"small random copy of the architecture: python -m probes.leak {name} --tiny"
        )
    question = "" if "/" in name else did_you_mean(name, CONFIG_MAPPING.keys())
    return f"{question} The leak command takes such a model type with --tiny." if question else ""


def is_model_type(name: str) -> bool:
    from transformers import CONFIG_MAPPING

    return name in CONFIG_MAPPING and not Path(name).exists()


def commit_in(path: str | None) -> str | None:
    """Return the commit that a path in the Hub's cache belongs to."""
    match = _SNAPSHOT.search(Path(path or "").as_posix())
    return match[1] if match else None


def find_adapter(name: str, **where: Any) -> PeftAdapter | None:
    """Return the adapter that this folder or Hub name holds, if it holds one."""
    from transformers.utils import find_adapter_config_file

    with explained(name, "config"):
        file = find_adapter_config_file(name, **where)
        if file is None:
            return None
    if util.find_spec("peft") is None:
        raise InputError(f"{name} holds an adapter, which needs peft. Run `pip install peft`.")
    with explained(name, "adapter_config.json"):
        settings = json.loads(Path(file).read_text(encoding="utf-8"))
        base = settings.get("base_model_name_or_path")
        revision = settings.get("revision")
    if Path(name).is_dir() and Path(file).with_name("config.json").exists():
        base = name
        revision = None
    if not base or not isinstance(base, str):
        raise InputError(f"The adapter {name} names no base model. Set base_model_name_or_path in adapter_config.json.")
    return PeftAdapter(name, commit_in(file), base, revision)


def where_base(adapter: PeftAdapter | None, where: dict[str, Any]) -> dict[str, Any]:
    """Return the options that find the base model.

    A revision and a subfolder that come with an adapter's name are the adapter's.
    """
    if adapter is None or adapter.base == adapter.name:
        return where
    return {**where, "revision": adapter.base_revision, "subfolder": ""}


@contextmanager
def as_base_of(adapter: PeftAdapter | None) -> Iterator[None]:
    """Add to an `InputError` that the model was wanted as the base of this adapter."""
    try:
        yield
    except InputError as error:
        if adapter is None or adapter.base == adapter.name:
            raise
        hint = "base_model_name_or_path in its adapter_config.json names that model."
        raise InputError(f"{adapter.name} is an adapter, and needs its base model. {error} {hint}") from error


def load_config(name: str, *, trust_remote_code: bool = False, allow_type: bool = True, **where: Any) -> Any:
    """Load the config of a Hub name or a folder, or the default config of a model type. An adapter has its base's."""
    from transformers import AutoConfig
    from transformers.utils import cached_file

    if allow_type and is_model_type(name):
        with explained(name, "config"):
            return AutoConfig.for_model(name)
    if name.lower().endswith(".gguf"):  # transformers would read all of it as JSON.
        raise InputError(f"Cannot load {name}: {_GGUF}")
    adapter = find_adapter(name, **where)
    name = adapter.base if adapter else name
    where = where_base(adapter, where)
    with as_base_of(adapter), explained(name, "config"):
        commit = None if Path(name).exists() else commit_in(cached_file(name, "config.json", **where))
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **pinned(where, commit))
    config._commit_hash = commit  # transformers no longer sets this, and still leaves it out of a saved config.
    return config


def pinned(where: dict[str, Any], commit: str | None) -> dict[str, Any]:
    """Pin the options to a commit, so that the one on record is the one that is read even if its branch moves."""
    return {**where, "revision": commit} if commit else where


def load_tokenizer(name: str, *, trust_remote_code: bool = False, **where: Any) -> Any:
    """Load a model's tokenizer. An adapter that was saved without one has its base's."""
    from transformers import AutoTokenizer

    adapter = find_adapter(name, **where)
    if adapter is not None and _has_tokenizer(name, where):
        adapter = None
    name = adapter.base if adapter else name
    where = where_base(adapter, where)
    with as_base_of(adapter):
        with explained(name, "tokenizer"):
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
