"""A quick blocking `apply`, made by the calling thread while the driver sleeps.

Waking the driver, and being woken by it, takes longer than such a call. The worker gets an
ordinary batch. If anything but a prompt result comes back, the driver takes that batch
over as though it had sent it.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpnb._compat import torch_internals
from mpnb._os.channel import Delivery
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose, failures
from mpnb._pickling.encoder import unpack
from mpnb._pickling.plain import Boxed
from mpnb._pool.applies import ApplyCalls
from mpnb._pool.calls import Tally
from mpnb._pool.items import Item, Shipment
from mpnb._pool.jobs import State
from mpnb._pool.worker import Worker
from mpnb._runtime.link import LocalLink

_QUICK_SECONDS = 0.002
_MAX_BYTES = 1 << 16  # More might not fit the socket at once.

NOT_TAKEN: Any = object()


class Unopened(NamedTuple):
    """A result for the caller to unpack once it holds no lock, since that runs the user's code."""

    wire: Boxed
    handles: Sequence[Handle]
    tally: Tally

    def unpack(self) -> Any:
        __tracebackhide__ = True
        try:
            return unpack(self.wire[:2])
        except Exception as error:
            self.tally.done -= 1
            self.tally.failed += 1
            problem = diagnose.unloadable("the task's result", error)
        raise failures.annotate(problem, f"Raised for a call of `{self.tally.name}`")


def apply(group: ApplyCalls, item: Any, pool: object) -> Any:
    """The result, `Unopened`, an `AsyncResult`, or NOT_TAKEN. Call it under the pool's lock."""
    engine, seconds = group.engine, group.item_seconds
    driver, scheduler = engine.driver, engine.scheduler
    if seconds is None or seconds > _QUICK_SECONDS or not driver.is_idle():
        return NOT_TAKEN
    if type(item) is not Item:
        shipment = Shipment([item])
    elif item.error is None and item.pickle_bytes < _MAX_BYTES:
        shipment = group.packer.ship([item])
    else:
        return NOT_TAKEN
    with driver.turn_lock:
        worker = engine.workers[0]
        link = worker.link
        if not (
            driver.is_idle()
            and worker.seat.state is State.IDLE
            and worker.is_prepared_for(group)
            and type(link) is LocalLink
            and not scheduler.max_tasks
            and engine.seed is None
            and not group.outstanding
        ):
            return NOT_TAKEN
        batch_id, started = scheduler.new_batch_id(), time.monotonic()
        # If this is cut short, nobody knows what the worker has been told.
        driver.left_undone = lambda: scheduler.kill(worker.seat)
        try:
            order = worker.order(group, batch_id, group.fed, shipment)
            heard = link.exchange(order, shipment.handles, _QUICK_SECONDS)
            value = _result(heard, group)
            if value is NOT_TAKEN:
                value = group.add(item, None, None)
                driver.call_first(_take_over, group, worker, batch_id, started, heard, pool)
            else:
                _count(group, worker, started)
            driver.left_undone = None
        finally:
            if driver.left_undone or not driver.is_idle():
                driver.wake()
        return value


def _result(heard: list[Delivery], group: ApplyCalls) -> Any:
    if len(heard) == 1 and heard[0][0][0] == "results":
        _, _, _, final, values, any_packed, failed, definitions, _ = heard[0][0]
        for_the_driver = failed or definitions or (any_packed and torch_internals.modes_are_on())
        if final and len(values) == 1 and not for_the_driver:
            return Unopened(values[0], heard[0][1], group.tally) if any_packed else values[0]
    return NOT_TAKEN


def _count(group: ApplyCalls, worker: Worker, started: float) -> None:
    tally = group.tally
    tally.total += 1  # type: ignore[operator]
    tally.done += 1
    worker.items_done += 1
    worker.needs_rest = True
    tally.finished = worker.progressed = now = time.monotonic()
    group.engine.history.add_span((0, group.id, group.fed, 1, started, now, "done"))


def _take_over(
    group: ApplyCalls,
    worker: Worker,
    batch_id: int,
    started: float,
    heard: list[Delivery],
    pool: object,
) -> None:
    engine = group.engine
    engine.admit(group, pool)
    group.available()
    engine.scheduler.adopt(worker.seat, group, batch_id, started)
    worker.progressed = started
    assert isinstance(worker.link, LocalLink)
    worker.link.deliver(heard)
