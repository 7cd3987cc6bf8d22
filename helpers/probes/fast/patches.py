"""Many projections at once, each computed on its receptive field alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.core.device import Precision, device_of, memory_format, mps_contiguous
from helpers.probes.deconvnet import Method, check_positions, run_down, run_up, tracing
from helpers.probes.fields import Box, crop, map_shapes, reaches, receptive_field


def project_fields(
    model: nn.Module,
    xs: Tensor,
    layer: str,
    channels: Tensor,
    positions: Tensor,
    method: Method = "deconvnet",
    precision: Precision = "float32",
) -> Tensor:
    """Many projections, each cut to its receptive field: N×3×H×W -> N×3×field×field.

    Takes a channel (N) and a position (N×2) for each input. The values are `project`'s, but
    only the field is ever computed. Where a field overhangs the image it holds zeros.
    """
    field = receptive_field(model, layer)
    positions = positions.long().cpu()
    with tracing(model, layer, method, precision) as layers:
        shapes = [xs.shape[1:], *map_shapes(layers, xs.shape[1:])]
        check_positions(positions, tuple(shapes[-1][1:]), layer)
        if ((channels < 0) | (channels >= shapes[-1][0])).any():
            raise ValueError(f"{layer} has channels 0 to {shapes[-1][0] - 1}.")
        # Where each field begins in every layer's input, from the top down.
        corners = [positions]
        for reach in reversed(reaches(layers)):
            corners.insert(0, corners[0] * torch.tensor(reach.stride) - torch.tensor(reach.padding))
        pieces = [
            crop(x, Box(top, left, *field.size))
            for x, (top, left) in zip(xs, corners[0].tolist(), strict=True)
        ]
        device = device_of(model)
        patches = torch.stack(pieces).detach().to(device, memory_format=memory_format(device))

        results = []
        batch = max(1, 150_000 // (field.size[0] * field.size[1]))  # keeps the maps in the cache
        for rows in torch.arange(len(xs)).split(batch):
            x = maps = patches[rows].requires_grad_()
            for (_, module), shape, corner in zip(layers, shapes, corners, strict=False):
                maps = _up_within(module, maps, corner[rows], shape, method)
            results.append(
                run_down(maps[torch.arange(len(rows)), channels[rows].long()], x, method)
            )
        return torch.cat(results)


def _up_within(
    layer: nn.Module, x: Tensor, corners: Tensor, shape: tuple[int, ...], method: Method
) -> Any:
    """`run_up` on windows of a C×H×W map. The windows hold their own padding."""
    if not isinstance(layer, nn.Conv2d | nn.MaxPool2d):
        return run_up(layer, x, method)
    rows = corners[:, :1] + torch.arange(x.shape[2])
    columns = corners[:, 1:] + torch.arange(x.shape[3])
    inside = ((rows >= 0) & (rows < shape[1]))[:, :, None]
    inside = inside & ((columns >= 0) & (columns < shape[2]))[:, None, :]
    if not inside.all():
        padding = 0 if isinstance(layer, nn.Conv2d) else -torch.inf  # padding never wins a pool
        x = x.permute(0, 2, 3, 1).where(inside[..., None].to(x.device), padding).permute(0, 3, 1, 2)
    x = mps_contiguous(x)
    if isinstance(layer, nn.Conv2d):
        return F.conv2d(x, layer.weight, layer.bias, layer.stride, 0, layer.dilation, layer.groups)
    return F.max_pool2d(x, layer.kernel_size, layer.stride, 0, layer.dilation)
