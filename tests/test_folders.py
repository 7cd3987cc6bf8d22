"""Folders as people download and keep them."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
from conftest import QUICK, TINY, TINY_OPTIONS
from PIL import Image

from helpers.cli import main
from helpers.convnet.training import Trainer
from helpers.convnet.transfer import Protocol
from helpers.datasets.annotations import load_regions
from helpers.datasets.folders import class_folder, photo_folder, train_and_val
from helpers.datasets.layouts import split_folder

STORED = Path(__file__).parent / "stored" / "v1"


def fill(*folders, count=2):
    """Photos that all differ. A * stands for both cat and dog."""
    for folder in {Path("set", f.replace("*", pet)) for f in folders for pet in ("cat", "dog")}:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / f"{n}.png" for n in range(count)):
            Image.new("RGB", (8, 8), zlib.crc32(bytes(path)) >> 8).save(path)


@pytest.mark.parametrize(
    ("training", "held"),
    [
        ("train/*", "val/*"),
        ("TRAIN/*", "Valid/*"),
        ("training/*", "testing/*"),
        ("train/*", "dev/*"),
        ("training_set/*", "test_set/*"),
        ("Training Data/*", "Validation Data/*"),
        ("trainset/*", "testData/*"),
        ("pets-train2017/*", "pets-val2017/*"),
        ("seg_train/seg_train/*", "seg_test/seg_test/*"),
        ("archive/pets/train/*", "archive/pets/test/*"),
        ("train/images/*", "val/images/*"),
        ("*/train", "*/test"),
        ("train/*", None),
        ("archive/*", None),
    ],
)
def test_splits_are_splits(training, held):
    fill(training, count=3)
    fill(*[held] * bool(held))
    train, val = train_and_val("set")
    assert train.class_names == ["cat", "dog"] and train.labels == [0, 0, 0, 1, 1, 1]
    assert train.paths == sorted(Path("set").glob(f"{training}/*")) and not train.left_out
    if held:
        assert val.paths == sorted(Path("set").glob(f"{held}/*")) and val.labels == [0, 0, 1, 1]
    else:
        assert val is None


def test_a_split_is_found_by_any_spelling():
    fill("pets/Training/*", "pets/valid/*")
    assert split_folder(Path("set"), "val") == Path("set/pets/valid")


@pytest.mark.parametrize("names", [["bird", "train"], ["car", "test tube", "train station"]])
def test_classes_that_sound_like_splits(names):
    fill(*names)
    assert train_and_val("set")[0].class_names == names


@pytest.mark.parametrize(
    ("folders", "readings"),
    [
        (["train", "test1"], "splits or classes"),
        (["val/*", "test/*"], "splits or classes"),
        (["train/steam", "train/diesel", "car"], "the training split, or one class beside car"),
        (["train_a/*", "train_b/*", "val/*"], "train_a or .*train_b"),
        (["small/train/*", "large/train/*"], "a set with its own splits, or one class"),
        (["train/*", "val/cat", "val/cow"], "Not in both .*: cow, dog"),
    ],
)
def test_two_readings_stop_it(folders, readings):
    fill(*folders)
    with pytest.raises(ValueError, match=readings):
        train_and_val("set")


def test_all_that_is_left_out_is_named():
    fill("train/*", "train", "val", "testing/*", "seg_pred", "train_extra/*", "")
    Path("set/train/cat/raw.CR2").touch()
    train, val = train_and_val("set")
    assert (len(train), val.name) == (4, "set testing")
    assert [line.replace("\\", "/") for line in train.left_out] == [
        "2 photo(s) in no class, such as set/train/0.png",
        "1 file(s) of no photo format, such as set/train/cat/raw.CR2",
        "2 photo(s) in no class, such as set/0.png",
        "set/seg_pred, with 2 photo(s)",
        "set/train_extra, with 4 photo(s)",
        "set/val, with 2 photo(s)",
    ]


@pytest.mark.parametrize(
    ("command", "first_work"),
    [
        ("train set", "train_zfnet.Trainer"),
        ("ablate set", "ablate.Trainer"),
        ("transfer set", "transfer.table_rows"),
        ("probe top set", "probe.load_model"),
        ("overlap set set", "overlap.closest_pairs"),
        ("caption set", "caption.load_captioner"),
        ("search set dog", "search.load_captioner"),
    ],
)
def test_every_command_first_says_what_it_found(command, first_work, monkeypatch, capsys):
    def stop(*_):
        raise KeyboardInterrupt

    fill("train/*", "val/*")
    shutil.copy("set/train/cat/0.png", "set/train/dog/twin.png")
    Path("set/train/cat/raw.CR2").touch()
    monkeypatch.setattr(f"helpers.cli.{first_work}", stop)
    assert main(command.split()) == 130
    said = capsys.readouterr().err
    assert "copies: 1, such as" in said and "left out: 1 file(s) of no photo format" in said
    if command.split()[0] in ("train", "ablate", "transfer"):
        assert "classes: cat (2), dog (3)" in said and "copies in another class: 1" in said
        assert "set val: 4 photos in 2 classes" in said
    else:
        assert "Found set: 9 photos" in said


@pytest.mark.parametrize("linked", [False, True])
def test_folders_that_link_to_each_other_are_read_once(linked):
    fill("*", count=4)
    for name, other in (("cat", "dog"), ("dog", "cat")):
        Path("set", name, "see also").symlink_to(f"../{other}")
    if linked:
        Path("links").mkdir()
        for name in ("cat", "dog"):
            Path("links", name).symlink_to(f"../set/{name}")
    root, files = (
        "links" if linked else "set",
        [f"{c}/{n}.png" for c in ("cat", "dog") for n in range(4)],
    )
    assert train_and_val(root)[0].files == files and len(class_folder(root).left_out) == 2
    assert sorted(p.resolve() for p in photo_folder(root).paths) == [
        Path("set", f).resolve() for f in files
    ]


def test_a_link_to_itself_is_skipped_and_named(capsys):
    fill("cat", count=1)
    for name in ("loop.jpg", "loop"):
        Path("set", name).symlink_to(name)
    word = json.loads((STORED / "fcln-outputs.json").read_bytes())["captions"][0]
    assert main(["search", "set", word, "--json", "--model", str(STORED / "fcln.safetensors")]) == 0
    output = capsys.readouterr()
    assert [hit["file"] for hit in json.loads(output.out)[word]] == ["cat/0.png"]
    assert "Skipped 1 unreadable" in output.err and "loop.jpg" in output.err


def test_copies_never_straddle_a_split(classes):
    for path in list(classes.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    trainer = Trainer(photos := class_folder(classes), TINY, QUICK)
    for sides in (*Protocol(3).splits(photos), (trainer.rows, trainer.held_out)):
        learn, test = ({photos.paths[n].read_bytes() for n in side} for side in sides)
        assert learn and test and learn.isdisjoint(test) and len(learn | test) == 18


def test_copies_of_training_photos_are_not_scored(classes, capsys):
    for split in ("train", "val"):
        shutil.copytree(classes, Path("set", split))
    assert main(["train", "set", *TINY_OPTIONS, "--epochs", "1"]) == 0
    output = capsys.readouterr()
    assert "val: top-1" not in output.out and "18 photo(s) of set val that are also" in output.err
    fill("val/fish", count=1)
    assert train_and_val("set")[1].files == ["fish/0.png"]


def test_copies_of_described_photos_never_straddle_a_split():
    fill("a", count=6)
    fill("c", count=1)
    shutil.copytree("set/a", "set/b")
    shutil.copy("set/a/0.png", "set/c/twin.png")
    regions = [{"box": [0, 0, 4, 4], "phrases": "a dot"}]
    photos = [
        {"file": file, "split": "val" if file[0] == "c" else "train", "regions": regions}
        for file in photo_folder("set").files
    ]
    Path("set/regions.json").write_text(json.dumps({"photos": photos}))
    val = load_regions("set", "val")
    assert val.photo_set().files == ["c/0.png"] and "copies from an earlier split: 1" in repr(val)
    learn, aside = ([p.path.name for p in side] for side in load_regions("set").set_aside(4))
    assert aside and len(learn + aside) == 12 and set(learn).isdisjoint(aside)
