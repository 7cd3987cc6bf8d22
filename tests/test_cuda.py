"""Every model and probe on a GPU, against the CPU. Needs no download."""

import copy

import pytest
import torch
from conftest import QUICK, TINY, bundled

from helpers import occlusion, project
from helpers.convnet.features import extract
from helpers.convnet.pretrained import vgg16
from helpers.convnet.runs import train
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import initialise
from helpers.datasets.folders import class_folder
from helpers.probes.invariance import Responder
from helpers.probes.top import top_activations

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

PROBES = {
    "project": lambda m, x, _: project(m, x, m.stages[3].replace("relu", "conv"), 1),
    "occlusion": lambda m, x, _: occlusion(m, x, 50, 58, m.stages[5]).maps,
    "invariance": lambda m, x, _: Responder(m, x, 0).sweep("turn", (10,)).high,
    "gallery": lambda m, _, p: top_activations(m, p).gallery(m.stages[2], [0, 1], k=2).projections,
    "features": lambda m, _, p: extract(m, p, [5], "float32").layers[5].float(),
}


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("name", ["zfnet", "vgg16"])
def test_the_gpu_agrees_with_the_cpu(zfnet, classes, monkeypatch, tmp_path, name, probe):
    model, found = zfnet, []
    if name == "vgg16":
        initialise(model := vgg16().eval(), "he")
    for device in ("cpu", "cuda"):
        monkeypatch.setenv("SEETELL_CACHE", str(tmp_path / device))
        here = copy.deepcopy(model).to(device)
        found.append(
            PROBES[probe](here, here.preprocess(bundled("cow")), class_folder(classes)).cpu()
        )
    assert (found[0] - found[1]).norm() <= 1e-2 * found[0].norm()


def test_training_on_the_gpu_follows_the_cpu(classes):
    losses = []
    for device in ("cpu", "cuda"):
        trainer = Trainer(class_folder(classes), TINY, QUICK, device=device)
        losses.append(train(trainer, device).results["history"][-1]["loss"])
    assert losses[1] == pytest.approx(losses[0], abs=0.1)
