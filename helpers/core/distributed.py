"""Distributed data-parallel (DDP) training under `torchrun`. In one process, all this is idle."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from helpers.core.device import device_of, pick_device

T = TypeVar("T")


def rank_and_world_size() -> tuple[int, int]:
    started = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if started else (0, 1)


def is_rank_zero() -> bool:
    """Whether this is the one process that writes and prints."""
    return rank_and_world_size()[0] == 0


@contextmanager
def process_group(device: str | None = None) -> Iterator[str]:
    """Join the process group if `torchrun` started us, and yield this process's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield str(pick_device(device))
        return
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if device != "cpu" and local_rank < torch.cuda.device_count():
        torch.cuda.set_device(local_rank)  # first, or every process would try out GPU 0
    if (chosen := pick_device(device)).type == "cuda":
        chosen = pick_device(f"cuda:{local_rank}")
    # The others wait while rank 0 decodes ImageNet or scores the model.
    dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=timedelta(days=1))
    try:
        yield str(chosen)
        dist.barrier()
    finally:
        # A worker thread that still holds a tensor when Python exits aborts the process. The
        # barrier lets it finish, and collecting the wrapped models lets the group end its threads.
        gc.collect()
        dist.destroy_process_group()


def on_rank_zero(work: Callable[[], T]) -> T:
    """Let rank 0 do something, and give everyone its result or its error."""
    if rank_and_world_size()[1] == 1:
        return work()
    outcome: list[Any] = [None]
    if is_rank_zero():
        try:
            outcome = [work()]
        except Exception as error:  # or the others would wait for ever
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]  # type: ignore[no-any-return]


def wrap_ddp(model: nn.Module, batch_size: int) -> nn.Module:
    """The model, wrapped so that `backward` averages the gradients of all processes."""
    if (world_size := rank_and_world_size()[1]) == 1:
        return model
    if batch_size < world_size:
        raise ValueError(
            f"{world_size} processes share each batch, so --batch-size must be that or more."
        )
    device = device_of(model)
    return nn.parallel.DistributedDataParallel(
        model,
        [device] if device.type == "cuda" else None,
        gradient_as_bucket_view=True,
    )


def unwrap(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def shard(batch: Any) -> tuple[Any, float]:
    """This process's part of a batch, and the factor for its mean loss.

    With that factor the averaged gradient is the whole batch's, however unevenly it divides.
    """
    rank, world_size = rank_and_world_size()
    mine = batch[rank::world_size]
    if not len(mine):  # every process must take every step
        return batch[:1], 0.0
    return mine, len(mine) * world_size / len(batch)


def all_reduce_mean(values: Tensor) -> Tensor:
    if (world_size := rank_and_world_size()[1]) > 1:
        dist.all_reduce(values)
    return values / world_size
