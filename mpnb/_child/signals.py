"""The signals with which a parent looks into a child."""

import contextlib
import signal

from mpnb._child import parent
from mpnb._protocol import HandlesSignals

# Both are ignored by default, so they are harmless at any moment.
PROBE_SIGNAL = signal.SIGURG  # Is the signal that stops this child being handled?
DUMP_SIGNAL = signal.SIGWINCH  # Where is its main thread?


def answer_probes() -> None:
    """Python runs handlers only between bytecodes, so a child that is stuck in C never answers."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The notebook may ignore it.
    signal.signal(PROBE_SIGNAL, _answer)


def _answer(*_: object) -> None:
    stopping = signal.SIGINT, signal.SIGTERM
    handled = [int(number) for number in stopping if callable(signal.getsignal(number))]
    if parent.current:
        with contextlib.suppress(OSError):
            parent.current.send(HandlesSignals(handled))
