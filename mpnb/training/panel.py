"""The live panel: a run's charts, with buttons and sliders. Only notebooks import this."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from mpnb._compat import kernel
from mpnb.training.coordinator import MAX_WORKERS
from mpnb.training.drawing import overview
from mpnb.training.run import HeadlessRun
from mpnb.widgets.live import LiveOutput
from mpnb.widgets.markup import Html, card, tag
from mpnb.widgets.polling import Pacer, poller

BUSY_AFTER = 1.5  # Seconds. A quick cell should not make the controls blink.
KERNEL_BUSY = "The controls work when no cell is running, and during `await run`."
STYLE = """
.mp-card .mp-footer .widget-slider { width: 270px; margin: 8px 0 0; font: inherit; }
.mp-card .mp-footer :is(.widget-label, .widget-readout) { font-size: 12px; }
.mp-card .mp-footer .widget-readout { min-width: 54px; text-align: left; }
"""

# Each button's action, and the states in which it applies.
BUTTONS: dict[str, tuple[Callable[[HeadlessRun], None], tuple[str, ...]]] = {
    "Start": (lambda run: run.start(), ("ready",)),
    "Resume": (lambda run: run.resume(), ("paused",)),
    "Pause": (lambda run: run.pause(wait=False), ("running",)),
    "Stop": (lambda run: run.stop(), ("running", "paused")),
    "Reset": (lambda run: run.reset(), ("running", "paused", "stopped", "done", "failed")),
}


class Panel:
    def __init__(self, run: HeadlessRun, stop_with_cell: bool) -> None:
        self._run = run
        self._lock = threading.RLock()
        self._cell = kernel.Cell()
        self._output, self._pacer, self._live = LiveOutput(self._cell), Pacer(), True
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
        styles = ipywidgets.HTML(tag("style", Html(STYLE)))
        sliders = ipywidgets.HBox([self._workers, self._lr], layout={"flex_flow": "row wrap"})
        footer = ipywidgets.HBox([sliders, *self._buttons]).add_class("mp-footer")
        self._draw()
        self._output.show([styles, self._charts, footer, self._note], repr(run))
        kernel.before_each_cell(self._stop_if_wiped, wanted=stop_with_cell)
        self.wake()

    def wake(self) -> None:
        """Something other than progress has changed."""
        self._woken = True
        poller.add(self, hurry=True)

    def poll(self) -> bool:
        with self._lock:
            if not self._live:
                return False
            if self._woken or self._pacer.due:
                self._woken = False
                with self._pacer.refreshing():
                    self._draw()
            return self._run.state == "running"

    def freeze(self) -> None:
        """Give way to static HTML, which a saved notebook keeps."""
        with self._lock:
            was_live, self._live = self._live, False
        if was_live:
            kernel.before_each_cell(self._stop_if_wiped, wanted=False)
            self._output.finish(card(overview(self._run)), repr(self._run))

    def _stop_if_wiped(self, _cell_info: object) -> None:
        """Running its cell again clears the panel, and the run would train on unseen."""
        if kernel.Cell().place == self._cell.place:
            if self._run.state in ("running", "paused"):
                with contextlib.suppress(Exception):  # It stays in `run.error`.
                    self._run.stop()
                print(f"Stopped this cell's earlier run, after {self._run.updates:,} updates.")
            self.freeze()

    def _draw(self) -> None:
        run = self._run
        state = run.state
        self._charts.value = overview(run)
        # A click made while a cell runs would act only later.
        if self._output.takes_clicks():
            self._last_free = time.monotonic()
        blocked = state == "running" and time.monotonic() - self._last_free > BUSY_AFTER
        for button in self._buttons:
            button.disabled = blocked or state not in BUTTONS[button.description][1]
        start, resume, *_ = self._buttons
        start.layout.display = "none" if state == "paused" else None
        resume.layout.display = None if state == "paused" else "none"
        self._workers.disabled = self._lr.disabled = blocked
        self._note.value = tag("div.note", KERNEL_BUSY if blocked else self._failure)
        if self._settings != (run.workers, run.lr):
            self._settings = run.workers, run.lr
            self._following = True
            self._workers.value, self._lr.value = self._settings
            self._following = False

    def _act(self, action: Callable[[HeadlessRun], None]) -> None:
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
