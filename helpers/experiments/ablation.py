"""The twelve variants of the paper's Table 2, trained alike, and Table 1's ensembles."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from helpers.convnet.loading import load_model, save_model
from helpers.convnet.runs import default_folder, train
from helpers.convnet.scoring import predict, score
from helpers.convnet.training import Trainer
from helpers.convnet.zfnet import ALEXNET, PAPER, Architecture
from helpers.core.records import Record, make_record
from helpers.datasets.decoding import decode
from helpers.datasets.folders import PhotoSet


@dataclass(frozen=True)
class Variant:
    architecture: Architecture  # at the paper's width
    paper: tuple[float, float, float]  # the paper's errors: train top-1, val top-1, val top-5


_SHALLOW, _WIDE = (96, 256, 0, 0, 256), (96, 256, 512, 1024, 512)
TABLE_2 = {
    "AlexNet": Variant(ALEXNET, (35.1, 40.5, 18.1)),
    "AlexNet without 3, 4": Variant(replace(ALEXNET, maps=_SHALLOW), (41.8, 45.4, 22.1)),
    "AlexNet without 7": Variant(replace(ALEXNET, units=(4096, 0)), (27.4, 40.0, 18.4)),
    "AlexNet without 6, 7": Variant(replace(ALEXNET, units=(0, 0)), (27.4, 44.8, 22.4)),
    "AlexNet without 3, 4, 6, 7": Variant(
        replace(ALEXNET, maps=_SHALLOW, units=(0, 0)), (71.1, 71.3, 50.1)
    ),
    "AlexNet, 6-7 halved": Variant(replace(ALEXNET, units=(2048, 2048)), (40.3, 41.7, 18.8)),
    "AlexNet, 6-7 doubled": Variant(replace(ALEXNET, units=(8192, 8192)), (26.8, 40.0, 18.1)),
    "ZFNet": Variant(PAPER, (33.1, 38.4, 16.5)),
    "ZFNet, 6-7 halved": Variant(replace(PAPER, units=(2048, 2048)), (38.2, 40.2, 17.6)),
    "ZFNet, 6-7 doubled": Variant(replace(PAPER, units=(8192, 8192)), (22.0, 38.8, 17.0)),
    "ZFNet, 3-5 widened": Variant(replace(PAPER, maps=_WIDE), (18.8, 37.5, 16.0)),
    "ZFNet, both enlarged": Variant(
        replace(PAPER, maps=_WIDE, units=(8192, 8192)), (10.0, 38.3, 16.9)
    ),
}
BASES = ("AlexNet", "ZFNet")  # these are repeated with other seeds, to show what is noise
ENSEMBLES = (("AlexNet",), ("ZFNet",), ("ZFNet", "ZFNet, 3-5 widened"))  # all seeds of each


def ablate(
    make_trainer: Callable[[Architecture, int], Trainer],
    val: PhotoSet,
    seeds: list[int],
    folder: Path,
    report: Callable[[dict[str, Any]], object],
    note: str = "",
) -> Record:
    """Train every variant that `folder` does not hold yet, and score them all on `val`.

    `make_trainer(architecture, seed)` decides the width, the input size and the schedule.
    """
    plan = [(name, seeds[0]) for name in TABLE_2]
    plan += [(name, seed) for seed in seeds[1:] for name in BASES]
    plan.sort(key=lambda run: run[0] not in BASES)  # the bases and their noise are known first
    rows, answers = [], {}
    weights: dict[str, str] = {}
    for name, seed in plan:
        trainer = make_trainer(TABLE_2[name].architecture, seed)
        trainer.model.name = f"{name}, seed {seed}"
        run = folder / default_folder(trainer).name
        log = train(trainer, run, val, note=note)
        model = load_model(run, trainer.device)
        if name in BASES and seed == seeds[0]:  # all that Fig. 5 needs
            save_model(model, folder / f"{name.lower()}-layers-1-2.safetensors", up_to="norm2")
        decoded = decode(val, model.preprocessing)
        labels = torch.tensor(decoded.photos.labels)
        answers[name, seed] = predict(model, decoded.squares, crops=10, precision=trainer.precision)
        weights |= log.weights
        history = log.results["history"]
        rows.append(
            {
                "name": name,
                "seed": seed,
                "architecture": asdict(trainer.model.architecture),
                **{key: log.results[key] for key in ("parameters", "train", "val")},
                "val_ten_crops": score(answers[name, seed], labels),
                "held_out_top1": [line["held_out"]["top1"] for line in history],
                "seconds": round(sum(line["seconds"] for line in history)),
            }
        )
        report(rows[-1])
    ensembles = []
    for names in ENSEMBLES:
        members = torch.stack([answer for (name, _), answer in answers.items() if name in names])
        scores = score(members.mean(0), labels)
        ensembles.append({"of": names, "nets": len(members), "val_ten_crops": scores})
    settings = {key: log.settings[key] for key in ("recipe", "preprocessing", "precision")}
    results = {"rows": rows, "ensembles": ensembles}
    return make_record(
        "ablation", results, settings, log.data, "", weights, trainer.device, seed=seeds[0]
    )
