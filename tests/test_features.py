"""Top activations, evolution, invariance and correspondence."""

import copy

import pytest
import torch
from conftest import bundled
from PIL import Image
from torch.testing import assert_close

from helpers import load_image, project, show
from helpers.cli import main
from helpers.convnet.layers import stream
from helpers.convnet.loading import load_snapshots
from helpers.core.checkpoints import weights_fingerprint
from helpers.core.records import load_record
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.faces import DOGS, Face, bundled_faces, dog_faces
from helpers.datasets.folders import photo_folder
from helpers.probes.correspondence import align, correspondence, disagreement
from helpers.probes.evolution import filter_nearness, nearness
from helpers.probes.fields import crop, receptive_field
from helpers.probes.invariance import Responder, transform
from helpers.probes.top import excited_by, load_index, top_activations


def inputs(model, photos):
    return torch.cat([model.preprocess(load_image(path)) for path in photos.paths])


@torch.no_grad()
def test_the_streamed_top_nine_are_the_true_ones(zfnet):
    photos = bundled_photos().sample(40)
    index, xs = top_activations(zfnet, photos), inputs(zfnet, photos)
    for layer, top in index.layers.items():
        maps = zfnet.up_to(layer)(xs)
        assert_close(top.values, maps.amax((2, 3)).T.topk(9).values, atol=1e-4, rtol=1e-4)
        rows = torch.tensor([photos.paths.index(path) for path in index.photos.paths])[top.photos]
        there = maps[rows, torch.arange(len(rows))[:, None], *top.positions.unbind(2)]
        assert_close(there, top.values, atol=1e-4, rtol=1e-4)
        assert all(len(set(nine)) == 9 for nine in rows.tolist())

    gallery, top = index.gallery("relu5", [3, 7]), index.layers["relu5"]
    x = zfnet.preprocess(load_image(index.photos.paths[top.photos[7, 2]]))
    box = receptive_field(zfnet, "relu5").box(top.positions[7, 2])
    whole = crop(project(zfnet, x, "relu5", 7), box)
    assert (gallery.projections[1, 2] - whole).norm() < 1e-3 * whole.norm()
    values = index.model.up_to("relu5")(xs[:1]).amax((0, 2, 3))
    assert excited_by(index, values, "relu5")[0][0].item() == pytest.approx(1, abs=1e-4)


def test_the_cache_serves_only_the_same_weights_and_photos(zfnet, classes, monkeypatch):
    def values(model):
        return top_activations(model, photo_folder(classes), ["relu1"]).layers["relu1"].values

    first, louder = values(zfnet), copy.deepcopy(zfnet)
    with monkeypatch.context() as patch:
        patch.setattr("helpers.probes.top.stream", None)
        assert torch.equal(values(zfnet), first)
    for weight in louder.conv1.parameters():
        weight.data *= 2
    assert_close(values(louder), 2 * first)
    Image.effect_noise((256, 256), 200).save(photo_folder(classes).paths[0])
    assert not torch.equal(values(zfnet), first)


def test_a_saved_index_is_tied_to_its_weights_and_photos(zfnet, classes):
    assert main(["probe", "top", str(classes), "--out", "index.safetensors"]) == 0
    moved = photo_folder(classes.rename("elsewhere"))
    assert load_index("index.safetensors", zfnet, moved).gallery("relu2", [0]).values.shape == (
        1,
        9,
    )
    with pytest.raises(ValueError, match="other weights"):
        load_index("index.safetensors", load_snapshots()[64], moved)
    with pytest.raises(ValueError, match="other photos"):
        load_index("index.safetensors", zfnet, photo_folder("elsewhere/fish"))


def test_nearness_is_the_mean_correlation(zfnet):
    snapshots, photos = {1: load_snapshots()[5], 2: zfnet}, bundled_photos().sample(10)
    with torch.no_grad():
        a, b = (
            m.up_to("relu2")(inputs(m, photos)).transpose(0, 1).flatten(1)
            for m in snapshots.values()
        )
    each = torch.corrcoef(torch.cat([a, b]))[: len(a), len(a) :].diag().nan_to_num()
    assert nearness(snapshots, photos)["relu2"] == pytest.approx(
        [each[b.amax(1) > 0].mean().item(), 1], abs=1e-3
    )
    assert filter_nearness(snapshots)["conv5"][-1] == 1


