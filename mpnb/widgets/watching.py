"""Finding the board for a piece of work: one per cell, or per stretch of work in a terminal."""

import atexit
import contextvars
import math
import sys
import time
from typing import TYPE_CHECKING, Any

from mpnb.widgets.board import Board, Screen, Source
from mpnb.widgets.polling import poller

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class Watcher:
    def __init__(self) -> None:
        self._board: Board | None = None
        self._since = -math.inf
        self._shell: InteractiveShell | None = None
        self._in_cell = False
        self._request: Any = None  # The kernel's latest message when the board was made.
        self._piped: object = None

    def watch(self, source: Source, show: bool | None) -> None:
        """Show a source's work, which was just submitted.

        With `show=None` a view appears after half a second, with True at once, with False never.
        """
        if show is False or sys.stderr is self._piped:
            return
        board = self._board if self._in_cell else None
        if board := board or self._find_board():
            board.submit(source, force=bool(show))

    def detach(self) -> None:
        """Take the hooks off IPython. Later work puts them back."""
        self._end_board()
        if self._shell is not None:
            self._shell.events.unregister("pre_run_cell", self._cell_starts)
            self._shell.events.unregister("post_run_cell", self._cell_ends)
        self._shell, self._in_cell = None, False

    def _find_board(self) -> Board | None:
        if self._board is not None and self._is_stale(self._board):
            self._since = self._board.last_active
            self._board.seal(self._since)
            self._board = None
        if self._board is None:
            self._attach()
            if not self._in_kernel and not _is_terminal():
                self._piped = sys.stderr
                return None
            self._request = self._latest_request()
            self._board = Board(self._make_screen, self._since)
        return self._board

    def _is_stale(self, board: Board) -> bool:
        # Outside a cell, each click or slider move that starts work gets a view of its own.
        return self._latest_request() is not self._request if self._in_kernel else board.resting

    def _latest_request(self) -> Any:
        # An empty context belongs to no cell, so it sees the newest request from any thread.
        kernel_shell: Any = self._shell
        return contextvars.Context().run(kernel_shell.get_parent) if self._in_kernel else None

    @property
    def _in_kernel(self) -> bool:
        return hasattr(self._shell, "kernel")

    def _attach(self) -> None:
        if self._shell is None and (ipython := sys.modules.get("IPython")):
            self._shell = ipython.get_ipython()
            if self._shell is not None:
                self._in_cell = True
                self._shell.events.register("pre_run_cell", self._cell_starts)
                self._shell.events.register("post_run_cell", self._cell_ends)
        atexit.unregister(self._end_board)
        atexit.register(self._end_board)

    def _make_screen(self) -> Screen:
        if self._in_kernel:
            from mpnb.widgets.notebook import CellScreen

            return CellScreen()
        from mpnb.widgets.terminal import TerminalScreen

        return TerminalScreen(sys.stderr)

    def _cell_starts(self, _info: object) -> None:
        self._end_board()
        self._in_cell = True

    def _cell_ends(self, _result: object) -> None:
        self._in_cell = False
        self._end_board()

    def _end_board(self) -> None:
        """If its work is over, its summary is in place on return: a runner may save right away."""
        board, self._board = self._board, None
        self._since = time.monotonic()
        if board is not None:
            board.seal(self._since)
            poller.poll_now(board)


def _is_terminal() -> bool:
    # Python's own prompt gives no sign that it is waiting, so a line would be drawn over it.
    at_plain_prompt = hasattr(sys, "ps1") and "IPython" not in sys.modules
    try:
        return sys.stderr.isatty() and not at_plain_prompt
    except (AttributeError, ValueError):  # There is none, or it is closed.
        return False


_watcher = Watcher()
watch = _watcher.watch
detach = _watcher.detach
