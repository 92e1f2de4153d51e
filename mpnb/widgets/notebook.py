"""A scene in a notebook, as a card of stock widgets."""

import weakref
from collections.abc import Callable, Sequence

import ipywidgets

from mpnb._compat.kernel import Cell
from mpnb.widgets import panels, plain
from mpnb.widgets.board import Board, Source
from mpnb.widgets.controls import Controls
from mpnb.widgets.live import LiveOutput
from mpnb.widgets.markup import Html
from mpnb.widgets.meters import Meters
from mpnb.widgets.polling import Pacer, poller
from mpnb.widgets.scene import Recorder, Scene


class _Panels:
    """Panels that are drawn together. Each sends a message only when its HTML changes."""

    def __init__(self, parts: Sequence[tuple[Callable[[Scene], Html], str]], share: float) -> None:
        self._draw = [panel for panel, _ in parts]
        self.widgets = [ipywidgets.HTML().add_class(f"mp-{box}") for _, box in parts]
        self._pacer = Pacer(0.6, share, memory=1)

    def draw(self, scene: Scene) -> None:
        if self._pacer.due:
            with self._pacer.refreshing():
                for widget, panel in zip(self.widgets, self._draw, strict=True):
                    widget.value = panel(scene)


class CardScreen:
    def __init__(self, cell: Cell | None) -> None:
        self.output = LiveOutput(cell)
        self._meters = Meters()
        self._live = False

    def draw(self, scene: Scene, busy: Sequence[Source]) -> None:
        scene = self._meters.measure(scene)
        if not self._live:
            self._overview, self._controls = ipywidgets.HTML(), Controls()
            self._sweep = _Panels(panels.SWEEP, share=0.006)
            self._details = _Panels(panels.DETAILS, share=0.003)
        self._overview.value = panels.overview(scene)
        self._controls.update(scene, busy, self.output.takes_clicks())
        self._sweep.draw(scene)
        self._details.draw(scene)
        if not self._live:
            self._live = True
            # The toggle is never redrawn, so it stays as the user left it.
            toggle = ipywidgets.HTML(panels.toggle())
            footer = ipywidgets.HBox([toggle, *self._controls.widgets]).add_class("mp-footer")
            parts = [self._overview, *self._sweep.widgets, footer, *self._details.widgets]
            self.output.show(parts, plain.describe(scene))

    def finish(self, scene: Scene) -> None:
        self._live = False
        if scene.calls:
            scene = self._meters.measure(scene, final=True)
            self.output.finish(panels.summary(scene), plain.describe(scene))
        else:  # Workers were started, and given nothing to do.
            self.output.finish("", "")

    def move_to(self, cell: Cell) -> None:
        self.output.move_to(cell)


_dashboards: weakref.WeakKeyDictionary[Source, LiveOutput] = weakref.WeakKeyDictionary()


def dashboard(source: Source) -> LiveOutput:
    """One per source, so that re-running a cell doesn't add to the work of drawing."""
    output = _dashboards.get(source)
    if output is None or output.comm is None:
        screen = CardScreen(None)
        output = _dashboards[source] = screen.output
        board = Board(lambda _: screen, Recorder(), standing=True)
        board.submit(source, force=True)
        poller.poll_now(board)
    return output
