"""`gen`, `ref` and `cmp` for the multi-scale deformable attention of Deformable DETR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._helpers import Source, grid, reference, sizes, unfused
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "gen_inputs", "ref_impl", "workloads"]


def workloads(dtype: str = "float32", device: str | None = None) -> Iterator[dict[str, Any]]:
    name = "{device}_B{batch_size}_Q{num_queries}_H{num_heads}_E{embed_dim}_L{num_levels}_P{num_points}"
    fixed = {"num_heads": [8], "embed_dim": [256], "num_levels": [4], "num_points": [4]}
    for wl in grid(name, dtype, device, batch_size=(1, 2), num_queries=(100, 300), **fixed):
        yield wl | {"spatial_shapes": [[32 >> level] * 2 for level in range(wl["num_levels"])]}


def gen_inputs(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """The values of all levels, each level's height and width, its start, and each point's (x, y) and weight."""
    import torch

    source = Source(wl, "float32")
    points = sizes(wl, "batch_size", "num_queries", "num_heads", "num_levels", "num_points")
    width, levels = sizes(wl, "embed_dim", "spatial_shapes")
    shapes = torch.tensor(levels, device=source.device)
    areas = shapes.prod(1)
    values = source.normal(points[0], int(areas.sum()), points[2], width // points[2])
    locations, weights = source.uniform(*points, 2), source.uniform(*points)
    return values, shapes, areas.cumsum(0) - areas, locations, weights / weights.sum(-1, keepdim=True)


def _sampled(values: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Bilinear, with locations from 0 to 1 across a level, and zeros outside it."""
    import torch

    batch, _, heads, channels = values.shape
    out = values.new_zeros(batch * heads, channels, locations.shape[1])
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts.tolist(), strict=True)):
        image = values[:, start : start + height * width].permute(0, 2, 3, 1).reshape(-1, channels, height, width)
        places, shares = (x[:, :, :, level].transpose(1, 2).flatten(0, 1) for x in (2 * locations - 1, weights))
        wide = torch.promote_types(image.dtype, torch.float32)
        samples = torch.nn.functional.grid_sample(image.to(wide), places.to(wide), align_corners=False)
        out = out + (samples.to(values.dtype) * shares[:, None]).sum(-1)
    return out.view(batch, heads * channels, -1).mT


# Four corners for each point and channel.
@reference(lambda inputs: {"flops": 8 * inputs[4].numel() * inputs[0].shape[-1]})
def ref_impl(inputs: Sequence[Tensor]) -> Tensor:
    values, _, _, locations, _ = inputs
    return unfused(_sampled, inputs, (*locations.shape[:2], values.shape[2] * values.shape[3]))


cmp_allclose = Comparison("deformable_detr_f64", 1e-5, 1e-5)
