"""A 3×3 convolution with a quarter of the multiplications (Toom, Cook, Winograd).

Convolving is multiplying polynomials. A run of 4 cells and a row of 3 weights have a product with
6 coefficients, so its values at 6 points fix it: 6 multiplications in place of 12. Done along both
axes it is 36 in place of 144. The result differs from `conv2d`'s only by rounding.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from math import ceil
from threading import Lock
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from helpers.convnet.fast.cores import on_each_core, shares
from helpers.core.device import suits_onednn

POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity. These keep the rounding error small
DEEP = 256  # channels. With fewer, the transforms cost much of what they save
TILES = 512  # at a time: enough to be worth fetching the filters for, and few enough for the cache
MOST_KEPT = 200_000_000  # numbers, in transformed filters: VGG-16's at two lengths of run

Matrices = tuple[Tensor, Tensor]  # along one axis: from cells to values, and from values to outputs
Filters = list[Any]  # for each point down and each point across: C×K, or packed for oneDNN
_kept: dict[tuple[int, bytes], Filters] = {}
_keeping = Lock()


def _values_at_points(coefficients: int, points: int) -> Tensor:
    """points×coefficients: from a polynomial to its values."""
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)[:, None]
    return torch.cat([finite ** torch.arange(coefficients), torch.eye(coefficients)[-1:]])


@cache
@torch.inference_mode(False)
def there_and_back(side: int, run: int, padding: int) -> Matrices:
    """From `side` cells to each run's values, and from those values to the outputs."""
    runs, points = ceil(side / run), run + 2
    there, back = torch.zeros(points, runs, runs * run), torch.zeros(runs * run + 2, points, runs)
    for n in range(runs):
        there[:, n, n * run : (n + 1) * run] = _values_at_points(run, points)
        back[n * run : n * run + points, :, n] = _values_at_points(points, points).inverse()
    return there[..., :side].flatten(0, 1), back[2 - padding : side + padding].flatten(1)


def filter_matrix(run: int) -> Tensor:
    """points²×9: from a filter to its values at `run` + 2 points each way."""
    at = _values_at_points(3, run + 2).float().flip(1)  # PyTorch's filters run backwards
    return torch.kron(at, at)


def transformed(weight: Tensor, run: int) -> Filters:
    """K×C×3×3 -> their values."""
    pairs = filter_matrix(run) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    return list(pairs.view(run + 2, run + 2, len(weight), -1).mT)


def _multiply(values: Tensor, filters: Any) -> Tensor:
    """One product at each point: points×P×C -> points×P×K."""
    if isinstance(filters, Tensor):
        return torch.bmm(values, filters)
    linear, pairs = torch.ops.mkldnn._linear_pointwise, zip(values, filters, strict=True)
    return torch.stack([linear(rows, matrix, None, "none", [], "") for rows, matrix in pairs])


def _each(matrix: Tensor, batch: Tensor, out: Tensor | None = None) -> Tensor:
    """`matrix @ batch`, which would first copy the batch."""
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch, out=out)


def _overlapping(cells: Tensor, points: int) -> Tensor:
    """Each run with the cell on either side of it: N×length×D -> (N·runs)×points×D."""
    return cells.unfold(1, points, points - 2).mT.flatten(0, 1)


def to_values(x: Tensor, down: Tensor, across: Tensor, points: int) -> Iterator[Tensor]:
    """N×h×w×C -> points×P×C, for one point down at a time, so that it stays in the cache."""
    _, height, width, channels = x.shape
    cells = x.permute(2, 1, 0, 3).reshape(width, height, -1)
    rows = _each(down, cells).view(width, points, -1).unbind(1)
    return ((across @ row).view(points, -1, channels) for row in rows)


def from_values(rows: Iterable[Tensor], down: Tensor, across: Tensor, count: int) -> Tensor:
    """The way back: points×P×K for each point down -> N×h′×w′×K."""
    values = torch.stack([across @ row.view(across.shape[1], -1) for row in rows], 1)
    cells = _each(down, values.view(len(across), down.shape[1], -1))
    return cells.unflatten(2, (count, -1)).permute(2, 1, 0, 3)


def small_maps(x: Tensor, filters: Filters, padding: int) -> Tensor:
    """Each map at once, which suits sides up to 30 or so: N×h×w×C -> N×h′×w′×K, with no bias."""
    down, across = (there_and_back(side, len(filters) - 2, padding) for side in x.shape[1:3])
    values = to_values(x, down[0], across[0], len(filters))
    return from_values(map(_multiply, values, filters), down[1], across[1], len(x))


