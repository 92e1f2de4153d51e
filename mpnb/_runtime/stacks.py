"""Where children are now.

A thread in the child answers, which disturbs nothing. If C code holds the GIL it can't, and then a
signal has `faulthandler` write the stack out. That comes second, since it reads frames without the
GIL, which is not quite safe while Python code runs.
"""

import dataclasses
import linecache
import statistics
import sys
import sysconfig
import time
from collections.abc import Iterable, Sequence

from mpnb._child.signals import DUMP_SIGNAL
from mpnb._compat import kernel
from mpnb._pickling import failures
from mpnb._pickling.failures import Frame
from mpnb._protocol import StackRequest
from mpnb._runtime import driver
from mpnb._runtime.child import Child
from mpnb._runtime.ledger import JobRecord
from mpnb.status import Span, WorkerStatus

# How long an answer may hold up each of these.
_INTERRUPT_SECONDS, _KILL_SECONDS, _SHOW_SECONDS = 0.25, 0.5, 2.0
_LAGGING_SECONDS, _LAGGING_FACTOR = 2.0, 4
_MAX_NOTES = 8
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Stacks(str):
    """Text that a notebook shows as it is, with no quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


# In the driver's thread.


def _ask(child: Child, patience: float) -> None:
    """Send the signal too, unless its thread has answered after so many seconds."""
    if child.link and not child.has_exited:
        asked = time.monotonic()
        if not child.owes_stack:
            child.owes_stack = True
            child.link.send_control(StackRequest())
        child.call_at(asked + patience, lambda it: _dump(it) if it.stack_time < asked else None)


def _dump(child: Child) -> None:
    assert child.link
    child.link.signal(DUMP_SIGNAL)


def kill_after_a_look(child: Child) -> None:
    """For `line_of` and `frames_of` to say where it was."""
    child.stack, child.is_leaving = [], True
    child.changed.append(child.kill)
    child.call_at(time.monotonic() + _KILL_SECONDS, Child.kill)
    _dump(child)


# In any other thread.


def _look(children: Sequence[Child], seconds: float) -> list[Child]:
    """Those that have answered in time."""
    asked = time.monotonic()
    for child in children:
        driver.current().call(_ask, child, seconds / 3)
    for child in children:
        child.changed.wait_until(
            lambda it=child: it.stack_time >= asked or it.has_exited,  # type: ignore[misc]
            asked + seconds - time.monotonic(),
        )
    return [child for child in children if child.stack_time >= asked]


def show(children: Sequence[Child]) -> Stacks:
    answered = _look([child for child in children if child.pid], _SHOW_SECONDS)
    lines = []
    for child in children:
        frames = frames_of(child) if child in answered else []
        if frames:
            lines.append(f"{child.describe()}:")
            lines += [f"  {_place(each)}\n    {_source(each)}".rstrip() for each in frames]
        elif not child.is_ready or child in answered:
            state = "starting" if not child.is_ready else "in mpnb" if child.activity else "idle"
            lines.append(f"{child.describe()}: {state}")
        else:
            lines.append(f"{child.describe()}: {'ended' if child.has_exited else 'no answer'}")
    return Stacks("\n".join(lines) or "No child is running.")


def explain_interrupt(children: Iterable[Child], job: JobRecord | None = None) -> None:
    """Have the KeyboardInterrupt that is being handled show where the tasks are, not the wait."""
    interrupt = sys.exception()
    if not isinstance(interrupt, KeyboardInterrupt):
        return
    busy = [
        child
        for child in children
        if child.is_ready and (activity := child.activity) and job in (None, activity.job)
    ]
    found = sorted(filter(frames_of, _look(busy, _INTERRUPT_SECONDS)), key=lambda each: each.slot)
    if found:
        interrupt.__traceback__ = failures.traceback_of(frames_of(found[0]))
        interrupt.__suppress_context__ = True
    for child in found[:_MAX_NOTES]:
        interrupt.add_note(f"{child.describe()} was at {line_of(child)}")
    if len(found) > _MAX_NOTES:
        interrupt.add_note(f"{len(found) - _MAX_NOTES} more were running")


def with_line(worker: WorkerStatus, child: Child, spans: Iterable[Span]) -> WorkerStatus:
    """Add the line last heard of, if its item has run far longer than its siblings."""
    seconds, activity = worker.item_seconds or 0.0, child.activity
    if seconds < _LAGGING_SECONDS or not activity:
        return worker
    done = [each for each in spans if each.job == worker.job and each.outcome == "done"]
    usual = [(each.end - each.start) / each.items for each in done]
    if not usual or seconds < _LAGGING_FACTOR * statistics.median(usual):
        return worker
    if not child.owes_stack:
        driver.current().call(_ask, child, _LAGGING_SECONDS)
    is_current = child.stack_time > activity.since
    return dataclasses.replace(worker, line=line_of(child)) if is_current else worker


def frames_of(child: Child) -> list[Frame]:
    stack = child.stack
    return [stack[i] for i in failures.users_part([each.file for each in stack])]


def line_of(child: Child) -> str | None:
    """The innermost line of the user's own code, if there is one."""
    frames = frames_of(child)
    own = [each for each in frames if not each.file.startswith((*_LIBRARIES, "<frozen"))] or frames
    return f"{_place(own[-1])}: {_source(own[-1])}".removesuffix(": ") if own else None


def _place(frame: Frame) -> str:
    return (
        f"{kernel.cell_name(frame.file) or frame.file}, line {frame.place[0]}, in {frame.function}"
    )


def _source(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.place[0]).strip()
