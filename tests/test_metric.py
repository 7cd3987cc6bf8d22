"""The dense-captioning mAP, on cases worked by hand, and the two language scores."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import BRIEF, SMALL, random_boxes, seeds
from PIL import Image

from helpers.cli import main
from helpers.datasets.annotations import load_regions
from helpers.datasets.regions import Annotated
from helpers.densecap import meteor
from helpers.densecap.boxes import to_xywh
from helpers.densecap.meteor import Meteor, meteor_problem, scorer, word_score
from helpers.densecap.metric import average_precision, evaluate, match, merge_truth
from helpers.densecap.results import Regions, load_results, save_results
from helpers.densecap.runs import train
from helpers.densecap.training import Trainer

LEFT, RIGHT, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]
needs_java = pytest.mark.skipif(
    bool(meteor_problem()) and not os.environ.get("CI"), reason="no METEOR here"
)


def truth(*regions):
    boxes = np.array([box for box, _ in regions], "f").reshape(-1, 4)
    return Annotated(Path("a.jpg"), (100, 100), boxes, [[phrase] for _, phrase in regions])


def said(*regions):
    boxes = torch.tensor([box for box, _ in regions]).float().view(-1, 4)
    return Regions(boxes, -torch.arange(len(regions)).float(), [phrase for _, phrase in regions])


TWO = truth((LEFT, "dog"), (RIGHT, "cat"))


def test_average_precision_by_hand():
    # Precision 1 up to recall 1/2 (51 levels), then 2/3 (50 levels).
    assert average_precision(np.array([1, 0, 1]), 2) == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert average_precision(np.array([0, 1]), 4) == pytest.approx(26 * 0.5 / 101)
    assert average_precision(np.array([]), 3) == 0


def test_merging_starts_from_the_box_with_most_neighbours():
    chain = torch.tensor([[0.0, 0, 10, 10], [1.5, 0, 11.5, 10], [3, 0, 13, 10], FAR])
    boxes, references = merge_truth(chain, [["a"], ["b"], ["c"], ["d", "e"]])
    assert boxes.tolist() == [[1.5, 0, 11.5, 10], FAR]
    assert references == [["a", "b", "c"], ["d", "e"]]


def test_two_thousand_true_boxes_merge_in_little_memory():
    code = """
