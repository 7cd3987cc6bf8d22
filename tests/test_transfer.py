import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import bundled
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from torch.testing import assert_close

from helpers import load_image, load_log, load_model, occlusion, project, show
from helpers.cli import main
from helpers.convnet.features import Features, extract
from helpers.convnet.heads import classify, fit_softmax
from helpers.convnet.loading import save_model
from helpers.convnet.transfer import Protocol, fit_classifier, transfer, transfer_to_voc
from helpers.core.records import load_record
from helpers.datasets.folders import PhotoSet, class_folder, photo_folder
from helpers.datasets.voc import voc_split
from helpers.experiments.overlap import closest_pairs


def named(counts):
    labels = [n for n, count in enumerate(counts) for _ in range(count)]
    return PhotoSet(
        "toy", Path(), [Path(f"{n}.jpg") for n in range(len(labels))], labels, "abc"[: len(counts)]
    )


def test_splits_follow_the_protocol():
    photos = named([90, 31, 45])
    splits = Protocol(30, folds=3).splits(photos)
    for train, test in splits:
        assert not set(train) & set(test)
        assert torch.tensor(photos.labels)[train].bincount().tolist() == [30, 30, 30]
        assert torch.tensor(photos.labels)[test].bincount().tolist() == [50, 1, 15]
    assert splits[0] != splits[1] and splits == Protocol(30, folds=3).splits(photos)
    with pytest.raises(ValueError, match=r"b \(31\), c \(45\)"):
        Protocol(45).splits(photos)


def test_each_class_counts_equally():
    photos = named([52, 4])
    x = F.one_hot(torch.tensor(photos.labels)).float()
    ((_, test),) = Protocol(2, folds=1).splits(photos)
    x[test[-1]] = x[0]  # one of the small class's two test photos looks like the large class
    found = transfer(Features(photos, {7: x}, ""), Protocol(2, folds=1))
    assert found.folds == [75] and found.worst("ab")[0]["taken_for"] == "a"


def test_the_layer_is_chosen_on_training_photos_alone():
    photos, protocol = named([9, 9, 9]), Protocol(6, folds=1)
    telling = F.one_hot(torch.tensor(photos.labels)).float()
    ((train, test),) = protocol.splits(photos)
    good_in_training, good_in_test = telling.clone(), telling.clone()
    good_in_training[test], good_in_test[train] = 0, 0
    assert transfer(
        Features(photos, {5: good_in_training, 7: good_in_test}, ""), protocol
    ).layers == [5]


@pytest.mark.parametrize(("count", "width"), [(2, 200), (4, 200), (4, 6)])
def test_the_heads_are_scikit_learns_on_the_raw_features(count, width):
    labels = torch.arange(count).repeat(9)
    x, test = (
        F.normalize(torch.randn(len(labels), width) + 3 * F.one_hot(labels, width)) for _ in "ab"
    )
    weight, bias, c = fit_softmax(x, labels)
    expected = LogisticRegression(C=c, tol=1e-8, max_iter=5000).fit(x, labels).predict_proba(test)
    assert_close(
        (test @ weight.T + bias).softmax(1), torch.tensor(expected).float(), atol=0.03, rtol=0
    )
    answers, c = classify("svm", x, labels, test)
    assert answers.tolist() == SVC(C=c, kernel="linear").fit(x, labels).predict(test).tolist()
    assert classify("svm", x, labels, -test)[1] == c  # the test photos choose nothing


@pytest.mark.parametrize("layer", [1, 5, 7])
def test_your_own_classifier_is_saved_loaded_and_probed(zfnet, classes, layer):
    photos = class_folder(classes)
    save_model(fitted := fit_classifier(zfnet, photos, layer, "float32"), "mine.safetensors")
    mine = load_model("mine.safetensors")
    xs = torch.cat([mine.preprocess(load_image(path)) for path in photos.paths])
    features = extract(zfnet, photos, [layer], "float32").layers[layer]
    assert features.shape[1] == {1: 48 * 36, 5: 128 * 36, 7: 512}[layer]
    assert_close(mine[:-1](xs), features.float(), atol=1e-3, rtol=0)
    assert_close(mine(xs), fitted(xs), atol=0.02, rtol=0)
    assert (mine(xs).argmax(1) == torch.tensor(photos.labels)).float().mean() > 0.8
    assert project(mine, xs[:1], "conv1", 0).any()
    covered = xs[:1].clone()
    covered[..., :100, 62:162] = 0
    assert_close(occlusion(mine, xs[:1], 100, 62).logits[0, 1], mine(covered)[0], atol=1e-4, rtol=0)


def test_a_vgg_classifier_stores_only_its_head(classes, capsys):
    command = ["transfer", str(classes), "--per-class", "3", "--json", "--save", "mine.safetensors"]
    assert main(command) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["mean"] > 85 and len(printed["folds"]) == 5 and printed["std"] >= 0
    assert Path("mine.safetensors").stat().st_size < 100_000
    mine = load_model("mine.safetensors")
    assert (
        mine.class_names[mine(mine.preprocess(bundled("windmill-rhodes"))).argmax()] == "windmills"
    )
    assert main(command) == 1 and "exists" in capsys.readouterr().err


