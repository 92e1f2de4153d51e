"""Lets the items of a map use one copy of a large object, for as long as they leave it alone.

Each item is meant to get a fresh copy of what it is given. For a vocabulary or a model that every
item holds, unpickling those copies would cost far more than the work.

Checking a copy costs about as much as making one, so not every use is checked. But a change never
reaches beyond its *span*: the items that `multiprocessing` would put in one chunk, where they would
share one unchecked copy.
"""

import contextlib
import functools
import pickle
import time
import zlib
from collections.abc import Callable
from typing import Any

from mpnb._os.handles import view_of
from mpnb._wire.encoder import Encoder, Travel
from mpnb._wire.glossary import LEARN_AFTER, learn
from mpnb._wire.restore import Restored

LARGE_PICKLE = 2048  # Bytes.
_CHECK_SHARE = 0.1  # Of the worker's time.
_MAX_BUFFER_RATIO = 1000  # Beyond this, checking its arrays costs more than unpickling the rest.


class _Fingerprinter(Encoder):
    def __init__(self) -> None:
        super().__init__(Travel.RETURNED)
        self.by_value = False
        self.gradients = 0  # A pickle leaves them out.

    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__module__.startswith("torch") and getattr(obj, "is_leaf", False):
            self.gradients += obj.grad is not None
        return super().reducer_override(obj)

    def fingerprint(self, obj: object) -> tuple[int, int] | None:
        """None if the object is better unpickled again than checked."""
        self.dump(obj)
        data = b"".join(self._chunks)
        buffers = sum(region.stop - region.start for region in self._regions)
        on_a_gpu = any(region.fetch for region in self._regions)
        if len(data) < LARGE_PICKLE or buffers > _MAX_BUFFER_RATIO * len(data) or on_a_gpu:
            return None
        checksum = zlib.crc32(data)
        for each in self._regions:
            bytes_ = view_of(each.address + each.start, each.stop - each.start, None)
            checksum = zlib.crc32(bytes_, checksum)
        return checksum, self.gradients


def _fingerprint(obj: object) -> object:
    try:
        return _Fingerprinter().fingerprint(obj)
    except Exception:
        return None


class Reused:
    """The copy is checked after its first use, now and again, and between any two spans of items.

    Once it is found changed, every item gets a fresh one.
    """

    def __init__(self, restored: Restored) -> None:
        self._load: Callable[[], Any] = restored.fresh_root
        self._is_small = restored.root_is_within(LARGE_PICKLE)
        self._copy: Any = None
        self._fingerprint: object = None
        self._uses = 0
        self._check_at = 0.0
        self._last_span = -1

    def take(self, index: int, span: int) -> Any:
        self._uses += 1
        if self._uses == 2 and span > 1:  # Not sooner, since many jobs give a worker only one item.
            self._copy = self._load()
            self._fingerprint = _fingerprint(self._copy)
        elif self._fingerprint is None:
            if self._uses == LEARN_AFTER and self._is_small:
                self._load = _quicker(self._load)
            return self._load()
        elif (now := time.monotonic()) >= self._check_at or index // span != self._last_span:
            if _fingerprint(self._copy) != self._fingerprint:
                self._copy = self._fingerprint = None
                return self._load()
            self._check_at = now + (time.monotonic() - now) / _CHECK_SHARE
            self._last_span = index // span
        return self._copy


def _quicker(load: Callable[[], Any]) -> Callable[[], Any]:
    """The same copies of a small object, without finding its function and class each time."""
    with contextlib.suppress(Exception):
        sample, encoder = load(), Encoder(Travel.STARTED)
        glossary = learn(encoder, sample)
        data, table = encoder.pack(sample, glossary)
        if not (table or encoder.handles):
            return functools.partial(pickle.loads, data, buffers=glossary.words)
    return load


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
