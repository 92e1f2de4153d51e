"""Decides which worker runs which items, and what a death or a cancellation costs.

There is no I/O and no clock here: events come in as method calls, and instructions go out through
`Effects`. Call `dispatch` after each event. A worker has at most one batch, so nothing ever waits
in a queue behind a slow item; a batch that overruns is cut, and its rest goes to other workers.
"""

import bisect
import itertools
import math
from typing import Protocol

from mpnb._pool.work import Batch, Loss, Slot, State, Work

DELIVERY_SECONDS = 0.05  # For a cancelled batch to deliver its finished items.
MAX_BATCH = 1 << 15  # More would not fit a socket, and workers would wait while it was pickled.
MAX_FALSE_STARTS = 3


class Pace(Protocol):
    batch_seconds: float  # How long a batch should take.
    split_seconds: float  # Less work than this goes to one worker.


class Effects(Protocol):
    """None of these may call back into the scheduler, other than `cancel` from `lose`."""

    def start(self, slot: Slot) -> None: ...

    def run(self, batch: Batch) -> None: ...

    def preempt(self, batch: Batch, cut: bool) -> None: ...

    def position(self, batch: Batch) -> int:
        """The last item that the worker has begun."""

    def kill(self, slot: Slot) -> None: ...

    def retire(self, slot: Slot) -> None: ...

    def lose(self, batch: Batch, index: int, loss: Loss) -> None: ...


