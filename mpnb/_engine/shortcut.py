"""A quick blocking `apply`, made by the calling thread while the driver sleeps.

Waking the driver, and being woken by it, takes longer than such a call. The worker gets an
ordinary batch. If anything but a prompt, plain result comes back, the driver takes that batch
over as though it had sent it.
"""

import time
from typing import Any

from mpnb._engine.applies import ApplyCalls
from mpnb._engine.items import Shipment
from mpnb._engine.jobs import State
from mpnb._engine.link import LocalLink
from mpnb._engine.worker import Worker
from mpnb._os.channel import Delivery

_QUICK_SECONDS = 0.002

NOT_TAKEN: Any = object()


def apply(group: ApplyCalls, args: tuple[Any, ...], pool: object) -> Any:
    """The result, an `AsyncResult` to wait for, or NOT_TAKEN. Call it under the pool's lock."""
    engine, seconds = group.engine, group.item_seconds
    driver, scheduler = engine.driver, engine.scheduler
    if seconds is None or seconds > _QUICK_SECONDS or not driver.is_idle():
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
            order = worker.order(group, batch_id, group.fed, Shipment([args]))
            heard = link.exchange(order, _QUICK_SECONDS)
            value = _plain_result(heard)
            if value is NOT_TAKEN:
                value = group.add(args, None, None, None)
                driver.call_first(_take_over, group, worker, batch_id, started, heard, pool)
            else:
                _count(group, worker, started)
            driver.left_undone = None
        finally:
            if driver.left_undone or not driver.is_idle():
                driver.wake()
        return value


def _plain_result(heard: list[Delivery]) -> Any:
    if len(heard) == 1 and heard[0][0][0] == "results":
        _, _, _, final, values, any_packed, failed, *_ = heard[0][0]
        if final and len(values) == 1 and not (any_packed or failed):
            return values[0]
    return NOT_TAKEN


def _count(group: ApplyCalls, worker: Worker, started: float) -> None:
    tally = group.tally
    tally.total += 1  # type: ignore[operator]
    tally.done += 1
    worker.items_done += 1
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
