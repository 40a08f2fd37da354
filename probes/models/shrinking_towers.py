"""Shrinking the whole config of an image-text model, so that its twin keeps a vision tower that fits its text side."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from .shrinking import HEAD_WIDTH, VOCABULARY, WIDTH, filled_in, rebuilt, shrink

_IS_ID = r"token_(id|index)$|_(patch|col)_id$"
#: A tower's windows count pixels or patches, and its layers may be named by number.
_KEPT_IN_TOWERS = r"window_size"
_WIDTHS = (
    r"^(out_hidden_size|text_hidden_size|encoder_hidden_size|mm_hidden_size|output_dim|out_dim|hidden_dim)$"
    r"|^(projection_dim|projector_hidden_size|(projector|vision)_(in|out)put_dim|adapter_\w*dim|d_model|output_size)$"
)
_NAMED_LAYERS = r"feature_layers?$|_indexes$|_indices$|^vit_layers$"
#: Patches along a picture's side.
_GRIDS = (4, 8, None)


def shrunken_with_towers(config: Any, *, keep_vocabulary: bool) -> Iterator[Callable[[], Any]]:
    """Makers of small configs, boldest first."""
    for keep, grid, fill in product(("$^", HEAD_WIDTH), _GRIDS, (False, True)):
        pattern = f"{keep}|{_IS_ID}" + ("|vocab_size$" if keep_vocabulary else "")
        yield partial(_shrunk, config, pattern, grid, fill=fill, renumber=not keep_vocabulary)


def _shrunk(config: Any, keep: str, grid: int | None, *, fill: bool, renumber: bool) -> Any:
    large = config.to_dict()
    small = shrink(large, keep)
    ids = sorted({value for value in _ids(large) if value >= VOCABULARY - 32}) if renumber else []
    _mend(small, large, {value: VOCABULARY - 1 - place for place, value in enumerate(ids)}, grid, fill, False)
    return rebuilt(config, small)


def _ids(settings: dict[str, Any]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _ids(value)
        elif re.search(_IS_ID, str(name)):
            yield from (each for each in (value if isinstance(value, list) else [value]) if type(each) is int)


def _mend(
    small: dict[str, Any], large: dict[str, Any], ids: dict[int, int], grid: int | None, fill: bool, in_tower: bool
) -> None:
    """Special ids stay distinct, and settings that name another part's width or layers follow it."""
    if fill:
        small |= filled_in(small)
    for name, value in list(small.items()):
        if isinstance(value, dict) and isinstance(large.get(name), dict):
            is_tower = in_tower or (str(name).endswith("config") and "text" not in name and "llm" not in name)
            _mend(value, large[name], ids, grid, fill, is_tower and name != "encoder")
        elif not isinstance(name, str):
            continue
        elif re.search(_IS_ID, name):
            small[name] = [ids.get(each, each) for each in value] if isinstance(value, list) else ids.get(value, value)
        elif in_tower and re.search(_KEPT_IN_TOWERS, name):
            small[name] = large[name]
        elif re.search(_WIDTHS, name) and type(value) is int:
            small[name] = min(value, WIDTH)
        elif re.search(_NAMED_LAYERS, name) and value:
            small[name] = [min(max(each, -2), 1) for each in value[:2]] if isinstance(value, list) else max(value, -2)
        elif name == "mm_tokens_per_image" or re.search("num_query_tokens|n_latents|latent_query_num", name):
            small[name] = min(value, 4)
    patch, side = small.get("patch_size"), small.get("image_size")
    if grid and type(patch) is int and type(side) is int:
        small["image_size"] = min(side, patch * grid)
    if tower := small.get("vision_config"):
        if small.get("image_grid_pinpoints"):
            small["image_grid_pinpoints"] = [[tower["image_size"]] * 2]
