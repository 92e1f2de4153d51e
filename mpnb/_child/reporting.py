"""`track` and `report`: what a task tells the live view."""

import collections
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

_bars: dict[int, Track | None] = {}  # Changes that have not been sent.
_shown_bars: set[int] = set()
_points: dict[tuple[int, str], list[tuple[int, float]]] = {}  # By item and name.
_steps: collections.Counter[tuple[int, str]] = collections.Counter()
_lock = threading.RLock()
_timer: threading.Timer | None = None


def track(iterable: Iterable[T], label: str = "", total: int | None = None) -> Iterator[T]:
    """Iterate, with a progress bar for this worker in the live view.

    Outside a task, rank or `Process` it only iterates.
    """
    if total is None:
        total = operator.length_hint(iterable) or None
    bar, due = object(), 0.0
    try:
        for done, item in enumerate(iterable):
            if (now := time.monotonic()) >= due:
                show_bar(id(bar), Track(str(label), done, total and int(total)))
                due = now + _INTERVAL / 10
            yield item
    finally:
        show_bar(id(bar), None)


def show_bar(bar: int, state: Track | None) -> None:
    """A bar's latest state, or None at its end. One that is soon over is never sent."""
    if parent.current is None:
        return
    with _lock:
        if state is None and bar not in _shown_bars:
            _bars.pop(bar, None)
        else:
            _bars[bar] = state
            _send_soon()


def report(**numbers: Any) -> None:
    """Add a point to each named curve of this item, as in `report(loss=loss)`."""
    values = {name: _number(name, value) for name, value in numbers.items()}
    if parent.current is None:
        return
    with _lock:
        for name, value in values.items():
            key = parent.current.record[record.POSITION], name
            _points.setdefault(key, []).append((_steps[key], value))
            _steps[key] += 1
        _send_soon()


def _send_soon() -> None:
    global _timer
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
    if not (_steps or _bars or _shown_bars) or parent.current is None:
        return
    with _lock:
        if finished:
            _steps.clear()
            _bars.clear()
            _bars.update(dict.fromkeys(_shown_bars))
        while _bars:  # The oldest first, so that an outer bar comes before those inside it.
            bar = next(iter(_bars))
            state = _bars.pop(bar)
            (_shown_bars.add if state else _shown_bars.discard)(bar)
            parent.current.send(Progress(bar, state))
        if _points:
            parent.current.send(Report({key: _thinned(points) for key, points in _points.items()}))
            _points.clear()


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    return [*points[: -1 : math.ceil(len(points) / _POINTS_PER_MESSAGE)], points[-1]]
