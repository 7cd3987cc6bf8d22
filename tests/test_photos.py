import io
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import bundled
from PIL import Image, ImageCms, PngImagePlugin
from torchvision import transforms

from helpers import load_image
from helpers.datasets import images
from helpers.datasets.bundled import bundled_photos, credits
from helpers.datasets.decoding import decode
from helpers.datasets.folders import class_folder, train_and_val
from helpers.datasets.images import BadPhotoError, find_photos
from helpers.datasets.preprocessing import Preprocessing
from helpers.datasets.scales import lesson_photos

T = Image.Transpose
STORED_AS = {2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE}
STORED_AS |= {6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270}


@pytest.fixture
def photo():
    return bundled("lorikeet").resize((96, 64))


def difference(first, second):
    assert first.mode == "RGB" and first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "tif", "heic"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_every_orientation_comes_out_upright(photo, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"exif": exif} if suffix == "tif" else {"exif": exif.tobytes(), "quality": 95}
    photo.transpose(STORED_AS[orientation]).save(f"фото.{suffix}", **options)
    assert difference(load_image(f"фото.{suffix}"), photo) < 6


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("CMYK", "jpg"), ("P", "gif"), ("1", "bmp"), ("RGBA", "png"), ("LA", "png")],
)
def test_every_mode_becomes_rgb(photo, mode, suffix):
    photo.convert(mode).save(f"a.{suffix}", quality=95)
    assert difference(load_image(f"a.{suffix}"), photo.convert(mode)) < 3


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"), [("uint16", 65535, "png"), ("float32", 1, "tif")]
)
def test_deep_greys_are_scaled_and_not_clipped(photo, dtype, white, suffix):
    grey = photo.convert("L")
    Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype)).save(f"a.{suffix}")
    assert difference(load_image(f"a.{suffix}"), grey) < 0.01


def test_transparency_is_white():
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save("a.png")
    Image.new("P", (4, 4), 0).save("b.png", transparency=0)
    assert {load_image(name).getpixel((0, 0)) for name in ("a.png", "b.png")} == {(255, 255, 255)}


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(photo):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.merge("RGB", photo.split()[::-1]).save("a.png", icc_profile=swapped)
    photo.save("b.png", icc_profile=b"rubbish")
    assert (
        difference(load_image("a.png"), photo) < 1 and difference(load_image("b.png"), photo) == 0
    )


def test_bad_files_are_named(photo, tmp_path, monkeypatch):
    photo.save(whole := io.BytesIO(), "JPEG")
    for content, cause in ((b"", "empty"), (b"<html>", "none of"), (whole.getvalue()[:900], "cut")):
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(BadPhotoError, match=f"bad.jpg.*{cause}"):
            load_image(tmp_path / "bad.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(BadPhotoError, match="limit of 1,000 pixels"):
        load_image(whole)


@pytest.mark.parametrize("size", [(533, 300), (225, 227), (20, 20), (3000, 300), (301, 640)])
def test_cropping_is_torchvisions(size):
    photo, steps = bundled("cow").resize(size), Preprocessing()
    theirs = transforms.CenterCrop(224)(transforms.Resize(256)(photo))
    ours = steps.centre(steps.square(photo))
    assert np.abs(ours.numpy().astype(int) - np.asarray(theirs)).max() <= 2
    assert torch.equal(steps.restore(steps.normalise(ours[None])), ours)


def test_strays_are_no_photos_and_broken_files_are_named_every_time(classes):
    for stray in (".DS_Store", "birds/Thumbs.db", "birds/._a.jpg", ".ipynb_checkpoints/a.jpg"):
        (classes / stray).parent.mkdir(exist_ok=True)
        (classes / stray).write_text("x")
    (classes / "fish" / "empty.JPEG").touch()
    (classes / "fish" / "loop").symlink_to(classes)
    photos = class_folder(classes)
    assert photos.class_names == ["birds", "fish", "windmills"] and len(photos) == 19
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"(?s)Skipped 1 .*empty.JPEG"):
            decoded = decode(photos, Preprocessing(32, 36))
        assert list(decoded.photos.labels) == [0] * 6 + [1] * 6 + [2] * 6
        last = Preprocessing(32, 36).square(load_image(photos.paths[-1]))
        assert torch.equal(decoded.squares[-1], last)


def test_an_edited_photo_is_decoded_again_in_place_of_the_old(classes, tmp_path):
    decode(class_folder(classes), Preprocessing(32, 36))
    Image.new("RGB", (50, 50)).save(find_photos(classes)[0])
    assert not decode(class_folder(classes), Preprocessing(32, 36)).squares[0].any()
    assert len(list(tmp_path.glob("cache/decoded/*.bytes"))) == 1


def test_folders_that_are_no_set_of_classes(classes):
    with pytest.raises(ValueError, match="one subfolder"):
        class_folder(classes / "birds")
    (classes / "fish").rename(classes / "train")  # the kind that runs on rails
    assert train_and_val(classes)[0].class_names == ["birds", "train", "windmills"]
    (classes / "cats").mkdir()
    with pytest.raises(ValueError, match="no photos: cats"):
        class_folder(classes)