def test_the_probe_command_writes_records(classes):
    assert main(["probe", "evolution", str(classes), "--most", "2", "--out", "a.json"]) == 0
    assert load_record("a.json").results["nearness"]["relu1"][-1] == 1
    assert (
        main(
            [
                "probe",
                "occlusion",
                "bundled",
                "--only",
                "church-worms",
                "--classes",
                "church",
                "--out",
                "b.json",
            ]
        )
        == 0
    )
    (row,) = load_record("b.json").results.values()
    assert row["answer"] == "church" and sum(row["winners"].values()) == 484


def test_correspondence_on_five_dogs_of_any_size(tmp_path, capsys):
    """Five copies of one photo stand in for Imagewoof. Only the landmarks tell them apart."""
    (folder := tmp_path / "woof").mkdir()
    photo = load_image(bundled_photos().find("black-dog-face"))
    for n, stem in enumerate(DOGS, start=1):
        photo.resize((160 * n, 120 * n)).save(folder / f"{stem}.JPEG")
    for face, points in zip(dog_faces(photo_folder(folder)), DOGS.values(), strict=True):
        assert_close(
            100 * torch.tensor(face.points) / torch.tensor(face.photo.size), torch.tensor(points)
        )
    assert main(["probe", "correspondence", str(folder), "--out", "dogs.json"]) == 0
    results = load_record("dogs.json").results
    assert list(results) == ["course ZFNet", "an untrained ZFNet"]
    trained, control = (table["nose"]["5"][0] for table in results.values())
    assert 0 < trained < 1 and 0 < control < 1 and trained != control
    ours, untrained, paper, *_ = show.recorded_deltas(load_record("dogs.json")).rows
    assert [row[4][:5] for row in (ours, untrained)] == [f"{trained:.3f}", f"{control:.3f}"]
    assert paper[4] == "0.079 ± 0.017"
    assert main(["probe", "correspondence", "bundled"]) == 1
    assert next(iter(DOGS)) in capsys.readouterr().err


def test_transforms_go_the_way_that_they_say():
    x = torch.rand(1, 3, 12, 12)
    assert_close(transform(x, turn=90), x.rot90(1, (2, 3)))
    assert_close(transform(x, shift=3)[:, :, 3:], x[:, :, :-3])
    assert_close(transform(x, scale=0.5)[:, :, 3:9, 3:9], torch.nn.functional.avg_pool2d(x, 2))


def test_no_change_means_no_distance(zfnet, church):
    response = Responder(zfnet, church, "church").sweep("shift", (0, 4))
    assert response.low[0] < 1e-4 and response.high[0] < 1e-4
    assert response.low[1] > response.high[1] > 0
    assert_close(response.probability[0], zfnet(church).softmax(1)[0, 4])


def test_disagreement_on_a_case_worked_by_hand():
    changes = torch.tensor([[1.0, -1, 0, 0], [2, 1, 0, 0], [0, 3, 0, -1]])
    assert disagreement(torch.ones(3, 4), 1 - changes).tolist() == [0.25, 0.75, 0.5]


def test_alignment_undoes_a_turn_and_twins_correspond_perfectly(zfnet):
    face = bundled_faces()[0]
    points = [(y, face.photo.width - x) for x, y in face.points]
    turned = Face("turned", face.photo.transpose(Image.Transpose.ROTATE_90), points)
    aligned = align(zfnet, [face, turned])
    assert (aligned.xs[0] - aligned.xs[1]).abs().mean() < 0.01
    deltas = correspondence(zfnet, align(zfnet, [face, face]), trials=1)
    assert deltas["nose"][5][0] == deltas["random, shared"][5][0] == 0 < deltas["random"][5][0]
    with pytest.raises(ValueError, match="three different points"):
        align(zfnet, [Face("flat", bundled("cow"), [(1, 1)] * 3)])


def test_streaming_gives_each_layers_own_output(zfnet, church):
    for layers in (["pool1", "relu2", "pool5"], ["relu1", "norm2", "relu7"]):
        for name, output in stream(zfnet, church, layers):
            torch.testing.assert_close(output, zfnet.up_to(name)(church))


def test_a_fingerprint_notices_an_edit_or_a_reordering():
    layer, seen = torch.nn.Linear(5, 4), set()
    weight = layer.weight.data
    for change in (lambda w: w, lambda w: w.flip(0), lambda w: w.flip(1), lambda w: w * 1.000001):
        weight.copy_(change(weight.clone()))
        seen.add(weights_fingerprint(layer))
    assert len(seen) == 4


@pytest.mark.parametrize("factor", [2, -1])
def test_a_fingerprint_notices_a_scaled_layer_of_round_size(factor):
    layer = torch.nn.Linear(512, 512)
    before = weights_fingerprint(layer)
    layer.weight.data *= factor
    assert weights_fingerprint(layer) != before
