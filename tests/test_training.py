import errno
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import QUICK, TINY, TINY_OPTIONS, bundled
from filelock import FileLock
from torch import nn
from torch.testing import assert_close

from helpers import load_image, load_model
from helpers.cli import main
from helpers.convnet.augment import crop_inputs, cut, cut_by_sampling, random_crops, ten_crops
from helpers.convnet.loading import load_log, load_snapshots
from helpers.convnet.recipe import PAPER_RECIPE
from helpers.convnet.runs import train
from helpers.convnet.scoring import score
from helpers.convnet.training import Trainer, filter_rms, renormalise
from helpers.core.records import load_record
from helpers.datasets.folders import class_folder


def trainer_for(classes, recipe=QUICK, **options):
    return Trainer(class_folder(classes), TINY, recipe, **options)


def test_renormalising_shortens_only_the_long_filters():
    conv = nn.Conv2d(3, 2, 3)
    conv.weight.data = torch.stack([torch.full((3, 3, 3), -0.5), torch.full((3, 3, 3), 0.03)])
    renormalise(conv)
    assert_close(conv.weight[:, 0, 0, 0], torch.tensor([-0.1, 0.03]))


def test_annealing():
    assert PAPER_RECIPE.rate(0, [3, 2, 2, 2, 2, 2]) == 0.01
    assert PAPER_RECIPE.rate(0, [3, 2, 2, 2, 2, 2, 2]) == pytest.approx(0.001)
    rates = [replace(QUICK, epochs=100).rate(epoch) / QUICK.learning_rate for epoch in (2, 50, 100)]
    assert rates == pytest.approx([0.5, 0.5, 0], abs=1e-3)


def test_the_gpus_way_of_cropping_equals_the_cpus(zfnet):
    squares = zfnet.preprocessing.square(bundled("cow")).repeat(30, 1, 1, 1)
    crops = torch.cat([random_crops(20, 256), ten_crops(zfnet.preprocessing)])
    assert (crops[:, :2] + crops[:, 2:4] <= 256).all()
    assert (cut(squares, crops, 224) - cut_by_sampling(squares, crops, 224)).abs().max() <= 1.1


def test_the_paper_recipe_subtracts_and_stores_its_mean_image(classes):
    trainer = trainer_for(classes, replace(PAPER_RECIPE, epochs=1))
    steps = trainer.model.preprocessing
    assert_close(
        steps.mean_image.float(), trainer.squares[trainer.rows].float().mean(0), atol=0.51, rtol=0
    )
    assert not crop_inputs(steps.mean_image.repeat(10, 1, 1, 1), ten_crops(steps), steps).any()
    assert filter_rms(trainer.model.conv2.weight).mean().item() == pytest.approx(0.01, rel=0.1)
    train(trainer, "run")
    assert torch.equal(
        load_model("run").preprocess(bundled("cow")), trainer.model.preprocess(bundled("cow"))
    )


def test_it_learns_and_keeps_its_constraints(classes):
    recipe = replace(QUICK, epochs=40, crops="ten", dropout=0, max_rms=0.2, colour_jitter=0)
    trainer = trainer_for(classes, recipe)
    assert set(trainer.rows.tolist()).isdisjoint(trainer.held_out.tolist())
    assert train(trainer, "run").results["train"]["top1"] > 70
    assert filter_rms(trainer.model.conv3.weight).max() < 0.2001
    assert trainer.model.fc6.weight.sum(1).abs().max() < 1e-3


@pytest.mark.parametrize("stop", [1, 4, 8])
def test_an_interrupted_run_ends_with_the_same_weights(classes, stop):
    train(unbroken := trainer_for(classes), "unbroken")
    broken, steps = trainer_for(classes), iter(range(stop))
    original = broken.step

    def step(*batch):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return original(*batch)

    broken.step = step
    with pytest.raises(KeyboardInterrupt):
        train(broken, "broken")
    train(resumed := trainer_for(classes), "broken")
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)


def test_a_full_disk_keeps_the_last_state(classes, monkeypatch):
    def fill_the_disk(_):
        def half_write(path, content):
            with path.open("wb") as file:
                file.write(content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

        patch.setattr(Path, "write_bytes", half_write)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        train(trainer_for(classes), "run", after_epoch=fill_the_disk)
    epochs = []
    train(trainer_for(classes), "run", after_epoch=lambda line: epochs.append(line["epoch"]))
    assert epochs == [2, 3] and not list(Path("run").glob(".*partial"))


def test_a_nan_stops_the_run_and_saves_no_model(classes):
    wild = replace(QUICK, learning_rate=1e20, max_gradient=0, max_rms=0)
    with pytest.raises(FloatingPointError, match="Lower the learning rate"):
        train(trainer_for(classes, wild), "run")
    assert not Path("run/model.safetensors").exists()


def test_a_run_never_overwrites_another(classes):
    train(trainer_for(classes), "run")
    before = Path("run/model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="differs in: seed"):
        train(trainer_for(classes, seed=1), "run")
    with pytest.raises(FileExistsError, match="is no run"):
        train(trainer_for(classes), classes)
    with FileLock("run/.lock"), pytest.raises(FileExistsError, match="Another process"):
        train(trainer_for(classes), "run")
    val = class_folder(classes).sample(7)  # a finished run is only scored again
    assert train(trainer_for(classes), "run", val).results["val"]["photos"] == 7
    assert Path("run/model.safetensors").read_bytes() == before


def test_the_train_command(classes, capsys):
    for seed in ("0", "0", "1"):
        assert main(["train", str(classes), *TINY_OPTIONS, "--epochs", "3", "--seed", seed]) == 0
    assert capsys.readouterr().out.count("epoch 3/3") == 2  # the repeat had nothing left to do
    run, _ = Path("runs").iterdir()
    assert load_model(run).class_names == ["birds", "fish", "windmills"]
    assert list(load_snapshots(run)) == [1, 2, 3]
    assert load_log(run).command.startswith("seetell train classes --maps")
    assert main(["train", str(classes), "--epochs", "0"]) == 1
    assert "epochs must be above 0" in capsys.readouterr().err


def test_the_ablate_command(classes):
    Path("set").mkdir()
    Path("set/train").symlink_to(classes)
    for path in classes.glob("*/*"):
        Path("set/val", path.parent.name).mkdir(parents=True, exist_ok=True)
        load_image(path).save(Path("set/val", path.relative_to(classes)), quality=50)
    assert (
        main(
            [
                "ablate",
                "set",
                "--epochs",
                "1",
                "--size",
                "72",
                "--seeds",
                "1",
                "--out",
                "table.json",
            ]
        )
        == 0
    )
    results = load_record("table.json").results
    assert len({row["parameters"] for row in results["rows"]}) == 12
    assert [ensemble["nets"] for ensemble in results["ensembles"]] == [1, 1, 2]


def test_scores_on_a_case_worked_by_hand():
    probabilities = torch.tensor([0.4, 0.2, 0.15, 0.12, 0.08, 0.05]).expand(4, 6)
    found = score(probabilities, torch.tensor([0, 1, 4, 5]))
    assert found == {"top1": 25, "top5": 75, "loss": pytest.approx(2.0118, abs=1e-4)}