def test_the_tables_command(classes):
    options = [
        "--tables",
        "--per-class",
        "2",
        "--folds",
        "2",
        "--model",
        "zfnet",
        "dinov2",
        "scratch",
        "--out",
        "out",
    ]
    assert main(["transfer", str(classes), *options]) == 0
    rows = load_record("out/transfer-classes.json").results["rows"]
    with open("out/transfer-classes.csv", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert [float(line["fold_2"]) for line in lines] == [row["folds"][1] for row in rows]
    assert len(rows) == 10 + 2 + 1 and rows[-2]["mean"] > 85
    curve = show.learning_curve(load_record("out/transfer-classes.json")).axes[0].lines[0]
    assert curve.get_xydata().tolist() == [[1, rows[0]["mean"]], [2, rows[1]["mean"]]]


def test_records_of_one_data_set_make_one_table():
    others, ours = (load_record(f"transfer-caltech101{end}") for end in ("", "-zfnet-1k"))
    names = ["ZFNet-1k", "course ZFNet"]
    table = show.per_layer(others, ours, models=names)
    assert list(table.header[2:]) == [*names, "the paper's"]
    assert [row[2] for row in table.rows] == [row[2] for row in show.per_layer(ours).rows]
    assert ours.weights == load_log("zfnet-1k").weights
    *_, paper = show.transfer_table(part := load_record("transfer-caltech256-part")).rows
    assert "all 257 classes" in paper[0]
    for records, models, words in (
        ((ours, part), (), "one data set"),
        ((ours, ours), (), "called ZFNet-1k"),
        ((ours,), names, "no course ZFNet"),
    ):
        with pytest.raises(ValueError, match=words):
            show.transfer_table(*records, models=models)


def test_a_class_with_too_few_photos_is_named(classes, capsys):
    next((classes / "fish").iterdir()).unlink()
    assert main(["transfer", str(classes), "--model", "zfnet", "--per-class", "5"]) == 1
    assert "fish (5)" in capsys.readouterr().err


@pytest.fixture
def voc(classes):
    Path("voc/ImageSets/Main").mkdir(parents=True)
    Path("voc/JPEGImages").mkdir()
    paths = class_folder(classes).paths
    for split, chosen in (("train", paths[::2]), ("val", paths[1::2])):
        for name in ("birds", "fish", "windmills"):
            lines = [f"{path.stem} {1 if path.parent.name == name else -1:2}\n" for path in chosen]
            Path(f"voc/ImageSets/Main/{name}_{split}.txt").write_text("".join(lines))
    for path in paths:
        shutil.copy(path, "voc/JPEGImages")
    return Path("voc")


def test_voc_scores_by_average_precision_and_leaves_out_the_difficult(voc, vgg):
    listed = voc / "ImageSets/Main/windmills_val.txt"
    clean = listed.read_text(encoding="utf-8")
    assert transfer_to_voc(vgg, voc)["windmills"] == pytest.approx(100)
    listed.write_text(clean.replace("-1", " 1", 3))  # the birds are said to be windmills
    assert transfer_to_voc(vgg, voc)["windmills"] < 99
    listed.write_text(clean.replace("-1", " 0", 3))
    assert transfer_to_voc(vgg, voc)["windmills"] == pytest.approx(100)
    assert main(["transfer", "voc", "--model", "zfnet", "--out", "out"]) == 0
    assert "windmills" in Path("out/transfer-voc.csv").read_text(encoding="utf-8").splitlines()[0]


def test_voc_lists_as_people_save_them(voc):
    listed, marks = voc / "ImageSets/Main/fish_val.txt", voc_split(voc, "val")[1]
    listed.write_text(
        listed.read_text(encoding="utf-8").replace(" ", "\t") + "\n", "utf-8-sig", newline="\r\n"
    )
    assert torch.equal(voc_split(voc, "val")[1], marks)
    listed.write_text("\nhens yes\n")
    with pytest.raises(ValueError, match="fish_val.txt, line 2"):
        voc_split(voc, "val")


def test_overlap_finds_a_resized_and_darkened_copy(classes):
    Path("other").mkdir()
    bundled("hens").resize((150, 170)).point(lambda v: v * 0.7).save("other/copy.jpg", quality=50)
    bundled("igloo").save("other/new.jpg")
    copy, new = closest_pairs(photo_folder("other"), photo_folder(classes))
    assert copy[1:] == ("copy.jpg", "birds/hens.jpg") and copy[0] > 0.99 and new[0] < 0.8
    assert main(["overlap", "other", str(classes), "--out", "pairs.json"]) == 0
    assert sum(load_record("pairs.json").results["histogram"]) == 2


def test_a_classifier_from_some_of_the_features_at_hand(zfnet, classes):
    photos, rows = class_folder(classes), range(1, 18)
    some = extract(zfnet, photos).subset(rows)
    for layer in (None, 7):
        ours, afresh = (
            fit_classifier(zfnet, given, layer) for given in (some, photos.subset(rows))
        )
        assert_close(ours.state_dict(), afresh.state_dict(), atol=0.02, rtol=0)
    with pytest.raises(ValueError, match="and not 3"):
        fit_classifier(zfnet, some, 3)
    with pytest.raises(ValueError, match="not made by"):
        fit_classifier(zfnet, replace(some, weights="another net's"))
