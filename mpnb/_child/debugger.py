"""`breakpoint()` in a child: the standard debugger runs here, and its prompt is the parent's."""

import ast
import contextlib
import io
import pdb
import queue
import sys
import threading
from types import FrameType
from typing import Any

from mpnb._child import control, output, parent
from mpnb._pickling import failures
from mpnb._protocol import Answer, Prompt, Resumed

_answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
_one_thread = threading.RLock()


def set_trace(frame: FrameType, header: str | None) -> None:
    if parent.current is None:
        print("[mpnb: no one can answer a breakpoint in a forked process]", file=sys.stderr)
        return
    control.handlers[Answer] = _answers.put
    debugger = _Debugger(_Terminal(parent.current))
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)


class _Terminal(io.StringIO):
    """What the debugger writes goes with its next prompt, so that children never talk at once."""

    def __init__(self, link: parent.Parent) -> None:
        super().__init__()
        self.link = link

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        output.flush()
        while not _answers.empty():  # To a prompt that was interrupted.
            _answers.get()
        self.link.send(Prompt(self.take()))
        if (line := _answers.get().line) is None:
            raise _NoOneThere
        return line + "\n"


class _NoOneThere(BaseException):
    pass


class _Debugger(pdb.Pdb):
    def __init__(self, terminal: _Terminal) -> None:
        super().__init__(stdin=terminal, stdout=terminal, skip=["mpnb.*"], nosigint=True)
        self._terminal = terminal
        self._was_interrupted = False

    def interaction(self, *args: Any) -> None:  # type: ignore[override]
        with _one_thread:
            try:
                super().interaction(*args)
            finally:
                self._terminal.link.send(Resumed(self._terminal.take(), self.is_stepping()))
        if self._was_interrupted:
            raise KeyboardInterrupt

    def is_stepping(self) -> bool:
        return self.quitting or self.stoplineno != -1 or self.stopframe is not self.botframe

    def cmdloop(self, intro: object = None) -> None:
        try:
            super().cmdloop(intro)
        except _NoOneThere:
            self.clear_all_breaks()
            self.set_continue()
        except KeyboardInterrupt:  # It is for the task. The debugger would only prompt again.
            self._was_interrupted = True

    def get_stack(self, *args: Any) -> tuple[list[tuple[FrameType, int]], int]:  # type: ignore[override]
        stack, current = super().get_stack(*args)
        shown = {current, *failures.users_part([frame.f_code.co_filename for frame, _ in stack])}
        return [stack[i] for i in sorted(shown)], sorted(shown).index(current)

    def default(self, line: str) -> None:
        """A magic's cell runs as a function, where an assignment would only hide its global."""
        assert self.curframe
        code, line = self.curframe.f_code, line.removeprefix("!").strip()
        names = _assigned_by(line).intersection(self.curframe.f_globals)
        names -= {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        if names and code.co_name == "<module>":
            line = f"global {', '.join(names)}; {line}"
        super().default(line)

    def error(self, msg: str) -> None:
        if isinstance(interrupt := sys.exception(), KeyboardInterrupt):  # In a slow expression.
            raise interrupt
        super().error(msg)

    def user_return(self, frame: FrameType, value: object) -> None:
        """A step out of the task leads into mpnb, and then into some other item."""
        super().user_return(frame, value)
        caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
        if caller.startswith(("mpnb._child", "multiprocessing.process")) and not self.quitting:
            self.set_continue()


def _assigned_by(line: str) -> set[str]:
    with contextlib.suppress(SyntaxError, ValueError):
        match ast.parse(line).body:
            case [ast.Assign() | ast.AugAssign() as statement]:
                names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
                return {each.id for each in names if isinstance(each.ctx, ast.Store)}
    return set()
