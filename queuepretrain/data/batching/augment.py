"""Random crops and flips for a whole batch at once, on the batch's device."""

import torch
from torch import Tensor
from torch.nn import functional

DRAWS = 5  # random numbers that make one view


def random_views(count: int, min_crop: float, flip: bool, device: torch.device) -> Tensor:
    """[count, 2, 3]: affine maps from the output square to the input square, both spanning -1 to 1."""
    return views_of(torch.rand(DRAWS, count, device=device), min_crop, flip)


def views_of(draws: Tensor, min_crop: float, flip: bool) -> Tensor:
    """As `random_views`, from numbers [DRAWS, count] between 0 and 1."""
    area, aspect, across, down, mirror = draws
    area = min_crop + (1 - min_crop) * area
    width = area ** (0.25 + 0.5 * aspect)  # the two sides share the lost area unevenly
    height = area / width
    sign = torch.where(mirror < 0.5, -1.0, 1.0) if flip else 1.0
    zero = torch.zeros_like(area)
    rows = (width * sign, zero, (2 * across - 1) * (1 - width), zero, height, (2 * down - 1) * (1 - height))
    return torch.stack(rows, dim=1).view(-1, 2, 3)


def apply_views(images: Tensor, views: Tensor, mode: str = "bilinear") -> Tensor:
    """`images` [B, C, H, W] as floats of the same shape."""
    with torch.autocast(images.device.type, enabled=False):
        grid = functional.affine_grid(views, list(images.shape), align_corners=False)
        edges = "reflection" if images.is_mps else "border"  # MPS may lack the second; within the image they are one
        return functional.grid_sample(images.float(), grid, mode, edges, align_corners=False)


def move_boxes(boxes: Tensor, view: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Where `boxes` [n, 4] land in one view of an image of (height, width), and the share of each that it shows."""
    half = torch.stack([boxes.new_full((), side / 2) for side in size[::-1]])  # a copy from the host would wait
    corners = ((boxes.view(-1, 2, 2) / half - 1 - view[:, 2]) / view.diagonal()).sort(1).values
    inside = corners.clamp(-1, 1)
    return ((inside + 1) * half).flatten(1), inside.diff(dim=1).prod(2)[:, 0] / corners.diff(dim=1).prod(2)[:, 0]
