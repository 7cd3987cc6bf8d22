"""Several processes that train one model, as `torchrun` starts them. Alone, all this is idle."""

import gc
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from helpers.core.device import device_of, pick_device

T = TypeVar("T")
R = TypeVar("R")


def rank_and_count() -> tuple[int, int]:
    joined = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)


def leads() -> bool:
    """Whether this is the one process that writes and prints."""
    return rank_and_count()[0] == 0


@contextmanager
def joined(device: str | None = None) -> Iterator[str]:
    """Join the others if `torchrun` started us, and yield this process's device."""
    chosen = pick_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield str(chosen)
        return
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    # The others wait while the leader decodes ImageNet or scores the model.
    dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=timedelta(days=1))
    try:
        yield str(chosen)
        dist.barrier()
    finally:
        # A worker thread that still holds a tensor when Python exits aborts the process. The
        # barrier lets it finish, and collecting the wrapped models lets the group end its threads.
        gc.collect()
        dist.destroy_process_group()


def by_leader(work: Callable[[], T]) -> T:
    """Let the leader do something, and give everyone its result or its error."""
    if rank_and_count()[1] == 1:
        return work()
    outcome: list[Any] = [None]
    if leads():
        try:
            outcome = [work()]
        except Exception as error:  # or the others would wait for ever
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]  # type: ignore[no-any-return]


def sharing_gradients(model: nn.Module, batch_size: int) -> nn.Module:
    """The model, wrapped so that `backward` averages the gradients of all processes."""
    if (count := rank_and_count()[1]) == 1:
        return model
    if batch_size < count:
        raise ValueError(
            f"{count} processes share each batch, so --batch-size must be {count} or more."
        )
    device = device_of(model)
    return nn.parallel.DistributedDataParallel(
        model, [device] if device.type == "cuda" else None, gradient_as_bucket_view=True
    )


def my_share(batch: Any) -> tuple[Any, float]:
    """This process's part of a batch, and the factor for its mean loss.

    With that factor the averaged gradient is the whole batch's, however unevenly it divides.
    """
    rank, count = rank_and_count()
    mine = batch[rank::count]
    if not len(mine):  # every process must take every step
        return batch[:1], 0.0
    return mine, len(mine) * count / len(batch)


def averaged(values: Tensor) -> Tensor:
    if (count := rank_and_count()[1]) > 1:
        dist.all_reduce(values)
    return values / count


def ahead(make: Callable[[T], R], items: Iterable[T], device: torch.device) -> Iterator[R]:
    """`map(make, items)`, with threads that keep a few results ready while a GPU works."""
    if device.type == "cpu":  # its cores have no time to spare
        yield from map(make, items)
        return
    workers = min(8, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(make, item))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