class Scheduler:
    def __init__(self, effects: Effects, size: int, max_tasks: int | None, pace: Pace) -> None:
        self.effects = effects
        self.size = size
        self.max_tasks = max_tasks
        self.pace = pace
        self.slots = [Slot(index) for index in range(size)]
        self.ready: list[Work] = []  # Jobs with pending items, oldest first.
        self.outstanding = 0
        self.alarm = math.inf  # No later than when `tick` has something to do.
        self.paused = False  # Workers can't start, so none is started until `resume`.
        self.closing = False
        self._batch_ids = itertools.count(1)

    # Work.

    def feed(self, work: Work, total: int) -> None:
        """The job now has this many items."""
        if total > work.fed and not work.stopped:
            new, work.fed = range(work.fed, total), total
            work.outstanding += len(new)
            self.outstanding += len(new)
            if work.pinned:
                for index in new:
                    self.slots[index].pinned.append(work)
                return
            if work.pending and work.pending[-1].stop == new.start:
                new = range(work.pending.pop().start, total)
            elif not work.pending:
                bisect.insort(self.ready, work)
            work.pending.append(new)

    def delivered(
        self, batch: Batch, count: int, failed: list[int], stop: int, final: bool, now: float
    ) -> list[int]:
        """`count` more items came back, and the batch ends at `stop`. Returns those retried."""
        work = batch.work
        batch.next += count
        if stop < batch.stop:
            unstarted, batch.stop = range(stop, batch.stop), stop
            self._put_back(batch, unstarted)
        retried = [index for index in failed if self._retry(batch, index)]
        self._ended(work, count - len(retried))
        if work.timeout is not None and count:
            self._start_clock(batch, now)
        if final and batch.slot.state is State.BUSY:
            done = batch.stop - batch.first
            # If it was cut before it had arrived, another of that size would be too, for ever.
            work.item_seconds = (now - batch.sent) / done if done else None
            self._release(batch).tasks += done if work.chunksize is None else 1
            batch.slot.state = State.IDLE
        return retried

    def began(self, batch: Batch, now: float) -> None:
        """The worker has loaded the function, so the first item's time counts from now."""
        self._start_clock(batch, now)

    def at_breakpoint(self, batch: Batch, is_there: bool, now: float) -> None:
        """An item's clock stops while it is at a breakpoint."""
        if is_there and batch.seconds_left is None:
            batch.seconds_left, batch.deadline = batch.deadline - now, math.inf
        elif not is_there and batch.seconds_left is not None:
            batch.deadline, batch.seconds_left = now + batch.seconds_left, None
            self.alarm = min(self.alarm, batch.deadline)

    def cancel(self, work: Work, now: float, *, kill: bool) -> None:
        """Drop the items not yet started. With `kill`, stop the running ones too."""
        work.stopped = True
        if work.pending:
            self._ended(work, sum(map(len, work.pending)))
            work.pending.clear()
            self.ready.remove(work)
        for slot in self.slots if work.pinned else ():
            if work in slot.pinned:
                slot.pinned.remove(work)
                self._ended(work, 1)
        for batch in work.batches:
            self._interrupt(batch, now, kill)

    def withdraw(self, work: Work, index: int) -> bool:
        """Drop one item, if it is still waiting for a worker."""
        for place, span in enumerate(work.pending):
            if index in span:
                del work.pending[place]
                for rest in (range(index + 1, span.stop), range(span.start, index)):
                    if rest:
                        work.pending.insert(place, rest)
                if not work.pending:
                    self.ready.remove(work)
                self._ended(work, 1)
                return True
        return False

    def cancel_item(self, work: Work, index: int, now: float) -> None:
        if not self.withdraw(work, index):
            for batch in work.batches:
                if batch.next <= index < batch.stop:
                    batch.cancelled |= {index}
                    self._interrupt(batch, now, kill=True)

    # Workers.

    def worker_ready(self, slot: Slot) -> None:
        if slot.state is State.STARTING:
            slot.state, slot.false_starts = State.IDLE, 0

    def worker_exited(self, slot: Slot) -> bool:
        """Returns False when workers keep dying before they are ready."""
        false_start = slot.state is State.STARTING
        slot.state, slot.tasks = State.EMPTY, 0
        slot.false_starts += false_start
        if batch := slot.batch:
            self._release(batch)
            running = min(self.effects.position(batch), batch.stop - 1)
            if batch.timed_out is not None:
                running = max(running, batch.timed_out)
            if running < batch.first:  # Receiving the item may be what kills them.
                bounces = batch.work.bounces
                bounces[batch.first] = bounces.get(batch.first, 0) + 1
                if bounces[batch.first] >= MAX_FALSE_STARTS and batch.next < batch.stop:
                    running = batch.first
            self._put_back(batch, range(max(running + 1, batch.next), batch.stop))
            for index in range(running, batch.next - 1, -1):  # The likely culprit comes first.
                if index == batch.timed_out:
                    self._lose(batch, index, Loss.TIMED_OUT)
                else:
                    self._lose(batch, index, Loss.DIED if index == running else Loss.UNDELIVERED)
        return not false_start or slot.false_starts < MAX_FALSE_STARTS

    def resize(self, size: int) -> None:
        self.size = size
        self.slots += map(Slot, range(len(self.slots), size))

    def kill_all(self) -> None:
        for slot in self.slots:
            if slot.state is not State.EMPTY:
                self.kill(slot)

    def give_up(self) -> None:
        """Forget all work, whatever state it is in."""
        self.ready.clear()
        self.outstanding = 0
        for slot in self.slots:
            slot.batch = None
            slot.pinned.clear()

    def pause(self) -> None:
        self.paused = True
        for slot in self.slots:
            if slot.state is State.STARTING:
                self.kill(slot)

    def resume(self) -> None:
        self.paused = False
        for slot in self.slots:
            slot.false_starts = 0

    def all_busy(self) -> bool:
        return all(slot.batch for slot in self.slots[: self.size])

    def is_empty(self) -> bool:
        return all(slot.state is State.EMPTY for slot in self.slots)

    # Decisions.

    def dispatch(self, now: float) -> None:
        finished = self.closing and not self.outstanding
        for slot in self.slots:
            if slot.state is State.BUSY:
                continue
            wanted = slot.pinned or (slot.index < self.size and not finished)
            if slot.state is State.IDLE:
                if not wanted or (self.max_tasks and slot.tasks >= self.max_tasks):
                    slot.state = State.ENDING
                    self.effects.retire(slot)
                elif slot.pinned:
                    self._send(slot, slot.pinned.popleft(), slot.index, slot.index + 1, now)
                elif self.ready and (work := self._next_work()):
                    self._send_next(slot, work, now)
            elif slot.state is State.EMPTY and wanted and not self.paused:
                slot.state = State.STARTING
                self.effects.start(slot)

    def tick(self, now: float) -> None:
        self.alarm = math.inf
        for slot in self.slots:
            batch = slot.batch
            if batch is None or slot.state is not State.BUSY:
                continue
            if now >= batch.preempt_at:
                batch.preempt_at = math.inf
                self.effects.preempt(batch, cut=batch.work.chunksize is None)
            if now >= batch.deadline:
                batch.timed_out = batch.next
                self.kill(slot)
            elif now >= batch.kill_at:
                if batch.work.stopped or self.effects.position(batch) in batch.cancelled:
                    self.kill(slot)
                else:
                    batch.kill_at = now + DELIVERY_SECONDS
            if slot.state is State.BUSY:
                self.alarm = min(self.alarm, batch.preempt_at, batch.deadline, batch.kill_at)

    def batch_size(self, work: Work, waiting: int) -> int:
        chunk = work.chunksize or 1
        if work.item_seconds is None or work.timeout is not None:
            return chunk
        # Chunks that are quicker than a round trip go several at a time, to be run one by one.
        if work.chunksize and (
            self.max_tasks or chunk * work.item_seconds > self.pace.split_seconds
        ):
            return chunk
        seconds = max(work.item_seconds, 1e-9)
        # Batches shrink towards the end, so that the workers finish together.
        share = max(waiting / (2 * self.size), self.pace.split_seconds / seconds)
        size = min(self.pace.batch_seconds / seconds, share, MAX_BATCH)
        if work.outstanding == work.fed:  # The time is an earlier job's, so these may be slow.
            size = min(size, math.ceil(work.fed / self.size))
        return chunk * max(1, int(size / chunk))

    def _next_work(self) -> Work | None:
        """The job with the fewest workers goes next, and among equals the oldest."""
        willing = itertools.islice((work for work in self.ready if not work.is_held), self.size + 1)
        return min(willing, key=lambda work: len(work.batches), default=None)

    def _send_next(self, slot: Slot, work: Work, now: float) -> None:
        span = work.pending.popleft()
        size = 1 if len(span) == 1 else self.batch_size(work, work.fed - span.start)
        if work.chunksize and span.start % work.chunksize:  # What a death has left of a chunk.
            size = -span.start % work.chunksize
        if self.max_tasks and work.chunksize is None:
            size = min(size, self.max_tasks - slot.tasks)
        stop = min(span.stop, span.start + size)
        self._send(slot, work, span.start, stop, now)
        if stop < span.stop:
            work.pending.appendleft(range(stop, span.stop))
        elif not work.pending:
            self.ready.remove(work)

    def _send(self, slot: Slot, work: Work, first: int, stop: int, now: float) -> None:
        batch = Batch(next(self._batch_ids), work, slot, first, first, stop, now)
        slot.batch, slot.state = batch, State.BUSY
        work.batches.append(batch)
        self.effects.run(batch)
        if work.timeout is not None:  # A worker that is stopped, or never loads, is timed too.
            self._start_clock(batch, now)
        if batch.stop - first > 1:
            usual = self.pace.batch_seconds
            expected = min(usual, (batch.stop - first) * (work.item_seconds or usual))
            batch.preempt_at = now + 2 * expected + usual / 2
            self.alarm = min(self.alarm, batch.preempt_at)

    def _start_clock(self, batch: Batch, now: float) -> None:
        assert batch.work.timeout is not None
        batch.deadline = now + batch.work.timeout if batch.next < batch.stop else math.inf
        self.alarm = min(self.alarm, batch.deadline)

    def _interrupt(self, batch: Batch, now: float, kill: bool) -> None:
        if batch.slot.state is State.BUSY:
            several = batch.stop - batch.next > 1
            if several:
                self.effects.preempt(batch, cut=True)
            if kill:
                batch.kill_at = min(batch.kill_at, now + several * DELIVERY_SECONDS)
                self.alarm = min(self.alarm, batch.kill_at)

    def kill(self, slot: Slot) -> None:
        slot.state = State.ENDING
        self.effects.kill(slot)

    def _release(self, batch: Batch) -> Slot:
        batch.work.batches.remove(batch)
        batch.slot.batch = None
        return batch.slot

    def _ended(self, work: Work, count: int) -> None:
        work.outstanding -= count
        self.outstanding -= count

    def _lose(self, batch: Batch, index: int, loss: Loss) -> None:
        if not self._retry(batch, index):
            self._ended(batch.work, 1)
            if not batch.work.stopped and index not in batch.cancelled:
                self.effects.lose(batch, index, loss)

    def _retry(self, batch: Batch, index: int) -> bool:
        work = batch.work
        if work.attempts.get(index, 0) >= work.retries or work.stopped or index in batch.cancelled:
            return False
        work.attempts[index] = work.attempts.get(index, 0) + 1
        self._put_back(batch, range(index, index + 1))
        return True

    def _put_back(self, batch: Batch, span: range) -> None:
        work = batch.work
        if work.stopped or not span:
            self._ended(work, len(span))
        elif work.pinned:
            batch.slot.pinned.appendleft(work)
        else:
            if not work.pending:
                bisect.insort(self.ready, work)
            bisect.insort(work.pending, span, key=lambda each: each.start)
            for index in batch.cancelled:
                if index in span:
                    self.withdraw(work, index)
