"""seetell probe"""

from argparse import ArgumentParser, Namespace
from typing import Any

import torch

from helpers.cli.options import add_run_options, new_run_folder, positive
from helpers.cli.survey import announce
from helpers.convnet.classifier import Classifier
from helpers.convnet.loading import load_model, load_snapshots
from helpers.convnet.zfnet import PAPER, ZFNet, initialise
from helpers.core.device import describe_hardware, device_of, place, precision_name, seeded
from helpers.core.outputs import check_outputs
from helpers.core.records import make_record, record_output
from helpers.datasets.decoding import stream_squares
from helpers.datasets.faces import DOGS, dog_faces
from helpers.datasets.folders import PhotoSet, photo_folder
from helpers.datasets.layouts import split_folder
from helpers.datasets.sources import locate
from helpers.probes.correspondence import align, correspondence
from helpers.probes.dependence import dependence
from helpers.probes.evolution import nearness
from helpers.probes.top import index_output, top_activations


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    kinds = "top", "evolution", "occlusion", "correspondence"
    add("what", choices=kinds, help="for Figs 2, 4 and 6, and the arXiv version's Table 1")
    add("data", help="a folder of photos, or a data set's name; for `correspondence`, Imagewoof")
    add("--split", choices=("train", "val"), help="only this subfolder")
    add("--only", nargs="+", metavar="NAME", help="only these photos, named without their suffix")
    add("--classes", nargs="+", help="for `occlusion`: each photo's true class, in --only's order")
    add("--most", type=positive, help="a random sample of this many photos")
    add("--model", default="zfnet", help="zfnet (default), zfnet-1k, vgg16, timm/NAME or a path")
    add("--fit", choices=("crop", "squash"), help="how `top` squares (default: the model's way)")
    add("--layers", nargs="+", metavar="NAME", help="for `top`: these, and not layers 1-5")
    add("--fill", help="for `occlusion`: mean (default), blur, or a colour such as black")
    add("--out", help="the index's or record's file (default: one under ./runs/)")
    add_run_options(parser, precision="float32")


def run(options: Namespace) -> None:
    if options.what != "top" and (options.fit or options.layers or options.precision != "float32"):
        raise ValueError("--layers, --fit and --precision are for `probe top` only.")
    if options.what != "occlusion" and options.fill:
        raise ValueError("--fill is for `probe occlusion` only.")
    if options.what == "correspondence" and (options.only or options.most):
        raise ValueError("`probe correspondence` takes its own five dogs, so no --only or --most.")
    file = "index.safetensors" if options.what == "top" else f"{options.what}.json"
    out = options.out or new_run_folder(options.what) / file
    check_outputs(index_output(out) if options.what == "top" else record_output(out, options.what))
    folder, name = locate(options.data)
    if options.split:
        folder, name = split_folder(folder, options.split), f"{name} {options.split}"
    photos = photo_folder(folder, name)
    if only := list(DOGS) if options.what == "correspondence" else options.only:
        photos = photos.subset(photos.paths.index(photos.find(stem)) for stem in only)
    photos = photos.sample(options.most or len(photos), options.seed)
    announce(photos)
    model = load_model(options.model, options.device)
    hardware, data = describe_hardware(device_of(model)), photos.describe(options.note)
    precision = precision_name(options.precision, device_of(model))

    if options.what == "top":
        index = top_activations(
            model, photos, options.layers or (), fit=options.fit, precision=options.precision
        )
        index.save(out, command=options.command, data=data, hardware=hardware, precision=precision)
        print(f"{index}. The index is {out}")
        return
    results: dict[str, Any]
    if options.what == "evolution":
        snapshots = load_snapshots(options.model, options.device)
        results = {"epochs": list(snapshots), "nearness": nearness(snapshots, photos)}
    elif options.what == "correspondence":
        results = _beside_untrained(model, photos, options.seed)
    else:
        results = _occlude_each(
            model, photos, options.classes or [None] * len(photos), options.fill or "mean"
        )
    make_record(
        options.what,
        results,
        {},
        data,
        options.command,
        {model.name: model},
        options.device,
        options.precision,
        options.seed,
    ).save(out)
    print(f"The record is {out}")


def _beside_untrained(model: Classifier, photos: PhotoSet, seed: int) -> dict[str, Any]:
    """Δ and its spread, for what was covered and for each layer. A ZFNet is its own control."""
    with seeded(seed, torch.device("cpu")):
        control = ZFNet(model.architecture if isinstance(model, ZFNet) else PAPER)
        initialise(control, "he")
    nets = {model.name: model, "an untrained ZFNet": place(control, device_of(model)).eval()}
    return {
        name: {
            what: {n: [round(value, 4) for value in delta] for n, delta in layers.items()}
            for what, layers in correspondence(
                net, align(net, dog_faces(photos)), seed=seed
            ).items()
        }
        for name, net in nets.items()
    }


def _occlude_each(
    model: Classifier, photos: PhotoSet, classes: list[Any], fill: str
) -> dict[str, Any]:
    """Fig. 6's numbers for each photo, following its class or else the model's answer."""
    if len(classes) != len(photos):
        raise ValueError(f"--classes has {len(classes)} names for {len(photos)} photos.")
    steps, files, results = model.preprocessing, photos.files, {}
    for (n,), squares in stream_squares(photos, steps, 1, "occluding"):
        x = steps.inputs(squares, device_of(model))
        row = dependence(model, x, classes[n], fill=fill)
        results[files[n]] = {
            "class": model.class_names[row.label],
            "answer": model.class_names[int(row.result.clean_logits.argmax())],
            "square": {"size": row.result.size, "stride": row.result.stride, "fill": fill},
            "channel": row.channel,
            "summary": {key: round(value, 4) for key, value in row.summary().items()},
            "map_lowest_at": row.centre_of_lowest(row.activity),
            "class_lowest_at": row.centre_of_lowest(row.probability),
            "winners": row.winners(),
        }
    return results
