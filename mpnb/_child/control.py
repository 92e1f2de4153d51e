"""The thread that hears the parent while a child's main thread is busy."""

import _thread
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from mpnb._child.parent import Parent
from mpnb._child.signals import DUMP_SIGNAL
from mpnb._pickling import failures
from mpnb._protocol import Stack, StackRequest

handlers: dict[type, Callable[[Any], object]] = {}  # By the type of message.


def start(link: Parent) -> None:
    main = threading.get_ident()

    def send_stack(_: StackRequest) -> None:
        stack = traceback.walk_stack(sys._current_frames()[main])
        link.send(Stack([failures.describe(frame, frame.f_lasti) for frame, _ in stack][::-1]))

    handlers[StackRequest] = send_stack
    # For when C code holds the GIL. Nothing else goes up the control socket. Only the new thread
    # takes the signal, which in any other would cut a sleep in C short.
    faulthandler.register(DUMP_SIGNAL, link.control.socket.fileno(), all_threads=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_SIGNAL])
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(DUMP_SIGNAL))
    # Not a `Thread`, since a task may count or join all of those.
    _thread.start_new_thread(_listen, (link,))


def _listen(link: Parent) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {DUMP_SIGNAL})
    with contextlib.suppress(EOFError, OSError):
        while True:
            for message, _ in link.control.receive():
                if handler := handlers.get(type(message)):
                    handler(message)
