"""Settings and set-ups that the shipped models never meet."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import BRIEF, SMALL, TINY, bundled

from helpers.convnet.scoring import predict
from helpers.convnet.zfnet import ZFNet
from helpers.datasets.annotations import load_regions
from helpers.datasets.words import Vocabulary
from helpers.densecap import meteor
from helpers.densecap.configuration import PAPER
from helpers.densecap.course import new_captioner
from helpers.densecap.loading import load_captioner, save_captioner
from helpers.densecap.training import Trainer


def test_a_neck_needs_no_gist(described):
    photos = load_regions(described).subset([0, 1])
    trainer = Trainer(photos, replace(SMALL, size=64, gist=0), BRIEF, precision="float32")
    assert trainer.run_epoch()["losses"]["caption"] > 0
    save_captioner(trainer.model, "plain.safetensors")
    assert load_captioner("plain.safetensors").caption(bundled("cow")).scores.isfinite().all()


def test_only_the_papers_language_model_starts_from_its_sigma():
    words = Vocabulary([f"word{n}" for n in range(50)])
    paper = new_captioner(words, replace(PAPER, code=32)).language
    for name, values in paper.named_parameters():
        assert values.std().item() == pytest.approx(0 if "bias" in name else 0.01, rel=0.05), name
    assert new_captioner(words, SMALL).language.embed.weight.std() > 0.4


def test_scoring_has_no_dropout_and_leaves_the_mode_alone():
    model, squares = ZFNet(TINY, 3).train(), torch.randint(256, (2, 73, 73, 3), dtype=torch.uint8)
    assert torch.equal(predict(model, squares), predict(model, squares))
    assert all(layer.training for layer in model.modules())


@pytest.mark.skipif(sys.platform == "win32", reason="the stub is a shell script")
def test_a_macs_java_stub_is_found_out_before_any_work(monkeypatch, tmp_path):
    (stub := tmp_path / "java").write_text("#!/bin/sh\necho 'No Java Runtime' >&2\nexit 1\n")
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(meteor, "_jar", lambda: Path("meteor-1.5.jar"))
    with pytest.raises(FileNotFoundError, match="-version` fails.*--score words"):
        meteor.Meteor()
