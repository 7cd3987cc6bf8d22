"""Where and how a model runs: the device, the number format, the seed and the mode."""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

Precision = Literal["float32", "bfloat16", "fastest"]
M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")
R = TypeVar("R")


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """`name`, else $SEETELL_DEVICE, else the first of CUDA, MPS and CPU that is present."""
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, found in present.items() if found]
    name = str(name or os.environ.get("SEETELL_DEVICE") or usable[0])
    if name.partition(":")[0] not in usable:
        raise ValueError(f"There is no device {name!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name)


def place(model: M, device: str | torch.device | None = None) -> M:
    """The model on that device, or on the best one. Convolutions are fastest channels last."""
    keep_freed_memory()
    model.to(pick_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def device_of(model: nn.Module) -> torch.device:
    """Where the model's weights are."""
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def send(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`, but Python does not wait for a GPU to finish its queue first."""
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def pick_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """The dtype behind a precision's name. "fastest" is bfloat16 where the hardware has it."""
    if precision == "fastest":
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    if precision not in ("float32", "bfloat16"):
        raise ValueError(f"precision is 'float32', 'bfloat16' or 'fastest', not {precision!r}.")
    return torch.float32 if precision == "float32" else torch.bfloat16


def precision_name(precision: Precision, device: torch.device) -> str:
    """What a precision comes to on this device: "float32" or "bfloat16"."""
    return str(pick_dtype(precision, device)).removeprefix("torch.")


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[torch.dtype]:
    """Run the block at this precision, and yield its dtype."""
    dtype = pick_dtype(precision, device)
    keep_freed_memory()
    # cuDNN rounds float32 convolutions to 10 bits (TF32) unless it is told not to.
    cudnn: Any = torch.backends.cudnn
    conv, rnn = cudnn.conv, cudnn.rnn
    before = conv.fp32_precision, rnn.fp32_precision
    conv.fp32_precision = rnn.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            yield dtype
    finally:
        conv.fp32_precision, rnn.fp32_precision = before


def working_dtype(device: torch.device) -> torch.dtype:
    """The dtype of the `computing_in` block that we are in, if any."""
    reduced = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    return torch.bfloat16 if reduced else torch.float32


@cache
def keep_freed_memory() -> None:
    """Ask glibc to reuse large buffers.

    By default it hands each one back to the kernel, and the next batch pays a page fault for
    every 4 kB of every feature map.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # option numbers from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(most_mappings, 0)
        libc.mallopt(trim_threshold, (1 << 31) - 1)


def describe_hardware(device: torch.device) -> str:
    """For records: "AMD EPYC, 2 threads, torch 2.9.0", say."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    chip = names[0] if names else platform.processor() or platform.machine()
    threads = torch.get_num_threads()
    engine = "MPS" if device.type == "mps" else f"{threads} thread{'s' * (threads > 1)}"
    return f"{chip}, {engine}, torch {torch.__version__}"


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the block's random numbers, and leave the caller's as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for the block, then leave every layer as it was."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def prefetch(make: Callable[[T], R], items: Iterable[T], device: torch.device) -> Iterator[R]:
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
