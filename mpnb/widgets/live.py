"""An output that is a widget while work lasts, and then static HTML that a notebook can keep."""

import threading
import uuid
from collections import deque
from collections.abc import Sequence

import ipywidgets

from mpnb._compat import kernel
from mpnb.widgets.markup import style_sheet

WIDGET = "application/vnd.jupyter.widget-view+json"
FIRST_ANSWER_WITHIN = 0.03  # Seconds.
KEPT_OPEN = 16


class LiveOutput(ipywidgets.Box):  # type: ignore[misc]
    """One card under a cell. Any thread may call `show` and `finish`, in turn, many times.

    A page that was reloaded can no longer be sent a new output, but it still follows widgets. So
    the latest finished outputs stay open, and hold their summaries too.
    """

    children: tuple[ipywidgets.Widget, ...]
    _finished: deque["LiveOutput"] = deque()  # noqa: RUF012

    def __init__(self, cell: kernel.Cell | None = None) -> None:
        """Nothing shows before `show`. With no `cell`, it waits until the user displays it."""
        super().__init__()
        self.add_class("mp-output")
        self._cell = cell
        self._display_id = uuid.uuid4().hex
        self._bundle: dict[str, object] = {}
        self._displayed = False
        self._answered = threading.Event()
        self._patience = FIRST_ANSWER_WITHIN
        kernel.when_free(self._answered.set)

    @classmethod
    def here(cls) -> "LiveOutput":
        """An output under the caller's cell."""
        return cls(kernel.Cell())

    def show(self, parts: Sequence[ipywidgets.Widget], text: str) -> None:
        """Put these widgets in a card, which owns them. `text` is for where widgets can't show."""
        if self in self._finished:
            self._finished.remove(self)
        if self.comm is None:
            self.children, self.layout = (), ipywidgets.Layout()
            self.open()
        card = ipywidgets.VBox([ipywidgets.HTML(style_sheet()), *parts]).add_class("mp-card")
        view = {"model_id": self.model_id, "version_major": 2, "version_minor": 0}
        self._replace(card, {WIDGET: view, "text/plain": text})

    def finish(self, html: str, text: str) -> None:
        """Give way to a summary, and close the widgets that were shown."""
        self._replace(ipywidgets.HTML(html), {"text/html": html, "text/plain": text})
        if self not in self._finished:
            self._finished.append(self)
        if len(self._finished) > KEPT_OPEN:
            _close_tree(self._finished.popleft())

    def move_to(self, cell: kernel.Cell) -> None:
        """Show under this cell as well."""
        self._cell, self._displayed = cell, False
        self._publish()

    def takes_clicks(self) -> bool:
        """Whether the kernel has been free since the last time: a click would not have to wait."""
        free = self._answered.wait(self._patience)
        self._patience = 0
        if free:
            self._answered.clear()
            kernel.when_free(self._answered.set)
        return free

    def _replace(self, content: ipywidgets.Widget, bundle: dict[str, object]) -> None:
        before = self.children
        self.children, self._bundle = (content,), bundle
        self._publish()
        for each in before:
            _close_tree(each)

    def _publish(self) -> None:
        if self._cell is not None and self._bundle:
            transient = {"display_id": self._display_id}
            self._cell.display(self._bundle, transient=transient, update=self._displayed)
            self._displayed = True

    def _ipython_display_(self, **_: object) -> None:
        self.move_to(kernel.Cell())


def _close_tree(widget: ipywidgets.Widget) -> None:
    """Close a widget with all its parts, each of which ipywidgets would otherwise keep forever."""
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    children = getattr(widget, "children", ())
    widget.close()
    for part in (*children, *parts):
        if part is not None:
            _close_tree(part)
