"""The formats in which image-text models take an image. Which one a model wants is found by trying them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...layout.modes import Batch

_TOWERS = ("vision_config", "visual_config", "vq_config", "encoder", "sam_config")


@dataclass(frozen=True)
class Canvas:
    """What a config says of its images."""

    config: Any
    #: In pixels.
    side: int

    @property
    def patch(self) -> int:
        return vision_setting(self.config, "model_patch_size", "patch_size", "spatial_patch_size") or 16

    @property
    def grid(self) -> int:
        return self.side // self.patch

    def image(self, number: int, side: int | None = None) -> Tensor:
        channels = vision_setting(self.config, "num_channels", "in_channels") or 3
        return draw_image(number, side or self.side, side or self.side, channels)

    def patches(self, number: int) -> Tensor:
        return patches(self.image(number), self.patch)

    def patch_positions(self) -> Tensor:
        """Return the column and row of each patch, as [patches, 2]."""
        return torch.cartesian_prod(torch.arange(self.grid), torch.arange(self.grid)).flip(1)


def vision_setting(config: Any, *names: str) -> Any:
    """Return the first of these settings that the config, or one of its vision towers, has."""
    holders = [config]
    for holder in holders:  # The list grows as towers are found.
        towers = (getattr(holder, name, None) for name in _TOWERS)
        holders += [tower for tower in towers if hasattr(tower, "to_dict")]
    for name in names:
        for holder in reversed(holders):
            value = getattr(holder, name, None)
            if value:
                return value[0] if isinstance(value, list | tuple) else value
    return None


def sides_to_try(config: Any) -> list[int]:
    """Return the image sizes to try, in pixels. Small ones come first, since a tower's cost grows fast."""
    patch = Canvas(config, 0).patch
    own = vision_setting(config, "image_size", "img_size", "resolution")
    sides = {patch * count for count in (4, 6, 8, 12)}
    if isinstance(own, int):
        sides.add(own)
    return sorted(sides)


ImageFormat = Callable[[Canvas, int], Batch]


def _whole(canvas: Canvas, number: int) -> Batch:
    return {"pixel_values": canvas.image(number)[None]}


def _by_row(canvas: Canvas, number: int) -> Batch:
    return {"pixel_values": canvas.image(number)[None, None]}


def _by_row_under_a_mask(canvas: Canvas, number: int) -> Batch:
    return _by_row(canvas, number) | {"pixel_attention_mask": torch.ones(1, 1, dtype=torch.bool)}


def _with_sizes(canvas: Canvas, number: int) -> Batch:
    return _whole(canvas, number) | {"image_sizes": torch.tensor([[canvas.side] * 2])}


def _with_overview(canvas: Canvas, number: int) -> Batch:
    return _with_sizes(canvas, number) | {"pixel_values": canvas.image(number).repeat(1, 2, 1, 1, 1)}


def _grid(canvas: Canvas) -> Batch:
    merge = vision_setting(canvas.config, "spatial_merge_size") or 2
    grid = torch.tensor([[1, canvas.grid, canvas.grid]])
    return {"image_grid_thw": grid, "image_grid_hw": grid[:, 1:], "image_merge_sizes": torch.tensor([merge])}


def _flat_patches(canvas: Canvas, number: int) -> Batch:
    return _grid(canvas) | {"pixel_values": canvas.patches(number).flatten(1)}


def _flat_frames(canvas: Canvas, number: int) -> Batch:
    frames = vision_setting(canvas.config, "temporal_patch_size", "patch_temporal") or 2
    return _grid(canvas) | {"pixel_values": canvas.patches(number)[:, :, None].repeat(1, 1, frames, 1, 1).flatten(1)}


def _square_patches(canvas: Canvas, number: int) -> Batch:
    return _grid(canvas) | {"pixel_values": canvas.patches(number)}


