"""`convnet/fast/`: each shortcut gives what PyTorch's own layers give."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import get_ident

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from helpers import activations
from helpers.convnet.contrast import ContrastNorm
from helpers.convnet.fast import sparse, winograd
from helpers.convnet.fast.cores import on_each_core
from helpers.convnet.fast.gradients import Contrast, PooledConvolution, Winograd
from helpers.convnet.fast.training import Faster
from helpers.convnet.layers import run_layer
from helpers.convnet.zfnet import ALEXNET, COURSE, ZFNet, initialise
from helpers.probes.fast.windows import full_convolution

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only x86 uses it")


@pytest.fixture(autouse=True)
def as_on_avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(winograd, "_kept", {})
    torch.manual_seed(0)


@pytest.mark.parametrize("channels", [64, 256])
@pytest.mark.parametrize("shape", [(40, 3, 3), (20, 4, 4), (12, 5, 6), (6, 7, 9), (2, 13, 18)])
@torch.no_grad()
def test_windows(shape, channels):
    conv, cells = nn.Conv2d(channels, 130, 3), torch.randn(*shape, channels)
    expected = torch.conv2d(cells.permute(0, 3, 1, 2), conv.weight, padding=2)
    assert_close(full_convolution(conv, cells), expected.permute(0, 2, 3, 1), atol=1e-4, rtol=0)
    assert winograd._kept


@pytest.mark.parametrize("shape", [(90, 1, 8), (20, 6, 6), (12, 7, 10), (6, 11, 11)])
@torch.no_grad()
def test_windows_under_a_stride(shape):
    conv, cells = nn.Conv2d(48, 130, 5, stride=2), torch.randn(*shape, 48)
    expected = torch.conv2d(cells.permute(0, 3, 1, 2), conv.weight, stride=2, padding=4)
    assert_close(full_convolution(conv, cells), expected.permute(0, 2, 3, 1), atol=1e-4, rtol=0)
    assert winograd._kept


@pytest.mark.parametrize("channels", [64, 256])
@pytest.mark.parametrize("shape", [(1, 14, 14), (37, 13, 11), (2, 95, 121), (1, 1, 900)])
def test_whole_maps(shape, channels):
    net = nn.Sequential(nn.Conv2d(channels, 130, 3, padding=1, bias=channels == 64), nn.ReLU())
    x = torch.randn(shape[0], channels, *shape[1:])
    assert_close(activations(net, x, "1")["1"], net(x), atol=1e-4, rtol=0)
    assert winograd._kept


def test_packed_filters_on_wider_cpus(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    test_whole_maps((2, 19, 27), 256)
    test_windows((6, 7, 9), 256)


@pytest.mark.parametrize("shape", [(9, 70), (2, 60, 70)])
@torch.no_grad()
def test_dense_layers(shape):
    dense, x = nn.Linear(70, 30), torch.randn(shape)
    assert_close(run_layer(dense, x), dense(x))


@pytest.mark.parametrize("density", [0, 0.1, 0.9])
@torch.no_grad()
def test_dense_layers_on_inputs_that_are_mostly_zero(three_cores, density):
    dense, x = nn.Linear(7500, 350), torch.randn(2, 70, 7500)
    x *= torch.rand_like(x) < density
    x[0, 0] = x[1, 69] = x[0, 5] = 0
    assert sparse.pays(x.flatten(0, 1)) == (density < 0.5)
    assert_close(run_layer(dense, x), dense(x), atol=1e-4, rtol=0)


@pytest.fixture
def three_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_bands_side_by_side(three_cores, mode):
    conv, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 301, 190)
    with mode():
        assert_close(winograd.convolution(conv, x), conv(x), atol=1e-4, rtol=0)
        seen = on_each_core(lambda n: (n, torch.get_num_threads()), range(6), x)
    assert seen == [(n, 1) for n in range(6)] and torch.get_num_threads() == 3
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 3


def test_work_with_a_gradient_or_in_few_pieces_stays_in_its_thread(three_cores):
    def threads(count):
        return set(on_each_core(lambda _: get_ident(), range(count), torch.zeros(1)))

    assert threads(6) == {get_ident()}
    with torch.no_grad():
        assert threads(2) == {get_ident()} and get_ident() not in threads(6)


def test_weights_that_were_shuffled_behind_its_back():
    net, x = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1)), torch.randn(1, 256, 14, 14)
    activations(net, x, "0")
    net[0].weight.data.copy_(net[0].weight.data.flip(3))
    assert_close(activations(net, x, "0")["0"], net(x), atol=1e-4, rtol=0)


def test_old_filters_are_let_go(monkeypatch):
    monkeypatch.setattr(winograd, "MOST_KEPT", 2 * 36 * 64 * 64)
    first, second, third = torch.randn(3, 64, 64, 3, 3)
    kept = [winograd.prepared(weight, 4) for weight in (first, second, first, third, first, second)]
    assert kept[0] is kept[4] and kept[1] is not kept[5]


@pytest.mark.parametrize("architecture", [COURSE, ALEXNET.narrowed(), replace(COURSE, size=101)])
def test_the_training_pass_has_the_plain_ones_gradients(architecture):
    initialise(model := ZFNet(architecture, 7, dropout=0), "he")
    exact, faster = copy.deepcopy(model).double(), Faster(model)
    x = torch.randn(35 if architecture.size < 224 else 3, 3, architecture.size, architecture.size)
    ours, theirs = faster(x), exact(x.double())
    assert_close(ours, theirs.float(), atol=1e-5, rtol=1e-3)
    for scores in (ours, theirs):
        scores.logsumexp(1).sum().backward()
    for name, weight in exact.named_parameters():  # rounding flips a few switches and ReLUs
        assert (faster.get_parameter(name).grad - weight.grad).norm() < 0.03 * weight.grad.norm()


@pytest.mark.parametrize("size, beta", [(5, 0.75), (4, 0.6)])
def test_contrast_normalisations_own_gradient(size, beta):
    x = torch.randn(2, 7, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(Contrast.apply, (ContrastNorm(size, 1.5, beta, 2), x))


def assert_same_gradients(ours, theirs, inputs):
    signal = torch.randn_like(theirs)
    found, expected = ([y, *torch.autograd.grad(y, inputs, signal)] for y in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, atol=2e-4 * b.abs().max().item(), rtol=0)


@pytest.mark.parametrize("shape", [(3, 1, 1), (5, 2, 0)])
@pytest.mark.parametrize("count, side", [(1, 5), (3, 13), (23, 24), (7, 55)])
def test_winograds_own_gradient(shape, count, side):
    conv, x = nn.Conv2d(6, 5, *shape), torch.randn(count, 6, side, side, requires_grad=True)
    weight = winograd.phases(conv.weight) if shape[1] == 2 else conv.weight
    ours = Winograd.apply(conv, weight, conv.bias, x)
    assert_same_gradients(ours, conv(x), [x, conv.weight, conv.bias])


@pytest.mark.parametrize("shape", [(7, 2, 1), (11, 4, 2)])
@pytest.mark.parametrize("count, side", [(1, 31), (4, 64)])
def test_layer_ones_own_gradient(shape, count, side):
    conv, pool = nn.Conv2d(3, 10, *shape), nn.MaxPool2d(3, 2, ceil_mode=True)
    x = torch.randn(count, 3, side, side)
    ours = PooledConvolution.apply(conv, pool, conv.weight, conv.bias, x)
    assert_same_gradients(ours, pool(conv(x)), [conv.weight, conv.bias])


def test_the_training_pass_gives_photos_their_gradient_if_they_ask():
    model, x = ZFNet(COURSE, 7, dropout=0), torch.randn(2, 3, 224, 224, requires_grad=True)
    assert_same_gradients(Faster(model)(x), model(x), [x])


def test_the_training_pass_in_bfloat16_has_the_plain_ones_gradients():
    initialise(model := ZFNet(replace(COURSE, size=64), 7, dropout=0), "he")
    x, weights = torch.randn(35, 3, 64, 64), list(model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        losses = [net(x).float().logsumexp(1).sum() for net in (Faster(model), model)]
    found = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_the_training_pass_keeps_hooks_and_modes():
    faster, seen = Faster(model := ZFNet(COURSE, 7)), []
    model.conv3.register_forward_hook(lambda _, __, maps: seen.append(len(maps)))
    faster.eval()(torch.zeros(2, 3, 224, 224))
    assert seen == [2] and not model.training and not model.drop6.training
