"""Records: the numbers from a long run, together with everything that made them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from helpers.core.checkpoints import weights_fingerprint
from helpers.core.device import Precision, describe_hardware, pick_device, precision_name
from helpers.core.files import check_format, read_json, stamp, writing
from helpers.core.outputs import Output, check_outputs
from helpers.core.paths import PathLike, shipped


@dataclass
class Record:
    kind: str  # which experiment: "training", "transfer", ...
    results: dict[str, Any]
    settings: dict[str, Any]
    data: dict[str, Any]  # name, photos, fingerprint, and a note on how this copy differs
    hardware: str
    seed: int = 0
    weights: dict[str, str] = field(default_factory=dict)  # model name -> fingerprint
    command: str = ""

    def save(self, path: PathLike) -> None:
        text = json.dumps({**stamp("record"), **asdict(self)}, indent=1, allow_nan=False)
        check_outputs(record_output(path, self.kind))
        with writing(path) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")

    def source(self) -> str:
        """The data's name, and how this copy of it differs from the publisher's."""
        return self.data["name"] + (f" ({self.data['note']})" if self.data.get("note") else "")

    def provenance(self) -> str:
        """One line for a figure's caption."""
        return f"Recorded: {', '.join(self.weights)} on {self.source()}"


def make_record(
    kind: str,
    results: dict[str, Any],
    settings: dict[str, Any],
    data: dict[str, Any],
    command: str = "",
    models: Mapping[str, nn.Module | str] | None = None,
    device: str | torch.device | None = None,
    precision: Precision | None = None,
    seed: int = 0,
) -> Record:
    """A record of work done on this machine. `models` holds each one, or its fingerprint."""
    device = pick_device(device)
    if precision:
        settings = settings | {"precision": precision_name(precision, device)}
    weights = {
        name: model if isinstance(model, str) else weights_fingerprint(model)
        for name, model in (models or {}).items()
    }
    return Record(kind, results, settings, data, describe_hardware(device), seed, weights, command)


def record_output(path: PathLike | None, kind: str) -> Output:
    """A record replaces only one of the same experiment, so never a run's log by a slip."""
    return Output(path, f"{kind} record", lambda old: load_record(old.absolute()).kind == kind)


def load_record(name: PathLike) -> Record:
    """A shipped record by its name ("zfnet-training"), or any record by its path."""
    ours = {path.stem: path for path in shipped("data", "results").glob("*.json")}
    path = ours.get(str(name), Path(name).expanduser())
    if not path.is_file():
        raise FileNotFoundError(f"There is no record {name}. Shipped: {', '.join(sorted(ours))}.")
    check_format(stored := read_json(path), "record", path)
    names = [part.name for part in fields(Record)]
    if missing := [name for name in names if name not in stored]:
        raise ValueError(f"The record {path} lacks: {', '.join(missing)}.")
    return Record(**{name: stored[name] for name in names})
