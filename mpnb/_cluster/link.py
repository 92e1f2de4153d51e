"""The notebook's end of each Dask worker and of its children. It runs in the driver's thread."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpnb import _protocol as protocol
from mpnb._cluster import events
from mpnb._cluster.cargo import Cargo
from mpnb._cluster.files import Excerpt, HostFiles, Mirror
from mpnb._cluster.line import Line
from mpnb._os import record
from mpnb._os.handles import Handle
from mpnb._runtime import driver
from mpnb._runtime.link import Listener

_KILL_SECONDS = 5.0  # How long a silent host may hold up the end of a killed child.

_numbers = itertools.count()


class Place(NamedTuple):
    """A Dask worker. Each of its threads is a slot for one child."""

    address: str
    host: str
    slots: int
    interface: str | None
    round_trip: float


class Peer:
    """One Dask worker, at the far end of a line."""

    def __init__(
        self,
        place: Place,
        line: Line[events.ToAgent],
        neighbours: list[HostFiles],
        give_up: Callable[[str], None],
    ) -> None:
        self.place = place
        self.line = line
        self.files = HostFiles(line, neighbours)
        self.links: dict[int, RemoteLink] = {}
        self.is_silent = False  # It has not confirmed a kill, so it is the last choice for a child.
        self._give_up = give_up
        self._failed = False
        self._arriving: dict[int, Mirror] = {}  # They belong to the next message.

    def lose(self, why: str) -> None:
        self.files.close()
        self._arriving.clear()
        while self.links:
            self.links.popitem()[1].lose(why)

    def crashed(self, error: BaseException) -> None:
        for link in list(self.links.values()):
            link.crashed(error)

    def on_event(self, event: events.FromAgent, data: memoryview) -> None:
        match event:
            case events.Relayed(number, message):
                self._relay(number, message)
            case events.RecordChanged(number, numbers) if number in self.links:
                self.links[number].record = numbers
            case events.FilePiece(key, size, offset):
                try:
                    self._arriving.setdefault(key, Mirror(key, size)).write(offset, data)
                except (MemoryError, OSError) as error:
                    self._fail(f"there is no room here for its results: {error}")
            case events.Started(number, pid) if number in self.links:
                self.links[number].started(pid)
            case events.Exited(number, exitcode, trouble):
                self.is_silent = False
                if link := self.links.pop(number, None):
                    link.end(exitcode, trouble)
            case events.Stored(name, whereabouts):
                self.files.confirm(name, whereabouts)
            case events.CannotBorrow(name):
                self.files.transmit(name)
            case events.AgentFailed(problem):
                self._fail(problem)

    def _relay(self, number: int, message: protocol.FromChild) -> None:
        files, self._arriving = self._arriving, {}
        if (link := self.links.get(number)) and link.listener and not self._failed:
            handles = [mirror.file.renamed(key) for key, mirror in files.items()]
            link.listener.on_message(message, handles)

    def _fail(self, problem: str) -> None:
        self._failed = True
        self._give_up(problem)


class RemoteLink:
    """A child of a Dask worker. `choose` says which, and is asked again if that one is lost."""

    def __init__(
        self,
        listener: Listener,
        start: protocol.Start,
        choose: Callable[[protocol.Profile], Peer],
        cargo: Cargo,
    ) -> None:
        self.pid: int | None = None
        self.host: str | None = None
        self.trouble = ""
        self.listener: Listener | None = listener
        self.profile = start.profile
        self.record: dict[int, int] = {}
        self._number = next(_numbers)
        self._start = start
        self._choose = choose
        self._cargo = cargo
        self._killed = False
        self._before_start: list[tuple[protocol.ToChild, Sequence[Handle]]] = []
        self._whole_batch: dict[int, int] = {}
        self._place()

    def send(self, message: protocol.ToChild, handles: Sequence[Handle] = ()) -> None:
        if self.listener is None:
            return
        if self.pid is None:
            self._before_start.append((message, handles))
        if isinstance(message, protocol.RunBatch) and not self._peer.line.closed:
            last = message.first + len(message.items) - 1
            self._whole_batch = {record.BATCH: message.id, record.POSITION: last}
        files, (message, payload) = self._peer.files, self._cargo.spill(message)
        files.provide([Excerpt(payload)] if payload else [])
        keys, name = files.provide(handles), payload.name if payload else None
        self._peer.line.send(events.Forward(self._number, message, keys, name))

    def send_control(self, message: protocol.Control) -> None:
        self._peer.line.send(events.ForwardControl(self._number, message))

    def signal(self, number: int) -> None:
        self._peer.line.send(events.Signal(self._number, int(number)))

    def kill(self) -> None:
        if self.listener and not self._killed:
            self._killed = True
            self._peer.line.send(events.Kill(self._number))
            driver.current().call_at(time.monotonic() + _KILL_SECONDS, self._stop_waiting)

    def read_record(self, field: int) -> int:
        return self.record.get(field, 0)

    def crashed(self, error: BaseException) -> None:
        if self.listener:
            self.listener.crashed(error)

    def started(self, pid: int) -> None:
        assert self.listener
        self.pid = pid
        self._before_start = []
        self.listener.on_started()

    def lose(self, why: str) -> None:
        """Its Dask worker is out of reach."""
        if self.pid is None and not self._killed and self._move():
            return
        self.record = self._whole_batch  # Nobody knows which of those items began.
        self.end(None, why)

    def end(self, exitcode: int | None, trouble: str) -> None:
        listener, self.listener, self.trouble = self.listener, None, trouble
        self._before_start = []
        assert listener
        listener.on_exit(exitcode)

    def _place(self) -> None:
        self._peer = self._choose(self.profile)
        self._peer.links[self._number] = self
        self.host = self._peer.place.host
        self._peer.line.send(events.StartChild(self._number, self._start))

    def _move(self) -> bool:
        try:
            self._place()
        except ConnectionError:
            return False
        messages, self._before_start = self._before_start, []
        for message, handles in messages:
            self.send(message, handles)
        return True

    def _stop_waiting(self) -> None:
        if self._peer.links.pop(self._number, None):
            self._peer.is_silent = True
            self.lose(f"the Dask worker at {self._peer.place.address} does not answer")