def _channels_last(canvas: Canvas, number: int) -> Batch:
    """Patches that are merged already, with a grid to match."""
    side = canvas.patch * (vision_setting(canvas.config, "spatial_merge_size") or 1)
    grid = torch.tensor([[1, canvas.side // side, canvas.side // side]])
    return {"pixel_values": patches(canvas.image(number), side).movedim(1, -1), "image_grid_thw": grid}


def _pooled(canvas: Canvas, number: int) -> Batch:
    """Return one crop, with the patches that each token is pooled from."""
    half = canvas.grid // 2
    numbers = torch.arange(canvas.grid**2).view(1, canvas.grid, canvas.grid)
    return {
        "pixel_values": canvas.patches(number).flatten(1)[None],
        "image_token_pooling": patches(numbers, 2).flatten(1),
        "image_grids": torch.tensor([[half, half, 0, 0]]),
        "image_num_crops": torch.tensor([1]),
        "image_position_ids": torch.nn.functional.pad(canvas.patch_positions(), (1, 0))[None],
    }


def _patches_by_image(canvas: Canvas, number: int) -> Batch:
    return {
        "pixel_values": canvas.patches(number).flatten(1)[None],
        "spatial_shapes": torch.tensor([[canvas.grid] * 2]),
        "pixel_attention_mask": torch.ones(1, canvas.grid**2, dtype=torch.long),
        "image_position_ids": canvas.patch_positions()[None],
    }


def _strip(canvas: Canvas, number: int) -> Batch:
    strip = canvas.patches(number).permute(1, 2, 0, 3).flatten(2)
    return {"pixel_values": strip[None], "target_sizes": torch.tensor([[canvas.grid] * 2], dtype=torch.int32)}


def _twice(canvas: Canvas, number: int) -> Batch:
    side = canvas.config.high_res_vision_config.image_size
    return _whole(canvas, number) | {"high_res_pixel_values": canvas.image(number, side)[None]}


def _with_no_crops(canvas: Canvas, number: int) -> Batch:
    return _whole(canvas, number) | {"num_local_patches": torch.tensor([0]), "patches_grid": torch.tensor([[1, 1]])}


def _with_a_question(canvas: Canvas, number: int) -> Batch:
    return {"qformer_input_ids": torch.tensor([[20, 21]])} | _whole(canvas, number)


def _frames_with_a_question(canvas: Canvas, number: int) -> Batch:
    return _with_a_question(canvas, number) | {"pixel_values": canvas.image(number).repeat(1, 4, 1, 1, 1)}


def _in_tiles(canvas: Canvas, number: int) -> Batch:
    tiles = canvas.config.vision_config.max_num_tiles
    return {
        "pixel_values": canvas.image(number).repeat(1, 1, tiles, 1, 1, 1),
        "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.ones(1, 1, tiles, dtype=torch.long),
    }


def _numbered_patches(canvas: Canvas, number: int) -> Batch:
    return {"flattened_patches": torch.cat([canvas.patch_positions() + 1, canvas.patches(number).flatten(1)], 1)[None]}


#: Each format, under the argument by which a forward shows that it may want it. The more particular come first.
_FORMATS: list[tuple[str, ImageFormat]] = [
    ("image_grid_thw", _flat_frames),
    ("image_grid_thw", _flat_patches),
    ("image_grid_thw", _square_patches),
    ("image_grid_thw", _channels_last),
    ("image_grid_hw", _flat_patches),
    ("image_token_pooling", _pooled),
    ("spatial_shapes", _patches_by_image),
    ("image_position_ids", _patches_by_image),
    ("target_sizes", _strip),
    ("high_res_pixel_values", _twice),
    ("num_local_patches", _with_no_crops),
    ("qformer_input_ids", _with_a_question),
    ("qformer_input_ids", _frames_with_a_question),
    ("aspect_ratio_ids", _in_tiles),
    ("flattened_patches", _numbered_patches),
    ("image_patches", _patches_by_image),
    ("pixel_values", _whole),
    ("pixel_values", _by_row),
    ("pixel_attention_mask", _by_row_under_a_mask),
    ("image_sizes", _with_sizes),
    ("image_sizes", _with_overview),
]


def formats_for(takes: Collection[str]) -> Iterator[ImageFormat]:
    """Yield the formats that fit a forward with these arguments, each cut down to them."""

    def within(image_format: ImageFormat) -> ImageFormat:
        return lambda canvas, number: {
            key: value for key, value in image_format(canvas, number).items() if key in takes
        }

    return (within(image_format) for argument, image_format in _FORMATS if argument in takes)


def draw_image(number: int, height: int, width: int, channels: int = 3) -> Tensor:
    """Draw a disc, stripes, a chessboard or a ring on a coloured slope, as [channels, height, width] from -1 to 1."""
    y, x = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
    distance = (x**2 + y**2).sqrt()
    shapes = [
        distance < 0.6,
        (6 * x + 3 * y).sin() > 0,
        (6 * x).sin() * (6 * y).sin() > 0,
        (distance - 0.6).abs() < 0.2,
    ]
    generator = torch.Generator().manual_seed(number)
    ink, paper, slope = torch.rand(3, channels, 1, 1, generator=generator) * 2 - 1
    return torch.where(shapes[number % len(shapes)], ink, 0.6 * paper + 0.2 * slope * x + 0.2 * y)


def patches(image: Tensor, size: int) -> Tensor:
    """Cut an image into [patches, channels, size, size], row by row."""
    return image.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4).flatten(0, 1)
