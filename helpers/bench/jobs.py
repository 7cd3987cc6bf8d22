"""The timed jobs. Each has our side and a peer's, which must give the same answer."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from helpers.convnet.classifier import Classifier
from helpers.convnet.loading import load_model
from helpers.convnet.recipe import PAPER_RECIPE
from helpers.convnet.training import Trainer, renormalise
from helpers.convnet.zfnet import PAPER, ZFNet, initialise
from helpers.core.device import device_of, pick_device
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.images import load_image
from helpers.probes.deconvnet import project_fields
from helpers.probes.fields import crop, receptive_field
from helpers.probes.forward import activations
from helpers.probes.occlusion import occlusion
from helpers.probes.top import conv_stages, peaks


@dataclass
class Timing:
    seconds: float  # for one item
    answer: Tensor | None = None
    setting: str = ""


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


def stock(model: nn.Sequential) -> nn.Sequential:
    """The net as anyone would write it: a Sequential of PyTorch's own layers."""
    plain = nn.Sequential()
    for name, layer in model.named_children():
        if isinstance(layer, nn.LocalResponseNorm):
            layer = nn.LocalResponseNorm(layer.size, layer.alpha, layer.beta, layer.k)
        plain.add_module(name, layer)
    return plain.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def _subject(name: str, count: int) -> tuple[Classifier, nn.Sequential, Tensor]:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # both sides work in true float32
    if name == "vgg16":
        model = load_model("vgg16")
    else:
        initialise(model := ZFNet(PAPER).to(pick_device()).eval(), "he")
    xs = [model.preprocess(load_image(path)) for path in bundled_photos().sample(count).paths]
    return model, stock(model).eval(), torch.cat(xs).contiguous()


def _layouts(net: nn.Module) -> Any:
    """Give the peer both memory layouts, so that its better one is the one that counts."""
    for name in ("contiguous_format", "channels_last"):
        net.to(memory_format=getattr(torch, name))  # type: ignore[call-overload]
        yield name


def occlude(name: str, size: int, stride: int, peer: bool) -> Timing:
    _, net, x = _subject(name, 1)
    count = (224 - size) // stride + 1
    if not peer:
        seconds, result = timed(lambda: occlusion(net, x, size, stride), 3)
        return Timing(seconds / count**2, (result.clean_logits - result.logits)[..., 0])
    from captum.attr import Occlusion

    def attribute(stride: int, batch: int) -> Tensor:
        window = {"sliding_window_shapes": (3, size, size), "strides": (3, stride, stride)}
        return Occlusion(net).attribute(x, **window, target=0, perturbations_per_eval=batch)

    # Its best settings are found on a coarse grid, and then used for the whole one.
    trials = {
        (layout, batch): timed(partial(attribute, size, batch), 1)[0]
        for layout in _layouts(net)
        for batch in ((1, 4, 16) if name == "vgg16" else (1, 4, 16, 49))
    }
    layout, batch = min(trials, key=trials.__getitem__)
    net.to(memory_format=getattr(torch, layout))  # type: ignore[call-overload]
    seconds, averaged = timed(partial(attribute, stride, batch), 1)
    # Captum averages the squares over each pixel, and the corner pixel lies under just one.
    return Timing(seconds / count**2, averaged[0, 0, :1, :1].cpu(), f"batch {batch}, {layout}")


def project_sheet(name: str, peer: bool) -> Timing:
    """The geometric mean over layers 2-5 of the time for one projection."""
    count = 9 if name == "vgg16" else 36
    model, net, xs = _subject(name, count)
    times, answers, channels = [], [], torch.arange(count)
    for layer in conv_stages(model)[1:]:
        layer = layer.replace("relu", "conv")
        values, positions = (
            part[channels, channels].cpu() for part in peaks(activations(net, xs, layer)[layer])
        )
        if peer:
            seconds, tiles = _captum_projections(net, xs, layer, positions)
            tiles = tiles * values.view(-1, 1, 1, 1)  # it starts from 1, and we from the value
        else:
            seconds, tiles = timed(partial(project_fields, net, xs, layer, channels, positions), 3)
        times.append(seconds / count)
        answers.append(F.normalize(tiles.cpu().flatten(), dim=0))
    # Captum differentiates the normalisation, so the two agree only on a net that has none.
    return Timing(statistics.geometric_mean(times), torch.cat(answers) if name == "vgg16" else None)


