"""What the scheduler reasons about: work, slots and batches."""

import enum
import itertools
import math
from collections import deque
from dataclasses import dataclass, field

_job_ids = itertools.count(1)


class Work:
    """A job, as far as scheduling goes: items numbered from 0. More may be fed at any time."""

    def __init__(
        self, chunksize: int | None = None, timeout: float | None = None, retries: int = 0
    ) -> None:
        self.id = next(_job_ids)
        self.chunksize = chunksize
        self.timeout = timeout
        self.retries = retries
        self.fed = 0
        self.pending: deque[range] = deque()
        self.outstanding = 0  # Fed, and not yet ended.
        self.batches: list[Batch] = []
        self.attempts: dict[int, int] = {}
        self.bounces: dict[int, int] = {}  # Deaths of a worker that had been sent the item.
        self.item_seconds: float | None = None
        self.stopped = False
        self.is_interrupted = False  # Its tasks are stopped by KeyboardInterrupt, not killed.
        self.is_held = False  # Its outcomes are piling up, so no more of its items are sent.
        self.pinned = False  # Item i is for worker i.

    def __lt__(self, other: "Work") -> bool:
        return self.id < other.id


class State(enum.Enum):
    EMPTY = enum.auto()
    STARTING = enum.auto()
    IDLE = enum.auto()
    BUSY = enum.auto()
    ENDING = enum.auto()


@dataclass(eq=False, slots=True)
class Slot:
    """A place in the pool. Workers come and go in it."""

    index: int
    state: State = State.EMPTY
    batch: "Batch | None" = None
    tasks: int = 0
    false_starts: int = 0
    pinned: deque[Work] = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class Batch:
    """Items `first:stop` of a job. Those before `next` have been delivered."""

    id: int
    work: Work
    slot: Slot
    first: int
    next: int
    stop: int
    sent: float
    preempt_at: float = math.inf
    deadline: float = math.inf
    seconds_left: float | None = None  # Until the deadline, while its clock is stopped.
    kill_at: float = math.inf
    timed_out: int | None = None
    cancelled: frozenset[int] = frozenset()


class Loss(enum.Enum):
    DIED = "its worker died while running it"
    UNDELIVERED = "it had finished, but its worker died before delivering it"
    TIMED_OUT = "it ran past its deadline"
