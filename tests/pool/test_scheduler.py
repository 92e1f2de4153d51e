"""Drives the scheduler with random events and pretend workers. There is no I/O here."""

import collections
import random

import pytest

from mpnb._pool.scheduler import Scheduler
from mpnb._pool.work import Loss, State, Work
from mpnb._runtime.transport import Transport


class World:
    """Plays the workers, and writes down what becomes of each item."""

    def __init__(self, seed, size=None, max_tasks=None):
        self.random = random.Random(seed)
        self.scheduler = Scheduler(self, size or self.random.randint(1, 4), max_tasks, Transport)
        self.now = 0.0
        self.jobs = []
        self.running = {}  # By slot: the batch, its last begun item, and where it will stop.
        self.doomed = set()
        self.runs = collections.Counter()
        self.ends = collections.Counter()
        self.cancelled = set()

    # Effects.

    def start(self, slot):
        assert slot not in self.running and slot not in self.doomed

    def run(self, batch):
        assert batch.slot not in self.running and batch.first < batch.stop
        stop = batch.stop
        assert not any((batch.work, index) in self.cancelled for index in range(batch.first, stop))
        self.running[batch.slot] = [batch, batch.first - 1, stop]

    def preempt(self, batch, cut):
        state = self.running[batch.slot]
        if self.random.random() < 0.8:  # A worker that holds the GIL does not hear it.
            chunk = 1 if cut else batch.work.chunksize
            begun = max(0 if cut else 1, state[1] + 1 - batch.first)
            state[2] = min(state[2], batch.first + -(-begun // chunk) * chunk)

    def position(self, batch):
        return self.running[batch.slot][1]

    def kill(self, slot):
        self.doomed.add(slot)

    def retire(self, slot):
        assert slot not in self.running
        self.doomed.add(slot)

    def lose(self, batch, index, loss):
        self.ends[batch.work, index] += 1
        assert loss is not Loss.TIMED_OUT or batch.work.timeout
        if self.random.random() < 0.1:
            self.scheduler.cancel(batch.work, self.now, kill=False)

    # Events.

    def submit(self):
        choice = self.random.choice
        job = Work(choice([None, None, 1, 5]), choice([None, None, None, 0.3]), choice([0, 0, 2]))
        self.jobs.append(job)
        if self.random.random() < 0.1:
            job.pinned = True
            self.scheduler.feed(job, self.scheduler.size)
        else:
            self.scheduler.feed(job, self.random.randint(0, 60))

    def feed(self):
        if jobs := [job for job in self.jobs if not job.pinned]:
            job = self.random.choice(jobs)
            self.scheduler.feed(job, job.fed + self.random.randint(1, 20))

    def work(self, slot=None):
        slot = slot or self.random.choice(self.scheduler.slots)
        if slot in self.doomed and (slot not in self.running or self.random.random() < 0.7):
            self.die(slot)
        elif slot.state is State.STARTING:
            self.scheduler.worker_ready(slot)
        elif slot in self.running:
            self.advance(slot)

    def advance(self, slot):
        batch, position, stop = state = self.running[slot]
        if batch.work.timeout and position < batch.first:
            self.scheduler.began(batch, self.now)
        state[1] = self.random.randint(position, max(position, stop - 1))
        self.runs.update((batch.work, index) for index in range(position + 1, state[1] + 1))
        done = range(batch.next, self.random.randint(batch.next, max(batch.next, state[1] + 1)))
        failed = [index for index in done if self.random.random() < 0.05]
        final = done.stop == stop
        if final:
            del self.running[slot]
            if slot in self.doomed:
                self.running[slot] = state
        retried = self.scheduler.delivered(batch, len(done), failed, stop, final, self.now)
        self.ends.update((batch.work, index) for index in done if index not in retried)

    def die(self, slot=None):
        slot = slot or self.random.choice(self.scheduler.slots)
        if slot.state is not State.EMPTY:
            self.scheduler.worker_exited(slot)
            self.running.pop(slot, None)
            self.doomed.discard(slot)

    def cancel(self):
        if self.jobs:
            job = self.random.choice(self.jobs)
            self.scheduler.cancel(job, self.now, kill=self.random.random() < 0.5)

    def cancel_item(self):
        if jobs := [job for job in self.jobs if job.fed and not job.pinned]:
            job = self.random.choice(jobs)
            index = self.random.randrange(job.fed)
            self.cancelled.add((job, index))
            self.scheduler.cancel_item(job, index, self.now)

    def resize(self):
        self.scheduler.resize(self.random.randint(1, 5))

    def step(self, event):
        event()
        self.now += self.random.expovariate(1) * self.random.choice([1e-5, 1e-4, 0.02])
        if self.now >= self.scheduler.alarm:
            self.scheduler.tick(self.now)
        self.scheduler.dispatch(self.now)
        self.check()

    def check(self):
        scheduler = self.scheduler
        assert scheduler.ready == [job for job in self.jobs if job.pending]
        assert scheduler.outstanding == sum(job.outstanding for job in self.jobs)
        for job in self.jobs:
            waiting = [index for span in job.pending for index in span]
            assert waiting == sorted(waiting)
            waiting += [slot.index for slot in scheduler.slots if job in slot.pinned]
            waiting += [index for batch in job.batches for index in range(batch.next, batch.stop)]
            assert len(set(waiting)) == len(waiting) == job.outstanding
        assert not (scheduler.ready and any(s.state is State.IDLE for s in scheduler.slots))


@pytest.mark.parametrize("seed", range(150))
def test_each_item_ends_exactly_once(seed):
    world = World(seed, max_tasks=[None, None, 3][seed % 3])
    weights = {
        world.work: 60,
        world.submit: 4,
        world.feed: 4,
        world.die: 3,
        world.cancel: 1,
        world.cancel_item: 3,
        world.resize: 1,
    }
    for event in world.random.choices(list(weights), list(weights.values()), k=300):
        world.step(event)
    world.scheduler.closing = True
    for _ in range(100_000):
        world.step(world.work)
        if world.scheduler.is_empty():
            break
    assert world.scheduler.is_empty() and not world.scheduler.outstanding
    for job in world.jobs:
        for index in range(job.fed):
            item = job, index
            assert world.runs[item] <= 1 + job.retries
            assert world.ends[item] in ((0, 1) if job.stopped or item in world.cancelled else (1,))


@pytest.mark.parametrize("seed", range(20))
def test_one_worker_starts_items_in_order(seed):
    world = World(seed, size=1)
    world.jobs = [Work(), Work(4), Work()]
    for job in world.jobs:
        world.scheduler.feed(job, 40)
    while world.scheduler.outstanding:
        world.step(world.work)
    assert list(world.runs) == [(job, index) for job in world.jobs for index in range(40)]


def test_batches_follow_the_measured_time():
    scheduler, job = World(0, size=2).scheduler, Work()
    job.fed, sizes = 1_000_000, []
    for job.item_seconds in (None, 1.0, 1e-3, 1e-5):
        sizes.append(scheduler.batch_size(job, 1_000_000))
    assert sizes == [1, 1, 20, pytest.approx(2000, abs=1)]
    job.item_seconds = 1e-3
    assert scheduler.batch_size(job, 12) == 3


def test_a_batch_that_is_cut_before_it_begins_is_not_sent_again_as_it_was():
    world, job = World(0, size=1), Work()
    scheduler, [slot] = world.scheduler, world.scheduler.slots
    job.item_seconds = 1e-6
    scheduler.feed(job, 1000)
    scheduler.dispatch(0)
    scheduler.worker_ready(slot)
    scheduler.dispatch(0)
    world.running.clear()
    scheduler.delivered(slot.batch, 0, [], 0, True, 1)
    assert scheduler.batch_size(job, 1000) == 1
