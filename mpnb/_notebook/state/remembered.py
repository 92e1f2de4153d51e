"""What is kept from one capture to the next, so that unchanged state is pickled only once."""

import itertools
import os
import threading
from typing import Any

from mpnb._notebook.state.units import Home, Unit
from mpnb._pickling import definitions
from mpnb._pickling.definitions import EMPTY

_KEEP_SECONDS = 3.0

# The unit of each notebook global that was last sent. A global keeps its version while it is here.
_globals: dict[str, Unit] = {}
_versions = itertools.count(1)
_kept: list[object] = []
_expiry: threading.Timer | None = None
lock = threading.RLock()


def unit_of(name: str, value: Any, home: Home | None) -> Unit | None:
    unit = _globals.get(name)
    is_same = unit and unit.value is value and unit.home == home and unit.matches(value)
    return unit if is_same else None


def remember(name: str, unit: Unit) -> None:
    if unit.version is None and definitions.main_namespace().get(name, EMPTY) is unit.value:
        unit.version = next(_versions)
        _globals[name] = unit


def current_version(name: str) -> int | None:
    unit = _globals.get(name)
    return unit.version if unit else None


def keep_for_a_while(units: list[Unit]) -> None:
    """Keep the large parts of a process's state, since a loader's next worker has them too."""
    global _expiry
    if large := [
        each for unit in units if unit.is_heavy for each in (*unit.bulks, *unit.snapshots)
    ]:
        if _expiry:
            _expiry.cancel()
        _kept[:] = large
        _expiry = threading.Timer(_KEEP_SECONDS, _kept.clear)
        _expiry.name, _expiry.daemon = "mpnb-memory", True
        _expiry.start()


def release_mentions(module: str) -> None:
    """Have globals that name a reloaded module's functions or classes sent again."""
    for name, unit in list(_globals.items()):
        if module.encode() in unit.packed[0] and not isinstance(unit.value, str):
            del _globals[name]


def release_stale(everything: bool = False) -> None:
    """Let go of the globals that the notebook has rebound or deleted."""
    if lock.acquire(blocking=False):
        try:
            namespace = definitions.main_namespace()
            for name, unit in list(_globals.items()):
                if everything or namespace.get(name, EMPTY) is not unit.value:
                    del _globals[name]
        finally:
            lock.release()


def _after_fork() -> None:
    global lock, _expiry
    lock, _expiry = threading.RLock(), None
    _kept.clear()


os.register_at_fork(after_in_child=_after_fork)
