"""Puts children's output under the cell that made the call.

A browser slows to a crawl under a flood, so in a kernel a flood loses its middle. Its end waits in
a tail, which is shown when the work ends or a few seconds later. Elsewhere nothing is left out.
"""

import contextlib
import functools
import itertools
import json
import logging
import re
import sys
import threading
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from mpnb._compat import kernel
from mpnb._runtime import driver

_BURST_LINES = 5000
_LINES_PER_SECOND = 20
_LINE_CHARACTERS = 200  # A longer line counts as several.
_LONGEST_LINE = 100_000
_LINES_PER_DISPLAY = 25
_TAIL_LINES = 200  # Of all children together.
_TAIL_SECONDS = 3.0
_REDRAW_SECONDS = 0.2
_INDENTED = re.compile(r"(\[rank[^]]*\]:? )* ")  # After any labels, ours or torch's.


class _Piece(NamedTuple):
    cost: int  # In lines.
    stream: int | None = None
    text: str = ""
    show: Callable[[], None] | None = None  # For what is not text.


class _Allowance:
    def __init__(self) -> None:
        self._lines, self._updated = float(_BURST_LINES), time.monotonic()

    def spend(self, lines: int) -> bool:
        now = time.monotonic()
        earned, self._updated = (now - self._updated) * _LINES_PER_SECOND, now
        self._lines = min(self._lines + earned, _BURST_LINES)
        if lines > self._lines:
            return False
        self._lines -= lines
        return True


