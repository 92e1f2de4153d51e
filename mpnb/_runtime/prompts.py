"""Lets the user answer the children that are at a breakpoint, one child at a time.

Only the main thread can read a cell's input and be interrupted. It may be waiting in `map`, or as
well on a queue or a future, so the driver brings it here with a signal, and only out of a wait.
"""

import contextlib
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections import deque
from types import FrameType
from typing import Protocol

from mpnb._protocol import Answer, Prompt, Resumed
from mpnb._runtime import driver, waiting
from mpnb._runtime.link import Link
from mpnb._runtime.monitor import Monitor

_SIGNAL = signal.SIGURG  # Ignored by default.
_POLL_SECONDS = 0.02
_PATIENCE = 2.0  # For the main thread to come to a wait.
_STEP_SECONDS = 1.0  # A longer step lets other children have the prompt: it may wait for them.

_OWN_WAITS = "mpnb._runtime.waiting", "mpnb.processes.", "mpnb._os.datagrams"
_WAITS = *_OWN_WAITS, "multiprocessing.", "concurrent.futures.", "joblib.", "torch.utils.data."
_WAITS_FOR_ITS_CALLER = "threading", "queue", "selectors"


class Debuggee(Protocol):
    """A child, as far as prompts go."""

    from_debugger: deque[Prompt | Resumed]  # Whichever thread takes a prompt must answer it.
    monitor: Monitor
    link: Link | None
    has_exited: bool

    @property
    def is_given_up(self) -> bool: ...

    def describe(self) -> str: ...


class _Desk:
    def __init__(self) -> None:
        self._line: dict[Debuggee, float] = {}  # Since when each has waited.
        self.is_serving = False
        self._last_served = 0.0
        self._unanswerable: weakref.WeakSet[object] = weakref.WeakSet()  # The routes of calls.

    # In the driver's thread.

    def hear(self, child: Debuggee, message: Prompt | Resumed) -> None:
        if isinstance(message, Resumed):  # If it was interrupted, it wants no answer any more.
            child.from_debugger.clear()
        child.from_debugger.append(message)
        if not self._line:
            driver.current().call(self._poll)
        self._line.setdefault(child, time.monotonic())
        if child.monitor.route in self._unanswerable:
            self._dismiss(child)

    def _poll(self) -> None:
        now = time.monotonic()
        for child, since in list(self._line.items()) if not self.is_serving else ():
            is_unheard = now - max(since, self._last_served) > _PATIENCE
            if is_unheard or not self._may_prompt(child):
                self._dismiss(child)
                del self._line[child]
        if self._line:
            driver.current().call_at(now + _POLL_SECONDS, self._poll)
            main = threading.main_thread().ident or 0
            is_ours = signal.getsignal(_SIGNAL) is _on_signal
            if is_ours and not self.is_serving and _is_waiting(sys._current_frames().get(main)):
                signal.pthread_kill(main, _SIGNAL)

    # In either.

    def _may_prompt(self, child: Debuggee) -> bool:
        is_over = child.is_given_up or child.monitor.route in self._unanswerable
        return bool(child.from_debugger) and not is_over

    def _dismiss(self, child: Debuggee) -> None:
        while message := _take(child):
            if isinstance(message, Prompt):
                self._refuse(child)

    def _refuse(self, child: Debuggee) -> None:
        route = child.monitor.route
        if not (route in self._unanswerable or child.is_given_up):
            self._unanswerable.add(route)
            text = f"{child.describe()} is at a breakpoint, but no one can answer"
            route.write(2, [f"[mpnb: {text}, so this call goes on without stopping]\n"])
        _answer(child, None)

    # In the main thread.

    def serve(self) -> None:
        child = next(filter(self._may_prompt, self._line.copy()), None)
        if self.is_serving or child is None:
            return
        began = time.monotonic()
        try:
            self.is_serving = True
            self._converse(child)
        finally:
            self._last_served, self.is_serving = time.monotonic(), False
            waiting.clock.stopped_seconds += self._last_served - began

    def _converse(self, child: Debuggee) -> None:
        heading, give_up = f"[{child.describe()}]\n", 0.0
        while not child.has_exited:
            message = _take(child)
            if isinstance(message, Prompt):
                if not self._ask(child, message, heading):
                    return
                heading, give_up = "", math.inf
            elif message:
                print(message.text, end="")
                give_up = time.monotonic() + message.is_stepping * _STEP_SECONDS
            elif time.monotonic() > give_up:
                return
            else:
                time.sleep(_POLL_SECONDS / 4)

    def _ask(self, child: Debuggee, prompt: Prompt, heading: str) -> bool:
        shown, newline, question = prompt.text.rpartition("\n")
        try:
            print(heading + shown + newline, end="", flush=True)
            _answer(child, input(question))
        except KeyboardInterrupt:
            child.from_debugger.appendleft(prompt)  # Interrupting `get` stops only the wait.
            raise KeyboardInterrupt from None
        except Exception:  # Input has ended, or this front end takes none.
            self._refuse(child)
            return False
        return True


def _take(child: Debuggee) -> Prompt | Resumed | None:
    with contextlib.suppress(IndexError):
        return child.from_debugger.popleft()
    return None


def _answer(child: Debuggee, line: str | None) -> None:
    assert child.link
    driver.current().call(child.link.send_control, Answer(line))


def _is_waiting(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") in _WAITS_FOR_ITS_CALLER:
        frame = frame.f_back
    return bool(frame and str(frame.f_globals.get("__name__")).startswith(_WAITS))


def _on_signal(_: int, frame: FrameType | None) -> None:
    if _is_waiting(frame) and not isinstance(sys.exception(), KeyboardInterrupt):
        desk.serve()


def prepare() -> None:
    """Call this before starting children. It leaves alone a handler that someone else has set."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(_SIGNAL) is signal.SIG_DFL:
        signal.signal(_SIGNAL, _on_signal)


desk = _Desk()
os.register_at_fork(after_in_child=desk.__init__)  # type: ignore[misc]
