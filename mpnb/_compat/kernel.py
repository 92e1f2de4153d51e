"""The one place that knows IPython's shell and the Jupyter kernels. It imports neither.

Kernels differ in how output from a thread finds its cell. ipykernel 7 keeps the request in context
variables; 6.29 does so for streams only; earlier ones know only the latest request. xeus-python
has none of ipykernel's extras, and is left to place output as it likes.
"""

import contextvars
import copy
import itertools
import re
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TextIO, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_BATCH_SECONDS = 0.05

_ended: str | None = None  # The latest cell to have run to its end.


def shell() -> Any:
    """IPython's shell, in a kernel or a terminal, or else None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def _kernel() -> Any:
    return getattr(shell(), "kernel", None)


def in_kernel() -> bool:
    return _kernel() is not None


def cell_name(file: str) -> str | None:
    """What tracebacks call the cell that has this file name. IPython 7 has no such names."""
    name_of = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    name = name_of(file) if name_of else None
    return " ".join(name) if name else None


def forget_traceback() -> None:
    """Have `%debug` open `sys.last_traceback`, and not the last one that IPython has shown."""
    if ipython := shell():
        ipython.InteractiveTB.tb = None


def name_cells(text: str) -> str:
    """Make the frames of a plain traceback name their cells, and not IPython's temporary files."""
    label = getattr(getattr(shell(), "compile", None), "format_code_name", lambda _: None)
    return re.sub(r'File "(.+?)"(?=, line )', lambda at: " ".join(label(at[1]) or [at[0]]), text)


def show_as_its_cause(error: BaseException, last_line: str) -> None:
    """Have IPython draw one traceback for both, and leave out the error's own text."""

    def render() -> list[str]:
        cause, draw = error.__cause__, shell().InteractiveTB.structured_traceback
        return [*draw(type(cause), cause, error.__traceback__), last_line]

    if shell():
        vars(error)["_render_traceback_"] = render


def after_each_cell(callback: Callable[[Any], None], *, wanted: bool = True) -> None:
    """Have IPython, if it runs, call this with each cell's `ExecutionResult`, or stop doing so."""
    _subscribe("post_run_cell", callback, wanted)


def before_each_cell(callback: Callable[[Any], None], *, wanted: bool = True) -> None:
    _subscribe("pre_run_cell", callback, wanted)


def _subscribe(event: str, callback: Callable[[Any], None], wanted: bool) -> None:
    if (ipython := shell()) and wanted != (callback in ipython.events.callbacks[event]):
        change = ipython.events.register if wanted else ipython.events.unregister
        change(event, callback)


def when_free(callback: Callable[[], None]) -> None:
    """Call this once the kernel can take a click: between cells, or during `await`."""
    if loop := getattr(_kernel(), "io_loop", None):
        loop.add_callback(callback)
    else:
        callback()


def _request() -> dict[str, Any]:
    get_parent = getattr(_kernel(), "get_parent", None)
    return get_parent() if get_parent else {}


def cell_id() -> str | None:
    """The id of the request that the caller serves: one run of a cell, or one click."""
    header: dict[str, str] = _request().get("header") or {}
    return header.get("msg_id")


def editor_cell_id() -> str | None:
    """The same for each run of one cell, however it is edited. Not every front end sends it."""
    metadata: dict[str, str] = _request().get("metadata") or {}
    return metadata.get("cellId")


def _knows_only_latest(stream: object) -> bool:
    return "parent_header" in getattr(stream, "__dict__", ())


def _cell_ends(result: Any) -> None:
    """On old kernels. IPython 7's tracebacks leave out notes, which name the worker and item."""
    global _ended
    _ended = cell_id()
    if sys.modules["IPython"].version_info < (8,):
        for note in getattr(getattr(result, "error_in_exec", None), "__notes__", ()):
            print(note, file=sys.stderr)


def detach() -> None:
    after_each_cell(_cell_ends, wanted=False)


class Cell:
    """The caller's cell, under which any thread can put output at any later time."""

    def __init__(self) -> None:
        self._request = request = _request()
        self._context = contextvars.copy_context()
        self._publisher = shell().display_pub if in_kernel() else None
        self._unsent: deque[tuple[Any, str]] = deque()
        self._sending = threading.Lock()
        self.id = cell_id()
        if _knows_only_latest(sys.stdout):
            after_each_cell(_cell_ends)
        # What stays the same when the cell is run again.
        self.place: str | None = editor_cell_id() or request.get("content", {}).get("code")

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self._context.copy().run(function, *args, **kwargs)

    def write(self, stream: TextIO, text: str) -> None:
        if not _knows_only_latest(stream) or (self.id == cell_id() and self.id != _ended):
            self.run(stream.write, text)
            return
        # In few messages: the server drops those that come too fast.
        self._unsent.append((stream, text))
        if len(self._unsent) == 1:
            threading.Timer(_BATCH_SECONDS, self._send).start()

    def _send(self) -> None:
        with self._sending:
            while self._unsent:
                unsent = [self._unsent.popleft() for _ in range(len(self._unsent))]
                for stream, writes in itertools.groupby(unsent, key=lambda write: write[0]):
                    content = {"name": stream.name, "text": "".join(text for _, text in writes)}
                    send = stream.session.send
                    send(stream.pub_thread, "stream", content, self._request, stream.topic)

    def display(self, data: dict[str, Any], metadata: Any = None, **options: Any) -> None:
        self.run(self._own_publisher().publish, data, metadata, **options)

    def clear(self, wait: bool) -> None:
        self.run(self._own_publisher().clear_output, wait)

    def _own_publisher(self) -> Any:
        self._send()
        publisher: Any = self._publisher
        if publisher.has_trait("parent_header"):
            publisher = copy.copy(publisher)
            publisher.set_parent(self._request)
        return publisher
