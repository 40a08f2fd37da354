"""Rules that shrink a config by the names of its settings, whatever the architecture."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from ...runtime.introspect import text_config

#: Every window, chunk and top-k of a twin is this many tokens.
WINDOW = 8
VOCABULARY = 256
WIDTH = 64

#: The new value of every whole-number setting whose name matches. The first match counts.
_SIZES = {
    r"gram.*vocab|hash_group_vocab": 97,
    r"vocab_size(_per_layer_input)?$": VOCABULARY,
    r"sliding_window|window_size|chunk_size|chunk_length|^(index|indexer)_(topk|budget)$|^keep_window": WINDOW,
    r"^(hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim)$": WIDTH,
    r"^(lru_width|attention_hidden_size|d_embed|(input|output)_embedding_size)$": WIDTH,
    r"intermediate|ffn_(hidden_size|dim)|^(d_ff|dff|d_inner|n_inner|dim_ff|ffn_size)$": 48,
    r"lora_rank|low_rank|_rank$|per_layer_input$|latent_size": 16,
    r"state_size$|d_state$|state_dim$": 8,
    r"experts_per_tok|^(moe_)?top_?k(_experts)?$|^moe_k$|selected_experts": 2,
    r"shared_experts?$|^(n|num)_groups?$|_n_groups$|topk_group|expert_groups?$|limited_groups": 1,
    r"experts$|expert_num$": 4,
}
_HEADS = r"(^|_)heads$|^n_head$|num_query_groups"
HEAD_WIDTH = r"head_dim|head_size$|^(d_head|dim_head|d_kv|kv_channels|rotary_dim)$|_d_head$|headdim"
_DEPTH = r"^(num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|num_blocks|depth)$"
#: Values for settings that a default config leaves blank although the model cannot do without them.
_BLANKS = {
    r"^(indexer_)?head_dim$": 16,
    r"num_key_value_heads|indexer_n_heads|experts_per_tok|compress_ratio": 2,
    r"shared_experts$|kv_heads$": 1,
    r"routed_experts$": 4,
    r"indexer_budget": WINDOW,
}


def shrunken(config: Any, *, keep_vocabulary: bool, is_default: bool) -> Iterator[Callable[[], Any]]:
    """Makers of small configs, boldest first. Some architectures tie their sizes in ways of their own."""
    sources = [config] if config.is_encoder_decoder else {id(c): c for c in (text_config(config), config)}.values()
    keeps = ("$^", HEAD_WIDTH, "index", _DEPTH, f"{HEAD_WIDTH}|{_HEADS}|hidden_size|d_model")
    for source, keep, fill in product(sources, keeps, (False, True)):
        pattern = f"{keep}|vocab_size$|token_i" if keep_vocabulary else keep
        yield partial(_shrunk, source, pattern, fill=fill, is_default=is_default)


def _shrunk(config: Any, keep: str, *, fill: bool, is_default: bool) -> Any:
    """A config of the same class, built again from its shrunken settings."""
    settings = config.to_dict()
    if is_default:
        add_unused_kinds(settings, type(config))
        if "is_decoder" in settings and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            settings["is_decoder"] = True
    settings = shrink(settings, keep)
    return rebuilt(config, settings | (filled_in(settings) if fill else {}))


def filled_in(settings: dict[str, Any]) -> dict[str, Any]:
    blank = [name for name, value in settings.items() if value is None and isinstance(name, str)]
    return {name: next((size for each, size in _BLANKS.items() if re.search(each, name)), None) for name in blank}


def rebuilt(config: Any, settings: dict[str, Any]) -> Any:
    for name in ("quantization_config", "dtype", "torch_dtype", "transformers_version"):
        settings.pop(name, None)
    return type(config).from_dict(settings)


def modeling_source(config_class: type) -> str:
    """The code of one of transformers' own models."""
    spec = find_spec(config_class.__module__.replace(".configuration_", ".modeling_"))
    is_own = spec and spec.origin and "transformers" in spec.origin
    return Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin and is_own else ""


def add_unused_kinds(settings: dict[str, Any], config_class: type) -> None:
    """A hybrid's default config may list attention layers only, while every real one has the others too."""
    kinds = settings.get("layer_types", [None]) or ["full_attention"] * settings.get("num_hidden_layers", 0)
    if set(kinds) == {"full_attention"}:
        code = modeling_source(config_class)
        others = [kind for kind in ("conv", "linear_attention") if f'"{kind}"' in code]
        if others:
            settings["layer_types"] = [*others, *kinds[len(others) :]]


def shrink(settings: dict[str, Any], keep: str) -> dict[str, Any]:
    small = dict(settings)
    heads = next((settings[k] for k in ("num_attention_heads", "n_heads", "n_head") if type(settings.get(k)) is int), 0)
    for name, value in settings.items():
        if not isinstance(name, str) or re.search(keep, name):
            continue
        if isinstance(value, dict):
            small[name] = shrink(value, keep)
        elif isinstance(value, list) and value and all(type(item) is int for item in value):
            small[name] = [_resized(name, item, heads) for item in value]
        elif type(value) is int:
            small[name] = _resized(name, value, heads)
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
    if re.search(HEAD_WIDTH, name):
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
            if re.search(
                "first_k_dense|dense_layers$|layer_(offset|period|start_index|freq)|_interval$|_pattern$", key
            ):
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
    if large.get("attention_hidden_size") == 2 * (large.get("hidden_size") or -1):
        small["attention_hidden_size"] = 2 * small["hidden_size"]
        small["attention_head_dim"] = small["attention_hidden_size"] // small["num_attention_heads"]
    expand = small.get("mamba_expand") or small.get("expand")
    if expand and small.get("hidden_size"):
        inner = int(expand * small["hidden_size"])
        for name in ("mamba_d_ssm", "d_inner"):
            if small.get(name):
                small[name] = inner
        for count, width in (
            ("mamba_n_heads", "mamba_d_head"),
            ("num_heads", "head_dim"),
            ("n_mamba_heads", "mamba_headdim"),
        ):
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
        sections = entry.get("mrope_section")
        if sections:
            share = pairs // len(sections)
            entry["mrope_section"] = [pairs - share * (len(sections) - 1), *[share] * (len(sections) - 1)]
            if len(sections) == 3 and sections[0] == sections[1] != sections[2]:  # Height and width come first.
                entry["mrope_section"].reverse()
