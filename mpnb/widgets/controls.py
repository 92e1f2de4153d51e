"""The buttons of a live view, and the note that stands in for them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ipywidgets

from mpnb.widgets.board import Source
from mpnb.widgets.markup import tag
from mpnb.widgets.scene import Scene, is_alive

BLOCKING = "To stop, use the interrupt button ■"
KERNEL_BUSY = "Buttons appear when no cell is running"


class Action(NamedTuple):
    label: str
    tooltip: str
    method: str  # What a source must have.
    act: Callable[[Any], None]


def _resize_by(step: int) -> Callable[[Any], None]:
    def resize(pool: Any) -> None:
        staying = sum(is_alive(each) and each.state != "leaving" for each in pool.status().workers)
        pool.resize(max(staying + step, 1))

    return resize


ACTIONS = (
    Action("− Worker", "One worker leaves, after its item", "resize", _resize_by(-1)),
    Action("+ Worker", "Use one more worker", "resize", _resize_by(+1)),
    Action(
        "Restart (cancels)",
        "Cancel all work, and replace the workers",
        "restart",
        lambda pool: pool.restart(),
    ),
    Action("Cancel", "Stop all work on these workers", "cancel", lambda source: source.cancel()),
)


class Controls:
    """Cancel stops every source on the card. The other buttons act on the latest that has them."""

    def __init__(self) -> None:
        self._sources: list[weakref.ref[Source]] = []
        self._failure = ""
        self._note = ipywidgets.HTML()
        self._buttons = {action: self._button(action) for action in ACTIONS}
        self.widgets = [self._note, *self._buttons.values()]

    def update(self, scene: Scene, sources: Sequence[Source], takes_clicks: bool) -> None:
        self._sources = [weakref.ref(source) for source in sources]
        running = scene.state in ("running", "starting")
        # A click made while a cell runs would act only later, on whatever is running by then.
        for action, button in self._buttons.items():
            offered = takes_clicks and self._able(action) and (running or action.method != "cancel")
            button.layout.display = None if offered else "none"

        note = self._failure
        if running and not takes_clicks:
            blocking = not scene.calls or any(row.blocking for row in scene.progress)
            note = BLOCKING if blocking else KERNEL_BUSY
        elif not note and len(self._able(ACTIONS[0])) > 1:
            note = "Worker and Restart act on the last pool"
        self._note.value = tag("div.note", note)

    def _able(self, action: Action) -> list[Source]:
        return [each for ref in self._sources if (each := ref()) and hasattr(each, action.method)]

    def _button(self, action: Action) -> ipywidgets.Button:
        def press(_button: object) -> None:
            self._failure, able = "", self._able(action)
            for source in able if action.method == "cancel" else able[-1:]:
                try:
                    action.act(source)
                except Exception as error:  # Raised here, it would reach only Jupyter's log.
                    self._failure = f"{action.label} failed: {error}"

        button = ipywidgets.Button(
            description=action.label, tooltip=action.tooltip, layout={"display": "none"}
        )
        button.on_click(press)
        return button
