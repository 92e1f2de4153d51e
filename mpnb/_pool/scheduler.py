"""Decides which worker runs which items, and what a death or a cancellation costs.

There is no I/O and no clock here: events come in as method calls, and instructions go out through
`Effects`. Call `dispatch` after each event. A worker has at most one batch, so nothing ever waits
in a queue behind a slow item; a batch that overruns is cut, and its rest goes to other workers.
"""

import bisect
import itertools
import math
from typing import Protocol

from mpnb._pool.jobs import Batch, Job, Loss, Seat, State

GRACE_SECONDS = 0.05  # For a cancelled batch to deliver its finished items.
MAX_BATCH = 1 << 15  # More would not fit a socket, and workers would wait while it was pickled.
MAX_FALSE_STARTS = 3


class Pace(Protocol):
    batch_seconds: float  # How long a batch should take.
    split_seconds: float  # Less work than this goes to one worker.


class Effects(Protocol):
    """None of these may call back into the scheduler, other than `cancel` from `lose`."""

    def start(self, seat: Seat) -> None: ...

    def run(self, batch: Batch) -> int:
        """Send the batch, or the front of it. Returns where what was sent stops."""

    def hurry(self, batch: Batch, cut: bool) -> None: ...

    def position(self, batch: Batch) -> int:
        """The last item that the worker has begun."""

    def kill(self, seat: Seat) -> None: ...

    def retire(self, seat: Seat) -> None: ...

    def lose(self, batch: Batch, index: int, loss: Loss) -> None: ...


