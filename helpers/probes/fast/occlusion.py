"""Occlusion that redoes only the windows that each square reaches.

The clean pass is written on a tape. Its first steps, as far as they are local, are redone on
windows; then the net's own `forward` resumes from there, on whole maps.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from helpers.convnet.fast.cores import on_each_core
from helpers.convnet.hooks import OUTPUT, as_rows, main_tensor
from helpers.convnet.layers import is_chain, stream
from helpers.convnet.tape import Tape, resume
from helpers.core.device import Precision, computing_in, evaluating, memory_format, working_dtype
from helpers.core.pausing import Steps, each_within
from helpers.core.progress import progress
from helpers.probes.fast.graph import Graph, graph_of
from helpers.probes.fast.windows import Windows, advance, cut, join, reached
from helpers.probes.fields import Reach, reach_of

NUMBERS_AT_ONCE = 16_000_000  # bounds the maps that are held for the steps above the windows

Run = Callable[[Tensor], tuple[Tensor, Tensor]]  # a batch -> its scores, and the followed maps


def occlude_by_windows(
    model: nn.Module,
    x: Tensor,
    cover: Tensor,
    grid: Tensor,
    size: int,
    stride: int,
    layer: str | None,
    head: Callable[[Tensor], Tensor] | None,
    precision: Precision,
    plain: Callable[..., Tensor],
    at_once: int,
) -> Steps[tuple[Tensor, Tensor, Tensor | None, Tensor | None, bool]]:
    """Scores (rows×columns×K) and clean scores (K); the same for `layer`'s summed maps; and
    whether the scores are probabilities already.

    `grid` (rows×columns) numbers the squares. `plain` is for nets that defeat the tape.
    """
    names = [layer or OUTPUT] if head is not None else [OUTPUT, layer or OUTPUT]

    def run(xs: Tensor) -> tuple[Tensor, Tensor]:
        found = dict(stream(model, xs, names))
        maps = found[names[-1]]
        return as_rows(found[OUTPUT] if head is None else main_tensor(head(maps)), len(xs)), maps

    def row(xs: Tensor) -> Tensor:
        return _rows(*run(xs), follow=layer is not None)

    known = is_chain(model)
    x = x.contiguous(memory_format=memory_format(x.device)) if known else x

    @contextmanager
    def computing() -> Iterator[None]:
        calm = evaluating(head) if isinstance(head, nn.Module) else nullcontext()
        with calm, torch.no_grad(), evaluating(model), computing_in(precision, x.device):
            yield

    def agrees(rows: Tensor) -> bool:
        """A net may mix the photos of a batch, or compute out of the tape's sight. Try a square."""
        (i, j), covered = (count // 2 for count in grid.shape), x.clone()
        square = ..., slice(i * stride, i * stride + size), slice(j * stride, j * stride + size)
        covered[square] = cover[square]
        tolerance = 1e-4 if working_dtype(x.device) == torch.float32 else 0.1
        parts = (r.tensor_split([scores.numel()]) for r in (rows[i, j], row(covered)[0]))
        near = all((a - b).norm() <= tolerance * b.norm() for a, b in zip(*parts, strict=True))
        return near and bool(rows.isfinite().all())

    with computing():
        with Tape(x, keep=True) as tape:
            scores, maps = run(x)
        clean, rows = _rows(scores, maps, follow=layer is not None)[0], None
    yield 0
    if not tape.peeked:
        followed = None if layer is None else maps
        steps = _by_windows(run, tape, scores, followed, cover, grid, size, stride, at_once)
        with nullcontext() if known else suppress(RuntimeError):
            rows = yield from each_within(computing, steps)
    with computing():
        if rows is None or not (known or agrees(rows)):
            rows = plain(row, x, size, stride, cover)

    count, shape = scores.numel(), scores.shape[1:]
    sums, clean_sums = (None, None) if layer is None else (rows[..., count:], clean[count:])
    logits = rows[..., :count].unflatten(2, shape)
    return logits, clean[:count].view(shape), sums, clean_sums, tape.is_squashed(scores)


def _rows(scores: Tensor, maps: Tensor, follow: bool) -> Tensor:
    """For each input, its scores and then each map's sum: N×(K + C), on the CPU."""
    parts = [scores.float().flatten(1)]
    if follow:
        maps = as_rows(maps, len(scores)).float()
        parts.append(maps.sum(tuple(range(2, maps.dim()))) if maps.dim() > 2 else maps)
    return torch.cat(parts, 1).cpu()


def _by_windows(
    run: Run,
    tape: Tape,
    scores: Tensor,
    maps: Tensor | None,
    cover: Tensor,
    grid: Tensor,
    size: int,
    stride: int,
    at_once: int,
) -> Steps[Tensor]:
    """`_rows` for every square: rows×columns×(K + C). `scores` and `maps` are the tape's."""
    local, above, cells = tape.steps[: tape.local], tape.steps[tape.local :], tape.cells
    read = {n for step in above for n in step.inputs} | {tape.step_of(scores)}
    handed = [n for n in range(tape.local) if n in read] or [0]  # to the steps above
    followed = None if maps is None else tape.step_of(maps)
    followed = followed if followed in range(tape.local) else None  # else it is summed above
    graph = graph_of(local, [*handed, *([] if followed is None else [followed])])

    # Dense layers want large batches. Convolutions above can make maps of any size.
    largest = max(math.prod(step.shape) for step in (*above, *(local[n] for n in handed)))
    dense = not any(step.name == "conv2d" for step in above)
    at_once = max(1, min(NUMBERS_AT_ONCE // largest, at_once, 1024 if dense else 16))
    alike, numbers = _sorted_by_window(grid, graph, cells, size, stride)
    cover = cover[0].permute(1, 2, 0).contiguous()

    def carry(block: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The whole maps that are handed on; and the followed ones' sums, if they are local."""
        corners = torch.stack([block // grid.shape[1], block % grid.shape[1]], 1) * stride
        squares = Windows(cut(cover, corners, (size, size)), corners, corners, corners + size - 1)
        found = _occlude(graph, cells, squares, {*handed, followed})
        sums = [] if followed is None else [_sums(found[followed], cells[followed])]
        return [found[n].over(cells[n]) for n in handed], sums

    parts, order = [], list[Tensor]()
    with progress(grid.numel(), "occluding", "squares") as bar:
        for blocks in _batches(alike, numbers, at_once, cover.is_cpu):
            wholes, each = zip(*on_each_core(carry, blocks, cover), strict=True)
            sums = [some for block in each for some in block]
            batches = zip(handed, zip(*wholes, strict=True), strict=True)
            given = {n: tape.laid_out(n, torch.cat(some)) for n, some in batches}
            resumed: tuple[Tensor, Tensor] = resume(run, local, given)
            rows = _rows(*resumed, follow=maps is not None and not sums)
            parts.append(torch.cat([rows, torch.cat(sums)], 1) if sums else rows)
            order += blocks
            bar.update(len(rows))
            yield sum(map(len, order)) / grid.numel()
    return torch.cat(parts)[torch.cat(order).argsort()].unflatten(0, grid.shape)


def _sums(windows: Windows, clean: Tensor) -> Tensor:
    """Each changed map's sum: P×C."""
    change = windows.values.float() - cut(clean, windows.corners, windows.values.shape[1:3])
    return (clean.float().sum((0, 1)) + change.sum((1, 2))).float().cpu()


def _sorted_by_window(
    grid: Tensor, graph: Graph, cells: list[Tensor], size: int, stride: int
) -> tuple[Tensor, int]:
    """The grid, with rows and columns reordered so that neighbours have windows of like size; and
    how many numbers the largest window holds.

    A batch pays for its largest window, and those near any border are much smaller.
    """
    first = (stride * torch.arange(max(grid.shape)))[:, None].expand(-1, 2)
    spans, cost, numbers = {0: (first, first + size - 1)}, torch.zeros(first.shape), 3 * size**2
    for n, step in graph.items():
        firsts, lasts = (torch.stack([spans[m][end] for m in step.inputs]) for end in (0, 1))
        sides = torch.tensor(cells[n].shape[:2])
        spans[n] = first, last = reached(_reach(step.layer), firsts.amin(0), lasts.amax(0), sides)
        cost += (last - first + 1) / sides
        numbers = max(numbers, int((last - first + 1).amax(0).prod()) * cells[n].shape[2])
    rows, columns = (cost[:count, a].argsort(stable=True) for a, count in enumerate(grid.shape))
    return grid[rows][:, columns], numbers


def _batches(grid: Tensor, numbers: int, at_once: int, on_cpu: bool) -> Iterator[list[Tensor]]:
    """Blocks of the grid, in lists of at most `at_once` squares."""
    room, most = 200_000_000, at_once  # a GPU's appetite
    if on_cpu:  # each core takes a block, and they share a cache
        cores = torch.get_num_threads()
        room, most = 12_000_000 // cores, min(at_once // cores, 169)
    side = max(1, math.isqrt(min(most, room // numbers)))
    blocks: list[Tensor] = []
    for band in grid.tensor_split(math.ceil(grid.shape[0] / side)):
        for block in band.tensor_split(math.ceil(grid.shape[1] / side), dim=1):
            if sum(map(len, blocks)) + block.numel() > at_once:
                yield blocks
                blocks = []
            blocks.append(block.flatten())
    yield blocks


def _reach(layer: Any) -> Reach:
    return reach_of(layer) or Reach()


def _occlude(
    graph: Graph,
    cells: list[Tensor],
    squares: Windows,
    wanted: set[Any],
) -> dict[int, Windows]:
    """Carry the squares up through the graph. Returns the wanted steps' windows."""
    found = {0: squares}
    readers = Counter([*wanted, *(n for step in graph.values() for n in step.inputs)])
    for n, step in graph.items():
        assert step.layer is not None
        inputs, before = [found[m] for m in step.inputs], [cells[m] for m in step.inputs]
        readers.subtract(step.inputs)
        if (reach := _reach(step.layer)) != Reach() or before[0].shape[:2] != cells[n].shape[:2]:
            found[n] = advance(step.layer, reach, inputs[0], before[0], cells[n])
        elif isinstance(step.layer, nn.ReLU) and not readers[step.inputs[0]]:
            found[n] = join(torch.relu_, inputs, before)
        else:
            found[n] = join(step.layer, inputs, before)
        found = {m: windows for m, windows in found.items() if readers[m]}
    return found
