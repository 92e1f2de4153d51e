"""Finding the board for a piece of work: one per cell, or per stretch of work in a terminal."""

import atexit
import math
import sys
import time
import weakref

from mpnb._compat import kernel
from mpnb.widgets.board import Board, Screen, Source
from mpnb.widgets.polling import poller
from mpnb.widgets.scene import Recorder


class Watcher:
    def __init__(self) -> None:
        # By cell. The poller holds those that have work, and this class the latest.
        self._boards: weakref.WeakValueDictionary[str | None, Board] = weakref.WeakValueDictionary()
        self._latest: Board | None = None
        self._since = -math.inf
        self._piped: object = None

    def watch(self, source: Source, show: bool | None) -> None:
        """Show a source's work, which was just submitted or is about to be.

        With `show=None` a view appears after half a second, with True at once, with False never.
        """
        if show is False or sys.stderr is self._piped:
            return
        cell = kernel.cell_id()
        board = self._boards.get(cell)
        if board and cell is None and board.resting:
            self._end(board, board.last_active)
            board = None
        if board := board or self._carried_over() or self._new_board(cell):
            self._latest = self._boards[cell] = board
            board.submit(source, force=bool(show))

    def detach(self) -> None:
        """Take the hooks off IPython. Later work puts them back."""
        self._cell_ends()
        kernel.after_each_cell(self._cell_ends, wanted=False)
        kernel.detach()

    def _carried_over(self) -> Board | None:
        """The board of an earlier run of this cell, if its work goes on."""
        cell = kernel.Cell()
        for board in list(self._boards.values()):
            if cell.place and board.cell.place == cell.place and board.busy:
                board.rerun(cell)
                return board
        return None

    def _new_board(self, cell: str | None) -> Board | None:
        if not kernel.in_kernel() and not _is_terminal():
            self._piped = sys.stderr
            return None
        kernel.after_each_cell(self._cell_ends)
        atexit.unregister(self._cell_ends)
        if not kernel.in_kernel():
            atexit.register(self._cell_ends)
        return Board(_make_screen, Recorder(cell, self._since))

    def _cell_ends(self, _result: object = None) -> None:
        """If its work is over, its summary is in place on return: a runner may save right away."""
        if board := self._boards.get(kernel.cell_id()) or self._carried_over():
            self._end(board, time.monotonic())
            poller.poll_now(board)

    def _end(self, board: Board, moment: float) -> None:
        """Where there are no cells, the jobs that start after `moment` go to the next board."""
        self._boards.pop(None, None)
        self._since = board.recorder.until = moment
        board.seal()


def _make_screen(cell: kernel.Cell) -> Screen:
    if kernel.in_kernel():
        from mpnb.widgets.notebook import CardScreen

        return CardScreen(cell)
    from mpnb.widgets.terminal import TerminalScreen

    return TerminalScreen(sys.stderr)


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
