"""Rules that shrink a config by the names of its settings, whatever the architecture."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from ...runtime.introspect import rope_entries, text_config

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
#: Settings whose value is the number of a layer that differs from those before it.
_FIRST_OF_A_KIND = r"first_k_dense|dense_layers$|layer_(offset|period|start_index|freq)|_interval$|_pattern$"
#: A state-space layer's number of heads, and their width.
_STATE_SPACE_HEADS = (("mamba_n_heads", "mamba_d_head"), ("num_heads", "head_dim"), ("n_mamba_heads", "mamba_headdim"))
#: A pattern that matches no name.
NOTHING = "$^"
#: Values for settings that a default config leaves blank although the model cannot do without them.
_BLANKS = {
    r"^(indexer_)?head_dim$": 16,
    r"num_key_value_heads|indexer_n_heads|experts_per_tok|compress_ratio": 2,
    r"shared_experts$|kv_heads$": 1,
    r"routed_experts$": 4,
    r"indexer_budget": WINDOW,
}


def shrunken(config: Any, *, keep_vocabulary: bool, is_default: bool) -> Iterator[Callable[[], Any]]:
    """Yield functions that each make a small config, boldest first.

    Some architectures tie their sizes in ways of their own.
    """
    sources = [config]
    if not config.is_encoder_decoder and text_config(config) is not config:
        sources.insert(0, text_config(config))
    keeps = (NOTHING, HEAD_WIDTH, "index", _DEPTH, f"{HEAD_WIDTH}|{_HEADS}|hidden_size|d_model")
    for source, keep, fill in product(sources, keeps, (False, True)):
        pattern = f"{keep}|vocab_size$|token_i" if keep_vocabulary else keep
        yield partial(_shrunk, source, pattern, fill=fill, is_default=is_default)


def _shrunk(config: Any, keep: str, *, fill: bool, is_default: bool) -> Any:
    """Return a config of the same class, built again from its shrunken settings."""
    settings = config.to_dict()
    if is_default:
        add_unused_kinds(settings, type(config))
        if "is_decoder" in settings and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            settings["is_decoder"] = True
    settings = shrink(settings, keep)
    if fill:
        settings |= filled_in(settings)
    return rebuilt(config, settings)


def filled_in(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a value for each blank setting, which is None unless `_BLANKS` has one."""
    blank = [name for name, value in settings.items() if value is None and isinstance(name, str)]
    return {name: size_by_name(_BLANKS, name) for name in blank}


def size_by_name(sizes: dict[str, int], name: str) -> int | None:
    """Return the size of the first pattern that matches the name."""
    return next((size for pattern, size in sizes.items() if re.search(pattern, name)), None)


def rebuilt(config: Any, settings: dict[str, Any]) -> Any:
    for name in ("quantization_config", "dtype", "torch_dtype", "transformers_version"):
        settings.pop(name, None)
    return type(config).from_dict(settings)


def modeling_source(config_class: type) -> str:
    """Return the code of one of transformers' own models, or "" for any other."""
    spec = find_spec(config_class.__module__.replace(".configuration_", ".modeling_"))
    if spec is None or not spec.origin or "transformers" not in spec.origin:
        return ""
    return Path(spec.origin).read_text(encoding="utf-8")


def add_unused_kinds(settings: dict[str, Any], config_class: type) -> None:
    """Give a hybrid the kinds of layer that its code has.

    Its default config may list attention layers only, while every real one has the others too.
    """
    kinds = settings.get("layer_types", [None]) or ["full_attention"] * settings.get("num_hidden_layers", 0)
    if set(kinds) == {"full_attention"}:
        code = modeling_source(config_class)
        others = [kind for kind in ("conv", "linear_attention") if f'"{kind}"' in code]
        if others:
            settings["layer_types"] = [*others, *kinds[len(others) :]]


def shrink(settings: dict[str, Any], keep: str) -> dict[str, Any]:
    """Return the settings at toy size, but for those whose names match the pattern `keep`."""
    small = dict(settings)
    head_counts = [settings.get(name) for name in ("num_attention_heads", "n_heads", "n_head")]
    heads = next((count for count in head_counts if type(count) is int), 0)
    for name, value in settings.items():
        if not isinstance(name, str) or re.search(keep, name):
            continue
        if isinstance(value, dict):
            small[name] = shrink(value, keep)
        elif _lists_ints(value) and value:
            small[name] = [_resized(name, item, heads) for item in value]
        elif type(value) is int:
            small[name] = _resized(name, value, heads)
    if not re.search(keep, "num_hidden_layers"):
        _keep_each_kind_of_layer(small)
    _reconcile(small, settings)
    return small