import re, torch
from helpers.core.device import keep_freed_memory
from helpers.densecap.metric import merge_truth
keep_freed_memory()
boxes = torch.arange(2000.0)[:, None] * torch.tensor([20, 0, 20, 0]) + torch.tensor([0, 0, 9, 9])
assert merge_truth(boxes, [["a"]] * 2000)[0].equal(boxes)
# Not ru_maxrss, which a process inherits from its parent.
print(re.search(r"VmHWM:.*?([0-9]+)", open("/proc/self/status").read())[1])
"""
    if sys.platform != "linux":
        pytest.skip("other systems count memory in other units")
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 2 * 10**6


def test_a_poor_detection_uses_up_its_box_and_a_stray_one_claims_nothing():
    found = said((FAR, "cat"), ([9, 9, 12, 12], "dog"), (LEFT, "dog"), (RIGHT, "cat"))
    assert match(found, TWO).first.tolist() == [False, True, False, True]
    assert match(found, TWO).kinds()[2:] == ["duplicate", "right"]
    assert evaluate([found], [TWO]).grid().mean() == pytest.approx(100 * 51 / 4 / 101)


def test_iou_must_reach_its_level_and_language_pass_its_own():
    one = truth((LEFT, "dog"))
    grid = evaluate([said(([0, 0, 10, 5], "x"))], [one], lambda *_: 0.1).grid()
    assert (grid[:3, :2] == 100).all() and grid.sum() == 600
    summary = evaluate([said((LEFT, "cat"))], [one]).summary()
    assert (summary["map"], summary["localisation"]) == (0, 100)


def test_photos_are_pooled_and_may_be_empty():
    found = [said((LEFT, "dog"), (RIGHT, "cat")), said(), said((LEFT, "dog"))]
    scored = evaluate(found, [TWO, TWO, truth()])
    assert scored.grid().mean() == pytest.approx(100 * (26 + 25 * 2 / 3) / 101)


@seeds
def test_properties(seed):
    def some(seed, count):
        return [(box, f"a w{n % 2}") for n, box in enumerate(random_boxes(seed, count).tolist())]

    photos = [truth(*some(seed + n, 6)) for n in range(3)]
    found = [said(*some(seed + n, 6)[::2], *some(seed + 9, 3)) for n in range(3)]
    for regions in found:
        regions.scores = torch.rand(len(regions))
    scored = evaluate(found, photos)
    grid = scored.grid()
    assert (np.diff(grid, axis=0) <= 1e-9).all() and (np.diff(grid, axis=1) <= 1e-9).all()
    assert np.allclose(evaluate(found[::-1], photos[::-1]).grid(), grid)
    twice = evaluate([found[0], found[0], found[2]], [photos[0], photos[0], photos[2]])
    assert np.allclose(scored.grid(counts=np.array([2, 0, 1])), twice.grid())
    merged = [merge_truth(torch.from_numpy(p.boxes), p.phrases) for p in photos]
    perfect = [Regions(b, torch.rand(len(b)), [r[0] for r in refs]) for b, refs in merged]
    assert evaluate(perfect, photos).summary()["map"] == 100


def test_the_word_score_by_hand():
    assert word_score("A dog!", ["the cat", "a dog"]) == pytest.approx(1)
    assert word_score("a dog", ["a cat"]) == pytest.approx(0.25 * 0.4)
    assert word_score("", ["a cat"]) == word_score("dog", ["cat"]) == word_score("dog", []) == 0


@needs_java
def test_meteor_with_a_space_in_its_path_and_awkward_captions(tmp_path, monkeypatch):
    folder = shutil.copytree(meteor._jar().parent, tmp_path / "my programs")
    monkeypatch.setattr(meteor, "_jar", lambda: folder / "meteor-1.5.jar")
    score = Meteor()
    try:
        assert score("a ||| dog\n", ["the cat", "A dog."]) == 1
        assert score("", ["a dog"]) == score("犬", ["a dog"]) == 0
        assert score("a kid", ["a child"]) > 0.5 > word_score("a kid", ["a child"])  # a synonym
        for pair in (("a dog", ["a black dog"]), ("red shirt", ["a shirt in red"])):
            assert score(*pair) == pytest.approx(word_score(*pair))
    finally:
        score.process.kill()
    with pytest.raises(OSError, match="METEOR stopped"):
        score("a horse", ["a cow"])


def test_without_java_it_says_so_and_never_swaps_the_score(monkeypatch, capsys):
    meteor._meteor.cache_clear()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(FileNotFoundError, match="METEOR needs"):
        scorer("meteor")
    assert main(["evaluate", "bundled"]) == 1 and "--score words" in capsys.readouterr().err


def test_evaluate_reads_our_results_and_the_releases(capsys):
    photos, ours, theirs = load_regions(), {}, []
    for photo in photos:
        boxes, references = merge_truth(torch.from_numpy(photo.boxes), photo.phrases)
        ours[photo.path.name] = found = Regions(
            boxes, torch.rand(len(boxes)), [r[0] for r in references]
        )
        resized = to_xywh(boxes * 720 / max(photo.size) + 1).tolist()
        entry = {"boxes": resized, "scores": found.scores.tolist(), "captions": found.captions}
        theirs.append({"img_name": photo.path.name, **entry})
    save_results("ours.json", ours, {})
    Path("theirs.json").write_text(json.dumps({"opt": {"image_size": 720}, "results": theirs}))
    first = photos[0]
    back = load_results("theirs.json").in_photo(first.path.name, first.size)
    torch.testing.assert_close(back.boxes, ours[first.path.name].boxes, atol=1e-3, rtol=0)
    save_results("one.json", {first.path.name: back}, {})
    files = ["ours.json", "theirs.json", "one.json"]
    assert main(["evaluate", "bundled", "--score", "words", "--json", "--results", *files]) == 0
    output = capsys.readouterr()
    rows = json.loads(output.out)["rows"]
    assert [row["map"] for row in rows[:2]] == [100, 100] and 0 < rows[2]["map"] < 6
    assert main(["evaluate", "bundled", "--results", "ours.json", "--out", "ours.json"]) == 1
    assert len(load_results("ours.json").regions) == len(photos)
    assert rows[2]["difference"][1] < 0 and f"lacks {len(photos) - 1} photo" in output.err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scores": []}, "1 boxes, 0 scores"),
        ({"boxes": [[1, 2, 3]]}, "faulty value"),
        ({"boxes": [[1, 2, -3, 4]]}, "negative size"),
        ({"captions": [None]}, "not a text"),
    ],
)
def test_faulty_results_are_explained(change, cause):
    entry = {"img_name": "a.jpg", "boxes": [[1, 2, 3, 4]], "scores": [1], "captions": ["x"]}
    Path("r.json").write_text(json.dumps({"results": [entry | change]}))
    with pytest.raises(ValueError, match=f"Result 1 of r.json.*{cause}"):
        load_results("r.json")


def write_set(splits):
    """A regions.json for photos with these files and splits, each with two boxes."""
    regions = [{"box": box, "phrases": "a dog"} for box in ([30, 20, 30, 40], [50, 60, 20, 20])]
    for n, file in enumerate(splits):
        Path("set", file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (100, 100), (40 * n, 0, 0)).save(Path("set", file))
    photos = [{"file": file, "split": split, "regions": regions} for file, split in splits.items()]
    Path("set/regions.json").write_text(json.dumps({"photos": photos}))


def scored(capsys, name, *options, boxes=((30, 20, 30, 40), (50, 60, 20, 20)), opt=None):
    """The mAP of one result, or the error."""
    entry = {"img_name": name, "boxes": boxes, "scores": [2, 1], "captions": ["a dog"] * 2}
    Path("r.json").write_text(json.dumps({"opt": opt, "results": [entry]}))
    failed = main(
        ["evaluate", "set", "--score", "words", "--json", "--results", "r.json", *options]
    )
    output = capsys.readouterr()
    return output.err if failed else json.loads(output.out)["map"]


def test_a_result_that_fits_a_photo_of_another_split_is_refused(capsys):
    write_set({"a/x.jpg": "train", "b/x.jpg": "val"})
    assert "could be b/x.jpg or a/x.jpg" in scored(capsys, "x.jpg")
    assert "None of the photos" in scored(capsys, "a/x.jpg")
    assert scored(capsys, "b/x.jpg") == 100


@pytest.mark.parametrize("others", [{}, {"y.jpg": "train"}])
def test_without_val_the_test_split_is_scored(capsys, others):
    write_set({"x.jpg": "test"} | others)
    assert scored(capsys, "x.jpg") == 100


def test_a_model_is_scored_on_what_it_learnt_from_only_when_asked(described, capsys):
    train(Trainer(load_regions(described), SMALL, replace(BRIEF, epochs=1)), "run")
    shutil.copytree(described, "renamed")
    options = ["--model", "run", "--score", "words", "--most", "1"]
    for data in (str(described), "renamed"):
        assert main(["evaluate", data, *options]) == 1
        assert "learnt from it" in capsys.readouterr().err
    assert main(["evaluate", "renamed", *options, "--split", "train"]) == 0
    write_set({"x.jpg": "train"})
    assert main(["evaluate", "set", *options]) == 0


def test_boxes_of_another_convention_are_named(capsys):
    write_set({"x.jpg": "val"})
    corners, shares = [[30, 20, 60, 60], [50, 60, 70, 80]], [[0.3, 0.2, 0.3, 0.4]] * 2
    assert "look like corners" in scored(capsys, "x.jpg", boxes=corners)
    assert "look like shares" in scored(capsys, "x.jpg", boxes=shares)
    assert scored(capsys, "x.jpg", boxes=corners, opt={"box_format": "xywh"}) < 20
    assert scored(capsys, "x.jpg", boxes=[[30, 20, 30, 40]] * 2) == pytest.approx(50.5, abs=0.01)


def test_photos_of_one_name_are_told_apart_or_refused():
    save_results("r.json", {"a/x.jpg": said(), "b/x.jpg": said(), "y.jpg": said()}, {})
    results = load_results("r.json")
    assert results.names_for(["set/b/x.jpg", "c/x.jpg", "c/y.jpg"]) == ["b/x.jpg", None, "y.jpg"]
    for files in (["x.jpg"], ["a/y.jpg", "b/y.jpg"]):
        with pytest.raises(ValueError, match="could"):
            results.names_for(files)
