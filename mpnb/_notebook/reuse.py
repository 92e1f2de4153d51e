"""Lets the items of a map use one copy of a large object, for as long as they leave it alone.

Each item is meant to get a fresh copy of what it is given. For a vocabulary or a model that every
item holds, unpickling those copies would cost far more than the work.

Checking a copy may cost about as much as making one, so not every use is checked. But a change
never reaches beyond its *span*: the items that `multiprocessing` would put in one chunk, where they
would share one unchecked copy.
"""

import contextlib
import functools
import pickle
import time
import zlib
from collections.abc import Callable
from typing import Any

from mpnb._notebook.restore import Restored
from mpnb._notebook.tables import Outline
from mpnb._os.handles import view_of
from mpnb._pickling.encoder import Encoder, Travel
from mpnb._pickling.glossary import LEARN_AFTER, Glossary, learn

LARGE_PICKLE = 2048  # Bytes.
_CHECK_SHARE = 0.1  # Of the worker's time.
_MAX_BUFFER_RATIO = 1000  # Beyond this, checking its arrays costs more than unpickling the rest.


class _Fingerprinter(Encoder):
    def __init__(self) -> None:
        super().__init__(Travel.RETURNED)
        self.by_value = self.inlines = False
        self.gradients = 0  # A pickle leaves them out.

    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__module__.startswith("torch") and getattr(obj, "is_leaf", False):
            self.gradients += obj.grad is not None
        return super().reducer_override(obj)

    def fingerprint(self, obj: object, tables: Glossary | None) -> tuple[int, int]:
        """Raises if the object is better unpickled again than checked."""
        if tables:
            self.memo = tables.memo
        self.dump(obj)
        data = b"".join(self._chunks)
        buffers = sum(region.stop - region.start for region in self._regions)
        on_a_gpu = any(region.fetch for region in self._regions)
        is_small = len(data) < LARGE_PICKLE and not tables
        if is_small or buffers > _MAX_BUFFER_RATIO * max(len(data), LARGE_PICKLE) or on_a_gpu:
            raise ValueError("it is not worth checking")
        checksum = zlib.crc32(data)
        for each in self._regions:
            bytes_ = view_of(each.address + each.start, each.stop - each.start, None)
            checksum = zlib.crc32(bytes_, checksum)
        return checksum, self.gradients


def _check_for(obj: object) -> Callable[[], bool] | None:
    """A check that the object is as it is now, if one is worth making."""

    def fingerprint(obj: object, tables: Glossary | None = None) -> object:
        return _Fingerprinter().fingerprint(obj, tables)

    try:
        whole = fingerprint(obj)
    except Exception:
        return None
    outline = Outline.of(obj, fingerprint)

    def check() -> bool:
        try:
            return outline.matches(obj) if outline else fingerprint(obj) == whole
        except Exception:
            return False

    return check


class Reused:
    """The copy is checked after its first use, now and again, and between any two spans of items.

    Once it is found changed, every item gets a fresh one.
    """

    def __init__(self, restored: Restored) -> None:
        self._load: Callable[[], Any] = restored.fresh_root
        self._pickle = restored.root_pickle
        self._copy: Any = None
        self._check: Callable[[], bool] | None = None
        self._uses = 0
        self._load_seconds = self._check_at = 0.0
        self._checked_span = -1

    def take(self, index: int, span: int) -> Any:
        self._uses += 1
        if self._uses == 2:  # Not sooner, since many jobs give a worker only one item.
            start = time.monotonic()
            copy = self._load()
            self._load_seconds = time.monotonic() - start
            self._check = _check_for(copy)
            self._copy = copy if self._check else None
            return copy
        if self._check and self._still_serves(self._check, index // span, span):
            return self._copy
        self._copy = self._check = None
        if self._uses == LEARN_AFTER and self._pickle and len(self._pickle) < LARGE_PICKLE:
            self._load = _quicker_loads(self._pickle) or self._load
        return self._load()

    def _still_serves(self, check: Callable[[], bool], number: int, span: int) -> bool:
        now = time.monotonic()
        if now < self._check_at and number == self._checked_span:
            return True
        is_unchanged, seconds = check(), time.monotonic() - now
        self._check_at, self._checked_span = now + seconds / _CHECK_SHARE, number
        # Only the first check is judged, since any one of many may be held up.
        return is_unchanged and (self._uses > 3 or seconds < 2 * span * self._load_seconds)


def _quicker_loads(original: bytes) -> Callable[[], Any] | None:
    """Makes the same copies, without finding their function and classes each time."""
    with contextlib.suppress(Exception):
        sample, encoder = pickle.loads(original), Encoder(Travel.STARTED)
        # A second round trip changes some things, such as the order of a set.
        if encoder.pack(sample) == (original, None):
            glossary = learn(encoder, sample)
            data, _ = encoder.pack(sample, glossary)
            return functools.partial(pickle.loads, data, buffers=glossary.words)
    return None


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
