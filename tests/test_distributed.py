"""Both trainers under torchrun, with two processes on the CPU."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import BRIEF, QUICK, SMALL, TINY, TINY_OPTIONS
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from helpers.convnet import runs as zfnet_runs
from helpers.convnet.training import Trainer as ZFNetTrainer
from helpers.core import runs
from helpers.core.distributed import is_rank_zero, process_group, rank_and_world_size, shard
from helpers.core.records import load_record
from helpers.datasets.annotations import load_regions
from helpers.datasets.folders import class_folder
from helpers.densecap import runs as fcln_runs
from helpers.densecap.batches import View
from helpers.densecap.training import Trainer as FCLNTrainer


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    here = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    command += ["--local-addr=127.0.0.1", *map(str, arguments)]
    done = subprocess.run(command, env=here, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def gradients():
    """Of one step on a batch that divides unevenly, and of one too small to divide."""
    found = {}
    for count in (3, 1):
        recipe = replace(QUICK, dropout=0)
        zfnet = ZFNetTrainer(class_folder("classes"), TINY, recipe, precision="float32")
        rows, share = shard(torch.arange(count) * 6)
        zfnet.step(
            (zfnet.model.preprocessing.inputs(zfnet.squares[rows]), zfnet.labels[rows]), share
        )
        fcln = FCLNTrainer(load_regions("described"), SMALL, BRIEF, precision="float32")
        views, share = shard([View(fcln.photos[n], 96, seed=n) for n in range(count)])
        fcln.step(fcln.batch(views), share)
        for name, weight in (*zfnet.model.named_parameters(), *fcln.model.named_parameters()):
            if weight.requires_grad:
                found[f"{count} {name}"] = weight.grad.clone().contiguous()
    return found


def as_one_of_two():
    found = gradients()
    save_file(found, f"gradients-{rank_and_world_size()[0]}")
    if not is_rank_zero():
        runs.save_tensors = zfnet_runs.save_model = fcln_runs.save_captioner = None

    def zfnet(folder):
        return zfnet_runs.train(ZFNetTrainer(class_folder("classes"), TINY, QUICK), folder)

    def fcln(folder):
        recipe = replace(BRIEF, dropout=0.2, finetune_after=1, batch_size=3)
        return fcln_runs.train(FCLNTrainer(load_regions("described"), SMALL, recipe), folder)

    for run, kind in ((zfnet, ZFNetTrainer), (fcln, FCLNTrainer)):
        run(f"{run.__name__}-whole")
        whole_epoch = kind.run_epoch

        def stopping(trainer, *arguments, whole_epoch=whole_epoch):
            if whole_epoch(trainer, *arguments)["epoch"] == 2:
                raise KeyboardInterrupt

        kind.run_epoch = stopping
        with pytest.raises(KeyboardInterrupt):
            run(f"{run.__name__}-broken")
        kind.run_epoch = whole_epoch
        run(f"{run.__name__}-broken")


def test_two_processes_match_one_and_resume_with_one_writer(classes, described):
    torchrun(__file__)
    alone = gradients()
    for rank in (0, 1):
        assert_close(load_file(f"gradients-{rank}"), alone, atol=2e-5, rtol=1e-3)
    for kind in ("zfnet", "fcln"):
        whole, resumed = (
            load_file(f"{kind}-{way}/state.safetensors") for way in ("whole", "broken")
        )
        assert_close(resumed, whole, atol=0, rtol=0)


def test_the_command_under_torchrun(classes):
    output = torchrun("-m", "helpers", "train", classes, *TINY_OPTIONS, "--epochs", "2")
    assert output.count("epoch 2/2") == output.count("Open it with") == 1
    (log,) = Path("runs").glob("*/log.json")
    assert len(load_record(log).results["history"]) == 2


if __name__ == "__main__":
    with process_group():
        as_one_of_two()
