"""Tensors on disk: safetensors with a JSON header, so that loading a file never runs code."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from xxhash import xxh3_64

from helpers.core.files import check_format, stamp, writing
from helpers.core.paths import PathLike

SCALE = ".int8_scale"


def save_tensors(
    path: PathLike, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    """Write a file of one of the kinds in `files.FORMATS`, all or nothing."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with writing(path) as scratch:
        scratch.write_bytes(save(plain, {"see-and-tell": json.dumps({**stamp(kind), **header})}))


def load_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header that `save_tensors` wrote."""
    with _opened(path, kind) as (file, header):
        names = file.keys()
        # Cloned, because a tensor that maps the file would keep Windows from replacing it.
        return {name: file.get_tensor(name).clone() for name in names}, header


def load_header(path: PathLike, kind: str) -> dict[str, Any]:
    """The header alone, with the same errors: a file that is cut short is refused."""
    with _opened(path, kind) as (_, header):
        return header


@contextmanager
def _opened(path: PathLike, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    if not (path := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"There is no {kind} at {path}.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("see-and-tell", "null"))
            check_format(header, kind, path)
            yield file, header
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not a safetensors file ({error}).") from None


def shrink(weights: Mapping[str, Tensor], bits: int) -> dict[str, Tensor]:
    """Weights as float16, or as 8-bit integers with one scale for each filter."""
    small = {}
    for name, weight in weights.items():
        if bits == 8 and weight.dim() > 1:
            largest = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True)
            small[name + SCALE] = scale = largest.clamp(min=1e-12) / 127
            small[name] = (weight / scale).round().to(torch.int8)
        else:
            fits = weight.abs().max() <= torch.finfo(torch.float16).max
            small[name] = weight.half() if fits else weight
    return small


def expand(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo `shrink`: float32 weights."""
    return {
        name: weight * stored[name + SCALE] if name + SCALE in stored else weight.float()
        for name, weight in stored.items()
        if not name.endswith(SCALE)
    }


def weights_fingerprint(model: nn.Module, quick: bool = False) -> str:
    """A short name for the model's present weights. Records and checkpoints hold the usual one.
    The `quick` one reads every weight too, twenty times as fast, and is for a cache's key."""
    digest = xxh3_64() if quick else hashlib.sha256()
    for name, weight in model.state_dict().items():
        digest.update(f"{name}{tuple(weight.shape)}".encode())
        digest.update(weight.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
