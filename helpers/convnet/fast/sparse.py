"""A dense layer that skips the zeros in its input. Of what the FCLN's fc6 reads, most are zeros.

Each input that is not zero adds its own column of weights to the output. That is a weighted sum of
rows of the transposed weights, which is what `embedding_bag` computes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.convnet.fast.cores import on_each_core

UNITS, INPUTS = 64, 1792  # of a block of weights: its sums stay in registers, and it in the cache


def pays(x: Tensor) -> bool:
    """Whether R×D inputs are sparse enough. Transposing costs as 40 full rows do, and a product
    with a lone input as 2.5 in a full row."""
    width = x.shape[1]
    return width >= 4 * INPUTS and 40 + 2.5 * int(x.count_nonzero()) / width < 0.8 * len(x)


def _bags(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The columns of what is not zero, where each row begins among them, and their values."""
    rows, columns = x.nonzero(as_tuple=True)
    return (
        columns.int(),
        torch.searchsorted(rows.contiguous(), torch.arange(len(x))).int(),
        x[rows, columns],
    )


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`: R×D and K×D -> R×K."""
    bags = on_each_core(_bags, x.split(INPUTS, 1), x)

    def some_units(units: Tensor) -> Tensor:
        sums = x.new_zeros(len(x), len(units))
        for block, (columns, starts, values) in zip(units.split(INPUTS, 1), bags, strict=True):
            table = block.contiguous().T.contiguous()  # PyTorch transposes a packed block sooner
            sums += F.embedding_bag(columns, table, starts, mode="sum", per_sample_weights=values)
        return sums

    return torch.cat(on_each_core(some_units, weight.split(UNITS), x), 1)
