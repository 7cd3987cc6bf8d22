from dataclasses import replace

import pytest
import torch
from conftest import bundled
from torch import nn
from torch.testing import assert_close

from helpers.convnet.contrast import contrast_norm
from helpers.convnet.loading import checkpoint_path, load_log, load_model, load_snapshots
from helpers.convnet.zfnet import PAPER, ZFNet
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import pick_device
from helpers.datasets.bundled import credits
from helpers.datasets.folders import IMAGENETTE, imagenet_classes
from helpers.experiments.ablation import TABLE_2
from helpers.probes.fields import summarise
from helpers.probes.filters import beyond_nyquist, dead_filters


def test_the_paper_net_is_fig_3():
    with torch.device("meta"):
        model = ZFNet(PAPER)
    assert sum(weight.numel() for weight in model.parameters()) == 62_357_608
    lines = {line.name: line for line in summarise(model, (3, 224, 224))}
    names = ("conv1", "pool1", "conv2", "pool2", "conv5", "pool5")
    assert [lines[name].shape[1] for name in names] == [110, 55, 26, 13, 13, 6]
    assert [lines[name].field.size[0] for name in names] == [7, 11, 27, 43, 139, 171]


@pytest.mark.parametrize("name", TABLE_2)
@pytest.mark.parametrize("size", [96, 101, 224])
def test_every_variant_runs_with_the_shapes_that_are_claimed(name, size):
    with torch.device("meta"):
        model, x = (
            ZFNet(replace(TABLE_2[name].architecture, size=size), 7),
            torch.zeros(2, 3, size, size),
        )
        for layer, line in zip(model, summarise(model, x.shape[1:]), strict=True):
            assert (x := layer(x)).shape[1:] == line.shape
    assert x.shape == (2, 7)


def test_impossible_architectures_are_explained():
    with pytest.raises(ValueError, match="too small"):
        ZFNet(replace(PAPER, size=40))
    with pytest.raises(ValueError, match="may be left out"):
        replace(PAPER, maps=(0, 1, 1, 1, 1))


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.75), (3, 0.5), (9, 1.0)])
def test_contrast_norm_is_pytorchs_forward_and_backward(size, beta):
    stock, x = nn.LocalResponseNorm(size, 0.7, beta, 2), torch.randn(2, 7, 5, 4, requires_grad=True)
    assert_close(contrast_norm(x, stock), stock(x))
    assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (contrast_norm(x, stock), stock(x)))
    )


def test_the_shipped_zfnet_is_the_one_in_its_log(zfnet):
    log = load_log("zfnet")
    assert log.weights == {zfnet.name: weights_fingerprint(zfnet)}
    assert zfnet.class_names == [IMAGENETTE[key] for key in sorted(IMAGENETTE)]
    assert not zfnet.training and log.results["val"]["top1"] >= 82
    assert list(load_snapshots("zfnet")) == [1, 2, 5, 10, 20, 30, 40, 64, 70]


def test_the_shipped_zfnet_knows_a_church(zfnet):
    stems = [f.split("/")[1][:-4] for f, row in credits().items() if row["imagenette_class"]]
    answers = [zfnet.class_names[zfnet(zfnet.preprocess(bundled(s))).argmax()] for s in stems]
    assert answers == ["church"] * 6


def test_the_zfnet_of_1000_classes_is_plain_and_the_one_in_its_log():
    model, log = load_model("zfnet-1k", "cpu"), load_log("zfnet-1k")
    assert log.weights == {"ZFNet-1k": weights_fingerprint(model)}
    assert type(model) is ZFNet and model.class_names == imagenet_classes()
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    assert log.results["val"]["top1"] >= 20 and log.results["val"]["top5"] >= 40
    assert checkpoint_path("zfnet-1k").stat().st_size <= 16e6
    assert list(load_snapshots("zfnet-1k")) == [1, 5, 20, 40, 64, 88]
    for stem in ("koala", "giant-panda", "cheetah"):
        five = model(model.preprocess(bundled(stem)))[0].topk(5).indices
        assert stem.replace("-", " ") in [model.class_names[n] for n in five]


def test_vgg16_has_its_weights_and_names_in_order(vgg):
    from torchvision.models import VGG16_Weights

    assert imagenet_classes() == VGG16_Weights.DEFAULT.meta["categories"]
    for stem, name in (
        ("koala", "koala"),
        ("giant-panda", "giant panda"),
        ("baseball", "baseball"),
    ):
        assert vgg.class_names[vgg(vgg.preprocess(bundled(stem))).argmax()] == name


def test_the_device_can_be_overridden(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("helpers.core.device.device_problem", lambda device: "")
    assert pick_device().type == "cpu"
    monkeypatch.delenv("SEETELL_DEVICE")
    assert pick_device().type == "cuda"
    with pytest.raises(ValueError, match="no device 'abacus'"):
        pick_device("abacus")


def test_filter_measures_on_known_waves():
    window = torch.hann_window(13)[1:12, None] * torch.hann_window(13)[1:12]
    waves = [window * torch.cos(2 * torch.pi * f * torch.arange(11)) for f in (0, 0.4)]
    weight = torch.stack([*waves, 0.01 * window])[:, None]
    assert dead_filters(weight).tolist() == [False, False, True]
    assert beyond_nyquist(weight, 4)[0] < 0.05 and beyond_nyquist(weight, 4)[1] > 0.99