class Scheduler:
    def __init__(self, effects: Effects, size: int, max_tasks: int | None, pace: Pace) -> None:
        self.effects = effects
        self.size = size
        self.max_tasks = max_tasks
        self.pace = pace
        self.seats = [Seat(index) for index in range(size)]
        self.ready: list[Job] = []  # Jobs with pending items, oldest first.
        self.outstanding = 0
        self.alarm = math.inf  # No later than when `tick` has something to do.
        self.paused = False  # Workers can't start, so none is started until `resume`.
        self.closing = False
        self.new_batch_id = itertools.count(1).__next__

    # Work.

    def feed(self, job: Job, total: int) -> None:
        """The job now has this many items."""
        if total > job.fed and not job.stopped:
            new, job.fed = range(job.fed, total), total
            job.outstanding += len(new)
            self.outstanding += len(new)
            if job.pending and job.pending[-1].stop == new.start:
                new = range(job.pending.pop().start, total)
            elif not job.pending:
                bisect.insort(self.ready, job)
            job.pending.append(new)

    def broadcast(self, job: Job, count: int) -> None:
        """Run item i on worker i, for each of the first `count` workers."""
        job.pinned = True
        job.fed = job.outstanding = count
        self.outstanding += count
        for seat in self.seats[:count]:
            seat.pinned.append(job)

    def adopt(self, seat: Seat, job: Job, batch_id: int, sent: float) -> None:
        """The job's next item has already been sent to this idle worker."""
        job.fed += 1
        job.outstanding += 1
        self.outstanding += 1
        self._occupy(Batch(batch_id, job, seat, job.fed - 1, job.fed - 1, job.fed, sent))

    def delivered(
        self, batch: Batch, count: int, failed: list[int], stop: int, final: bool, now: float
    ) -> list[int]:
        """`count` more items came back, and the batch ends at `stop`. Returns those retried."""
        job = batch.job
        batch.next += count
        if stop < batch.stop:
            unstarted, batch.stop = range(stop, batch.stop), stop
            self._put_back(batch, unstarted)
        retried = [index for index in failed if self._retry(batch, index)]
        self._ended(job, count - len(retried))
        if job.timeout is not None and count:
            self._start_clock(batch, now)
        if final and batch.seat.state is State.BUSY:
            done = batch.stop - batch.first
            # If it was cut before it had arrived, another of that size would be too, for ever.
            job.item_seconds = (now - batch.sent) / done if done else None
            self._release(batch).tasks += done if job.chunksize is None else 1
            batch.seat.state = State.IDLE
        return retried

    def began(self, batch: Batch, now: float) -> None:
        """The worker has loaded the function, so the first item's time counts from now."""
        self._start_clock(batch, now)

    def cancel(self, job: Job, now: float, *, kill: bool) -> None:
        """Drop the items not yet started. With `kill`, stop the running ones too."""
        job.stopped = True
        if job.pending:
            self._ended(job, sum(map(len, job.pending)))
            job.pending.clear()
            self.ready.remove(job)
        for seat in self.seats if job.pinned else ():
            if job in seat.pinned:
                seat.pinned.remove(job)
                self._ended(job, 1)
        for batch in job.batches:
            self._interrupt(batch, now, kill)

    def withdraw(self, job: Job, index: int) -> bool:
        """Drop one item, if it is still waiting for a worker."""
        for place, span in enumerate(job.pending):
            if index in span:
                del job.pending[place]
                for rest in (range(index + 1, span.stop), range(span.start, index)):
                    if rest:
                        job.pending.insert(place, rest)
                if not job.pending:
                    self.ready.remove(job)
                self._ended(job, 1)
                return True
        return False

    def cancel_item(self, job: Job, index: int, now: float) -> None:
        if not self.withdraw(job, index):
            for batch in job.batches:
                if batch.next <= index < batch.stop:
                    batch.cancelled |= {index}
                    self._interrupt(batch, now, kill=True)

    # Workers.

    def worker_ready(self, seat: Seat) -> None:
        if seat.state is State.STARTING:
            seat.state, seat.false_starts = State.IDLE, 0

    def worker_exited(self, seat: Seat) -> bool:
        """Returns False when workers keep dying before they are ready."""
        false_start = seat.state is State.STARTING
        seat.state, seat.tasks = State.EMPTY, 0
        seat.false_starts += false_start
        if batch := seat.batch:
            self._release(batch)
            running = min(self.effects.position(batch), batch.stop - 1)
            if running < batch.first:  # Receiving the item may be what kills them.
                bounces = batch.job.bounces
                bounces[batch.first] = bounces.get(batch.first, 0) + 1
                if bounces[batch.first] >= MAX_FALSE_STARTS and batch.next < batch.stop:
                    running = batch.first
            self._put_back(batch, range(max(running + 1, batch.next), batch.stop))
            for index in range(running, batch.next - 1, -1):  # The likely culprit comes first.
                if index == batch.timed_out:
                    self._lose(batch, index, Loss.TIMED_OUT)
                else:
                    self._lose(batch, index, Loss.DIED if index == running else Loss.UNDELIVERED)
        return not false_start or seat.false_starts < MAX_FALSE_STARTS

    def resize(self, size: int) -> None:
        self.size = size
        self.seats += map(Seat, range(len(self.seats), size))

    def kill_all(self) -> None:
        for seat in self.seats:
            if seat.state is not State.EMPTY:
                self.kill(seat)

    def give_up(self) -> None:
        """Forget all work, whatever state it is in."""
        self.ready.clear()
        self.outstanding = 0
        for seat in self.seats:
            seat.batch = None
            seat.pinned.clear()

    def resume(self) -> None:
        self.paused = False
        for seat in self.seats:
            seat.false_starts = 0

    def all_busy(self) -> bool:
        return all(seat.batch for seat in self.seats[: self.size])

    def is_empty(self) -> bool:
        return all(seat.state is State.EMPTY for seat in self.seats)

    # Decisions.

    def dispatch(self, now: float) -> None:
        finished = self.closing and not self.outstanding
        for seat in self.seats:
            if seat.state is State.BUSY:
                continue
            wanted = seat.pinned or (seat.index < self.size and not finished)
            if seat.state is State.IDLE:
                if not wanted or (self.max_tasks and seat.tasks >= self.max_tasks):
                    seat.state = State.ENDING
                    self.effects.retire(seat)
                elif seat.pinned:
                    self._send(seat, seat.pinned.popleft(), seat.index, seat.index + 1, now)
                elif self.ready:
                    self._send_next(seat, now)
            elif seat.state is State.EMPTY and wanted and not self.paused:
                seat.state = State.STARTING
                self.effects.start(seat)

    def tick(self, now: float) -> None:
        self.alarm = math.inf
        for seat in self.seats:
            batch = seat.batch
            if batch is None or seat.state is not State.BUSY:
                continue
            if now >= batch.hurry_at:
                batch.hurry_at = math.inf
                self.effects.hurry(batch, cut=batch.job.chunksize is None)
            if now >= batch.deadline:
                batch.timed_out = batch.next
                self.kill(seat)
            elif now >= batch.kill_at:
                if batch.job.stopped or self.effects.position(batch) in batch.cancelled:
                    self.kill(seat)
                else:
                    batch.kill_at = now + GRACE_SECONDS
            if seat.state is State.BUSY:
                self.alarm = min(self.alarm, batch.hurry_at, batch.deadline, batch.kill_at)

    def batch_size(self, job: Job, waiting: int) -> int:
        chunk = job.chunksize or 1
        if job.item_seconds is None or job.timeout is not None:
            return chunk
        # Chunks that are quicker than a round trip go several at a time, to be run one by one.
        if job.chunksize and (self.max_tasks or chunk * job.item_seconds > self.pace.split_seconds):
            return chunk
        seconds = max(job.item_seconds, 1e-9)
        # Batches shrink towards the end, so that the workers finish together.
        share = max(waiting / (2 * self.size), self.pace.split_seconds / seconds)
        size = min(self.pace.batch_seconds / seconds, share, MAX_BATCH)
        if job.outstanding == job.fed:  # The time is an earlier job's, so these may be slow.
            size = min(size, math.ceil(job.fed / self.size))
        return chunk * max(1, int(size / chunk))

    def _send_next(self, seat: Seat, now: float) -> None:
        job = self.ready[0]
        if job.batches:  # The job with the fewest workers goes next, and among equals the oldest.
            job = min(self.ready[: self.size + 1], key=lambda job: len(job.batches))
        span = job.pending.popleft()
        size = 1 if len(span) == 1 else self.batch_size(job, job.fed - span.start)
        if job.chunksize and span.start % job.chunksize:  # What a death has left of a chunk.
            size = -span.start % job.chunksize
        if self.max_tasks and job.chunksize is None:
            size = min(size, self.max_tasks - seat.tasks)
        stop = self._send(seat, job, span.start, min(span.stop, span.start + size), now)
        if stop < span.stop:
            job.pending.appendleft(range(stop, span.stop))
        elif not job.pending:
            self.ready.remove(job)

    def _send(self, seat: Seat, job: Job, first: int, stop: int, now: float) -> int:
        batch = Batch(self.new_batch_id(), job, seat, first, first, stop, now)
        self._occupy(batch)
        batch.stop = self.effects.run(batch)
        if batch.stop - first > 1:
            usual = self.pace.batch_seconds
            expected = min(usual, (batch.stop - first) * (job.item_seconds or usual))
            batch.hurry_at = now + 2 * expected + usual / 2
            self.alarm = min(self.alarm, batch.hurry_at)
        return batch.stop

    def _start_clock(self, batch: Batch, now: float) -> None:
        assert batch.job.timeout is not None
        batch.deadline = now + batch.job.timeout if batch.next < batch.stop else math.inf
        self.alarm = min(self.alarm, batch.deadline)

    def _interrupt(self, batch: Batch, now: float, kill: bool) -> None:
        if batch.seat.state is State.BUSY:
            several = batch.stop - batch.next > 1
            if several:
                self.effects.hurry(batch, cut=True)
            if kill:
                batch.kill_at = min(batch.kill_at, now + several * GRACE_SECONDS)
                self.alarm = min(self.alarm, batch.kill_at)

    def kill(self, seat: Seat) -> None:
        seat.state = State.ENDING
        self.effects.kill(seat)

    def _occupy(self, batch: Batch) -> None:
        batch.seat.batch, batch.seat.state = batch, State.BUSY
        batch.job.batches.append(batch)

    def _release(self, batch: Batch) -> Seat:
        batch.job.batches.remove(batch)
        batch.seat.batch = None
        return batch.seat

    def _ended(self, job: Job, count: int) -> None:
        job.outstanding -= count
        self.outstanding -= count

    def _lose(self, batch: Batch, index: int, loss: Loss) -> None:
        if not self._retry(batch, index):
            self._ended(batch.job, 1)
            if not batch.job.stopped and index not in batch.cancelled:
                self.effects.lose(batch, index, loss)

    def _retry(self, batch: Batch, index: int) -> bool:
        job = batch.job
        if job.attempts.get(index, 0) >= job.retries or job.stopped or index in batch.cancelled:
            return False
        job.attempts[index] = job.attempts.get(index, 0) + 1
        self._put_back(batch, range(index, index + 1))
        return True

    def _put_back(self, batch: Batch, span: range) -> None:
        job = batch.job
        if job.stopped or not span:
            self._ended(job, len(span))
        elif job.pinned:
            batch.seat.pinned.appendleft(job)
        else:
            if not job.pending:
                bisect.insort(self.ready, job)
            bisect.insort(job.pending, span, key=lambda each: each.start)
            for index in batch.cancelled:
                if index in span:
                    self.withdraw(job, index)
