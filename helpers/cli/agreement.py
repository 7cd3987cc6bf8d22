"""For `seetell check`: a training step and each probe on a device, against the CPU.

A GPU's faults are often silent: the picture is plausible, and wrong. Nothing here reads a cache,
which would hand the CPU's result back.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from helpers.convnet.layers import activations
from helpers.convnet.pretrained import local_weights
from helpers.convnet.recipe import COURSE_RECIPE
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import Architecture
from helpers.core.device import computing_in, seeded
from helpers.datasets.annotations import load_regions
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.decoding import Decoded
from helpers.datasets.images import load_image
from helpers.densecap.batches import View, make_batch
from helpers.densecap.configuration import FLICKR_RECIPE
from helpers.densecap.explain import Word
from helpers.densecap.fcln import total_loss
from helpers.densecap.loading import load_captioner
from helpers.probes.correspondence import Aligned, correspondence
from helpers.probes.deconvnet import METHODS, project
from helpers.probes.invariance import Responder
from helpers.probes.occlusion import occlusion
from helpers.probes.top import look_at_peaks, peaks

Results = Iterator[tuple[str, Tensor]]

CPU = torch.device("cpu")
TINY = Architecture(maps=(8, 32, 12, 12, 8), units=(16, 16), size=64)
TOLERANCE = 0.05  # of a result's length: rounding can flip a ReLU or a switch, and a fault is worse


def seeing(device: torch.device) -> Results:
    """The probes on a tiny untrained ZFNet, and then its first training step."""
    photos = bundled_photos()
    photos = photos.subset(rows[0] for rows in photos.shuffled_classes(seed=0)[:4])
    side = TINY.preprocessing().resize
    with seeded(0, CPU):  # noise, as the cells of a flat sky tie in a pool
        squares = torch.randint(256, (len(photos), side, side, 3), dtype=torch.uint8)
    # No dropout, as each device has its own random numbers; and only the gradient moves a weight.
    recipe = replace(COURSE_RECIPE, dropout=0, crops="ten", held_out=0)
    recipe = replace(recipe, learning_rate=10, max_rms=0, weight_decay=0)
    trainer = Trainer(
        Decoded(photos, squares), TINY, recipe, precision="float32", device=str(device)
    )
    model, xs = trainer.model, trainer.model.preprocessing.inputs(squares, device)
    x = xs[:1]

    for method in METHODS:
        yield f"the {method} projection", project(model, x, "conv4", 0, method=method)
    covered = occlusion(model, x, 16, 16)
    yield "occlusion", covered.logits - covered.clean_logits
    with computing_in("float32", device):
        values, positions = peaks(activations(model, xs, "conv2")["conv2"])
        gallery = look_at_peaks(model, x, "conv3", [0, 1])
    yield "a top activation", values
    yield "a top activation's position", positions.float()
    yield "a top activation's projection", gallery.projections
    yield "invariance", Responder(model, x, 0).sweep("turn", (10, 45)).high
    table = correspondence(model, Aligned(xs, torch.full((len(xs), 3, 2), 30.0)), 16, trials=1)
    yield "correspondence", torch.tensor([row[5][0] for row in table.values()])

    before = {w: w.detach().clone() for w in model.parameters() if w.dim() > 1}
    with seeded(0, device):
        trainer.step(trainer.augmented(trainer.batch(trainer.rows)))
    # Layer by layer, or the largest change would hide the others.
    yield from (("a training step", weight.detach() - old) for weight, old in before.items())


def telling(device: torch.device) -> Results:
    """The course's captioner on one small photo: its gradients, and the probes of one word."""
    model, photo = load_captioner(device=device), load_regions()[0]
    model.configuration = replace(model.configuration, size=96)
    batch = make_batch([View(photo, 96)], None, model.vocabulary, model.configuration)
    recipe = replace(FLICKR_RECIPE, sampled=16, captioned=4)
    with computing_in("float32", device):
        total_loss(model(batch.to(device), recipe), recipe).backward()
    for stage in model.children():
        if found := [w.grad.flatten() for w in stage.parameters() if w.grad is not None]:
            yield "the captioner's gradient", torch.cat(found)

    first = model.vocabulary.words[2]
    word = Word(model, load_image(photo.path), [0, 0, *photo.size], first, first)
    yield "a word's guided projection", word.backwards("guided")
    yield "a word's occlusion", word.occluded(48, 48, "float32")


def compare_with_cpu(device: torch.device) -> str:
    """What was found to agree. Raises a ValueError that says what did not."""
    if device.type == "cpu":
        if broken := {name for name, result in seeing(CPU) if not result.isfinite().all()}:
            raise ValueError(f"NaN or infinite values in {', '.join(sorted(broken))}")
        return "a training step and the probes run"
    with_captioner = local_weights("vgg16") is not None
    wrong = _mismatches(seeing, device) + (_mismatches(telling, device) if with_captioner else [])
    if wrong:
        raise ValueError(
            f"{device.type} does not match the CPU: {'; '.join(wrong)}. "
            "Set SEETELL_DEVICE=cpu to do without it."
        )
    note = "" if with_captioner else " (the captioner's need VGG-16)"
    return f"a training step and the probes match the CPU's{note}"


def _mismatches(trial: Callable[[torch.device], Results], device: torch.device) -> list[str]:
    expected, wrong = [result for _, result in trial(CPU)], {}
    try:
        for (name, result), right in zip(trial(device), expected, strict=True):
            error = (result.cpu() - right).norm() / right.norm().clamp(min=1e-12)
            if not error <= TOLERANCE:  # so that NaN fails too
                wrong[name] = f"{name} is off by {error:.0%}"
    except (RuntimeError, TypeError) as error:  # what torch raises for a kernel or dtype it lacks
        cause = str(error).partition("\n")[0]
        return [*wrong.values(), f"it stops with {cause!r}"]
    return [*wrong.values()]