def test_a_missing_set_is_never_swapped_for_another():
    with pytest.raises(FileNotFoundError, match="seetell fetch imagenette"):
        lesson_photos("laptop")
    with pytest.raises(ValueError, match="'lapdog'"):
        lesson_photos("lapdog")


def test_every_bundled_photo_has_its_credit():
    photos = bundled_photos()
    assert len(photos) >= 200 and sorted(credits()) == sorted(photos.files)
    assert all(row[key] for row in credits().values() for key in ("author", "source", "licence"))


def test_a_faulty_exif_tag_does_not_spoil_the_photo(photo):
    exif = Image.Exif()
    exif[0x0112], exif[0x0128] = 6, 2
    unit_as_number, unit_as_text = b"\x01\x28\x00\x03", b"\x01\x28\x00\x02"
    assert unit_as_number in (tags := exif.tobytes())
    photo.transpose(STORED_AS[6]).save(
        "a.jpg", exif=tags.replace(unit_as_number, unit_as_text), quality=95
    )
    assert difference(load_image("a.jpg"), photo) < 6


def tiff(values, dtype, tags):
    """One uncompressed strip of greys, with tags that Pillow's own writer would not set."""
    values = np.array(values, dtype)
    formats = {"u": 1, "i": 2, "f": 3}
    data = values.tobytes()
    if tags.get(258) == 12:
        data = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    usual = {256: values.shape[1], 257: len(values), 258: 8 * values.itemsize, 259: 1, 262: 1}
    tags = usual | {273: 8, 279: len(data), 339: formats[values.dtype.kind]} | tags
    entries = b"".join(struct.pack("<HHIHxx", key, 3, 1, tags[key]) for key in sorted(tags))
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


THIRDS = [[0, 85, 170, 255]]


@pytest.mark.parametrize(
    ("values", "dtype", "tags", "shown"),
    [
        ([[0, 50, 100], [150, 200, 250]], "u1", {274: 6}, [[150, 0], [200, 50], [250, 100]]),
        ([[0, 21845, 43690, 65535]], "u2", {274: 6}, [[0], [85], [170], [255]]),
        ([[0, 1 / 3, 2 / 3, 1.001]], "f4", {}, THIRDS),
        ([[np.nan, 1 / 3, 2 / 3, np.inf]], "f4", {}, THIRDS),
        ([[0, 85, 170, 255.4]], "f4", {}, THIRDS),
        ([[0, 1, 2, 3]], "f4", {}, THIRDS),
        ([[1, 2 / 3, 1 / 3, 0]], "f4", {262: 0}, THIRDS),
        ([[65535, 43690, 21845, 0]], "u2", {262: 0}, THIRDS),
        ([[0, 1365, 2730, 4095]], "u2", {258: 12}, THIRDS),
        ([[0, 341, 682, 1023]], "u2", {281: 1023}, THIRDS),
        ([[0, 21845, 43690, 65535]], "u2", {281: 255}, THIRDS),
        ([[-32768, -10923, 10922, 32767]], "i2", {}, THIRDS),
        ([[0, 1431655765, 2863311530, 4294967295]], "u4", {}, THIRDS),
    ],
)
def test_a_tiff_is_read_as_its_tags_say(values, dtype, tags, shown):
    Path("a.tif").write_bytes(content := tiff(values, dtype, tags))
    for source in ("a.tif", io.BytesIO(content)):
        assert np.asarray(load_image(source))[..., 0].tolist() == shown
    assert images.photo_size("a.tif") == (len(shown[0]), len(shown))


def test_a_png_with_megabytes_of_metadata_and_a_stereo_photo(photo):
    (notes := PngImagePlugin.PngInfo()).add_text("history", "edit " * 300_000, zip=True)
    photo.save("a.png", pnginfo=notes)
    photo.save("b.mpo", save_all=True, append_images=[photo.rotate(180)], quality=95)
    assert [difference(load_image(path), photo) < 6 for path in find_photos(".")] == [True] * 2


def test_a_link_to_nowhere_is_named_and_skipped(classes):
    (classes / "fish" / "gone.jpg").symlink_to("nowhere.jpg")
    with pytest.warns(UserWarning, match="gone.jpg"):
        assert len(decode(class_folder(classes), Preprocessing(32, 36)).squares) == 18


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
@pytest.mark.parametrize("block", [b"\0" * 20, b"II*\0\x08"])
def test_a_ruined_exif_block_does_not_spoil_the_photo(photo, suffix, block):
    photo.save(f"a.{suffix}", exif=b"Exif\0\0" + block, dpi=(72, 72))
    assert load_image(f"a.{suffix}").size == photo.size


@pytest.mark.parametrize("part", ["*.bytes", "*.safetensors"])
def test_a_damaged_decoding_is_made_again_and_a_killed_one_cleared_away(classes, tmp_path, part):
    photos, steps = class_folder(classes), Preprocessing(32, 32)
    expected = decode(photos, steps).squares.clone()
    (damaged,) = (tmp_path / "cache/decoded").glob(part)
    damaged.write_bytes(b"cut")
    (leftover := damaged.with_name(f".{damaged.name[:40]}.0.partial")).touch()
    assert decode(photos, steps).squares.equal(expected) and not leftover.exists()
