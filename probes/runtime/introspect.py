"""What a model declares about itself: its parts, its limits, its special tokens."""

import re
import sys
from typing import Any

import torch
from torch import nn

from .distributed.sharding import compute_device

SCAN_CHUNKS = ("chunk_size", "mamba_chunk_size")
_WINDOWS = (
    "sliding_window",
    "attention_chunk_size",
    "window_size",
    "attention_window_size",
    "index_topk",
    "indexer_budget",
    "keep_window_size",
)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model under data-parallel and torch.compile wrappers.

    DeepSpeed's would reduce on every backward pass.
    """
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", nn.DataParallel)
    while True:
        if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel, engine)):
            model = model.get_submodule("module")
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def find_core(model: nn.Module) -> Any:
    """Return the outermost transformers model inside `model`, or None."""
    from transformers import PreTrainedModel

    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def text_config(config: Any) -> Any:
    try:
        return None if config is None else config.get_text_config()
    except ValueError:  # Both an encoder and a decoder read text.
        return config.get_text_config(decoder=True)


def setting(config: Any, *names: str) -> Any:
    """Return the first of these that the text config sets. Settings that vary by layer count as unset."""
    for name in names:
        try:
            value = getattr(text_config(config), name, None)
        except RuntimeError:
            continue
        if value is not None:
            return value
    return None


def declared_causal(core: Any) -> bool | None:
    """Return whether the head and config declare a causal model; None if there is neither."""
    from transformers.models.auto import modeling_auto as auto

    if core is None:
        return None
    config = text_config(core.config)
    if getattr(config, "is_causal", None) is False or getattr(config, "causal", None) is False:
        return False
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if getattr(config, "attn_type", None) == "bi":
        return False
    if any(base.__name__.endswith("ForMaskedLM") for base in type(core).__mro__):
        return False
    if config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    if config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or core.can_generate():
        return True
    if type(core).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return True
    return None


def backend(core: Any) -> str | None:
    return None if core is None else setting(core.config, "_attn_implementation")


def context_length(config: Any) -> int | None:
    value = setting(config, "max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
    return value if isinstance(value, int) and value > 0 else None


def thresholds(config: Any) -> dict[str, int]:
    """Return the lengths past which the model behaves differently: windows, chunks and rope switches."""
    lengths = {name: setting(config, name) for name in (*_WINDOWS, *SCAN_CHUNKS)}
    layer_types = setting(config, "layer_types")
    if setting(config, "use_sliding_window") is False or (layer_types and set(layer_types) == {"full_attention"}):
        del lengths["sliding_window"]
    for rope in rope_entries(setting(config, "rope_parameters", "rope_scaling")):
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "longrope":
            name = "original_max_position_embeddings"
            lengths[name] = rope.get(name) or setting(config, name)
        elif kind == "dynamic":
            lengths["max_position_embeddings"] = context_length(config)
    return {name: value for name, value in lengths.items() if type(value) is int and value > 0}


def rope_entries(rope: object) -> list[dict[str, Any]]:
    """Return a config's rope parameters, and those nested in them. Each kind of layer may have its own."""
    if not isinstance(rope, dict):
        return []
    return [entry for entry in (rope, *rope.values()) if isinstance(entry, dict)]


def position_after_pad(config: Any) -> int | None:
    """Return where a model may start to count, if it numbers positions from after its pad id.

    Such a pad id is small.
    """
    pad = setting(config, "pad_token_id")
    return pad + 1 if isinstance(pad, int) and 0 <= pad < 4 else None


def token_ids(config: Any, pattern: str = r"token_(id|index)$") -> set[int]:
    """Return the ids that the config names under settings matching `pattern`."""
    if config is None:
        return set()
    ids: set[int] = set()
    for holder in (config, text_config(config)):
        for name, value in vars(holder).items():
            if re.search(pattern, name):
                values = value if isinstance(value, list) else [value]
                ids.update(token for token in values if type(token) is int)
    return ids


def part(model: Any, getter: str) -> nn.Module | None:
    """Return `model.get_input_embeddings()` or the like, or None where the model has no such part."""
    try:
        module = getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None
    return module if isinstance(module, nn.Module) else None


def is_table(module: nn.Module) -> bool:
    """Return whether it looks up one vector for each id. Megatron's does, and is no `nn.Embedding`."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return isinstance(module, nn.Embedding)
    return "weight" in module._parameters and {"num_embeddings", "embedding_dim"} <= vars(module).keys()


def find_embedding(model: nn.Module) -> nn.Module | None:
    """Return the module that embeds the tokens: as declared, else the first table that is not named for positions."""
    for owner in (model, find_core(model)):
        declared = part(owner, "get_input_embeddings")
        if declared is not None:
            return declared
    for name, module in model.named_modules():
        if is_table(module) and "pos" not in name and "wpe" not in name:
            return module
    return None


def vocabulary_size(embedding: nn.Module | None, config: Any) -> int | None:
    """Return how many ids can be embedded: the smaller of the table and of what the config says, if either is known."""
    sizes = (getattr(embedding, "num_embeddings", None), setting(config, "probes_embedded_ids", "vocab_size"))
    return min(filter(None, sizes), default=None)


def token_tables(model: nn.Module) -> dict[str, nn.Module]:
    """Return the tables that may embed tokens."""
    tables = {name: module for name, module in model.named_modules() if is_table(module)}
    return {name: module for name, module in tables.items() if not re.search("pos|wpe|bias|type", name)}


def find_decoder_embedding(model: nn.Module) -> nn.Module | None:
    """Return the decoder's embedding: as declared, else the first table named for the decoder, else the last.

    What an image-text model declares as its decoder may be a whole encoder-decoder.
    """
    decoder = part(find_core(model), "get_decoder")
    declared = part(part(decoder, "get_decoder") or decoder, "get_input_embeddings")
    if declared is not None:
        return declared
    tables = token_tables(model)
    named = [module for name, module in tables.items() if re.search("dec|tgt|target", name)]
    return next(iter([*named, *reversed(tables.values())]), None)


def is_compiled(module: nn.Module) -> bool:
    compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return compiled_forward or "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_checkpointed(core: Any) -> bool:
    """Return whether gradient checkpointing is on.

    Later versions of transformers rename the property, and warn of the old name.
    """
    renamed = hasattr(core, "is_activation_checkpointing")
    return bool(getattr(core, "is_activation_checkpointing" if renamed else "is_gradient_checkpointing", False))


def input_device(model: nn.Module) -> torch.device:
    """Return where a batch should go. An offloaded model's hooks move it on from the CPU."""
    devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    return compute_device(model) or next(devices, torch.device("cpu"))
