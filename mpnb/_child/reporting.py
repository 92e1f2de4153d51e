"""`track` and `report`: what a task tells the live view."""

import itertools
import math
import operator
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from mpnb._child import parent

T = TypeVar("T")

_INTERVAL = 0.1
_POINTS_PER_MESSAGE = 32

_bar_ids = itertools.count()
_points: dict[str, list[tuple[float, float]]] = {}
_lock = threading.Lock()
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
                link.send(("track", bar, (str(label), done, total and int(total))))
                due = now + _INTERVAL
            yield item
    finally:
        if due and link is parent.current:
            link.send(("track", bar, None))


def report(**numbers: Any) -> None:
    """Add a point to each named curve of this worker, as in `report(loss=loss)`."""
    global _timer
    now = time.monotonic()
    values = {name: _number(name, value) for name, value in numbers.items()}
    if parent.current is None:
        return
    with _lock:
        for name, value in values.items():
            _points.setdefault(name, []).append((now, value))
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


def flush() -> None:
    if not _points or parent.current is None:
        return
    with _lock:
        now = time.monotonic()
        # As ages, since the parent's clock may be another machine's; and thinned from the end.
        curves = {
            name: [(now - at, value) for at, value in _thinned(points)]
            for name, points in _points.items()
        }
        _points.clear()
        parent.current.send(("report", curves))


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return points[:: -math.ceil(len(points) / _POINTS_PER_MESSAGE)][::-1]