class Route:
    """Made in the caller's thread, and used by any. A `child` is whatever tells writers apart."""

    def __init__(self) -> None:
        self._cell = kernel.Cell()
        self.cell, self.run = self._cell.id, self._cell.run
        self.in_kernel = kernel.in_kernel()
        self._streams = {1: sys.stdout, 2: sys.stderr}
        self._lock = threading.RLock()
        self._allowance, self._for_tracebacks = _Allowance(), _Allowance()
        self._in_traceback: set[Hashable] = set()
        self._tails: defaultdict[Hashable, deque[_Piece]] = defaultdict(deque)
        self._left_out: Counter[str] = Counter()
        self._unfinished: dict[Hashable, tuple[str, float]] = {}  # With the time when each began.
        self._drawn, self._drawing_id, self._redraw_due = "", "", False

    def is_here(self) -> bool:
        """Whether a route made now would lead to the same place."""
        return sys.stdout is self._streams[1] and kernel.cell_id() == self.cell

    def write(self, stream: int, lines: list[str], child: Hashable = None) -> None:
        """Write whole lines, each with its ending."""
        if not self.in_kernel:
            self._write(stream, "".join(lines))
            return
        self._offer(child, [_line(stream, line) for line in lines])

    def show_unfinished(self, child: Hashable, line: str) -> None:
        """Show a line that has no end yet. Each child's is redrawn in place, until it is empty."""
        with self._lock:
            if line:
                _, began = self._unfinished.get(child, ("", time.monotonic()))
                self._unfinished[child] = line, began
            elif self._unfinished.pop(child, None) is None:
                return
            self._redraw_soon()

    def display(self, bundle: str, child: Hashable) -> None:
        data, metadata, options = json.loads(bundle)
        show = functools.partial(self._cell.display, data, metadata, **options)
        if self.in_kernel:
            cost = 1 if options.get("update") else _LINES_PER_DISPLAY
            self._offer(child, [_Piece(cost, show=show)])

    def clear(self, wait: bool, child: Hashable) -> None:
        if self.in_kernel:  # It makes room for about one display.
            show = functools.partial(self._cell.clear, wait)
            self._offer(child, [_Piece(1 - _LINES_PER_DISPLAY, show=show)])

    def log(self, fields: dict[str, Any], handled_by: list[str], child: Hashable) -> None:
        record = logging.makeLogRecord(fields)
        numbers = {id(stream): number for number, stream in self._streams.items()}
        for handler in _handlers(record, handled_by):
            with contextlib.suppress(Exception):
                stream = numbers.get(id(getattr(handler, "stream", None)))
                if stream is None or type(handler).emit is not logging.StreamHandler.emit:
                    self.run(handler.handle, record)
                elif handler.filter(record):
                    text = handler.format(record) + getattr(handler, "terminator", "\n")
                    self.write(stream, text.splitlines(keepends=True), child)

    def finish(self) -> None:
        """Show all that has been held back."""
        if self._tails or self._drawn:
            with self._lock:
                self._redraw()
                self._show_tails()

    def _offer(self, child: Hashable, pieces: list[_Piece]) -> None:
        with self._lock:
            admitted: list[_Piece] = []
            for piece in pieces:
                if self._is_traceback(child, piece.text) and self._for_tracebacks.spend(piece.cost):
                    self._show(admitted)
                    self._show_tails()
                    admitted = [piece]
                elif not self._tails and self._allowance.spend(piece.cost):
                    admitted.append(piece)
                else:
                    self._add_to_tail(child, piece)
            self._show(admitted)

    def _is_traceback(self, child: Hashable, line: str) -> bool:
        inside = child in self._in_traceback or "Traceback (most recent call last):" in line
        if inside and (_INDENTED.match(line) or child not in self._in_traceback):
            self._in_traceback.add(child)
        else:  # The first line at the margin names the error.
            self._in_traceback.discard(child)
        return inside

    def _add_to_tail(self, child: Hashable, piece: _Piece) -> None:
        if not self._tails:
            _later(_TAIL_SECONDS, self.finish)
        tail = self._tails[child]
        tail.append(piece)
        if len(tail) > _TAIL_LINES:
            self._leave_out(tail.popleft())

    def _leave_out(self, piece: _Piece) -> None:
        self._left_out["displays" if piece.show else "lines"] += 1

    def _show_tails(self) -> None:
        tails, kept = list(self._tails.values()), list[_Piece]()
        self._tails.clear()
        for tail in tails:
            room, cost = max(_TAIL_LINES // len(tails), 10), sum(max(p.cost, 1) for p in tail)
            while cost > room and len(tail) > 1:
                cost -= max(tail[0].cost, 1)
                self._leave_out(tail.popleft())
            kept += tail
        if self._left_out:
            amounts = " and ".join(f"{count:,} {what}" for what, count in self._left_out.items())
            self._write(2, f"[mpnb left out {amounts} of output]\n")
            self._left_out.clear()
        self._show(kept)

    def _show(self, pieces: list[_Piece]) -> None:
        for stream, group in itertools.groupby(pieces, key=lambda piece: piece.stream):
            if stream:
                self._write(stream, "".join(piece.text for piece in group))
            else:
                for show in filter(None, (piece.show for piece in group)):
                    show()

    def _write(self, stream: int, text: str) -> None:
        # The caller's stream may have been a redirection that has since been closed.
        for file in (self._streams[stream], sys.stdout if stream == 1 else sys.stderr):
            with contextlib.suppress(Exception):
                self._cell.write(file, text)
                if not self.in_kernel:
                    file.flush()
                return

    def _redraw_soon(self) -> None:
        if not self._redraw_due:
            self._redraw_due = True
            _later(_REDRAW_SECONDS, self._redraw)

    def _redraw(self) -> None:
        """In a display, as a stream can redraw only its last line, and only as the last output."""
        with self._lock:
            self._redraw_due, settled = False, time.monotonic() - _REDRAW_SECONDS / 2
            lines = [line for line, began in self._unfinished.values() if began < settled]
            if len(lines) < len(self._unfinished):
                self._redraw_soon()
            if (text := "\n".join(lines)) != self._drawn:
                update, self._drawn = bool(self._drawing_id), text
                self._drawing_id = self._drawing_id or uuid.uuid4().hex
                transient = {"display_id": self._drawing_id}
                self._cell.display({"text/plain": text}, transient=transient, update=update)


def _later(seconds: float, action: Callable[[], None]) -> None:
    timers = driver.current()
    timers.call(timers.call_at, time.monotonic() + seconds, action)


def _line(stream: int, text: str) -> _Piece:
    if text.startswith('  File "'):
        text = kernel.name_cells(text)
    if (excess := len(text) - _LONGEST_LINE) > 0:
        half = _LONGEST_LINE // 2
        text = f"{text[:half]} [mpnb left out {excess:,} characters] {text[-half:]}"
    return _Piece(1 + len(text) // _LINE_CHARACTERS, stream, text)


def _handlers(record: logging.LogRecord, handled_by: list[str]) -> list[logging.Handler]:
    """Those that would have had this record after a fork, less those that the child has itself."""
    handlers: list[logging.Handler] = []
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        if logger.name not in handled_by:
            handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    if not handlers and not handled_by and logging.lastResort:
        handlers = [logging.lastResort]
    return [handler for handler in handlers if record.levelno >= handler.level]