def _captum_projections(net: nn.Sequential, xs: Tensor, layer: str, positions: Tensor) -> Any:
    from captum.attr import NeuronDeconvolution

    # It would run the whole net, so it gets only the layers that matter, and whole batches.
    trunk = net[: [name for name, _ in net.named_children()].index(layer) + 1]
    method, field = NeuronDeconvolution(trunk, trunk[-1]), receptive_field(net, layer)

    def run(batch: int) -> Tensor:
        wholes = []
        for rows in torch.arange(len(xs)).split(batch):
            units = (torch.arange(len(rows)), rows, *positions[rows].T)
            inputs = xs[rows].requires_grad_()
            wholes.append(method.attribute(inputs, lambda maps, at=units: maps[at].sum()))
        pairs = zip(torch.cat(wholes), positions.tolist(), strict=True)
        return torch.stack([crop(whole, field.box(at)) for whole, at in pairs]).cpu()

    trials = (timed(partial(run, batch), 1) for _ in _layouts(net) for batch in (1, 9))
    return min(trials, key=lambda trial: trial[0])


def train_epoch(peer: bool) -> Timing:
    """The full ZFNet from JPEG files at the paper's batch size, from the second epoch on."""
    photos, device = bundled_photos(), pick_device()
    if not peer:
        recipe = replace(PAPER_RECIPE, held_out=0, schedule="cosine")
        trainer = Trainer(photos, PAPER, recipe)
        return Timing(timed(trainer.run_epoch, 4)[0] / len(photos))
    from torchvision import datasets, transforms

    steps = [transforms.Resize(256), transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
    folder = datasets.ImageFolder(photos.root, transforms.Compose([*steps, transforms.ToTensor()]))
    loader = torch.utils.data.DataLoader(folder, 128, shuffle=True)
    net = stock(ZFNet(PAPER, photos.class_names)).to(device)
    optimiser = torch.optim.SGD(net.parameters(), 0.01, 0.9)

    def epoch() -> None:
        for x, labels in loader:
            optimiser.zero_grad()
            F.cross_entropy(net(x.to(device_of(net))), labels.to(device)).backward()
            optimiser.step()
            renormalise(net)

    return Timing(timed(epoch, 2)[0] / len(photos))


CAPTUM_OCCLUSION, CAPTUM_DECONVOLUTION = "Captum Occlusion", "Captum NeuronDeconvolution"
# name -> (what is timed, the peer, the function)
JOBS: dict[str, tuple[str, str, Callable[[bool], Timing]]] = {
    "train": ("one photo of an epoch, full ZFNet", "plain PyTorch", train_epoch),
    "occlusion": (
        "one of 625 squares, full ZFNet",
        CAPTUM_OCCLUSION,
        partial(occlude, "zfnet", 32, 8),
    ),
    "occlusion-vgg": (
        "one of 169 squares, VGG-16",
        CAPTUM_OCCLUSION,
        partial(occlude, "vgg16", 32, 16),
    ),
    "projection": (
        "one projection, full ZFNet",
        CAPTUM_DECONVOLUTION,
        partial(project_sheet, "zfnet"),
    ),
    "projection-vgg": (
        "one projection, VGG-16",
        CAPTUM_DECONVOLUTION,
        partial(project_sheet, "vgg16"),
    ),
}


def run_side(job: str, peer: bool) -> tuple[float, Any, str]:
    """What a worker process runs. The answer goes back as an array, which outlives it."""
    timing = JOBS[job][2](peer)
    answer = None if timing.answer is None else timing.answer.detach().numpy()
    return timing.seconds, answer, timing.setting
