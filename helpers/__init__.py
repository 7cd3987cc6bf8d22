"""See and Tell: the code behind the lessons. docs/package.md is the guided tour."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from helpers.convnet.loading import load_model
    from helpers.datasets.images import load_image
    from helpers.densecap.loading import load_captioner
    from helpers.probes.deconvnet import project
    from helpers.probes.occlusion import occlusion

__all__ = ["load_captioner", "load_image", "load_model", "occlusion", "project"]

_HOMES = {
    "load_captioner": "helpers.densecap.loading",
    "load_image": "helpers.datasets.images",
    "load_model": "helpers.convnet.loading",
    "occlusion": "helpers.probes.occlusion",
    "project": "helpers.probes.deconvnet",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `seetell lab` and `seetell --help` do not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'helpers' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
