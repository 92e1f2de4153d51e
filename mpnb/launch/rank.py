"""One rank, seen from its parent: a process that takes calls, one at a time."""

import signal
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from mpnb import _protocol as protocol
from mpnb._compat import kernel
from mpnb._notebook.code import Code
from mpnb._notebook.state.capture import Capture
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose, failures
from mpnb._runtime import outcomes
from mpnb._runtime.child import Child
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor
from mpnb.errors import LOST_PEER, SerializationError, describe_exit
from mpnb.processes.popen import Popen

# A rank that is done stays so long for the others, which may still be reading from it. Then it
# leaves, so that one that waits for it in a collective gets an error.
_LINGER_SECONDS = 1.0


class Rank(Popen):
    """Its attributes describe its latest call."""

    def __init__(self, supervisor: Supervisor, index: int, on_change: Callable[[], None]) -> None:
        super().__init__(supervisor)
        self.index = index
        self.is_busy = self.is_stopped = self.lingers = False
        self.standing = protocol.Standing(call=0, steps=0, step_seconds=0.0, collectives={})
        self.ended_at = 0.0  # By the wall clock.
        self._on_change: Callable[[], None] | None = on_change
        self._is_last_call = False
        self._outcome: protocol.Outcome | None = None
        self._handles: Sequence[Handle] = ()

    # In the driver's thread.

    def call(self, message: protocol.RunRank, work: Capture | Code, route: Route) -> None:
        self.is_busy, self.is_stopped, self._is_last_call = True, False, message.is_last
        self.error, self._outcome, self._handles, self.held = None, None, (), work
        self.child.monitor.route = route
        self.child.send(message, work.handles)

    def on_message(
        self, child: Child, message: protocol.FromChild, handles: Sequence[Handle]
    ) -> None:
        match message:
            case protocol.Began():
                self.held = None
                return
            case protocol.Ready():
                return
            case protocol.Standing():
                self.standing = message
            case protocol.Lingering():
                self.lingers = True
                child.call_at(time.monotonic() + _LINGER_SECONDS, dismiss)
            case protocol.Returned() | protocol.Raised():
                self._take(message, handles)
            case _:
                super().on_message(child, message, handles)
        if self._on_change:
            self._on_change()

    def _take(self, outcome: protocol.Outcome, handles: Sequence[Handle]) -> None:
        self._outcome, self._handles, self.held = outcome, handles, None
        if isinstance(outcome, protocol.Raised):
            self.ended_at = outcome.time
            if not (self.is_stopped or self.child.is_leaving):
                self.error = outcome.failure.summary
        if not self._is_last_call:
            self.child.monitor.end_lines()
            self.end_item(is_done=isinstance(outcome, protocol.Returned))
            self.is_busy = False

    def on_exit(self, child: Child) -> None:
        on_change, self._on_change = self._on_change, None
        if not self.has_raised:
            self.ended_at = time.time()
        super().on_exit(child)
        self.is_busy = False
        assert on_change
        on_change()

    def send_control(self, message: protocol.Control) -> None:
        if self.child.link and self.is_busy:
            self.child.link.send_control(message)

    # In any thread.

    @property
    def is_ending(self) -> bool:
        """Its call is being stopped, and will end within the grace period."""
        return self.is_stopped or self.child.is_stopping

    @property
    def has_raised(self) -> bool:
        return isinstance(self._outcome, protocol.Raised)

    @property
    def has_failed(self) -> bool:
        may_end_with = (None, 0) if self._is_last_call else (None,)
        return self.has_raised or self.exitcode not in may_end_with

    @property
    def is_echo(self) -> bool:
        """Whether it failed only because it lost its connection to another rank."""
        return self.has_raised and bool(LOST_PEER.search(self.error or ""))

    # In the caller's thread, since these unpickle.

    def value(self) -> Any:
        """What it returned. Raises `SerializationError` if that could not travel."""
        outcome, _handles = self._outcome, self._handles
        self._outcome, self._handles = None, ()
        if not isinstance(outcome, protocol.Returned):
            return None  # It called `sys.exit()`.
        try:
            value = outcomes.value_of(outcome, f"what rank {self.index} returned")
        except Exception as error:
            raise SerializationError(diagnose.summarize(error)) from error
        if isinstance(value, protocol.Unsendable):
            raise SerializationError(value.why)
        return value

    def result(self) -> Any:
        """The work is done, and must not be lost over a value that the user may not even want."""
        try:
            return self.value()
        except SerializationError as error:
            warnings.warn_explicit(f"None stands for a result: {error}", RuntimeWarning, "mpnb", 0)
            return None

    def exception(self) -> Exception:
        who, pid, code = f"{self.index}{self.child.where}", self.pid or 0, self.exitcode or 0
        if isinstance(self._outcome, protocol.Raised):
            cause = outcomes.error_of(self._outcome)
            summary = self._outcome.failure.summary
            trace = kernel.name_cells(failures.format_failure(cause))
            text = f"Process {who} terminated with the following error: {summary}"
            error = ProcessRaisedException(f"{text}\n\n{trace.rstrip()}", self.index, pid)
            error.__cause__ = cause
            kernel.show_as_its_cause(error, f"\nProcessRaisedException: {text}")
            return error.with_traceback(cause.__traceback__)  # So that %debug opens its frames.
        name = next((each.name for each in signal.Signals if each == -code), None)
        how = f"signal {name or -code}" if code < 0 else f"exit code {code}"
        why = f": {self.error}" if self.error not in (None, describe_exit(code)) else ""
        text = f"process {who} terminated with {how}{why}"
        return ProcessExitedException(text, self.index, pid, code, name)


def dismiss(child: Child) -> None:
    child.send(protocol.Stop())


def first_to_fail(ranks: Sequence[Rank]) -> Rank:
    failed = (rank for rank in ranks if rank.has_failed)
    return min(failed, key=lambda rank: (not rank.error, rank.is_echo, rank.ended_at))
