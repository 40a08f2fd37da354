"""Pictures drawn in code, for a probe batch."""

import torch
from torch import Tensor


def drawing(number: int, height: int, width: int, channels: int = 3) -> Tensor:
    """[channels, height, width] from -1 to 1: a disc, stripes, a chessboard or a ring, on a coloured slope."""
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


def patches(picture: Tensor, size: int) -> Tensor:
    """[patches, channels, size, size], row by row."""
    return picture.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4).flatten(0, 1)
