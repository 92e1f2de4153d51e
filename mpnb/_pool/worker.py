"""The parent's end of one pool worker: what it has been told, and so what it must be told next."""

from collections import deque
from typing import NamedTuple

from mpnb import _protocol as protocol
from mpnb._notebook.code import Code
from mpnb._notebook.surroundings.environment import Environment
from mpnb._notebook.surroundings.preloading import Imports
from mpnb._pool import items
from mpnb._pool.job import Job
from mpnb._pool.work import Batch
from mpnb._runtime.child import Activity, Child
from mpnb._runtime.route import Route

_TINY_SECONDS = 0.0005
_MAX_FAILURES_WITH_LOCALS = 8


class Startup(NamedTuple):
    """What each new worker gets, as it was when the pool was made or restarted."""

    environment: Environment
    initializer: Code | None


class OpenCall(NamedTuple):
    """What a notice from the worker needs."""

    code: Code
    route: Route


class Worker:
    def __init__(self, child: Child, startup: Startup) -> None:
        self.child = child
        self.job: Job | None = None  # The one whose call it has begun.
        self.open_calls: deque[OpenCall] = deque()  # Until it says that they have ended.
        self.stale_globals: list[tuple[str, int]] = []
        self._size = protocol.Resize(child.profile.count, child.profile.threads)
        self._imports = Imports()
        self._is_tidy = True
        child.send_environment(startup.environment)
        code = startup.initializer
        child.send(
            protocol.Initialize(code.payload if code else None), code.handles if code else ()
        )

    @property
    def title(self) -> str:
        return f"worker {self.child.slot} (pid {self.child.pid}{self.child.where})"

    def run(self, batch: Batch, job: Job, size: protocol.Resize) -> None:
        child, seconds, indexes = self.child, job.item_seconds, range(batch.first, batch.stop)
        if self._size != size:
            self._size = size
            child.send(size)
        if self.job is not job:
            self._begin_call(job)
        chosen = job.items.get(batch.first, batch.stop)
        shipment = items.ship(chosen, job.items.any_packed, job.dataclass_type)
        message = protocol.RunBatch(
            id=batch.id,
            first=batch.first,
            items=shipment.wires,
            style=job.style,
            any_packed=shipment.any_packed,
            extras=shipment.extras,
            commons=shipment.commons,
            dataclass_type=job.dataclass_type and job.dataclass_type.wire,
            seeds=list(map(job.seed_of, indexes)) if job.seed_of else None,
            chunksize=job.chunksize,
            is_tiny=seconds is not None and seconds < _TINY_SECONDS,
            is_timed=job.timeout is not None,
            stop_on_error=job.sink.stops_on_error and not job.retries,
            write_back=job.options.write_back,
            failures_with_locals=_failures_with_locals(job, batch),
        )
        child.send(message, shipment.handles)
        child.activity = Activity(job.record, batch.first, batch.sent, job.label, batch.id)
        self._is_tidy = False

    def _begin_call(self, job: Job) -> None:
        self.end_call()
        if self.stale_globals:
            self.tidy(self._imports)
        self.child.send_environment(job.code.environment)
        self.child.send(protocol.BeginCall(job.code.payload, job.pinned), job.code.handles)
        self.job, self.child.monitor.route = job, job.route
        self.open_calls.append(OpenCall(job.code, job.route))

    def end_call(self) -> None:
        if self.job is not None:
            self.job, self._is_tidy = None, False
            self.child.send(protocol.EndCall())

    def tidy(self, imports: Imports) -> None:
        """Have an idle worker let go of memory, and catch up with the notebook's imports."""
        if self.stale_globals or imports != self._imports or not self._is_tidy:
            new = imports if imports != self._imports else Imports()
            if self.child.where:  # Another host gets none of the notebook's variables.
                new = Imports(new.names)
            self.child.send(protocol.Tidy(self.stale_globals, new))
            self.stale_globals, self._imports, self._is_tidy = [], imports, True


def _failures_with_locals(job: Job, batch: Batch) -> int:
    """Only errors that will be raised need them, and of a flood of those only the first."""
    if job.options.return_exceptions or job.attempts.get(batch.first, 0) < job.retries:
        return 0
    if job.record.kind == "apply":  # Each is raised before the next call is made.
        return _MAX_FAILURES_WITH_LOCALS
    return 1 if job.sink.stops_on_error else _MAX_FAILURES_WITH_LOCALS - job.record.failed
