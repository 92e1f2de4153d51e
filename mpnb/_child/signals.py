"""Lets a parent that is stopping this child learn whether the signal is being handled."""

import contextlib
import signal

from mpnb._child import parent
from mpnb._protocol import HandlesSignals

PROBE_SIGNAL = signal.SIGURG  # Ignored by default, so it is harmless at any moment.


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
