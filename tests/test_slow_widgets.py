"""A slow widget shows drafts, drops stale work, and passes a photo through its net once."""

import re
from types import SimpleNamespace

import pytest
import torch
from standin import StandIn
from test_widgets import changes

from helpers import load_model
from helpers.datasets.folders import class_folder
from helpers.probes.top import excited_by, top_activations
from helpers.show import widgets
from helpers.show.tiles import data_uri, from_data_uri, nine, to_pixels
from helpers.show.widgets import panel as panels


class Counter(panels.Panel):
    """It answers in three steps, of which `done` keeps a list. The second fails on a 9."""

    def __init__(self):
        self.number, self.done = panels.slider("number", 0, 0, 9), []
        self.start([self.number])
        self.done.clear()

    def draw(self):
        number = self.number.value
        for step in ("coarse", "finer"):
            assert not torch.is_grad_enabled()
            if (number, step) == (9, "finer"):
                raise ValueError("Not nine.")
            self.done.append(f"{step} {number}")
            yield self.done[-1]
        self.done.append(f"fine {number}")
        return self.done[-1]


@pytest.fixture
def message(monkeypatch):
    """What the kernel is handling: at first, a message from the browser. Every step is slow."""
    handled = {"msg_type": "comm_msg"}
    shell = SimpleNamespace(kernel=SimpleNamespace(get_parent=lambda: handled))
    monkeypatch.setattr(panels, "get_ipython", lambda: shell)
    monkeypatch.setattr(panels, "QUICK", 0)
    return handled


@pytest.fixture
def photos(classes):
    return class_folder(classes).sample(10)


def echo(panel, turn=None):
    panel._echo._handle_custom_msg({"turn": turn or panel._echo.turn}, [])


def answers(panel):
    """Play the browser's part until the work is done, and list what was shown."""
    shown = [panel.answer.value]
    while panel.status.value == "Working…":
        echo(panel)
        shown.append(panel.answer.value)
    assert panel.error is None
    return shown


def calls(monkeypatch, module, name):
    made, work = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: (made.append(a), work(*a, **k))[1])
    return made


def pictures(html):
    return re.findall(r'<img src="([^"]*)"', html)


def test_a_newer_move_drops_what_was_left_of_the_last(message):
    panel = Counter()
    assert (panel.answer.value, panel.status.value) == ("fine 0", "")
    panel.number.value = 1
    assert (panel.answer.value, panel.status.value) == ("coarse 1", "Working…")
    late = panel._echo.turn
    panel.number.value = 2
    echo(panel, late)
    assert answers(panel) == ["coarse 2", "finer 2", "fine 2"] and torch.is_grad_enabled()
    echo(panel)  # from a second tab
    assert panel.done == ["coarse 1", "coarse 2", "finer 2", "fine 2"] and not panel.status.value


def test_a_cell_a_still_and_quick_work_do_not_wait_for_the_browser(message, monkeypatch):
    panel, shown = Counter(), []
    monkeypatch.setattr(widgets.still, "display", lambda data, **_: shown.append(data["text/html"]))
    panel.number.value = 1
    panel._ipython_display_()
    assert "fine 1" in shown[0] and "Working" not in shown[0]
    message["msg_type"] = "execute_request"
    panel.number.value = 2
    assert panel.answer.value == "fine 2"
    message["msg_type"] = "comm_msg"
    monkeypatch.setattr(panels, "QUICK", 1000)
    panel.number.value = 3
    assert panel.answer.value == "fine 3"


def test_an_error_after_a_draft_shows_and_the_widget_recovers(message):
    panel = Counter()
    panel.number.value = 9
    for _ in range(2):
        echo(panel)
        assert "Not nine." in panel.status.value and panel.answer.value == ""
    panel.number.value = 1
    assert answers(panel)[-1] == "fine 1"


def test_the_occluder_maps_coarsely_first_and_never_for_a_photo_that_was_left(
    zfnet, photos, message, monkeypatch
):
    panel = widgets.Occluder(zfnet, photos)
    maps, work = [], widgets.occlusion.occlusion_steps

    def begun(*given, **options):
        maps.append(given)
        return (yield from work(*given, **options))

    monkeypatch.setattr(widgets.occlusion, "occlusion_steps", begun)
    passes = calls(monkeypatch, widgets.occlusion, "belief")
    panel.picker.menu.index = 1
    panel.picker.menu.index = 2
    first, *_, coarse, fine = drafts = answers(panel)
    assert "tench" in first and "coarse" in coarse and "log-odds" in fine
    assert len(drafts) > 100 / widgets.occlusion.AT_ONCE
    assert [given[2:] for given in maps] == [(74, 74), (50, 19)] and len(passes) == 2
    panel.canvas.box = [90, 90, 50, 50]
    panel.label.value = "gas pump"
    assert len(answers(panel)) == 1 and (len(maps), len(passes)) == (2, 3)
    assert fine == widgets.Occluder(zfnet, photos, photos.paths[2]).answer.value


def test_a_paused_map_goes_on_after_a_drag_and_leaves_no_mode_behind(zfnet, photos, message):
    panel = widgets.Occluder(zfnet, photos)
    panel.picker.menu.index = 1

    def done():
        found = re.search(r"coarse.*The map is (\d+)% done", panel.answer.value, re.DOTALL)
        return int(found[1]) if found else 0

    while (before := done()) < 40:
        echo(panel)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    panel.canvas.box = [90, 90, 50, 50]
    echo(panel)
    assert before < done() < 70
    whole = widgets.Occluder(zfnet, photos, photos.paths[1])
    assert pictures(answers(panel)[-1]) == pictures(whole.answer.value)


def test_the_top_nine_begin_with_their_patches_and_end_as_the_figures(zfnet, photos, message):
    index = top_activations(zfnet, photos)
    panel = widgets.FeatureExplorer(photos, index)
    panel.where.channel.value = channel = int(index.layers["relu5"].values[:, 8].argmax())
    shown = [pictures(answer) for answer in answers(panel)]
    projections, patches = map(data_uri, nine(index.gallery("relu5", [channel]), 0, 110))
    assert {right for _, right in shown} == {patches} and len({left for left, _ in shown}) == 6
    ours, theirs = (to_pixels(from_data_uri(uri)).float() for uri in (shown[-1][0], projections))
    assert (ours - theirs).abs().mean() < 0.5


@pytest.mark.parametrize("kind", ["Projector", "PhotoFeatures"])
def test_one_pass_serves_all_of_a_photos_layers(zfnet, photos, monkeypatch, kind):
    index = top_activations(zfnet, photos.subset(range(2, 10)))  # its own photos tie at 100%
    passes = calls(monkeypatch, widgets.picker, "activations")
    panel = getattr(widgets, kind)(*((zfnet, photos) if kind == "Projector" else (photos, index)))
    changes(panel, (panel.where.layer, "value", 1), (panel.where.layer, "value", 4))
    assert len(passes) == 1
    changes(panel, (panel.picker.menu, "index", 1))
    assert len(passes) == 2
    if kind == "PhotoFeatures":
        values = zfnet.up_to("relu4")(panel.current()[1]).amax((0, 2, 3))
        for share, channel in zip(*excited_by(index, values, "relu4"), strict=True):
            assert f"channel {channel}: {share:.0%}" in panel.answer.value


def test_drafts_on_apples_gpu(photos, message):
    with StandIn("mps"):
        model = load_model("zfnet")
        for panel in (widgets.Occluder(model, photos), widgets.Mover(model, photos)):
            panel.picker.menu.index = 1
            assert len(set(answers(panel))) > 1
