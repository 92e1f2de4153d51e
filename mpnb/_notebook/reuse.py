"""Lets the items of a call use one copy of a large object, for as long as they leave it alone.

Each item is meant to get a fresh copy of what it is given. For a vocabulary or a model that every
item holds, unpickling those copies would cost far more than the work.
"""

from collections.abc import Callable
from typing import Any

from mpnb._notebook import generators, notices
from mpnb._notebook.changes import Baseline
from mpnb._pickling.definitions import EMPTY

LARGE_PICKLE = 2048  # Bytes.


class Reused:
    """If the object is small, or once it is found changed, every item gets a fresh copy."""

    def __init__(self, load: Callable[[], Any], name: str = "") -> None:
        if old := hasattr(load, "reload") and load:  # For the old pool, as are `*_` and the rest.
            load = lambda: old.reload(next(k for k in old.groups if k[0] == "root")) and old.root  # noqa: E731
        self._load = load
        self._name = name
        self._copy: Any = EMPTY
        self._baseline: Baseline | None = None  # Of the copy, while that serves many items.
        self._generator_states: list[bytes] = []
        self._checked = False
        self.is_fresh_each_time = False

    def take(self, *_: int) -> Any:
        if _:
            return self._load()
        if self.is_fresh_each_time:
            self._copy = self._load()
        elif self._copy is EMPTY:
            copy = self._load()
            baseline = Baseline(copy)
            self._generator_states = generators.states(baseline.generators)
            is_reusable = baseline.is_known and baseline.nbytes >= LARGE_PICKLE
            self._copy, self._baseline = copy, baseline if is_reusable else None
            self.is_fresh_each_time = not is_reusable
        return self._copy

    def discard(self) -> None:
        self._copy, self._baseline = EMPTY, None

    def check(self) -> str | None:
        """Look at what the items have done to the copy. Returns a notice, if one is due."""
        is_late, self._checked = self._checked, True
        notice, baseline = None, self._baseline
        if self._generator_states and self._copy is not EMPTY:
            now = generators.states((baseline or Baseline(self._copy)).generators)
            if now != self._generator_states:
                notice, self._generator_states = notices.same_draws(self._name), []
        if baseline and (notice or not baseline.matches()):
            self._baseline, self.is_fresh_each_time = None, True
            notice = notice or (notices.changed_late(self._name) if is_late else None)
        return notice


def parts_of(item: Any) -> list[Any] | None:
    """The arguments in an item, if it is a plain container of a few."""
    if type(item) in (tuple, list, dict) and len(item) <= 64:
        return list(item.values() if type(item) is dict else item)
    return None


def split(item: Any, places: list[int]) -> tuple[Any, list[Any]]:
    """An item's shape, and its parts without those that it has in common with others."""
    shape = list(item) if type(item) is dict else type(item)
    return shape, [part for place, part in enumerate(parts_of(item) or ()) if place not in places]


def join(rest: tuple[Any, list[Any]], common: dict[int, Any]) -> Any:
    shape, parts = rest
    for place, part in common.items():
        parts.insert(place, part)
    return dict(zip(shape, parts, strict=True)) if type(shape) is list else shape(parts)
