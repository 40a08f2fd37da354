"""Completing and shrinking the config of an image-text model, so that its twin has a vision tower that fits."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from ...runtime.introspect import rope_entries
from .shrink_config import (
    HEAD_WIDTH,
    NOTHING,
    VOCABULARY,
    WIDTH,
    WINDOW,
    add_unused_kinds,
    filled_in,
    modeling_source,
    rebuilt,
    shrink,
    size_by_name,
)

#: A quantiser gives each patch one of this many tokens, from this id on.
CODES = 16
FIRST_CODE = 180
_IS_ID = r"token_(id|index)$|_(patch|col|res|subpatch|loc|mask)_id$|^im_\w+_id$"
_PLACEHOLDER_ID = r"(image|video|audio)_token_i"
#: A tower's windows count pixels or patches, and not tokens.
_KEPT_IN_TOWERS = r"window_size"
_WIDTHS = (
    r"^(out_hidden_size|text_hidden_size|encoder_hidden_size|mm_hidden_size|output_dim|out_dim|hidden_dim)$"
    r"|^(projection_dim|projector_hidden_size|(projector|vision)_(in|out)put_dim|adapter_\w*dim|d_model|output_size)$"
)
#: These may be another part's width, or four times that where neighbouring patches are joined.
_MAY_FOLLOW = r"(hidden|input)_size$|_dim$"
_NAMED_LAYERS = r"feature_layers?$|_indexes$|_indices$|_target_layers$|^insert_layer_id$"
_TOKENS_PER_IMAGE = r"^mm_tokens_per_image$|num_query_tokens|n_latents|latent_query_num|^max_value_projector"
_AT_MOST = {
    r"^(codebook_size|num_embeddings)$": CODES,
    r"^(base|latent)_channels$": 32,
    r"^(num_res_blocks|num_global_layers|decoder_num_layers)$": 1,
    r"^index_kpool$": WINDOW // 2,
}
#: Patches along an image's side.
_GRIDS = (4, 8, None)


def shrunken_with_towers(config: Any, *, keep_vocabulary: bool, is_default: bool) -> Iterator[Callable[[], Any]]:
    """Yield functions that each make a small config, boldest first.

    With `keep_vocabulary` the configs also take the real processor's images.
    """
    grids = (None,) if keep_vocabulary else _GRIDS
    fills = (True, False) if is_default else (False,)
    for keep, grid, fill in product((NOTHING, HEAD_WIDTH), grids, fills):
        pattern = f"{keep}|{_IS_ID}|^vocabulary_map$"
        if keep_vocabulary:
            pattern += "|vocab_size$"
        yield partial(_shrunk, config, pattern, grid, fill=fill, renumber=not keep_vocabulary, is_default=is_default)


def _shrunk(config: Any, keep: str, grid: int | None, *, fill: bool, renumber: bool, is_default: bool) -> Any:
    large = completed(config) if is_default else config.to_dict()
    small = shrink(copy.deepcopy(large), keep)
    renumbered = _new_token_ids(large) if renumber else {}
    widths = {value for name, value in _settings(large) if name == "hidden_size"}
    _TowerRules(renumbered, widths, grid, fill).apply(small, large, in_tower=False)
    return rebuilt(config, small)


def _new_token_ids(settings: dict[str, Any]) -> dict[int, int]:
    """Map each high id that the settings name to an id of its own at the end of the small vocabulary."""
    named = []
    for name, value in _settings(settings):
        if re.search(_IS_ID, name):
            named += _listed(value)
    high = {token for token in named if type(token) is int and token >= VOCABULARY - 32}
    return {token: VOCABULARY - 1 - place for place, token in enumerate(sorted(high, reverse=True))}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _settings(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield every (name, value), however deeply it is nested."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _settings(value)
        else:
            yield str(name), value


@dataclass(frozen=True)
class _TowerRules:
    """What the rules for text leave undone: ids stay distinct, and a setting that names another part follows it."""

    ids: dict[int, int]
    #: The hidden size of each part, before shrinking.
    widths: set[int]
    grid: int | None
    fill: bool

    def apply(self, small: dict[str, Any], large: dict[str, Any], *, in_tower: bool) -> None:
        for name, value in list(small.items()):
            if isinstance(value, dict) and isinstance(large.get(name), dict):
                is_tower = str(name).endswith("config") and not re.search("text|llm", name)
                self.apply(value, large[name], in_tower=in_tower or is_tower)
            elif isinstance(name, str) and name in large and value is not None:
                small[name] = self._corrected(name, value, large[name], in_tower)
        if self.fill:
            for name, value in filled_in(small).items():
                if not re.search("top_k|^num_experts$", name):
                    small[name] = value
        self._fit_images(small)

    def _corrected(self, name: str, value: Any, old: Any, in_tower: bool) -> Any:
        if isinstance(value, list) and re.search(_IS_ID, name):
            return [self._corrected(name, *pair, in_tower) for pair in zip(value, old, strict=False)]
        if re.search(_IS_ID, name) or name == "<image>":
            return self.ids.get(value, value)
        if in_tower and re.search(_KEPT_IN_TOWERS, name):
            return old
        if re.search(_NAMED_LAYERS, name) and old:
            layers = sorted({min(max(layer, -2), 1) for layer in _listed(old)})
            return layers if isinstance(old, list) else layers[0]
        if type(value) is not int:
            return value
        if re.search(_MAY_FOLLOW, name) and "head" not in name and old in self.widths:
            return min(value, WIDTH)
        if name in ("out_hidden_size", "intermediate_size") and old / 4 in self.widths:
            return 4 * WIDTH
        if self.grid and re.search(_TOKENS_PER_IMAGE, name):
            return min(value, 4)
        if re.search(_WIDTHS, name):
            return min(value, WIDTH)
        most = size_by_name(_AT_MOST, name)
        return value if most is None else min(value, most)

    def _fit_images(self, small: dict[str, Any]) -> None:
        patch = small.get("patch_size")
        side = small.get("image_size")
        if self.grid and type(patch) is int and side:
            sides = [min(size, patch * self.grid) for size in _listed(side)]
            small["image_size"] = sides if isinstance(side, list) else sides[0]
            if isinstance(side, list) and "num_position_embeddings" in small:
                small["num_position_embeddings"] = self.grid**2
        layers = small.get("intermediate_layers_indices")
        if layers:
            small["vision_output_dim"] = small["hidden_size"] * (len(layers) + 1)
        if small.get("downsample_channels"):
            small["downsample_channels"] = [WIDTH] * len(small["downsample_channels"])
        if small.get("channel_multiplier"):
            small["channel_multiplier"] = [
                min(size, WIDTH // small["base_channels"]) for size in small["channel_multiplier"]
            ]
        if small.get("image_token_offset"):
            small |= {"image_token_offset": FIRST_CODE, "audio_token_offset": FIRST_CODE + CODES}
        tower = small.get("vision_config") or {}
        if self.grid and small.get("image_grid_pinpoints"):
            small["image_grid_pinpoints"] = [[tower["image_size"]] * 2]
        if self.grid and small.get("projector_patch_to_query_dict"):
            small["projector_patch_to_query_dict"] = {(tower["image_size"] // tower["patch_size"]) ** 2: 4}


def completed(config: Any) -> dict[str, Any]:
    """Return its settings, with a tower, placeholder ids, and whatever else the model's code reads and it lacks."""
    settings = config.to_dict()
    code = modeling_source(type(config))
    if hasattr(config, "text_config"):
        code += modeling_source(type(config.text_config))
    if settings.get("vision_config", {}) is None:
        settings["vision_config"] = _default_tower(config).to_dict()
    placeholders = [name for name in settings if settings[name] is None and re.match(_PLACEHOLDER_ID, name)]
    settings |= {name: VOCABULARY - 1 - place for place, name in enumerate(placeholders)}
    text = settings.get("text_config", settings)
    if "text_config" in settings:
        add_unused_kinds(text, type(config.text_config))
    _complete_rope(text, code)
    _fill_blanks(settings, text, code)
    tower = settings.get("vision_config") or {}
    ratio = tower.get("pixel_shuffle_ratio")
    if ratio:
        tower["intermediate_size"] = int(tower["hidden_size"] / ratio**2)
        tower["vision_output_dim"] = tower["hidden_size"]
    return settings


