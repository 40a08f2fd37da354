"""Completing the default config of an image-text model, which may leave blank what every real checkpoint sets."""

import re
from typing import Any

from .shrinking import VOCABULARY, add_unused_kinds, modeling_source

#: A quantiser gives each patch one of this many tokens, from this id on.
CODES, FIRST_CODE = 16, 180


def completed(config: Any) -> dict[str, Any]:
    """Its settings, with a tower, placeholder ids, and whatever else the model's code reads and the config lacks."""
    settings, code = config.to_dict(), modeling_source(type(config))
    if hasattr(config, "text_config"):
        code += modeling_source(type(config.text_config))
    if settings.get("vision_config", {}) is None:
        settings["vision_config"] = _default_tower(config).to_dict()
    blank = [
        name for name, value in settings.items() if value is None and re.match("(image|video|audio)_token_i", name)
    ]
    settings |= {name: VOCABULARY - 1 - place for place, name in enumerate(blank)}
    text, tower = settings.get("text_config", settings), settings.get("vision_config") or {}
    if "text_config" in settings:
        add_unused_kinds(text, type(config.text_config))
    if text.get("rope_parameters") == {}:
        text["rope_parameters"] = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in text["layer_types"]}
    rope = text.get("rope_parameters") or {}
    written = re.search(r'"mrope_section", \[(\d+), (\d+), (\d+)\]', code)
    sections = [int(each) for each in written.groups()] if written else [1, 1, 1]
    for entry in [rope, *rope.values()] if "mrope_section" in code else ():
        if isinstance(entry, dict) and "rope_theta" in entry:
            entry.setdefault("mrope_section", sections)
    blanks: dict[str, Any] = {
        "mlp_layer_types": ["dense", *["sparse"] * (text.get("num_hidden_layers", 1) - 1)],
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "vocabulary_map": _vocabulary_map(settings.get("image_token_id") or 0, code),
    }
    if "create_sliding_window_causal_mask" in code and "use_sliding_window" not in text:
        blanks["sliding_window"] = 4096
    for holder in (settings, text):
        holder |= {name: value for name, value in blanks.items() if holder.get(name, 0) is None}
    if "config.deepstack_layer_map" in code:
        settings.setdefault("deepstack_layer_map", blanks["deepstack_layer_map"])
    if ratio := tower.get("pixel_shuffle_ratio"):
        tower |= {"intermediate_size": int(tower["hidden_size"] / ratio**2), "vision_output_dim": tower["hidden_size"]}
    return settings


def _default_tower(config: Any) -> Any:
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[f"{config.model_type}_vision"]()


def _vocabulary_map(placeholder: int, code: str) -> dict[str, int]:
    """The tokens that a quantiser's codes become, spelt as the model's code looks for them."""
    names = [f"<|visual token {number:06}|>" for number in range(CODES)]
    if "IMGIMG" in code:
        names = [f"IMGIMG{''.join(chr(ord('A') + int(digit)) for digit in str(number))}Z" for number in range(CODES)]
    return {name: FIRST_CODE + number for number, name in enumerate([*names, "<|extra_200|>"])} | {
        "<image>": placeholder
    }
