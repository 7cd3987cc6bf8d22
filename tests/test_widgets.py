"""Widgets and figures, without a browser. test_browser.py drives them through one."""

import io
import re
from pathlib import Path

import pytest
import torch
from conftest import bundled
from matplotlib import rc_context
from PIL import Image

from helpers import load_image, show
from helpers.convnet.loading import load_snapshots
from helpers.datasets.faces import bundled_faces
from helpers.datasets.folders import class_folder, photo_folder
from helpers.probes.evolution import winners_by_epoch
from helpers.probes.top import top_activations
from helpers.show import widgets
from helpers.show.widgets.picker import PhotoPicker
from helpers.show.widgets.upload import keep_upload


@pytest.fixture
def photos(classes):
    return class_folder(classes)


def jpeg(stem):
    bundled(stem).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def upload(picker, name, content):
    for start in range(0, len(content) or 1, 5000):
        piece = {"name": name, "size": len(content), "start": start}
        picker.upload.receive(piece, content[start : start + 5000])


def changes(panel, *moves):
    """Make each (control, trait, value) move, and see a new answer each time."""
    for control, trait, value in moves:
        before = panel.answer.value
        setattr(control, trait, value)
        assert panel.error is None and panel.answer.value not in (before, ""), (control, value)


def test_an_upload_is_kept_listed_everywhere_and_given_to_vgg(zfnet, photos):
    panel, other = widgets.Classify(zfnet, photos), PhotoPicker(photos, photos.paths[3])
    assert all(name in panel.answer.value for name in zfnet.class_names)
    upload(panel.picker, "bear.jpg", jpeg("giant-panda"))
    assert panel.models.value == "VGG-16" and "giant panda" in panel.answer.value
    assert other.menu.options[0][0] == "my_photos/bear.jpg" and other.menu.value == photos.paths[3]
    changes(panel, (panel.models, "value", zfnet.name))
    assert "tench" in panel.answer.value
    changes(panel, (panel.models, "value", "ZFNet-1k"))
    assert panel.models.model.name == "ZFNet-1k" and "giant panda" in panel.answer.value


def test_uploads_never_overwrite_or_escape():
    first, same, second = (keep_upload("a.jpg", jpeg(stem)) for stem in ("cow", "cow", "pig"))
    assert first == same != second and first.read_bytes() == jpeg("cow")
    assert keep_upload("../../b", jpeg("cow")).parent == Path("my_photos")


@pytest.mark.parametrize("content", [b"", b"not a photo"])
def test_a_bad_upload_shows_as_text_and_keeps_nothing(photos, content):
    upload(picker := PhotoPicker(photos), "<b>a.jpg", content)
    assert "&lt;b&gt;a.jpg is empty" in picker.message.value and not Path("my_photos").exists()


def test_an_error_shows_and_the_widget_recovers(zfnet, photos):
    panel = widgets.Classify(zfnet, photos)
    photos.paths[1].write_text("ruined")
    panel.picker.menu.value = photos.paths[1]
    assert 'role="alert"' in panel.status.value and photos.paths[1].name in panel.status.value
    changes(panel, (panel.picker.menu, "value", photos.paths[2]))
    assert panel.status.value == ""


def test_projector(zfnet, photos):
    panel = widgets.Projector(zfnet, photos)
    changes(panel, (panel.where.channel, "value", 100), (panel.where.layer, "value", 1))
    changes(panel, (panel.canvas, "point", [100, 30]))
    assert panel.where.channel.value == 47 and panel.canvas.box == [97, 27, 7, 7]
    changes(panel, (panel.method, "value", "gradient"))


def test_occluder(zfnet, photos):
    panel = widgets.Occluder(zfnet, photos)
    changes(panel, (panel.canvas, "box", [174, 90, 50, 50]), (panel.side, "value", 100))
    assert panel.canvas.box == [124, 90, 100, 100]
    changes(panel, (panel.label, "value", "gas pump"))
    panel.label.value = "golf bal"
    assert "golf ball" in panel.status.value


