"""The progress line in a terminal."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TextIO

from mpnb._compat.kernel import Cell
from mpnb._runtime import prompts
from mpnb.widgets import text
from mpnb.widgets.board import Source
from mpnb.widgets.plain import progress_line
from mpnb.widgets.scene import Scene

ERASE = "\r\x1b[K"


class TerminalScreen:
    """One line that is redrawn in place, and makes way for anything else that is printed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._write = stream.write
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._guards: list[tuple[dict[str, Any], object, object]] = []
        self._drawn = False
        self._mid_line = False
        self._exiting = False
        atexit.register(self._exit)

    def draw(self, scene: Scene, busy: Sequence[Source]) -> None:
        running = [row for row in scene.progress if row.state == "running"]
        # At an interactive prompt, a line for background work would be drawn over the typing.
        at_prompt = hasattr(sys, "ps1") and not any(row.blocking for row in running)
        if at_prompt or not scene.progress:
            return
        line = progress_line((running or scene.progress)[-1])
        if len(running) > 1:
            line += f" (+{text.plural(len(running) - 1, 'job')})"
        columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        with self._lock:
            if not self._guards:
                self._guard_streams()
            if not (self._mid_line or self._exiting or prompts.desk.is_serving):
                self._put(ERASE + line[: columns - 1])
                self._drawn = True

    def finish(self, scene: Scene) -> None:
        with self._lock:
            if self._guards and not self._mid_line:
                lines = (progress_line(row) for row in scene.progress)
                self._put(ERASE + "".join(f"{line}\n" for line in lines))
            self._drawn = False
            self._unguard_streams()
        atexit.unregister(self._exit)

    def move_to(self, cell: Cell) -> None:
        """A terminal has only one place."""

    def _exit(self) -> None:
        """Leave no line of unfinished work for the shell's prompt to land on."""
        if os.getpid() == self._pid:
            with self._lock:
                self._exiting = True
                self._erase()

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = False
            self._put(ERASE)

    def _put(self, output: str) -> None:
        self._write(output)
        self._stream.flush()

    def _guard_streams(self) -> None:
        for stream in {self._stream, sys.stdout}:
            # Shadowing the method also reaches loggers, which hold the stream itself.
            with suppress(AttributeError, TypeError, ValueError):
                if stream.isatty():
                    before, guard = vars(stream).get("write"), self._erasing(stream.write)
                    vars(stream)["write"] = guard
                    self._guards.append((vars(stream), before, guard))

    def _unguard_streams(self) -> None:
        for attributes, before, guard in self._guards:
            # IPython shadows it too, for the length of a cell, and may have replaced ours.
            if attributes.get("write") is guard:
                del attributes["write"]
                attributes.update({"write": before} if before else {})
        self._guards.clear()

    def _erasing(self, write: Callable[[str], int]) -> Callable[[str], int]:
        def erase_and_write(output: str) -> int:
            if os.getpid() != self._pid or not output:  # A forked child may inherit a held lock.
                return write(output)
            with self._lock:
                self._erase()
                self._mid_line = not output.endswith("\n")
                return write(output)

        return erase_and_write
