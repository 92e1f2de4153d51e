"""The part that runs inside a Dask worker: it starts children for one notebook's pool or launch."""

import os
import signal
import socket
import stat
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
from distributed.comm.core import Comm

from mpnb._child.profile import Profile
from mpnb._cluster.files import Mirror, Name, Whereabouts
from mpnb._cluster.line import Line, pieces
from mpnb._os import record
from mpnb._os.channel import Message
from mpnb._os.handles import Block, Handle
from mpnb._pickling import diagnose
from mpnb._runtime import driver, outbox
from mpnb._runtime.link import LocalLink

OPERATION = "mpnb-agent"
GREETINGS = 3  # The quickest of them gives the round trip.
# BATCH comes first, since a child writes it last.
RECORD_FIELDS = record.BATCH, record.POSITION, record.EXIT, record.GPU_BYTES

_REPORT_SECONDS = 0.05


def install(dask_worker: Any) -> tuple[str, str | None]:
    """Answer lines on the worker's own port. Returns its id and its network interface."""

    async def serve(comm: Comm) -> None:
        for _ in range(GREETINGS):
            await comm.read()
            await comm.write(dask_worker.id)
        line = Line(comm)
        agent = Agent(line)
        try:
            await line.run(agent)
        finally:
            driver.current().call(agent.close)

    dask_worker.handlers[OPERATION] = serve
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_of(dask_worker.ip)
    return dask_worker.id, interface


def _interface_of(host: str) -> str | None:
    own = {info[4][0] for info in socket.getaddrinfo(host, None)}
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address in own for each in addresses):
            return name
    return None


def free_port(host: str) -> int:
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as probe:
        probe.bind(address)
        return int(probe.getsockname()[1])


class Agent:
    """Serves one line, in the driver's thread. When the line ends, its children are killed."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.children: dict[int, _Child] = {}
        self._mirrors: dict[int, Mirror] = {}
        self._reporting = False

    def on_start(self, number: int, entry: str, profile: Any, in_kernel: bool) -> None:
        try:
            self.children[number] = _Child(self, number, entry, Profile(*profile), in_kernel)
        except Exception as error:
            self.line.send("exit", number, None, diagnose.summarize(error))
        if not self._reporting:
            self._report()

    def on_send(
        self, number: int, message: Message, keys: list[int], spilled: dict[int, Name]
    ) -> None:
        if child := self.children.get(number):
            mirrors = [self._mirrors[key] for key in keys]
            fields = {at: (self._mirrors[name[0]], *name[1:]) for at, name in spilled.items()}
            child.waiting.append(_Letter(message, mirrors, fields))
            child.deliver()

    def on_control(self, number: int, message: Message) -> None:
        if child := self.children.get(number):
            child.link.send_control(message)

    def on_signal(self, number: int, signal_number: int) -> None:
        if child := self.children.get(number):
            child.link.signal(signal_number)

    def on_kill(self, number: int) -> None:
        if child := self.children.get(number):
            child.link.kill()

    def on_expect(self, key: int, size: int, extents: set[tuple[int, int]]) -> None:
        self._mirrors.setdefault(key, Mirror(key, size)).missing |= extents

    def on_piece(self, name: Name, offset: int, data: memoryview) -> None:
        self._mirrors[name[0]].write(offset, data)
        if offset + len(data) == name[1] + name[2]:
            self._arrived(name)

    def on_borrow(self, name: Name, whereabouts: Whereabouts) -> None:
        if self._mirrors[name[0]].borrow(whereabouts, *name[1:]):
            self._arrived(name)
        else:
            self.line.send("missing", name)

    def on_free(self, key: int) -> None:
        del self._mirrors[key]

    def close(self) -> None:
        for child in self.children.values():
            child.waiting.clear()
            child.link.kill()
        self._mirrors.clear()

    def crashed(self, error: BaseException) -> None:
        self.line.send("failed", diagnose.summarize(error))  # The notebook then ends the line.

    def _arrived(self, name: Name) -> None:
        mirror = self._mirrors[name[0]]
        mirror.missing.remove(name[1:])
        self.line.send("stored", name, mirror.whereabouts())
        for child in self.children.values():
            child.deliver()

    def _report(self) -> None:
        self._reporting = bool(self.children)
        if self._reporting:
            driver.current().call_at(time.monotonic() + _REPORT_SECONDS, self._report)
        for child in self.children.values():
            child.report()
            child.pause(child.paused and self.line.is_congested())


class _Letter(NamedTuple):
    """A message for a child, which waits until the blocks that it may name have arrived."""

    message: Message
    mirrors: list[Mirror]
    spilled: dict[int, tuple[Mirror, int, int]]  # Fields of the message that came as blocks.

    def is_ready(self) -> bool:
        needed = [*self.mirrors, *(mirror for mirror, _, _ in self.spilled.values())]
        return not any(mirror.missing for mirror in needed)

    def whole_message(self) -> Message:
        fields = list(self.message)
        for at, (mirror, offset, nbytes) in self.spilled.items():
            fields[at] = bytes(Block(mirror.file, offset, nbytes).shared_view())
        return tuple(fields)


class _Child:
    def __init__(
        self, agent: Agent, number: int, entry: str, profile: Profile, in_kernel: bool
    ) -> None:
        self._agent = agent
        self._line = agent.line
        self._number = number
        self._record: tuple[int, ...] = ()
        self.waiting: deque[_Letter] = deque()
        self.paused = False
        self.link = LocalLink(self, "mpnb._child.remote:serve", profile, in_kernel)
        self.link.send(("entry", entry))

    def deliver(self) -> None:
        while self.waiting and self.waiting[0].is_ready():
            letter = self.waiting.popleft()
            self.link.send(letter.whole_message(), [mirror.file for mirror in letter.mirrors])

    def report(self) -> None:
        numbers = tuple(map(self.link.read_record, RECORD_FIELDS))
        if numbers != self._record:
            self._record = numbers
            self._line.send("record", self._number, numbers)

    def pause(self, paused: bool) -> None:
        """A child that prints faster than the network carries must wait, as on a full pipe."""
        if paused != self.paused:
            self.paused = paused
            self.link.signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def on_started(self) -> None:
        self._line.send("started", self._number, self.link.pid)

    def on_message(self, message: Message, handles: Sequence[Handle]) -> None:
        if message[0] == "letters":  # A queue's backlog, whose readers are on this host.
            outbox.adopt(message[1], handles)
            return
        if self._line.is_congested():
            self.pause(True)
        self.report()
        for handle in handles:
            file = os.fstat(handle.fd)
            if stat.S_ISREG(file.st_mode):
                for offset, data in pieces(Block(handle, 0, file.st_size)):
                    self._line.send("piece", handle.key, file.st_size, offset, data=data)
        self._line.send("message", self._number, message)

    def on_exit(self, exitcode: int | None) -> None:
        self.report()
        del self._agent.children[self._number]
        self.waiting.clear()
        self._line.send("exit", self._number, exitcode, self.link.trouble)

    def crashed(self, error: BaseException) -> None:
        self._agent.crashed(error)