def test_the_other_widgets_answer_each_move(zfnet, photos):
    index, last = top_activations(zfnet, photos), photos.paths[-1]
    panel = widgets.Augmenter(zfnet, photos)
    changes(panel, (panel.seed, "value", 3), (panel.recipe, "index", 1))
    panel = widgets.FeatureExplorer(photos, index)
    changes(panel, (panel.where.channel, "value", 9), (panel.where.layer, "value", 2))
    panel = widgets.PhotoFeatures(photos, index)
    changes(panel, (panel.picker.menu, "value", last), (panel.where.layer, "value", 3))
    panel = widgets.EvolutionPlayer(winners_by_epoch(load_snapshots(), photos.sample(4)))
    changes(panel, (panel.epoch, "value", 10), (panel.where.channel, "value", 127))
    panel = widgets.Mover(zfnet, photos)
    changes(panel, (panel.turn, "value", 30), (panel.scale, "value", 0.5))
    panel = widgets.OwnClasses(zfnet, photos)
    changes(panel, (panel.picker.menu, "value", last))
    panel.folder.value = "nowhere"
    assert "no folder nowhere" in panel.status.value


def test_variant_builder():
    panel = widgets.VariantBuilder()
    assert "62,357,608" in panel.answer.value
    changes(panel, (panel.maps[2], "value", 0), (panel.stride, "value", 4))
    panel.size.value = 32
    assert "too small" in panel.status.value


def test_landmarker(zfnet, photos):
    panel = widgets.Landmarker(zfnet, photos, bundled_faces()[:1])
    changes(panel, *((panel.canvas, "point", p) for p in ([90, 80], [150, 80], [120, 130])))
    panel.measure.click()
    assert len(panel.faces) == 2 and "left eye" in panel.answer.value


def test_figures_save_for_print_and_names_stay_text():
    figure = show.images({r"$\nope$ <b>": bundled("cow")}, r"$\nope$")
    assert load_image(figure.save("figures/a.png")).width > 500
    assert figure.save("a.pdf").read_bytes().startswith(b"%PDF")
    assert "<b>" not in show.Table(["<b>"], [["<b>"]], "<b>")._repr_html_()


@pytest.mark.parametrize("width", [None, 3])
def test_a_log_axis_has_numbers_and_the_names_beside_it_stay_text(width):
    figure = show.Picture("Two bars.")
    left, right = figure.subplots(1, 2)
    for axes, values in ((left, [1, 1e4]), (right, [2, 6])):  # the second has only minor ticks
        axes.barh([r"$\nope$", "$5 or $6"], values, log=True)
    with rc_context({"svg.fonttype": "none"}):
        drawing = figure.save("bars.svg", width).read_text(encoding="utf-8")
    written = re.sub("<!--.*?-->", "", drawing)
    assert "mathdefault" in drawing and "mathdefault" not in written
    assert written.count("$5 or $6") == 2


def test_a_silent_channel_says_so(zfnet):
    Path("grey").mkdir()
    Image.new("RGB", (20, 20), "grey").save("grey/flat.png")
    assert len(show.stretch(torch.zeros(3, 7, 7)).getcolors()) > 1  # the word "silent" is on it
    assert len(show.fig2(top_activations(zfnet, photo_folder("grey"))).axes) == 10


def test_the_captioners_widgets_answer_each_move(fcln, described):
    photos = photo_folder(described)
    for kind in (widgets.GridDragger, widgets.WordByWord, widgets.Captioner):
        panel = kind(fcln, photos)
        changes(panel, (panel.canvas, "box", [5, 5, 60, 40]), (panel.picker.menu, "index", 2))
    assert fcln.domain in panel.answer.value
    upload(panel.picker, "a.jpg", jpeg("black-dog-in-woods"))
    shown = fcln.caption(panel.photo).worth_showing(fcln.threshold, 6)
    assert "; ".join(shown.captions) in panel.answer.value

    panel = widgets.WordByWord(fcln, photos)
    changes(panel, (panel.opening, "value", "<b>a</b> brwon"))
    assert "Near: brown" in panel.answer.value and "<b>" not in panel.answer.value
    panel = widgets.Explainer(fcln, photos)
    changes(
        panel, (panel.word, "index", 0), (panel.region, "index", 1), (panel.picker.menu, "index", 3)
    )
    assert panel.region.label == f"1. {fcln.caption(panel.photo).captions[0]}"