def _lists_ints(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _resized(name: str, value: int, heads: int) -> int:
    """Return the new value of one whole-number setting. `heads` is the real model's number of attention heads."""
    if value <= 0:
        return value
    if re.search(r"token_(id|index)s?$", name):
        return value if value < VOCABULARY else 4 + value % 11
    if name == "original_max_position_embeddings":
        return 2 * WINDOW
    if re.search(HEAD_WIDTH, name):
        is_part_of_a_head = "rope" in name or "nope" in name or name == "rotary_dim"
        return 8 if is_part_of_a_head else 16
    if re.search(_HEADS, name):
        is_grouped = re.search("key_value|kv|query_groups", name) and value != heads
        return min(value, 2 if is_grouped else 4)
    size = size_by_name(_SIZES, name)
    return value if size is None else min(value, size)


def _keep_each_kind_of_layer(settings: dict[str, Any]) -> None:
    """Keep the first layers, as far as it takes to meet every kind, and cut per-layer lists to match."""
    depth_names = [name for name in settings if re.search(_DEPTH, str(name)) and type(settings[name]) is int]
    for name in depth_names:
        depth = settings[name]
        per_layer = {
            key for key, value in settings.items() if isinstance(value, list) and len(value) == depth and depth > 2
        }
        firsts = [first for first in _first_layers_of_kinds(settings, per_layer) if first < depth]
        kept = min(depth, max([1, *firsts]) + 1)
        shared = settings.get("num_kv_shared_layers")
        if shared:  # Layers that borrow keys and values come last, after one of each kind.
            settings["num_kv_shared_layers"] = min(kept, shared)
            kept = min(depth, 2 * kept)
        settings[name] = kept
        for key, value in settings.items():
            if key in per_layer:
                settings[key] = value[:kept]
            elif key == "per_layer_config" and isinstance(value, dict):
                settings[key] = {index: entry for index, entry in value.items() if int(index) < kept}
            elif "layer" in key and _lists_ints(value):
                settings[key] = [item for item in value if item < kept]


def _first_layers_of_kinds(settings: dict[str, Any], per_layer: set[str]) -> list[int]:
    """Return the layers at which a new kind first appears. `per_layer` names the lists with an entry per layer."""
    firsts = []
    for key, value in settings.items():
        lists_kinds = key in per_layer and len(set(map(str, value))) <= 4
        if lists_kinds:
            firsts += [value.index(kind) for kind in value]
        if re.search(_FIRST_OF_A_KIND, key):
            if type(value) is int:
                firsts.append(value)
        elif "layer" in key and key not in per_layer and _lists_ints(value) and value:
            firsts.append(min(value))
    return firsts


def _reconcile(small: dict[str, Any], large: dict[str, Any]) -> None:
    """Restore relations between settings that held before shrinking."""
    if small.get("qk_rope_head_dim") and small.get("head_dim") and large["head_dim"] == large["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if large.get("attention_hidden_size") == 2 * (large.get("hidden_size") or -1):
        small["attention_hidden_size"] = 2 * small["hidden_size"]
        small["attention_head_dim"] = small["attention_hidden_size"] // small["num_attention_heads"]
    expand = small.get("mamba_expand") or small.get("expand")
    if expand and small.get("hidden_size"):
        inner = int(expand * small["hidden_size"])
        for name in ("mamba_d_ssm", "d_inner"):
            if small.get(name):
                small[name] = inner
        for count, width in _STATE_SPACE_HEADS:
            if small.get(count) and small.get(width):
                small[width] = inner // small[count]
    for rope in rope_entries(small.get("rope_parameters") or small.get("rope_scaling")):
        _fit_rope(rope, small)


def _fit_rope(rope: dict[str, Any], small: dict[str, Any]) -> None:
    """Cut the rope parameters that have an entry per pair of rotated features to the new head width."""
    width = small.get("head_dim") or small.get("hidden_size", 64) // small.get("num_attention_heads", 4)
    rotated_share = rope.get("partial_rotary_factor", small.get("partial_rotary_factor") or 1)
    pairs = int(width * rotated_share) // 2
    for name in {"short_factor", "long_factor"} & set(rope):
        stride = max(1, len(rope[name]) // pairs)
        rope[name] = rope[name][::stride][:pairs]
    sections = rope.get("mrope_section")
    if sections:
        others = [pairs // len(sections)] * (len(sections) - 1)
        rope["mrope_section"] = [pairs - sum(others), *others]
        if len(sections) == 3 and sections[0] == sections[1] != sections[2]:  # Height and width come first.
            rope["mrope_section"].reverse()