def large_maps(x: Tensor, filters: Filters, bias: Tensor) -> Tensor:
    """Tile by tile, with a padding of 1: N×H×W×C -> N×H×W×K."""
    (count, height, width, channels), points = x.shape, len(filters)
    rows, columns = ceil(height / (run := points - 2)), ceil(width / run)
    # Tiles that overlap in the input, and not in the output, take the same matrices transposed.
    transposed = there_and_back(run, run, 2)
    there, back = transposed[1].T.flip(1), transposed[0].T.flip(0)
    out = x.new_empty(count, rows * run, columns * run, len(bias))

    def fill(band: tuple[slice, slice]) -> None:
        these, top, end = band[0], run * band[1].start, run * band[1].stop
        rim = 0, 0, 1, columns * run + 1 - width, int(top == 0), max(end + 1 - height, 0)
        cells = F.pad(x[these, max(top - 1, 0) : end + 1], rim)
        strips = _each(there, _overlapping(cells.flatten(2), points))  # strips×points×(W·C)
        sums = x.new_empty(points, len(strips) * columns, run, len(bias))
        for n, matrices in enumerate(filters):
            values = _each(there, _overlapping(strips[:, n].unflatten(1, (-1, channels)), points))
            _each(back, _multiply(values.transpose(0, 1), matrices).transpose(0, 1), sums[n])
        places = out[these, top:end].view(len(strips), run, -1)
        _each(back, sums.view(points, len(strips), -1).transpose(0, 1), places)
        out[these, top:end] += bias

    tall = max(1, TILES // columns)
    on_each_core(fill, list(product(shares(count, tall // rows), shares(rows, tall))), x)
    return out[:, :height, :width]


def phases(maps: Tensor) -> Tensor:
    """N×C×H×W -> N×4C×⌈H/2⌉×⌈W/2⌉. Done to its input and its filters, this makes a 5×5
    convolution of stride 2 a 3×3 one of stride 1."""
    even = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 0, maps.shape[3] % 2, 0, maps.shape[2] % 2))
    cells = even.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)
    return cells.permute(0, 3, 1, 2)


def best_run(x: Tensor, runs: tuple[int, ...] = (3, 4, 5, 6)) -> int:
    """The one with the fewest products on N×H×W×C. Fetching the filters costs as 30 tiles do."""
    count, height, width, _ = x.shape
    tiles = {n: count * ceil(height / n) * ceil(width / n) for n in runs}
    return min(runs, key=lambda n: (n + 2) ** 2 * (tiles[n] + 30))


def is_narrow() -> bool:
    """Whether the CPU stops at AVX2. Arithmetic is dearer there, and MKL beats oneDNN."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def pays(conv: nn.Conv2d, x: Tensor, stride: Literal[1, 2] = 1) -> bool:
    """Whether this is the faster way for an input with no gradient, wherever its channels are.
    With a `stride` of 2, the question is about its `phases`."""
    if not (suits_onednn(x) and torch.backends.mkl.is_available()):
        return False
    side, channels = 2 * stride + 1, stride**2 * conv.in_channels
    shape = *conv.kernel_size, *conv.stride, *conv.dilation, conv.groups
    deep = min(channels, 2 * conv.out_channels) >= (64 if is_narrow() else DEEP)
    return shape == (side, side, stride, stride, 1, 1, 1) and deep and x.numel() >= 150 * channels


def prepared(weight: Tensor, run: int) -> Filters:
    """`transformed`, and kept. They are known by their values, which a lesson may scramble."""
    rows = weight.permute(0, 2, 3, 1).flatten(1)
    key = run, (rows @ torch.arange(rows.shape[1], dtype=rows.dtype).cos()).numpy().tobytes()
    with _keeping:
        if (filters := _kept.pop(key, None)) is None:
            filters = transformed(weight, run)
            if weight.shape[1] >= DEEP and not is_narrow():
                pack = torch.ops.mkldnn._reorder_linear_weight
                filters = [[pack(matrix.T, 128) for matrix in column] for column in filters]
        _kept[key] = filters
        while sum(len(each) ** 2 * each[0][0].numel() for each in _kept.values()) > MOST_KEPT:
            del _kept[next(iter(_kept))]  # the longest unused
    return filters


@wrap_torch_function(lambda x, *_, **__: (x,))  # so that the probes see PyTorch's own one step
def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Literal[1]) -> Tensor:
    x, bias = x.permute(0, 2, 3, 1), x.new_zeros(len(weight)) if bias is None else bias
    return large_maps(x, prepared(weight, best_run(x, (4, 6))), bias).permute(0, 3, 1, 2)


def convolution(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """`conv(x)`, by whichever way is faster."""
    usual = x.dim() == 4 and (conv.padding, conv.padding_mode) == ((1, 1), "zeros")
    if usual and x.shape[1] == conv.in_channels and pays(conv, x):
        return conv2d(x, conv.weight, conv.bias, padding=1)
    return conv(x)
