"""Sends a child's text and log records to its parent.

Python's streams write to the channel, in order with results. Descriptors 1 and 2 are pipes that
the parent reads, so C code never blocks on them and a crash loses nothing already written.
"""

import builtins
import io
import logging
import os
import sys
from typing import Any

from mpnb._child import bars, display, parent
from mpnb._notebook.surroundings import imports
from mpnb._os import system
from mpnb._os.handles import Handle, libc
from mpnb._pickling.encoder import ATOMS
from mpnb._protocol import Log, Text

FIGURES = ("MPLBACKEND", "module://mpnb._child.figures")

_streams: list[io.TextIOWrapper] = []


class _ToParent(io.RawIOBase):
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.name = "<stdout>" if fd == 1 else "<stderr>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.fd

    def write(self, data: Any) -> int:
        if parent.current is None:
            return os.write(self.fd, data)
        parent.current.send(Text(self.fd, bytes(data)))
        return len(data)


class _LogToParent(logging.Handler):
    """Lets the notebook's handlers deal with a record, as they would have after a fork."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)  # This also fills in `message` and `exc_text`.
            if parent.current is None:
                print(text, file=sys.stderr)
                return
            fields = {
                name: value if type(value) in ATOMS else str(value)
                for name, value in vars(record).items()
            }
            fields.update(msg=record.message, args=None, exc_info=None)
            parent.current.send(Log(fields, self._handled_by(record.name)))
        except Exception:
            self.handleError(record)

    def _handled_by(self, name: str) -> list[str]:
        """The loggers that have handlers here. Their twins in the notebook must not repeat it."""
        names = []
        logger = logging.getLogger(name)
        while logger.parent:
            if logger.handlers:
                names.append(logger.name)
            logger = logger.parent
        return names


def redirect(stdout: Handle, stderr: Handle) -> None:
    for fd, pipe in enumerate((stdout, stderr), 1):
        os.dup2(pipe.fd, fd)
        raw = io.BufferedWriter(_ToParent(fd))
        _streams.append(io.TextIOWrapper(raw, "utf-8", "backslashreplace", line_buffering=True))
    for original in (sys.stdout, sys.stderr):  # Handlers made at import still write to these.
        original.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.stdout, sys.stderr = _streams
    system.buffer_c_output_by_line()
    logging.lastResort = _LogToParent()


def route_rich_output(in_kernel: bool) -> None:
    vars(builtins)["get_ipython"] = lambda: None
    hooks = {"tqdm.notebook": bars.take_over_widget_bars}
    if in_kernel:
        vars(builtins)["display"] = display.display
        hooks["tqdm.std"] = bars.take_over_text_bars
        hooks |= dict.fromkeys(display.MODULES, display.take_over)
    for name, hook in hooks.items():
        imports.after_import(name, hook)
        if name in sys.modules:  # The fork server had imported it.
            hook(sys.modules[name])


def flush() -> None:
    libc.fflush(None)
    for stream in dict.fromkeys((sys.stdout, sys.stderr, *_streams)):  # A task may replace them.
        try:
            stream.flush()
        except Exception:
            continue
    if "mpnb._child.figures" in sys.modules:
        sys.modules["mpnb._child.figures"].show()