def _complete_rope(text: dict[str, Any], code: str) -> None:
    """Give the text settings rope parameters for each kind of layer, and M-RoPE sections if the code reads them."""
    if text.get("rope_parameters") == {}:
        text["rope_parameters"] = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in text["layer_types"]}
    if "mrope_section" not in code:
        return
    default = re.search(r'"mrope_section", \[(\d+), (\d+), (\d+)\]', code)
    sections = [int(size) for size in default.groups()] if default else [1, 1, 1]
    for rope in rope_entries(text.get("rope_parameters")):
        if "rope_theta" in rope:
            rope.setdefault("mrope_section", sections)


def _fill_blanks(settings: dict[str, Any], text: dict[str, Any], code: str) -> None:
    """Set what a default config leaves as None, although the model cannot do without it."""
    blanks: dict[str, Any] = {
        "mlp_layer_types": ["dense", *["sparse"] * (text.get("num_hidden_layers", 1) - 1)],
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "vocabulary_map": _vocabulary_map(settings.get("image_token_id") or 0, code),
    }
    if "create_sliding_window_causal_mask" in code and "use_sliding_window" not in text:
        blanks["sliding_window"] = 4096
    for holder in (settings, text):
        holder |= {name: value for name, value in blanks.items() if name in holder and holder[name] is None}
    if "config.deepstack_layer_map" in code:
        settings.setdefault("deepstack_layer_map", blanks["deepstack_layer_map"])


def _default_tower(config: Any) -> Any:
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[f"{config.model_type}_vision"]()


def _vocabulary_map(placeholder: int, code: str) -> dict[str, int]:
    """Return the tokens that a quantiser's codes become, spelt as the model's code looks for them."""
    if "IMGIMG" in code:
        digits_as_letters = str.maketrans("0123456789", "ABCDEFGHIJ")
        names = [f"IMGIMG{str(number).translate(digits_as_letters)}Z" for number in range(CODES)]
    else:
        names = [f"<|visual token {number:06}|>" for number in range(CODES)]
    ids = {name: FIRST_CODE + number for number, name in enumerate([*names, "<|extra_200|>"])}
    ids["<image>"] = placeholder
    return ids
