"""The buttons of a live view, and the note that stands in for them."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython

from mpnb.widgets.board import Source
from mpnb.widgets.markup import tag
from mpnb.widgets.scene import Scene

FIRST_ANSWER_WITHIN = 0.03  # Seconds.
BLOCKING = "To stop, use the interrupt button ■"
KERNEL_BUSY = "Buttons appear when no cell is running"


def _resize_by(step: int) -> Callable[[Any], None]:
    return lambda source: source.resize(max(len(source.status().workers) + step, 1))


# Label, tooltip, the method that a source needs, and the action.
BUTTONS: tuple[tuple[str, str, str, Callable[[Any], None]], ...] = (
    ("− Worker", "Use one worker fewer", "resize", _resize_by(-1)),
    ("+ Worker", "Use one more worker", "resize", _resize_by(+1)),
    ("Restart", "Replace every worker", "restart", lambda source: source.restart()),
    ("Cancel", "Stop all work on these workers", "cancel", lambda source: source.cancel()),
)


class KernelProbe:
    """Tells whether a click would arrive: it does between cells and during `await`."""

    def __init__(self) -> None:
        self._loop = getattr(getattr(get_ipython(), "kernel", None), "io_loop", None)
        self._answered = threading.Event()
        self._patience = FIRST_ANSWER_WITHIN
        self._ask()

    def is_free(self) -> bool:
        """Whether the kernel's event loop has answered since the last time."""
        free = self._answered.wait(self._patience)
        self._patience = 0
        if free:
            self._ask()
        return free

    def _ask(self) -> None:
        self._answered.clear()
        if self._loop is None:
            self._answered.set()
        else:
            self._loop.add_callback(self._answered.set)


class Controls:
    def __init__(self) -> None:
        self._sources: list[weakref.ref[Source]] = []
        self._probe = KernelProbe()
        self._failure = ""
        self._note = ipywidgets.HTML()
        self._buttons = [(self._button(*spec), spec[2]) for spec in BUTTONS]
        self.widgets = [self._note, *(button for button, _ in self._buttons)]

    def update(self, scene: Scene, sources: Sequence[Source]) -> None:
        self._sources = [weakref.ref(source) for source in sources]
        free, running = self._probe.is_free(), scene.state == "running"
        # A click made while a cell runs would act only later, on whatever is running by then.
        for button, method in self._buttons:
            offered = free and any(hasattr(source, method) for source in sources)
            button.layout.display = None if offered and (running or method != "cancel") else "none"

        note = self._failure
        if running and not free:
            blocking = any(row.blocking for row in scene.progress)
            note = BLOCKING if blocking else KERNEL_BUSY
        self._note.value = tag("div.note", note)

    def _button(
        self, label: str, tooltip: str, method: str, action: Callable[[Any], None]
    ) -> ipywidgets.Button:
        def press(_button: object) -> None:
            self._failure = ""
            for source in (reference() for reference in self._sources):
                try:
                    if hasattr(source, method):
                        action(source)
                except Exception as error:  # Raised here, it would reach only Jupyter's log.
                    self._failure = f"{label} failed: {error}"

        button = ipywidgets.Button(description=label, tooltip=tooltip, layout={"display": "none"})
        button.on_click(press)
        return button
