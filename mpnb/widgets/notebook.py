"""Live views in a notebook, made of stock widgets."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ipywidgets
from IPython.display import DisplayHandle

from mpnb.widgets import panels
from mpnb.widgets.board import Source
from mpnb.widgets.controls import Controls
from mpnb.widgets.markup import style_sheet
from mpnb.widgets.meters import Meters
from mpnb.widgets.plain import describe
from mpnb.widgets.polling import INTERVAL, Pacer, poller
from mpnb.widgets.scene import Scene, scene_of
from mpnb.widgets.static import summary_bundle

IDLE_INTERVAL = 1.0


class LiveView(ipywidgets.VBox):  # type: ignore[misc]
    """The widgets that show a scene. Each sends a message only when its HTML changes."""

    def __init__(self) -> None:
        self._overview = ipywidgets.HTML()
        self._details = [ipywidgets.HTML().add_class("mp-detail") for _ in panels.DETAILS]
        self._details_pacer = Pacer(0.5, share=0.005)
        self._controls = Controls()
        # The toggle is never redrawn, so it stays as the user left it.
        toggle = ipywidgets.HTML(style_sheet() + panels.toggle())
        footer = ipywidgets.HBox([toggle, *self._controls.widgets]).add_class("mp-footer")
        super().__init__([self._overview, footer, *self._details])
        self.add_class("mp-card")

    def draw(self, scene: Scene, sources: Sequence[Source], *, final: bool = False) -> None:
        self._overview.value = panels.overview(scene)
        self._controls.update(scene, sources)
        if self._details_pacer.due or final:
            with self._details_pacer.refreshing():
                for widget, panel in zip(self._details, panels.DETAILS, strict=True):
                    widget.value = panel(scene)

    def bundle(self, scene: Scene) -> dict[str, Any]:
        return {**self._repr_mimebundle_(), "text/plain": describe(scene)}


class CellScreen:
    """A live view that gives way to static HTML, which a saved notebook keeps."""

    def __init__(self) -> None:
        self._output = DisplayHandle()
        self._displayed = False
        self._meters = Meters()
        self._view: LiveView | None = None

    def draw(self, scene: Scene, busy: Sequence[Source]) -> None:
        scene = self._meters.measure(scene)
        if self._view is None:
            self._view = LiveView()
            self._view.draw(scene, busy)
            self._show(self._view.bundle(scene))
        else:
            self._view.draw(scene, busy)

    def finish(self, scene: Scene) -> None:
        self._show(summary_bundle(self._meters.measure(scene, final=True)))
        if self._view is not None:
            close_tree(self._view)
            self._view = None

    def _show(self, bundle: dict[str, Any]) -> None:
        self._output.display(bundle, raw=True, update=self._displayed)
        self._displayed = True


class Dashboard(LiveView):
    """Follows one source, busy or idle, until it is closed or has no processes left."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = weakref.ref(source)
        self._meters = Meters()
        self._pacer = Pacer()
        self._output = DisplayHandle()
        self._scene = scene_of(source.status())
        self.draw(self._scene, [source])

    def poll(self) -> bool:
        if self.comm is None:
            return False
        if not self._pacer.due:
            return True
        self._pacer.interval = INTERVAL if self._scene.state == "running" else IDLE_INTERVAL
        with self._pacer.refreshing():
            source = self._source()
            if source is not None:
                self._scene = self._meters.measure(scene_of(source.status()))
                if self._scene.standing or self._scene.state == "running":
                    self.draw(self._scene, [source])
                    return True
        self._scene = replace(self._scene, standing=False)
        self.draw(self._scene, [], final=True)
        self._output.update(summary_bundle(self._scene), raw=True)
        return False

    def _ipython_display_(self) -> None:
        self._output.display(self.bundle(self._scene), raw=True)
        poller.add(self)


_dashboards: weakref.WeakKeyDictionary[Source, Dashboard] = weakref.WeakKeyDictionary()


def dashboard(source: Source) -> Dashboard:
    """One per source, so that re-running a cell doesn't add to the work of drawing."""
    view = _dashboards.get(source)
    if view is None or view.comm is None:
        view = _dashboards[source] = Dashboard(source)
    poller.add(view)
    return view


def close_tree(widget: ipywidgets.Widget) -> None:
    """Close a widget with all its parts, each of which ipywidgets would otherwise keep forever."""
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    children = getattr(widget, "children", ())
    widget.close()
    for part in (*children, *parts):
        if part is not None:
            close_tree(part)
