"""Every model and probe on a GPU, against the CPU. Needs no download."""

import copy
from dataclasses import replace

import pytest
import torch
from conftest import BRIEF, QUICK, SMALL, TINY, bundled

from helpers import occlusion, project
from helpers.cli.agreement import compare_with_cpu
from helpers.convnet.augment import augment
from helpers.convnet.features import extract
from helpers.convnet.pretrained import vgg16
from helpers.convnet.runs import train
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import initialise
from helpers.datasets.annotations import load_regions
from helpers.datasets.folders import class_folder
from helpers.densecap.batches import View
from helpers.densecap.configuration import PAPER
from helpers.densecap.explain import Word
from helpers.densecap.retrieval import index_photos
from helpers.densecap.training import Trainer as FCLNTrainer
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


def test_the_set_up_check_passes():
    assert "match the CPU's" in compare_with_cpu(torch.device("cuda"))


def test_training_on_the_gpu_follows_the_cpu(classes):
    losses = []
    for device in ("cpu", "cuda"):
        trainer = Trainer(class_folder(classes), TINY, QUICK, device=device)
        losses.append(train(trainer, device).results["history"][-1]["loss"])
    assert losses[1] == pytest.approx(losses[0], abs=0.1)


@pytest.mark.parametrize("configuration", [SMALL, replace(PAPER, size=96)], ids=["course", "paper"])
def test_the_fcln_on_the_gpu_agrees_with_the_cpu(described, monkeypatch, tmp_path, configuration):
    found, photo = [], bundled("cow")
    for device in ("cpu", "cuda"):
        monkeypatch.setenv("SEETELL_CACHE", str(tmp_path / device))
        photos = load_regions(described)
        trainer = FCLNTrainer(photos, configuration, BRIEF, 0, "float32", device, pretrained=False)
        model, losses = trainer.model, trainer.step(trainer.batch([View(photos[0], 96)]))
        word = Word(model, photo, [20, 20, 200, 200], "a man", "man")
        index = index_photos(model, photos.photo_set(), "float32")
        assert len(model.caption(photo, beam=2)) and index.search("a man")
        own = model.caption_boxes(photo, [[20, 20, 200, 200]]).scores
        found.append(
            [losses.cpu(), own, word.backwards("guided"), word.occluded(48, 48, "float32")]
        )
    for cpu, gpu in zip(*found, strict=True):
        assert (cpu - gpu).norm() <= 5e-2 * cpu.norm()


@pytest.mark.parametrize("precision", ["float32", "fastest"])
def test_a_training_step_never_waits_for_the_gpu(classes, described, precision):
    zfnet = Trainer(class_folder(classes), TINY, QUICK, precision=precision, device="cuda")
    fcln = FCLNTrainer(
        load_regions(described), SMALL, BRIEF, 0, precision, "cuda", pretrained=False
    )
    squares, labels = zfnet.squares.cuda(), zfnet.labels.cuda()
    batch = fcln.batch(fcln.plan(0)[0])
    fcln.model.train()
    for mode in ("default", "error"):  # the first step sets the optimisers up
        torch.cuda.set_sync_debug_mode(mode)
        try:
            x = augment(squares, zfnet.model.preprocessing, QUICK)
            losses = zfnet.step((x, labels)) + fcln.step(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()
