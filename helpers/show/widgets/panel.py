"""What every widget shares: controls above an answer, drafts of a slow one, and visible errors."""

import time
from collections.abc import Callable, Generator
from functools import cache
from html import escape
from typing import Any, TypeVar

import anywidget
import ipywidgets as ui
import torch
import traitlets
from IPython import get_ipython

from helpers.convnet.classifier import Classifier
from helpers.convnet.loading import load_model
from helpers.convnet.pretrained import local_weights
from helpers.core.pausing import Steps
from helpers.show.widgets.canvas import script
from helpers.show.widgets.markup import note
from helpers.show.widgets.still import display_with_still

Drafts = Generator[str, None, str]  # yields the HTML of each draft, and returns the answer's
T = TypeVar("T")
OFFERED = {"ZFNet-1k": "zfnet-1k", "VGG-16": "vgg16"}  # in every menu of models
QUICK = 0.1  # seconds of work, before which it is not worth asking the browser for newer moves


class Echo(anywidget.AnyWidget):
    """Unseen. The browser sends each `turn` back, and so it queues behind the moves made so far."""

    _esm = script("echo.js")
    turn = traitlets.Int().tag(sync=True)


def _called_by_browser() -> bool:
    """Not by a cell or a script, whose next line expects a finished answer."""
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is not None and kernel.get_parent().get("msg_type") == "comm_msg"


class Panel(ui.VBox):
    """A subclass makes its controls, calls `start`, and answers in `draw`."""

    def start(self, controls: list[Any], canvas: Any = None) -> None:
        self.answer, self.status = (
            ui.HTML(layout={"flex": "1 1 380px"}),
            ui.HTML(layout={"min_height": "28px"}),
        )
        self.error: Exception | None = None
        self.memory: dict[Any, Any] = {}  # what has been worked out for the chosen photo
        self._busy, self._echo = False, Echo(layout={"display": "none"})
        body = [self.answer] if canvas is None else [canvas, self.answer]
        wrap = {"flex_flow": "row wrap", "grid_gap": "4px 12px"}
        self.answer.add_class("seetell-answer")
        shown = ui.Box(body, layout=wrap).add_class("seetell-body")
        super().__init__([ui.Box(controls, layout=wrap), self.status, shown, self._echo])
        self._work = self._steps()
        self._go_on()
        if self.error:  # a lesson's test must see this fail
            raise self.error
        self._echo.on_msg(lambda _, echoed, __: self._heard(echoed["turn"]))
        for control in controls:
            if isinstance(control, ModelPicker):  # what a callback prints is never seen
                control.announce = lambda text: setattr(self.status, "value", text)
            if control.has_trait("value"):
                self.watch(control)

    def watch(
        self, control: Any, trait: str = "value", first: Callable[[], None] | None = None
    ) -> None:
        """Redraw when the trait changes, after calling `first`."""
        control.observe(lambda _: self.refresh(first), trait)

    def refresh(self, first: Callable[[], None] | None = None) -> None:
        """Begin a new answer. What was left to do of the last one is dropped."""
        if not self._busy:  # or `draw` has adjusted a control itself
            self._work, self.error, self.status.value = self._steps(first), None, "Working…"
            self._go_on(pausing=_called_by_browser())

    def _steps(self, first: Callable[[], None] | None = None) -> Generator[str, None, None]:
        if first:
            first()
        answer = self.draw()
        self.answer.value = answer if isinstance(answer, str) else (yield from answer)

    def _go_on(self, pausing: bool = False) -> None:
        """Work until the answer is there; or if `pausing`, until a draft that took a while.

        The kernel is then free to hear of a newer move, with no need of a second thread.
        """
        self._busy, paused, until = True, False, time.perf_counter() + QUICK
        try:
            with torch.no_grad():
                for draft in self._work:
                    self.answer.value = draft
                    if paused := pausing and time.perf_counter() >= until:
                        self._echo.turn += 1
                        break
        except Exception as error:  # ipywidgets would hide it in a log that nobody reads
            self.error, self.answer.value = error, ""
        finally:
            self._busy = False
            self.status.value = alert(self.error) if self.error else "Working…" * paused

    def _heard(self, turn: int) -> None:
        if turn == self._echo.turn:  # an older one may have newer moves behind it
            self._go_on(pausing=True)

    def draw(self) -> str | Drafts:
        """HTML for the controls' present values. A slow answer yields drafts of it first."""
        raise NotImplementedError

    def once(self, key: Any, compute: Callable[[], T]) -> T:
        """What `compute` gives for the chosen photo."""
        if key not in self.memory:
            self.memory[key] = compute()
        return self.memory[key]  # type: ignore[no-any-return]

    def in_steps(self, key: Any, steps: Steps[T], draft: str) -> Generator[str, None, T]:
        """`once`, for long work. A move that leaves it wanted does not make it begin again."""
        while key not in self.memory:
            begun, paused = self.memory.pop("paused", (None, None))
            steps = paused if begun == key else steps
            try:
                share = next(steps)
            except StopIteration as end:
                self.memory[key] = end.value
            else:
                self.memory["paused"] = key, steps
                yield draft + note(f"The map is {share:.0%} done.")
        return self.memory[key]  # type: ignore[no-any-return]

    def _ipython_display_(self, **_: Any) -> None:
        self._go_on()  # a still is never of a draft
        display_with_still(self)

    def __repr__(self) -> str:
        return f"<the {type(self).__name__} widget>"


def alert(error: Exception) -> str:
    look = "border-left:4px solid #D55E00;padding-left:8px;line-height:1.4"
    return f'<div role="alert" style="{look}">{escape(str(error) or repr(error))}</div>'


def slider(name: str, value: float, low: float, high: float, step: float = 1) -> Any:
    kind = ui.IntSlider if isinstance(step, int) else ui.FloatSlider
    return kind(
        value=value, min=low, max=high, step=step, description=name, continuous_update=False
    )


@cache
def _offered(name: str) -> Classifier:
    return load_model(OFFERED[name])


class ModelPicker(ui.Dropdown):
    """The given models, and the two that know 1,000 classes, which load only when chosen."""

    def __init__(self, *models: Classifier) -> None:
        self.models = {model.name: model for model in models}
        self.announce: Callable[[str], object] = print
        super().__init__(options=list(self.models | OFFERED), description="model")

    @property
    def model(self) -> Classifier:
        if self.value not in self.models:
            if self.value == "VGG-16" and not local_weights("vgg16"):
                self.announce("Downloading VGG-16 (553 MB). This happens once.")
            self.models[self.value] = _offered(self.value)
        return self.models[self.value]


class LayerPicker:
    """A layer and a channel, which stay valid when the model changes."""

    def __init__(self, layer: int = 5) -> None:
        options = [(f"layer {n}", n) for n in range(1, 6)]
        self.layer = ui.Dropdown(options=options, value=layer, description="layer")
        self.channel = slider("channel", 0, 0, 1)
        self.controls = [self.layer, self.channel]

    def choice(self, model: Classifier) -> tuple[str, int]:
        stages, asked = model.conv_stages, self.layer.value
        if not stages:
            raise ValueError(f"{model.name} has no stage with maps.")
        if [number for _, number in self.layer.options] != list(stages):
            self.layer.options = [(f"layer {number}", number) for number in stages]
            self.layer.value = min(stages, key=lambda number: abs(number - asked))
        name = stages[self.layer.value]
        self.channel.max = model.channels(name) - 1
        return name, self.channel.value
