"""Where and how a model runs: the device, the number format, the seed and the mode."""

import ctypes
import os
import platform
import re
import threading
import warnings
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
    """`name`, else $SEETELL_DEVICE, else the first of CUDA, MPS and CPU that works."""
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, found in present.items() if found]
    asked = str(name or os.environ.get("SEETELL_DEVICE") or "")
    if asked and asked.partition(":")[0] not in usable:
        raise ValueError(f"There is no device {asked!r} here. Choose from: {', '.join(usable)}.")
    device = torch.device(asked or usable[0])
    if problem := device_problem(device):
        if asked:
            raise ValueError(f"{problem} Set SEETELL_DEVICE=cpu to do without it.")
        warnings.warn(f"{problem} Using the CPU.", stacklevel=1)  # from one line, so shown once
        return torch.device("cpu")
    return device


@cache
def device_problem(device: torch.device) -> str:
    """Why it cannot compute, or "". A GTX 10xx is "available", but torch has no kernels for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"torch {torch.__version__} cannot run on {device} here ({cause})."
    return ""


def place(model: M, device: str | torch.device | None = None) -> M:
    """The model on that device, or on the best one."""
    keep_freed_memory()
    device = pick_device(device)
    model.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]
    return model


def memory_format(device: torch.device) -> torch.memory_format:
    """Convolutions are fastest channels last, except on MPS: see `mps_contiguous`."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def mps_contiguous(maps: Tensor) -> Tensor:
    """Channels first on Apple's GPU, and untouched elsewhere.

    Some releases of torch misread slices of channels-last maps there, and go backward through
    whole ones wrongly or 30 times slower (pytorch issues 180984, 175190 and 193349).
    """
    return maps.contiguous() if maps.is_mps else maps


def device_of(model: nn.Module) -> torch.device:
    """Where the model's weights are."""
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def send(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`, but Python does not wait for a GPU to finish its queue first."""
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def synchronize(device: torch.device) -> None:
    """Wait for a GPU to finish its queue, as a timer must."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN runs torch's layers on a CPU, and can be told to leave newer instructions unused.
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    capped = re.fullmatch("SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?", cap.upper())
    return device.type == "cpu" and not capped and torch.cpu._is_avx512_bf16_supported()


def suits_onednn(x: Tensor) -> bool:
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return plain and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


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


class _NoTF32:
    """cuDNN rounds float32 convolutions to 10 bits (TF32) unless it is told not to.

    All threads share its flags, so the first block to begin sets them and the last restores them.
    """

    def __init__(self) -> None:
        self.lock, self.blocks = threading.Lock(), 0
        self.cudnn: Any = torch.backends.cudnn

    def __enter__(self) -> None:
        with self.lock:
            if not self.blocks:
                self.before = self.cudnn.conv.fp32_precision, self.cudnn.rnn.fp32_precision
                self.cudnn.conv.fp32_precision = self.cudnn.rnn.fp32_precision = "ieee"
            self.blocks += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.blocks -= 1
            if not self.blocks:
                self.cudnn.conv.fp32_precision, self.cudnn.rnn.fp32_precision = self.before


_no_tf32 = _NoTF32()


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[torch.dtype]:
    """Run the block at this precision, and yield its dtype."""
    dtype = pick_dtype(precision, device)
    keep_freed_memory()
    with _no_tf32, torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        yield dtype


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
        trim_threshold, top_pad, most_mappings, most_arenas = -1, -2, -4, -8  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(most_mappings, 0)
        libc.mallopt(most_arenas, 1)  # what one thread frees, the next can use
        libc.mallopt(top_pad, 1 << 26)  # a whole heap, so that other threads keep theirs too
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
    gpus = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(gpus, device_type=device.type):
        # `torch.manual_seed` reaches every GPU's generator too.
        (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)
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
    """`map(make, items)`, with threads that keep a few results ready while CUDA works."""
    # A CPU's cores have no time to spare, and a second thread on MPS kills the process.
    if device.type != "cuda":
        yield from map(make, items)
        return
    workers = min(8, os.cpu_count() or 1)
    index = torch.cuda.current_device() if device.index is None else device.index
    # A new thread starts on GPU 0, whichever its parent uses.
    with ThreadPoolExecutor(workers, initializer=torch.cuda.set_device, initargs=(index,)) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(make, item))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
