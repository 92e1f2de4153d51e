"""The live panel: a run's charts, with buttons and sliders. Only notebooks import this."""

import contextvars
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets
from IPython.display import DisplayHandle

from mpnb.training.coordinator import MAX_WORKERS
from mpnb.training.drawing import overview
from mpnb.widgets.controls import KernelProbe
from mpnb.widgets.markup import Html, card, style_sheet, tag
from mpnb.widgets.notebook import close_tree
from mpnb.widgets.polling import Pacer, poller

if TYPE_CHECKING:
    from mpnb.training.run import Run

BUSY_AFTER = 1.5  # Seconds. A quick cell should not make the controls blink.
KERNEL_BUSY = "The controls work when no cell is running, and during `await run`."
STYLE = """
.mp-card .mp-footer .widget-slider { width: 270px; margin: 8px 0 0; font: inherit; }
.mp-card .mp-footer :is(.widget-label, .widget-readout) { font-size: 12px; }
.mp-card .mp-footer .widget-readout { min-width: 54px; text-align: left; }
"""

# Each button's action, and the states in which it applies.
BUTTONS: dict[str, tuple[Callable[["Run"], None], tuple[str, ...]]] = {
    "Start": (
        lambda run: run.start() if run.state == "ready" else run.resume(),
        ("ready", "paused"),
    ),
    "Pause": (lambda run: run.pause(wait=False), ("running",)),
    "Stop": (lambda run: run.stop(), ("running", "paused")),
    "Reset": (lambda run: run.reset(), ("running", "paused", "stopped", "done", "failed")),
}


class Panel:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._lock = threading.RLock()
        self._context = contextvars.copy_context()  # Its messages belong to the cell that shows it.
        self._pacer, self._probe = Pacer(), KernelProbe()
        self._last_free = time.monotonic()
        self._woken, self._following, self._failure = True, False, ""
        self._settings = run.workers, run.lr
        self._charts, self._note = ipywidgets.HTML(), ipywidgets.HTML()
        self._buttons = [self._button(name) for name in BUTTONS]

        most = min(max(8, run.workers, os.cpu_count() or 1), MAX_WORKERS)
        middle = round(math.log10(run.lr or 0.01))
        self._workers = self._slider(ipywidgets.IntSlider, "workers", "Workers", min=1, max=most)
        self._lr = self._slider(
            ipywidgets.FloatLogSlider, "lr", "Learning rate", min=middle - 2, max=max(middle + 2, 1)
        )
        styles = ipywidgets.HTML(style_sheet() + tag("style", Html(STYLE)))
        sliders = ipywidgets.HBox([self._workers, self._lr], layout={"flex_flow": "row wrap"})
        footer = ipywidgets.HBox([sliders, *self._buttons]).add_class("mp-footer")
        self._view: ipywidgets.VBox | None = ipywidgets.VBox(
            [styles, self._charts, footer, self._note]
        ).add_class("mp-card")

        self._draw()
        self._output = DisplayHandle()
        self._output.display({**self._view._repr_mimebundle_(), "text/plain": repr(run)}, raw=True)
        self.wake()

    def wake(self) -> None:
        """Something other than progress has changed."""
        self._woken = True
        poller.add(self, hurry=True)

    def poll(self) -> bool:
        with self._lock:
            if self._view is None:
                return False
            if self._woken or self._pacer.due:
                self._woken = False
                with self._pacer.refreshing():
                    self._context.run(self._draw)
            return self._run.state == "running"

    def freeze(self) -> None:
        """Give way to static HTML, which a saved notebook keeps."""
        with self._lock:
            view, self._view = self._view, None
        if view is not None:
            bundle = {"text/html": card(overview(self._run)), "text/plain": repr(self._run)}
            self._output.update(bundle, raw=True)
            close_tree(view)

    def _draw(self) -> None:
        run = self._run
        state = run.state
        self._charts.value = overview(run)
        # A click made while a cell runs would act only later.
        if self._probe.is_free():
            self._last_free = time.monotonic()
        blocked = state == "running" and time.monotonic() - self._last_free > BUSY_AFTER
        for button in self._buttons:
            button.disabled = blocked or state not in BUTTONS[button.description][1]
        self._workers.disabled = self._lr.disabled = blocked
        self._note.value = tag("div.note", KERNEL_BUSY if blocked else self._failure)
        if self._settings != (run.workers, run.lr):
            self._settings = run.workers, run.lr
            self._following = True
            self._workers.value, self._lr.value = self._settings
            self._following = False

    def _act(self, action: Callable[["Run"], None]) -> None:
        self._failure = ""
        try:
            action(self._run)
        except Exception as error:  # Raised here, it would reach only Jupyter's log.
            self._failure = f"{type(error).__name__}: {error}"
        self.wake()

    def _button(self, name: str) -> ipywidgets.Button:
        button = ipywidgets.Button(description=name)
        button.on_click(lambda _: self._act(BUTTONS[name][0]))
        return button

    def _slider(self, kind: Any, setting: str, label: str, **limits: int) -> Any:
        def moved(change: dict[str, Any]) -> None:
            # `_draw` moves it too, to follow a setting made in code that may be out of its range.
            if not self._following:
                self._act(lambda run: setattr(run, setting, change["new"]))

        slider = kind(
            value=getattr(self._run, setting),
            description=label,
            continuous_update=False,
            style={"description_width": "initial"},
            **limits,
        )
        slider.observe(moved, "value")
        return slider
