"""The notebook's end of each Dask worker and of its children. It runs in the driver's thread."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpnb._child.batch import Order
from mpnb._child.profile import Profile
from mpnb._cluster.agent import RECORD_FIELDS
from mpnb._cluster.cargo import Cargo
from mpnb._cluster.files import Excerpt, Mirror, Name, Stock, Whereabouts
from mpnb._cluster.line import Line
from mpnb._os import record
from mpnb._os.channel import Message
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
        self, place: Place, line: Line, neighbours: list[Stock], give_up: Callable[[str], None]
    ) -> None:
        self.place = place
        self.line = line
        self.stock = Stock(line, neighbours)
        self.links: dict[int, RemoteLink] = {}
        self.is_silent = False  # It has not confirmed a kill, so it is the last choice for a child.
        self._give_up = give_up
        self._failed = False
        self._files: dict[int, Mirror] = {}  # They belong to the next message.

    def lose(self, why: str) -> None:
        self.stock.close()
        self._files.clear()
        while self.links:
            self.links.popitem()[1].lose(why)

    def crashed(self, error: BaseException) -> None:
        for link in list(self.links.values()):
            link.crashed(error)

    # The agent's events.

    def on_started(self, number: int, pid: int) -> None:
        if link := self.links.get(number):
            link.started(pid)

    def on_record(self, number: int, numbers: tuple[int, ...]) -> None:
        if link := self.links.get(number):
            link.record = dict(zip(RECORD_FIELDS, numbers, strict=True))

    def on_piece(self, key: int, size: int, offset: int, data: memoryview) -> None:
        try:
            self._files.setdefault(key, Mirror(key, size)).write(offset, data)
        except (MemoryError, OSError) as error:
            self.on_failed(f"there is no room here for its results: {error}")

    def on_message(self, number: int, message: Message) -> None:
        files, self._files = self._files, {}
        if (link := self.links.get(number)) and link.listener and not self._failed:
            handles = [mirror.file.renamed(key) for key, mirror in files.items()]
            link.listener.on_message(message, handles)

    def on_exit(self, number: int, exitcode: int | None, trouble: str) -> None:
        self.is_silent = False
        if link := self.links.pop(number, None):
            link.end(exitcode, trouble)

    def on_stored(self, name: Name, whereabouts: Whereabouts) -> None:
        self.stock.confirm(name, whereabouts)

    def on_missing(self, name: Name) -> None:
        self.stock.transmit(name)

    def on_failed(self, problem: str) -> None:
        self._failed = True
        self._give_up(problem)


class RemoteLink:
    """A child of a Dask worker. `choose` says which, and is asked again if that one is lost."""

    def __init__(
        self,
        listener: Listener,
        entry: str,
        profile: Profile,
        in_kernel: bool,
        choose: Callable[[Profile], Peer],
        cargo: Cargo,
    ) -> None:
        self.pid: int | None = None
        self.host: str | None = None
        self.trouble = ""
        self.listener: Listener | None = listener
        self.profile = profile
        self.record: dict[int, int] = {}
        self._number = next(_numbers)
        self._start = entry, tuple(profile), in_kernel
        self._choose = choose
        self._cargo = cargo
        self._killed = False
        self._before_start: list[tuple[Message, Sequence[Handle]]] = []
        self._whole_batch: dict[int, int] = {}
        self._place()

    def send(self, message: Message, handles: Sequence[Handle] = ()) -> None:
        if self.listener is None:
            return
        if self.pid is None:
            self._before_start.append((message, handles))
        if message[0] == "batch" and not self._peer.line.closed:
            order = Order(*message[1:])
            last = order.first + len(order.items) - 1
            self._whole_batch = {record.BATCH: order.id, record.POSITION: last}
        message, spilled = self._cargo.prepare(message)
        stock = self._peer.stock
        stock.provide(map(Excerpt, spilled.values()))
        names = {at: block.name for at, block in spilled.items()}
        self._peer.line.send("send", self._number, message, stock.provide(handles), names)

    def send_control(self, message: Message) -> None:
        self._peer.line.send("control", self._number, message)

    def signal(self, number: int) -> None:
        self._peer.line.send("signal", self._number, int(number))

    def kill(self) -> None:
        if self.listener and not self._killed:
            self._killed = True
            self._peer.line.send("kill", self._number)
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
        self._peer.line.send("start", self._number, *self._start)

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
