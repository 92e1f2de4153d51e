"""Where a job's items come from: a list or an iterator. Both are packed outside the driver."""

import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpnb._pickling.plain import all_plain, fields_of_dataclasses, frozen
from mpnb._pool.backlog import Backlog, labels_of
from mpnb._pool.items import Item, weight
from mpnb._pool.job import Job

# How far a source packs ahead of the items that are finished with.
_AHEAD_SECONDS = 0.1
_AHEAD_ITEMS_PER_WORKER = 64
_MAX_AHEAD_ITEMS = 1 << 16
_MAX_AHEAD_BYTES = 256 << 20
_NUMBERS = frozenset({int, float})


def as_sequence(iterable: Any) -> Sequence[Any]:
    """As good as `list(iterable)`. An array of numbers or of short rows travels in slices."""
    if type(iterable) is getattr(sys.modules.get("numpy"), "ndarray", None):
        from mpnb._pickling import arrays

        if arrays.has_small_items(iterable):
            return iterable.copy() if iterable.ndim == 1 else iterable  # type: ignore[no-any-return]
    return iterable if type(iterable) is range else list(iterable)


def take_if_plain(job: Job, values: Sequence[Any], may_change: bool) -> bool:
    """Plain items need no work for each, so the job gets them all at once."""
    fields = fields_of_dataclasses(values)
    if fields is not None:
        job.dataclass_type = job.packer.pack(type(values[0]))
    if (job.dataclass_type and job.dataclass_type.error) or not (fields or all_plain(values)):
        job.dataclass_type = None
        return False
    wires = frozen(fields or values) if may_change else fields or values
    job.items = Backlog(wires, labels_of(values if fields else wires, wires))
    job.has_all_items = True
    return True


def take_all(job: Job, values: Sequence[Any]) -> None:
    """For a background map, whose caller may change an item as soon as the call returns."""
    job.items.any_packed = True
    job.items.entries += map(job.packer.prepare, values)
    job.has_all_items = True


class Feeder:
    """Packs an iterator's items as the workers need them, in bounded memory.

    `consumed()` counts the items that no longer take any, and `job.changed` is woken as it grows.
    """

    def __init__(self, job: Job, source: Iterator[Any], consumed: Callable[[], int]) -> None:
        self._job = job
        self._source = source
        self._consumed = consumed
        self._count = 0
        self._item_bytes = 0.0
        self._is_announced = False  # The driver has been told of new items, and has yet to look.

    def run(self) -> None:
        """Feed the job from this thread, as a blocking map does."""
        job = self._job
        while job.changed.wait_until(self._room) and not job.stopped and self._read(self._room()):
            pass
        job.has_all_items = True
        job.driver.call(job.feed)

    def start_thread(self) -> None:
        """In the driver's thread: an interrupt inside `Thread.start` would strand the thread."""
        threading.Thread(target=self._run_apart, name="mpnb-imap", daemon=True).start()

    def _run_apart(self) -> None:
        job = self._job
        try:
            job.route.run(self.run)
        except BaseException as error:
            job.source_error, job.has_all_items = error, True
            job.driver.call(job.feed)

    def _read(self, room: int) -> bool:
        """Returns whether there may be more."""
        job, count, nbytes = self._job, 0, 0
        append = job.items.entries.append
        for item in itertools.islice(self._source, room := max(1, room)):
            if type(item) is str:
                nbytes += len(item)
            elif type(item) not in _NUMBERS:
                # At once, since a generator may go on to change what it has yielded.
                item = job.packer.prepare(item)
                job.items.any_packed |= type(item) is Item
                nbytes += weight(item)
            append(item)
            count += 1
            if not self._is_announced:
                self._is_announced = True
                job.driver.call(self._announce)
                if job.stopped:
                    return False
            if nbytes > _MAX_AHEAD_BYTES // 4:  # The items have grown, so the window shrinks.
                room = count
                break
        self._count += count
        recent = nbytes / max(1, count) + job.result_bytes
        self._item_bytes = max(recent, self._item_bytes * 0.9)
        return count == room

    def _announce(self) -> None:
        self._is_announced = False
        self._job.feed()

    def crashed(self, error: BaseException) -> None:
        self._job.crashed(error)

    def _room(self) -> int:
        """How many more items to read now; none until that is worth waking up for."""
        window = self._window()
        room = window - self._count + self._consumed()
        return 1 if self._job.stopped else room if room >= math.ceil(window / 4) else 0

    def _window(self) -> int:
        job = self._job
        workers = job.engine.scheduler.size
        least = 2 * workers * (job.chunksize or 1)
        if not job.items.finished:
            return least
        by_time = _AHEAD_SECONDS / max(job.item_seconds or 1.0, 1e-9)
        wanted = workers * max(by_time, _AHEAD_ITEMS_PER_WORKER)
        by_size = _MAX_AHEAD_BYTES / max(self._item_bytes, job.result_bytes, 1)
        return max(least, int(min(wanted, _MAX_AHEAD_ITEMS, by_size)))
