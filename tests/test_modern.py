"""Batch norm that folds away, and learning from a teacher."""

from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import TINY, TINY_OPTIONS
from torch.testing import assert_close

from helpers import load_log, load_model, load_snapshots
from helpers.cli import main
from helpers.convnet.augment import blotch, cut, random_crops
from helpers.convnet.modern import MODERN_RECIPE, ModernTrainer, Scaffold
from helpers.convnet.muon import orthogonalised
from helpers.convnet.recipe import COURSE_RECIPE
from helpers.convnet.runs import train
from helpers.convnet.teacher import Teacher, within
from helpers.convnet.zfnet import COURSE, ZFNet
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.decoding import decode
from helpers.datasets.folders import class_folder, imagenet_classes, photo_folder

TEACHER = "timm/resnet18.a1_in1k"
SHORT = replace(MODERN_RECIPE, epochs=3, batch_size=6)


@pytest.mark.parametrize("net", [COURSE, replace(TINY, maps=(8, 12, 0, 0, 8), units=(16, 0))])
def test_folding_batch_norm_changes_no_answer(net):
    scaffold, x = Scaffold(ZFNet(net, 7)), torch.randn(4, 3, net.size, net.size)
    for norm in scaffold.norms.values():
        for values in (norm.weight, norm.bias):
            torch.nn.init.normal_(values)  # gains of both signs
    scaffold(x)  # moves the running means
    plain = scaffold.eval().folded()
    assert_close(plain(x), scaffold(x)[0], atol=1e-4, rtol=1e-4)
    assert list(plain.state_dict()) == list(ZFNet(net, 7).state_dict())


def test_a_crop_of_the_teachers_map_follows_the_crop_of_the_photo():
    ys, xs = torch.meshgrid(*[torch.arange(256.0)] * 2, indexing="ij")
    square, crops = torch.stack([xs, ys, xs * 0], 2), random_crops(40, 200)
    crops[:, :2] += 28  # the map says nothing beyond its outer cells' centres
    maps = F.avg_pool2d(square.movedim(2, 0), 32).movedim(0, 2)
    pieces = cut(square.byte().expand(40, -1, -1, -1), crops, 96).float()
    expected = F.avg_pool2d(pieces.movedim(3, 1), 16).movedim(1, 3)
    assert_close(within(maps.expand(40, -1, -1, -1), crops / 256, 6), expected, atol=1, rtol=0)


def test_the_stored_maps_keep_the_teachers_answers():
    photos, teacher = bundled_photos(), Teacher(TEACHER, "float32", torch.device("cpu"))
    names = ("giant-panda", "golden-retriever", "koala")
    chosen = photos.subset(photos.paths.index(photos.find(name)) for name in names)
    maps, middle = teacher.maps([decode(chosen, COURSE.preprocessing())])
    assert middle.shape == (3, 14, 14, 64) and middle.float().std() == pytest.approx(1, abs=0.02)
    maps = maps.float()
    answers = [imagenet_classes()[n] for n in teacher.answers(maps.mean((1, 2))).argmax(1)]
    assert answers == [name.replace("-", " ") for name in names]


@pytest.mark.parametrize("shape", [(6, 40), (40, 6)])
def test_muon_keeps_a_gradients_directions_and_evens_out_their_lengths(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    lengths = left.T @ orthogonalised(left * torch.logspace(0, -2, 6) @ right) @ right.T
    assert_close(lengths, torch.eye(6), atol=0.35, rtol=0)
    assert_close(lengths, lengths.diag().diag(), atol=1e-3, rtol=0)


def test_blotches_change_colours_and_leave_brightness_and_the_mean_alone():
    torch.manual_seed(0)
    added = blotch(torch.ones(50, 3, 128, 130), 0.6) - 1
    assert added.sum(1).abs().max() < 1e-5 and added.mean((0, 2, 3)).abs().max() < 0.03
    strengths = added.std((1, 2, 3))
    assert strengths.min() < 0.1 and strengths.max() > 0.5


def test_a_run_from_before_blotches_resumes_without_them(classes):
    command = ["train", str(classes), *TINY_OPTIONS, "--recipe", "modern", "--epochs", "2"]
    assert main([*command, "--blotches", "0", "--out", "without"]) == 0
    assert main([*command, "--out", "with"]) == 0
    stored_by_0_4 = [*asdict(COURSE_RECIPE), "smallest", "mixed", "noise", "hints"]
    assert sorted(load_log("without").settings["recipe"]) == sorted(stored_by_0_4)
    without, blotched = load_snapshots("without"), load_snapshots("with")
    same = [torch.equal(without[n].conv1.weight, blotched[n].conv1.weight) for n in (1, 2)]
    assert same == [True, False]


def test_it_learns_without_a_teacher(classes):
    recipe = replace(SHORT, epochs=60, mixed=0.2, learning_rate=0.01)
    trainer = ModernTrainer(
        class_folder(classes), replace(TINY, size=96), replace(recipe, smallest=64)
    )
    assert trainer.input_size() == 64
    assert train(trainer, "run").results["train"]["top1"] > 70


def test_a_run_with_a_teacher_resumes_to_the_same_weights(classes, described):
    def run(folder, after_epoch=None):
        more = photo_folder(described)
        trainer = ModernTrainer(
            class_folder(classes), TINY, SHORT, teacher=TEACHER, unlabelled=more
        )
        assert trainer.epoch_size == 15 + 4
        train(trainer, folder, after_epoch=after_epoch)
        return load_model(folder).state_dict()

    def stop(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("broken", stop)
    assert_close(run("broken"), run("whole"), atol=0, rtol=0)


def test_the_command(classes, capsys):
    command = ["train", str(classes), *TINY_OPTIONS, "--epochs", "1"]
    assert main([*command, "--teacher", TEACHER, "--out", "run"]) == 0
    assert load_log("run").settings["teacher"] == TEACHER
    assert load_model("run").class_names == ["birds", "fish", "windmills"]
    for options, cause in {
        ("--teacher", "resnet"): "such as timm/",
        ("--teacher", TEACHER, "--recipe", "paper"): "need --recipe modern",
        ("--recipe", "modern", "--unlabelled", str(classes)): "Only a teacher",
        ("--blotches", "0.3"): "need --recipe modern",
        ("--recipe", "modern", "--blotches", "-1"): "blotches cannot be negative",
        ("--recipe", "flickr"): "is for an FCLN",
    }.items():
        assert main([*command, *options]) == 1 and cause in capsys.readouterr().err


def test_imagenets_folders_get_their_names():
    for name in ["n01440764", *(f"n{2_000_000 + n:08}" for n in range(998)), "n15075141"]:
        Path("set", name).mkdir(parents=True)
        Path("set", name, "a.jpg").touch()
    assert class_folder("set").class_names == imagenet_classes()
