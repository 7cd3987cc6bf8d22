"""Without a GPU: meta tensors hold no values, so a stray CPU tensor or a wait for one fails."""

from dataclasses import replace

import pytest
import torch
from conftest import BRIEF, SMALL, TINY

from helpers.convnet.augment import augment
from helpers.convnet.recipe import COURSE_RECIPE, PAPER_RECIPE
from helpers.convnet.training import renormalise
from helpers.convnet.zfnet import ZFNet
from helpers.core import device
from helpers.datasets.annotations import load_regions
from helpers.densecap import configuration as dense
from helpers.densecap.batches import View
from helpers.densecap.fcln import total_loss
from helpers.densecap.training import Trainer

META = torch.device("meta")


@pytest.mark.parametrize("recipe", [COURSE_RECIPE, PAPER_RECIPE])
def test_a_zfnet_step_stays_on_its_device(recipe):
    model = ZFNet(TINY, 3).to(META)
    squares = torch.empty(4, 73, 73, 3, dtype=torch.uint8, device=META)
    model(augment(squares, model.preprocessing, recipe)).sum().backward()
    renormalise(model)
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.parametrize("course", [True, False])
def test_an_fcln_step_stays_on_its_device(described, course):
    configuration = SMALL if course else replace(dense.PAPER, size=96, code=32)
    recipe = BRIEF if course else replace(dense.PAPER_RECIPE, min_count=1)
    trainer = Trainer(load_regions(described), configuration, recipe)
    batch = trainer.batch([View(photo, 96) for photo in trainer.photos]).to(META)
    model = trainer.model.to(META).train()
    total_loss(model(batch, recipe), recipe).backward()
    assert all(weight.grad.is_meta for weight in model.parameters() if weight.requires_grad)


def test_bfloat16_is_never_emulated(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation
    )
    for name in ("cpu", "cuda", "mps"):
        assert device.pick_dtype("fastest", torch.device(name)) == torch.float32
