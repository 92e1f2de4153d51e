"""Decides where in a rank's code SIGINT and SIGTERM are raised."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mpnb._child import parent, recovery
from mpnb.errors import LOST_PEER

_RETRY_SECONDS = 0.05


class Terminated(BaseException):
    """SIGTERM, as an exception, so that `finally` blocks run."""


def die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


class Stop:
    """How one call is stopped. `hold` and `request` are for the control thread."""

    def __init__(self) -> None:
        self.steps = 0  # The optimizer steps that it has begun.
        self.step_seconds = 0.0  # The longest time from one to the next.
        self.is_heard = self.is_signalled = False
        self._stepped_at = time.monotonic()
        self._last_step: int | None = None
        self._is_allowed = self._is_due = False
        self._may_step = threading.Event()
        self._may_step.set()
        # For each call, since a library may have left its own.
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)

    @contextlib.contextmanager
    def allowed(self, count_steps: bool = False) -> Iterator[None]:
        """Around the user's code. Anywhere else an interrupt would leave mpnb's state torn."""
        import torch
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        with contextlib.ExitStack() as undo:
            if count_steps:
                hook = torch.compiler.disable(self._before_step)
                undo.enter_context(register_optimizer_step_pre_hook(hook))
            try:
                self._is_allowed = True
                if self._is_due:
                    raise KeyboardInterrupt
                yield
            finally:
                self._is_allowed = False
                if self._last_step is not None:
                    sys.settrace(None)

    def hold(self) -> None:
        """Begin no further step until `request` says which is the last."""
        self._may_step.clear()

    def request(self, after_step: int | None) -> None:
        if after_step is not None:
            self._last_step = after_step
        elif not (self.is_heard or self.is_signalled):
            self.is_signalled = True
            _signal_main_thread(signal.SIGINT)
        self._may_step.set()

    def _handle(self, number: int, _: FrameType | None) -> None:
        if parent.current is None or not self._is_allowed:  # The first is a fork of the rank.
            if number == signal.SIGTERM:
                die_of(number)
            if parent.current:
                self.is_heard = self._is_due = True
                return
        self.is_heard = True
        if _is_cleaning_up(number):
            retry = threading.Timer(_RETRY_SECONDS, self._retry, (number,))
            retry.daemon = True
            retry.start()
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    def _retry(self, number: int) -> None:
        if self._is_allowed:
            _signal_main_thread(number)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        now = recovery.stepped_at[optimizer] = time.monotonic()
        self.step_seconds, self._stepped_at = max(self.step_seconds, now - self._stepped_at), now
        self.steps += 1
        self._may_step.wait()
        if self.steps == self._last_step:
            self._interrupt_at_loop_top()

    def _interrupt_at_loop_top(self) -> None:
        """That is when one of the callers next jumps back, with its scheduler and counters done."""
        positions: dict[FrameType, int] = {}

        def trace(frame: FrameType, event: str, _: object) -> Any:
            if event == "line" and frame.f_lasti <= positions[frame] and not self.is_heard:
                self.is_heard = True
                raise KeyboardInterrupt
            positions[frame] = frame.f_lasti
            return trace

        frame: FrameType | None = sys._getframe()
        while frame:
            if not str(frame.f_globals.get("__name__")).startswith(("torch.", "mpnb._child.")):
                positions[frame], frame.f_trace = frame.f_lasti, trace
            frame = frame.f_back
        sys.settrace(lambda *_: None)


def _is_cleaning_up(number: int) -> bool:
    """Whether raising now would cut short a `finally` block, as after a peer has gone."""
    error = sys.exception()
    if error is None or number == signal.SIGTERM:
        return error is not None
    return isinstance(error, RuntimeError) and bool(LOST_PEER.search(repr(error)))


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)
