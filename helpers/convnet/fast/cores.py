"""A core for each piece of work. PyTorch shares out each operation, which suits only large ones."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import ceil
from threading import Barrier
from typing import TypeVar

import torch
from torch import Tensor

from helpers.core.device import suits_onednn

T = TypeVar("T")
R = TypeVar("R")


@cache
def _workers(count: int, process: int) -> ThreadPoolExecutor:
    """Threads that each compute on one core. A forked `process` inherits none, so needs its own."""
    pool, started = ThreadPoolExecutor(count), Barrier(count)

    def start(_: int) -> None:
        torch.get_num_threads()  # or the thread's first operation would set it again
        torch.set_num_threads(1)
        started.wait()

    list(pool.map(start, range(count)))
    torch.set_num_threads(count)  # new threads take the last number that was set
    return pool


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    """What stops PyTorch's own threads, until its next operation starts them again."""
    process = ctypes.CDLL(None) if sys.platform == "linux" else None
    return getattr(process, "omp_pause_resource_all", None)


def shares(count: int, most: int) -> list[slice]:
    """`range(count)` in even parts of at most that size; if it can, as many for each core."""
    parts, cores = ceil(count / max(most, 1)), torch.get_num_threads()
    if parts > cores:
        parts = min(cores * ceil(parts / cores), count)
    return [slice(n * count // parts, (n + 1) * count // parts) for n in range(parts)]


def on_each_core(work: Callable[[T], R], pieces: Sequence[T], like: Tensor) -> list[R]:
    """`map(work, pieces)`. They run side by side if that keeps the cores busy, and if tensors
    `like` this one are plain float32 on the CPU, with no gradient."""
    cores = torch.get_num_threads()
    busy = len(pieces) / (cores * ceil(len(pieces) / cores) or 1)
    if (
        cores == 1
        or busy < 0.8
        or not (suits_onednn(like) and torch.backends.openmp.is_available())
    ):
        return list(map(work, pieces))
    # After an operation those threads spin for milliseconds, on the cores that the workers need.
    if pause := _openmp_pause():
        pause(1)  # OpenMP's number for a soft pause
    # Each thread has modes of its own.
    mode = torch.inference_mode() if torch.is_inference_mode_enabled() else torch.no_grad()
    return list(_workers(cores, os.getpid()).map(mode(work), pieces))
