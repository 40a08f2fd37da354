"""Tiny twins: a model's architecture at toy size, with random weights, from its config alone."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import InputError, quote
from .anatomy import context_length, text_config
from .kernels import set_backend
from .loading import check_backend, load_config, loadable_backend
from .state import random_state_kept

#: Every window, chunk and top-k of a twin is WINDOW tokens, and its examples fall on both sides of that.
WINDOW = 8
LENGTHS = (11, 3, 21, 6)
VOCABULARY = 256
MAX_PARAMETERS = 150_000_000

#: The new value of every whole-number setting whose name matches. The first match counts.
_SIZES = {
    r"ngram.*vocab|engram.*vocab": 97,
    r"vocab_size(_per_layer_input)?$": VOCABULARY,
    r"sliding_window|window_size|chunk_size|chunk_length|^(index|indexer)_(topk|budget)$|^keep_window": WINDOW,
    r"^(hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim)$": 64,
    r"^(lru_width|attention_hidden_size|d_embed|(input|output)_embedding_size)$": 64,
    r"intermediate|ffn_(hidden_size|dim)|^(d_ff|dff|d_inner|n_inner|dim_ff|ffn_size)$": 48,
    r"lora_rank|low_rank|_rank$|per_layer_input$|latent_size": 16,
    r"state_size$|d_state$|state_dim$": 8,
    r"experts_per_tok|^(moe_)?top_?k(_experts)?$|^moe_k$|selected_experts": 2,
    r"shared_experts?$|^(n|num)_groups?$|_n_groups$|topk_group|expert_groups?$|limited_groups": 1,
    r"experts$|expert_num$": 4,
}
_HEADS = r"(^|_)heads$|^n_head$|num_query_groups"
_HEAD_WIDTH = r"head_dim|head_size$|^(d_head|dim_head|d_kv|kv_channels|rotary_dim)$|_d_head$|headdim"
_DEPTH = r"^(num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|num_blocks|depth)$"


def tiny_twin(
    source: Any,
    *,
    attn: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
    context: int | None = None,
    keep_vocabulary: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """A small random model with every kind of layer that `source` has.

    `source` is a Hub name, a folder, a model type such as "qwen3_5_text", or a config. `context`
    lengthens the context of a model type, whose default config speaks for no real model.
    """
    config = load_config(source, trust_remote_code=trust_remote_code) if isinstance(source, str) else source
    if context and not config._name_or_path and context > (context_length(config) or context):
        config = copy.deepcopy(config)
        text_config(config).max_position_embeddings = context
    failures = []
    for candidate in _candidates(config, keep_vocabulary):
        try:
            with random_state_kept([], seed=seed):
                model = _build(candidate(), attn, trust_remote_code)
            break
        except InputError:
            raise
        except Exception as error:
            failures.append(quote(error, 200))
    else:
        raise InputError(f"No tiny twin of {config.model_type} could be built. {failures[0]}")
    if attn and attn != loadable_backend(attn, torch.device("cpu")):
        set_backend(model, attn)
    model.probes_stand_ins = [f"a tiny random twin of {config.model_type}, not its real weights"]
    for parameter in model.parameters():  # As in loading a checkpoint, buffers such as rope's stay float32.
        parameter.data = parameter.data.to(dtype)
    return model.to(device).eval()


def _candidates(config: Any, keep_vocabulary: bool) -> Iterator[Any]:
    """Ways to shrink, from the boldest. Some architectures tie their widths together in ways of their own."""
    for source in {id(c): c for c in (text_config(config), config)}.values():
        if config.is_encoder_decoder:
            source = config
        for keep in ("", _HEAD_WIDTH, f"{_HEAD_WIDTH}|{_DEPTH}", f"{_HEAD_WIDTH}|{_HEADS}|hidden_size|d_model"):
            pattern = "|".join(filter(None, [keep, "vocab_size$|token" * keep_vocabulary])) or "$^"
            yield lambda source=source, pattern=pattern: _shrunk(source, pattern)


def _build(config: Any, attn: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoModelForCausalLM

    def create() -> Any:
        backend = loadable_backend(attn, torch.device("cpu"))
        options = {"attn_implementation": backend, "trust_remote_code": trust_remote_code}
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).float()

    with torch.device("meta"):
        outline = create()
    check_backend(outline, attn)
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if size > MAX_PARAMETERS:
        raise MemoryError(f"it still has {size:,} parameters")
    model = create()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A gate or kernel that starts at zero would shut a path that the trained model uses.
            if not parameter.any() or not parameter.isfinite().all() or parameter.abs().max() > 1e4:
                parameter.normal_(0, 0.1)
            elif parameter.ndim > 1 and parameter.std() < 0.06 and "A_log" not in name:
                parameter.normal_(0, min(0.1, parameter[0].numel() ** -0.5) if parameter.ndim == 2 else 0.1)
        model.eval()(input_ids=torch.arange(20, 43)[None], use_cache=False)
    return model


def _shrunk(config: Any, keep: str) -> Any:
    """A config of the same class, built again from its shrunken settings."""
    settings = _shrink(config.to_dict(), keep)
    for name in ("quantization_config", "dtype", "torch_dtype", "transformers_version"):
        settings.pop(name, None)
    return type(config).from_dict(settings)


def _shrink(settings: dict[str, Any], keep: str) -> dict[str, Any]:
    small = dict(settings)
    heads = next((settings[k] for k in ("num_attention_heads", "n_heads", "n_head") if type(settings.get(k)) is int), 0)
    for name, value in settings.items():
        if not isinstance(name, str) or re.search(keep, name):
            continue
        if isinstance(value, dict):
            small[name] = _shrink(value, keep)
        elif isinstance(value, list) and value and all(type(item) is int for item in value):
            small[name] = [_resized(name, item, heads) for item in value]
        elif type(value) is int:
            small[name] = _resized(name, value, heads)
    if "is_decoder" in settings:
        small["is_decoder"] = True
    if not re.search(keep, "num_hidden_layers"):
        _keep_each_kind_of_layer(small)
    _reconcile(small, settings)
    return small


def _resized(name: str, value: int, heads: int) -> int:
    if value <= 0:
        return value
    if re.search(r"token_(id|index)s?$", name):
        return value if value < VOCABULARY else 4 + value % 11
    if name == "original_max_position_embeddings":
        return 2 * WINDOW
    if re.search(_HEAD_WIDTH, name):
        return 8 if "rope" in name or "nope" in name or name == "rotary_dim" else 16
    if re.search(_HEADS, name):
        return min(value, 2) if re.search("key_value|kv|query_groups", name) and value != heads else min(value, 4)
    return next((min(value, size) for pattern, size in _SIZES.items() if re.search(pattern, name)), value)


def _keep_each_kind_of_layer(settings: dict[str, Any]) -> None:
    """Keep the first layers, as far as it takes to meet every kind, and cut per-layer lists to match."""
    for name in [name for name in settings if re.search(_DEPTH, str(name)) and type(settings[name]) is int]:
        depth = settings[name]
        lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth and depth > 2}
        firsts = [v.index(item) for v in lists.values() if len(set(map(str, v))) <= 4 for item in v]
        for key, value in settings.items():
            if re.search("first_k_dense|dense_layers$|layer_(offset|period|start_index|freq)|_interval$|_pattern$", key):
                firsts += [value] if type(value) is int else []
            elif re.search("layer", key) and isinstance(value, list) and key not in lists:
                firsts += [min(value)] if value and all(type(item) is int for item in value) else []
        kept = min(depth, max([1, *(first for first in firsts if first < depth)]) + 1)
        shared = settings.get("num_kv_shared_layers")
        if shared:  # Layers that borrow keys and values come last, after one of each kind.
            kept, settings["num_kv_shared_layers"] = min(depth, 2 * kept), min(kept, shared)
        settings[name] = kept
        for key, value in settings.items():
            if key in lists:
                settings[key] = value[:kept]
            elif key == "per_layer_config" and isinstance(value, dict):
                settings[key] = {index: entry for index, entry in value.items() if int(index) < kept}
            elif "layer" in key and isinstance(value, list) and all(type(item) is int for item in value):
                settings[key] = [item for item in value if item < kept]


def _reconcile(small: dict[str, Any], large: dict[str, Any]) -> None:
    """Restore relations between settings that held before shrinking."""
    if small.get("qk_rope_head_dim") and small.get("head_dim"):
        same = large["head_dim"] == large["qk_rope_head_dim"]
        small["head_dim"] = small["qk_rope_head_dim"] if same else small["head_dim"]
    expand = small.get("mamba_expand") or small.get("expand")
    if expand and small.get("hidden_size"):
        inner = int(expand * small["hidden_size"])
        for name in ("mamba_d_ssm", "d_inner"):
            if small.get(name):
                small[name] = inner
        for count, width in (("mamba_n_heads", "mamba_d_head"), ("num_heads", "head_dim"), ("n_mamba_heads", "mamba_headdim")):
            if small.get(count) and small.get(width):
                small[width] = inner // small[count]
    rope = small.get("rope_parameters") or small.get("rope_scaling")
    for entry in [rope, *rope.values()] if isinstance(rope, dict) else []:
        if not isinstance(entry, dict):
            continue
        width = small.get("head_dim") or small.get("hidden_size", 64) // small.get("num_attention_heads", 4)
        pairs = int(width * entry.get("partial_rotary_factor", small.get("partial_rotary_factor") or 1)) // 2
        for name in {"short_factor", "long_factor"} & set(entry):
            entry[name] = entry[name][:: max(1, len(entry[name]) // pairs)][:pairs]
        if sections := entry.get("mrope_section"):
            share = pairs // len(sections)
            entry["mrope_section"] = [pairs - share * (len(sections) - 1), *[share] * (len(sections) - 1)]
