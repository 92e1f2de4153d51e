"""`track` and `report`: what a task tells the live view."""

import collections
import itertools
import math
import operator
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from mpnb._child import parent
from mpnb._os import record
from mpnb._protocol import Progress, Report
from mpnb.status import Track

T = TypeVar("T")

_INTERVAL = 0.1
_POINTS_PER_MESSAGE = 32

_bar_ids = itertools.count()
_points: dict[tuple[int, str], list[tuple[int, float]]] = {}  # By item and name.
_steps: collections.Counter[tuple[int, str]] = collections.Counter()
_lock = threading.RLock()
_timer: threading.Timer | None = None


def track(iterable: Iterable[T], label: str = "", total: int | None = None) -> Iterator[T]:
    """Iterate, with a progress bar for this worker in the live view.

    Outside a task, rank or `Process` it only iterates.
    """
    link = parent.current
    if link is None:
        yield from iterable
        return
    if total is None:
        total = operator.length_hint(iterable) or None
    bar, due = next(_bar_ids), 0.0
    try:
        for done, item in enumerate(iterable):
            if (now := time.monotonic()) >= due:
                link.send(Progress(bar, Track(str(label), done, total and int(total))))
                due = now + _INTERVAL
            yield item
    finally:
        if due and link is parent.current:
            link.send(Progress(bar, None))


def report(**numbers: Any) -> None:
    """Add a point to each named curve of this item, as in `report(loss=loss)`."""
    global _timer
    values = {name: _number(name, value) for name, value in numbers.items()}
    if parent.current is None:
        return
    with _lock:
        for name, value in values.items():
            key = parent.current.record[record.POSITION], name
            _points.setdefault(key, []).append((_steps[key], value))
            _steps[key] += 1
        if _timer is None:
            _timer = threading.Timer(_INTERVAL, _send_later)
            _timer.name, _timer.daemon = "mpnb-report", True
            _timer.start()


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        kind = type(value).__name__
        raise TypeError(f"report({name}=...) takes one number, but got a {kind}") from None


def _send_later() -> None:
    global _timer
    _timer = None
    flush()


def flush(finished: bool = False) -> None:
    """`finished` says that the items which have reported so far are over."""
    if not _steps or parent.current is None:
        return
    with _lock:
        if _points:
            parent.current.send(Report({key: _thinned(points) for key, points in _points.items()}))
            _points.clear()
        if finished:
            _steps.clear()


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    return points[:: -math.ceil(len(points) / _POINTS_PER_MESSAGE)][::-1]
