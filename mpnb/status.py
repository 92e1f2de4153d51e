"""Immutable snapshots of what processes are doing. Times come from `time.monotonic()`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

WorkerState = Literal["starting", "idle", "running", "leaving", "exited", "dead"]
JobState = Literal["running", "done", "failed", "cancelled"]
ItemState = Literal["waiting", "running", "done", "restored", "failed", "cancelled"]
Outcome = Literal["running", "done", "failed", "died", "cancelled"]


@dataclass(frozen=True)
class Track:
    """A progress bar inside a task, from `mpnb.track` or tqdm."""

    label: str
    done: int
    total: int | None
    postfix: str = ""


@dataclass(frozen=True)
class Curve:
    """The (step, value) points that an item gave `mpnb.report` under one name.

    A step counts that item's reports of that name, from 0. A long curve is thinned.
    """

    name: str
    points: tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class ItemStatus:
    """One item of a map, one `apply` call, or the work of one rank or `Process`."""

    index: int
    state: ItemState
    arguments: tuple[tuple[str, str], ...] = ()  # Each parameter's name, and a short repr.
    seconds: float | None = None
    worker: int | None = None
    error: str | None = None  # As "ValueError: the message".
    failed_at: float | None = None
    curves: tuple[Curve, ...] = ()


@dataclass(frozen=True)
class WorkerStatus:
    """One pool worker, rank or `Process`."""

    index: int
    pid: int | None
    state: WorkerState
    host: str | None = None  # None is this machine.
    device: str = "cpu"
    job: int | None = None
    item: int | None = None
    item_repr: str | None = None
    item_seconds: float | None = None
    items_done: int = 0
    restarts: int = 0
    last_error: str | None = None
    exitcode: int | None = None
    gpu_bytes: int = 0
    tracks: tuple[Track, ...] = ()
    curves: tuple[Curve, ...] = ()  # Of its running item, or else of its last one.
    line: str | None = None  # Where it is, if its item has run far longer than its siblings.


@dataclass(frozen=True)
class JobStatus:
    """One map, imap, launch or run of `apply_async` calls, counted by item."""

    id: int
    name: str
    kind: str
    state: JobState
    total: int | None  # None while an iterator may still yield more.
    done: int
    failed: int
    running: int
    started: float
    finished: float | None
    background: bool
    calls: int = 1  # The older calls of a long loop are summed into one entry.
    # At most 1,000, by index. Those that have failed or reported are listed in preference.
    items: tuple[ItemStatus, ...] = ()
    cell: str | None = None  # The id of the kernel's request that made the call.
    error: str | None = None  # What ended it, if no item is to blame.
    draining: bool = False  # It has failed, and the items that had begun are still running.
    restored: int = 0  # Of those that are done: how many a checkpoint had.


class Span(NamedTuple):
    """A stretch of one worker's time: `items` items of `job`, from index `first`."""

    worker: int
    job: int
    first: int
    items: int
    start: float
    end: float
    outcome: Outcome


@dataclass(frozen=True)
class Status:
    """A pool, launch or group of processes at one moment. History is bounded."""

    title: str
    time: float
    workers: tuple[WorkerStatus, ...]
    jobs: tuple[JobStatus, ...]
    spans: tuple[Span, ...] = ()

    @property
    def busy(self) -> bool:
        return any(job.state == "running" for job in self.jobs)


@dataclass(frozen=True)
class SharedBlock:
    """One piece of shared memory. All views of it count as this one block."""

    name: str | None
    shape: tuple[int, ...] | None
    dtype: str | None
    nbytes: int
    holders: tuple[int, ...]  # Process ids.


@dataclass(frozen=True)
class SharedMemory:
    """The shared tensors and arrays that this process holds."""

    blocks: tuple[SharedBlock, ...]
    transfer_bytes: int  # Copies of large globals, arguments and results.
    spare_bytes: int  # Kept for reuse, here and in the workers, until they are idle.
    available_bytes: int

    @property
    def total_bytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)
