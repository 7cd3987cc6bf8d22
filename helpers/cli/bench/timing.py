"""How a job is timed, and what all the jobs share."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from helpers.convnet.classifier import Classifier
from helpers.convnet.layers import run_layer
from helpers.convnet.loading import load_model
from helpers.convnet.pretrained import local_weights, vgg16
from helpers.convnet.zfnet import PAPER, ZFNet, initialise
from helpers.core.device import Precision, computing_in, memory_format, pick_device, place
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.folders import PhotoSet

Row = dict[str, float]  # one line of figures, each named with its unit


@dataclass(frozen=True)
class Side:
    """Who runs a job, and on how much."""

    peer: bool
    precision: Precision = "float32"  # ours only; each peer has its own
    times: int = 1  # the usual size, or ten times that


@dataclass
class Timing:
    seconds: float  # for one item
    answer: Any = None  # of length 1, so that one tolerance suits all jobs
    setting: str = ""
    flops: float = 0  # in matrix products and convolutions, for one item
    megabytes: int = 0  # the process's peak


def timed(work: Callable[[], Any], repeats: int = 2) -> tuple[float, Any]:
    """The best time of a few, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        if pick_device().type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return min(times), result


def ours(side: Side, work: Callable[[], Any], items: int, repeats: int = 2) -> Timing:
    """Time our side. At the usual size, a first run warms up, and a last counts the arithmetic."""
    seconds, result = timed(work, repeats + 1 if side.times == 1 else 1)
    timing = Timing(seconds / items, result, megabytes=peak_megabytes())  # counting takes more
    if side.times == 1:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the counter sees no other thread's work
        with FlopCounterMode(display=False, custom_mapping=_COUNTS) as counter:
            work()
        torch.set_num_threads(threads)
        timing.flops = counter.get_total_flops() / items
    return timing


def _convolution_flops(x: Any, weight: Any, *settings: Any, out_shape: Any) -> int:
    """Filters on padding cost nothing, so whichever of input and output is smaller counts."""
    stride = settings[1]
    cells = min(out_shape[2] * out_shape[3], x[2] * x[3] // (stride[0] * stride[-1]) or 1)
    return int(2 * x[0] * cells * weight.numel())


def _fused_flops(x: Any, *rest: Any, out_shape: Any) -> int:
    weight, bias, _, stride = rest[1:5] if "add" in rest else rest[:4]  # after the skip
    return _convolution_flops(x, weight, bias, stride, out_shape=out_shape)


_COUNTS = {
    torch.ops.aten.convolution: _convolution_flops,
    torch.ops.aten.mkldnn_linear: lambda x, w, *_, out_shape: 2 * x.numel() * w[0],
}
if torch.backends.mkldnn.is_available():
    _COUNTS[torch.ops.mkldnn._linear_pointwise] = lambda x, w, *_, out_shape: (
        2 * x.numel() * out_shape[-1]
    )
    _COUNTS[torch.ops.mkldnn._convolution_pointwise] = _fused_flops


@torch.no_grad()
def peak_flops(precision: Precision) -> float:
    """A second's worth, in the fastest of a large convolution and two large matrix products.

    They go to different libraries and kernels, and which is best depends on the chip.
    """
    device = pick_device()
    side, count = (2048, 4) if device.type == "cpu" else (8192, 128)
    with computing_in(precision, device) as dtype:
        linear, conv = nn.Linear(side, side), nn.Conv2d(256, 256, 3)
        linear, conv = place(linear).to(dtype), place(conv).to(dtype)
        x = torch.randn_like(linear.weight)
        maps = torch.randn(count, 256, 50, 50).to(x, memory_format=memory_format(device))
        return max(
            2 * side**3 / timed(lambda: x @ x, 4)[0],
            2 * side**3 / timed(lambda: run_layer(linear, x), 4)[0],
            2 * count * 48**2 * conv.weight.numel() / timed(lambda: conv(maps), 8)[0],
        )


def peak_megabytes() -> int:
    if pick_device().type == "cuda":
        return torch.cuda.max_memory_allocated() // 10**6
    if sys.platform == "win32":
        return 0
    import resource

    return megabytes(resource.getrusage(resource.RUSAGE_SELF))


def megabytes(usage: Any) -> int:
    """The peak, from what `resource.getrusage` or `os.wait4` gives."""
    return int(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) // 10**6)


def has_vgg16() -> bool:
    """Without it the jobs take seeded random weights, which cost the same time."""
    return local_weights("vgg16") is not None


def subject(name: str) -> Classifier:
    """VGG-16 or the full ZFNet, alike in every process."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # both sides work in true float32
    if name == "vgg16" and has_vgg16():
        return load_model("vgg16")
    initialise(model := vgg16() if name == "vgg16" else ZFNet(PAPER), "he")
    return place(model).eval()


def resnet(name: str) -> nn.Module:
    """torchvision's, as it comes, with seeded weights: they cost the same time as trained ones."""
    from torchvision.models import get_model

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    return get_model(name).to(pick_device()).eval()


def some_photos(count: int) -> PhotoSet:
    """Bundled photos, repeated if there are too few."""
    photos = bundled_photos().sample(count)
    return photos.subset(n % len(photos) for n in range(count))


def stock(model: nn.Sequential) -> nn.Sequential:
    """The net as anyone would write it: a Sequential of PyTorch's own layers."""
    plain = nn.Sequential()
    for name, layer in model.named_children():
        if isinstance(layer, nn.LocalResponseNorm):
            layer = nn.LocalResponseNorm(layer.size, layer.alpha, layer.beta, layer.k)
        plain.add_module(name, layer)
    return plain.train(model.training).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def layouts(net: nn.Module) -> Iterator[str]:
    """Give the peer both memory layouts, so that its better one is the one that counts."""
    for name in ("contiguous_format", "channels_last"):
        net.to(memory_format=getattr(torch, name))  # type: ignore[call-overload]
        yield name


def worker_counts() -> list[int]:
    """The peer's loader is tried without workers, and with as many as we have threads."""
    if sys.platform != "linux":  # elsewhere each would take seconds to start
        return [0]
    multiprocessing.set_start_method("fork", force=True)
    return [0, torch.get_num_threads()]


def unit(values: Tensor) -> Tensor:
    return nn.functional.normalize(values.detach().float().cpu().flatten(), dim=0)
