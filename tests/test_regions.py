"""The three readers of region annotations, on small files of our own making."""

import json
import random
import shutil
import unicodedata
from pathlib import Path

import pytest
from conftest import bundled, seeds
from PIL import ExifTags, Image

from helpers.datasets.annotations import load_regions, save_regions, splits_of
from helpers.datasets.words import Vocabulary, plain

DOG = {"box": [10, 20, 30, 40], "phrases": ["A brown dog."]}


def photo(path, size=(100, 80)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    bundled("cow").resize(size).save(path)


def write(photos, encoding="utf-8", **more):
    photo("mine/a.jpg")
    text = json.dumps({"photos": photos, **more}, ensure_ascii=False, indent=1)
    Path("mine/regions.json").write_text(text, encoding, newline="\r\n")
    return "mine"


def test_plain_words():
    assert plain(" A man 's  T-shirt, (red) - don’t!\n|||") == "a mans t-shirt red dont"
    assert plain(unicodedata.normalize("NFD", "Café हिंदी")) == "café हिंदी"


def test_vocabulary():
    words = Vocabulary.count(["a dog", "a dog", "a cat"], least=2)
    assert words.words == ["<END>", "<UNK>", "a", "dog"] and words.encode("A cat") == [2, 1, 0]
    assert words.decode([2, 3, 0, 2]) == "a dog" and words.unknown("a dgo") == {"dgo": ["dog"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding):
    photo(unicodedata.normalize("NFD", "mine/sub/café.JPG"))
    region = {"box": [1.5, 2, 3, 4], "phrases": "Un café"}
    (found,) = load_regions(write([{"file": "sub\\café.JPG", "regions": [region]}], encoding))
    assert found.boxes.tolist() == [[1.5, 2, 4.5, 6]] and found.phrases == [("un café",)]


def test_faulty_regions_are_clipped_or_dropped_and_counted():
    boxes = [[5, -904, 9, 25], [5, -2, 9, 25], [5, 5, 0, 9], [90, 70, 50, 50], [9, 9, -5, 5]]
    regions = [{"box": box, "phrases": "a thing"} for box in boxes] + [DOG | {"phrases": [" . "]}]
    broken = [{"file": name, "regions": [DOG]} for name in ("gone.jpg", "cut.jpg")]
    folder = write([{"file": "a.jpg", "regions": regions}, *broken])
    Path("mine/cut.jpg").write_bytes(Path("mine/a.jpg").read_bytes()[:-200])
    with pytest.warns(UserWarning, match="gone.jpg"):
        found = load_regions(folder)
    assert found[0].boxes.tolist() == [[5, 0, 14, 23], [90, 70, 100, 80]]
    assert dict(found.repairs) == {
        "regions with no words": 1,
        "boxes empty or outside the photo": 3,
        "boxes clipped": 2,
        "photos missing or unreadable": 2,
    }


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "heic", "webp"])
def test_boxes_are_in_the_upright_photo(suffix):
    folder, exif = write([{"file": f"b.{suffix}", "regions": [DOG]}]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    bundled("cow").resize((100, 40)).save(f"mine/b.{suffix}", exif=exif.tobytes())
    (found,) = load_regions(folder)
    assert found.size == (40, 100) and found.boxes.tolist() == [[10, 20, 40, 60]]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"regions": [DOG | {"box": [1, 2, 3]}]}, r"photo 2 \(b.jpg\), region 1.*four numbers"),
        ({"regions": [DOG | {"box": ["1", 2, 3, 4]}]}, "four numbers"),
        ({"regions": [DOG | {"box": [1, 2, 3, float("nan")]}]}, "four numbers"),
        ({"regions": [DOG | {"box": [0.1, 0.2, 0.5, 0.5]}]}, "looks like shares"),
        ({"regions": [{"box": [1, 2, 3, 4], "phrase": "x"}]}, 'lacks "phrases".*key "phrase"'),
        ({"regions": [DOG | {"phrases": [1]}]}, "list of texts"),
        ({"regions": DOG}, "must be a list"),
        ({"split": "dev"}, "train, val or test"),
        ({"file": "./a.jpg"}, "listed twice"),
        ({"file": "../a.jpg"}, "a name below"),
    ],
)
def test_an_ambiguous_entry_is_named(entry, cause):
    photos = [{"file": "a.jpg", "regions": [DOG]}, {"file": "b.jpg", "regions": []} | entry]
    with pytest.raises(ValueError, match=f"regions.json.*{cause}"):
        load_regions(write(photos))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"photos": [], "photos": []}', "given twice"),
        (b'{"photos": [\n{"file": "a.jpg",}]}', "line 2"),
        ('{"photos": "café"}'.encode("cp1252"), "not UTF-8"),
        (b'{"photos": [], "version": 2}', "Upgrade"),
        (b"", "not valid JSON"),
    ],
)
def test_a_faulty_file_is_explained(content, cause):
    Path(write([]), "regions.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_regions("mine")


@seeds
def test_saving_and_reading_again_changes_nothing(seed):
    draw = random.Random(seed)
    regions = [
        {
            "box": [draw.randint(-20, 90), draw.randint(-20, 70), *draw.choices(range(2, 90), k=2)],
            "phrases": ["".join(draw.choices("aB é'-.\n\"|犬", k=9)) for _ in range(2)],
        }
        for _ in range(8)
    ]
    (first,) = found = load_regions(write([{"file": "a.jpg", "regions": [DOG, *regions]}]))
    assert (first.boxes >= 0).all() and (first.boxes[:, 2:] <= (100, 80)).all()
    save_regions(found, "mine/regions.json")
    (second,) = load_regions("mine")
    assert (second.boxes == first.boxes).all() and second.phrases == first.phrases


def test_splits():
    photo("mine/b.jpg", (90, 80))
    photos = [{"file": "a.jpg", "regions": [DOG]}, {"file": "b.jpg", "regions": [DOG]}]
    folder = write([photos[0], photos[1] | {"split": "val"}])
    assert splits_of(folder) == ["train", "val"] and len(load_regions(folder, "all")) == 2
    assert [found.path.name for found in load_regions(folder, "val")] == ["b.jpg"]
    with pytest.raises(ValueError, match="no 'test' split"):
        load_regions(folder, "test")


@pytest.mark.parametrize("name", ["7.jpg", "7_1a2b.jpg"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_flickr(name, encoding):
    def thing(names, box):
        sides = "".join(f"<{k}>{v}</{k}>" for k, v in zip(SIDES, box, strict=True))
        named = "".join(f"<name>{name}</name>" for name in names)
        return f"<object>{named}<bndbox>{sides}</bndbox></object>"

    SIDES = ("xmin", "ymin", "xmax", "ymax")
    scene = "<object><name>3</name><scene>1</scene></object>"
    things = thing([1, 2], [1, 1, 9, 9]) + thing([1], [21, 5, 30, 40])
    files = {
        "val.txt": "7\n",
        "Annotations/7.xml": f"<a>{things}{scene}</a>",
        "Sentences/7.txt": "[/EN#1/animals Two cows] by [/EN#3/scene a barn] .\n"
        "[/EN#1/animals/other Cattle] , with [/EN#2/animals a calf] .\n",
    }
    photo(f"set/images/{name}")
    for file, text in files.items():
        Path("set", file).parent.mkdir(exist_ok=True)
        Path("set", file).write_text(text, encoding, newline="\r\n")
    (found,) = load_regions("set", "val")
    assert found.boxes.tolist() == [[0, 0, 30, 40], [0, 0, 9, 9]]
    assert found.phrases == [("two cows", "cattle"), ("a calf",)]
    assert found.sentences == ("two cows by a barn", "cattle with a calf")
    Path("set/Annotations/7.xml").write_text("<a>")
    with pytest.raises(ValueError, match="7.xml is not"):
        load_regions("set", "val")


@pytest.mark.parametrize("keys", [("id", "id", "image"), ("image_id", "region_id", "image_id")])
def test_visual_genome(keys):
    def entry(number, count):
        phrases = ["There is a RED bus.", "word " * 11, *["a tree"] * (count - 1)]
        place = {keys[1]: 9, keys[2]: number, "x": 1, "y": 2, "width": 10, "height": 20}
        photo(f"vg/VG_100K/{number}.jpg")
        return {keys[0]: number, "regions": [place | {"phrase": phrase} for phrase in phrases]}

    text = json.dumps([entry(1, 19), entry(2, 20), entry(3, 50), entry(4, 51)])
    (file := Path("vg/region_descriptions.json")).write_text(text, "utf-8-sig")
    found = load_regions("vg")
    assert [(p.path.stem, len(p.boxes)) for p in found] == [("2", 20), ("3", 50)]
    assert found[0].phrases[0] == ("a red bus",) and found[0].boxes[0].tolist() == [1, 2, 11, 22]
    Path("vg/densecap_splits.json").write_text('{"train": [1, 2], "val": [4], "test": [99]}')
    assert [p.path.stem for p in load_regions("vg", "val")] == ["4"]
    assert len(load_regions("vg", "all")) == 4
    with pytest.raises(ValueError, match="not in the test list"):
        load_regions("vg", "test")
    for faulty, cause in ((text[:-9], "not whole JSON"), ('[{"id": 1}]', "Entry 1 .* 'regions'")):
        file.write_text(faulty)
        with pytest.raises(ValueError, match=cause):
            load_regions("vg")


def test_the_bundled_regions_need_no_repair():
    found = load_regions()
    assert len(found) >= 29 and not any(found.repairs.values()) and "model-labelled" in found.name


def test_a_folder_without_regions(classes):
    shutil.rmtree(classes / "fish")
    with pytest.raises(FileNotFoundError, match="needs a regions.json"):
        load_regions(classes)
