"""Puts a child's output under the cell that made the call."""

import contextlib
import contextvars
import json
import logging
import sys
import time
from collections.abc import Callable
from typing import Any

# A browser slows to a crawl under more. Outside a kernel nothing is ever left out.
_BURST_LINES = 5000
_LINES_PER_SECOND = 20
_LINE_CHARACTERS = 200
_LINES_PER_DISPLAY = 25


def kernel_shell() -> Any:
    """The IPython shell, if this process is a Jupyter kernel."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    return shell if hasattr(shell, "kernel") else None


def _current_cell() -> str | None:
    header = getattr(sys.stdout, "parent_header", None)
    return header.get("msg_id") if header else None


class Route:
    """Made in the caller's thread. ipykernel finds the cell in a context variable."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._streams = {1: sys.stdout, 2: sys.stderr}
        self.cell = _current_cell()
        self._shell = kernel_shell()
        self._allowance = float(_BURST_LINES)
        self._topped_up = 0.0
        self._lines_left_out = self._displays_left_out = 0

    @property
    def in_kernel(self) -> bool:
        return self._shell is not None

    def is_here(self) -> bool:
        """Whether a route made now would lead to the same place."""
        return sys.stdout is self._streams[1] and _current_cell() == self.cell

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._context.copy().run(function, *args, **kwargs)

    def write(self, stream: int, lines: list[str]) -> None:
        """Write whole lines, each with its ending."""
        if self._shell is not None:
            shown = [self._fit(line) for line in lines]
            lines = [line for line in shown if line]
        if lines:
            self._write(stream, "".join(lines))

    def _fit(self, line: str) -> str:
        if "\r" in line:  # Of a line that rewrites itself, a cell shows only the last state.
            line = line.rstrip("\r\n").rpartition("\r")[2] + "\n"
        limit = _BURST_LINES * _LINE_CHARACTERS // 10
        if len(line) > limit:
            line = f"{line[:limit]} [mpnb left out {len(line) - limit:,} characters]\n"
        if self._admit(1 + len(line) // _LINE_CHARACTERS):
            return line
        self._lines_left_out += 1
        return ""

    def _write(self, stream: int, text: str) -> None:
        # The caller's stream may have been a redirection that has since been closed.
        for file in (self._streams[stream], sys.stdout if stream == 1 else sys.stderr):
            with contextlib.suppress(Exception):
                self.run(file.write, text)
                if self._shell is None:
                    file.flush()
                return

    def _admit(self, cost: int) -> bool:
        now = time.monotonic()
        earned = (now - self._topped_up) * _LINES_PER_SECOND
        self._allowance, self._topped_up = min(_BURST_LINES, self._allowance + earned), now
        flooded = self._lines_left_out or self._displays_left_out
        if self._allowance < cost + (10 * _LINES_PER_SECOND if flooded else 0):
            return False
        self._allowance -= cost
        self.finish()
        return True

    def finish(self) -> None:
        """Say how much was left out, if anything was."""
        if self._lines_left_out or self._displays_left_out:
            counts = (self._lines_left_out, "lines"), (self._displays_left_out, "displays")
            amounts = " and ".join(f"{count:,} {what}" for count, what in counts if count)
            self._lines_left_out = self._displays_left_out = 0
            self._write(2, f"[mpnb left out {amounts} of output]\n")

    def display(self, bundle: str) -> None:
        if self._shell is None:
            return
        data, metadata, options = json.loads(bundle)
        if self._admit(1 if options.get("update") else _LINES_PER_DISPLAY):
            self.run(self._shell.display_pub.publish, data, metadata, **options)
        else:
            self._displays_left_out += 1

    def clear(self, wait: bool) -> None:
        if self._shell is not None and self._admit(1):
            self._allowance = min(_BURST_LINES, self._allowance + _LINES_PER_DISPLAY)
            self.run(self._shell.display_pub.clear_output, wait)

    def log(self, fields: dict[str, Any], handled_by: list[str]) -> None:
        record = logging.makeLogRecord(fields)
        handlers: list[logging.Handler] = []
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            if logger.name not in handled_by:
                handlers += logger.handlers
            logger = logger.parent if logger.propagate else None
        if not handlers and not handled_by and logging.lastResort:
            handlers = [logging.lastResort]
        for handler in handlers:
            if record.levelno < handler.level:
                continue
            on_screen = getattr(handler, "stream", None) in self._streams.values()
            if on_screen and self._shell is not None and not self._admit(1):
                self._lines_left_out += 1
            else:
                with contextlib.suppress(Exception):
                    self.run(handler.handle, record)
