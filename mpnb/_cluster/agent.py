"""The part that runs inside a Dask worker: it starts children for one notebook's pool or launch."""

import os
import signal
import socket
import stat
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import psutil
from distributed.comm.core import Comm

from mpnb import _protocol as protocol
from mpnb._cluster import events
from mpnb._cluster.events import Name
from mpnb._cluster.files import Mirror
from mpnb._cluster.line import Line, pieces
from mpnb._os import record
from mpnb._os.handles import Block, Handle
from mpnb._pickling import diagnose
from mpnb._runtime import driver, outbox
from mpnb._runtime.link import LocalLink

OPERATION = "mpnb-agent"
GREETINGS = 3  # The quickest of them gives the round trip.
# BATCH comes first, since a child writes it last.
_RECORD_FIELDS = record.BATCH, record.POSITION, record.EXIT, record.GPU_BYTES

_REPORT_SECONDS = 0.05


def install(dask_worker: Any) -> tuple[str, str | None]:
    """Answer lines on the worker's own port. Returns its id and its network interface."""

    async def serve(comm: Comm) -> None:
        for _ in range(GREETINGS):
            await comm.read()
            await comm.write(dask_worker.id)
        line: Line[events.FromAgent] = Line(comm)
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

    def __init__(self, line: Line[events.FromAgent]) -> None:
        self.line = line
        self.children: dict[int, _Relay] = {}
        self._mirrors: dict[int, Mirror] = {}
        self._reporting = False

    def on_event(self, event: events.ToAgent, data: memoryview) -> None:
        match event:
            case events.StartChild(number, start):
                self._start(number, start)
            case events.Expect(key, size, extents):
                self._mirrors.setdefault(key, Mirror(key, size)).missing |= extents
            case events.BlockPiece(name, offset):
                self._mirrors[name[0]].write(offset, data)
                if offset + len(data) == name[1] + name[2]:
                    self._arrived(name)
            case events.Borrow(name, whereabouts):
                if self._mirrors[name[0]].borrow(whereabouts, *name[1:]):
                    self._arrived(name)
                else:
                    self.line.send(events.CannotBorrow(name))
            case events.Free(key):
                del self._mirrors[key]
            case _ if relay := self.children.get(event.number):
                relay.obey(event, self._mirrors)

    def _start(self, number: int, start: protocol.Start) -> None:
        try:
            self.children[number] = _Relay(self, number, start)
        except Exception as error:
            self.line.send(events.Exited(number, None, diagnose.summarize(error)))
        if not self._reporting:
            self._report()

    def close(self) -> None:
        for child in self.children.values():
            child.waiting.clear()
            child.link.kill()
        self._mirrors.clear()

    def crashed(self, error: BaseException) -> None:
        self.line.send(
            events.AgentFailed(diagnose.summarize(error))
        )  # The notebook then ends the line.

    def _arrived(self, name: Name) -> None:
        mirror = self._mirrors[name[0]]
        mirror.missing.remove(name[1:])
        self.line.send(events.Stored(name, mirror.whereabouts()))
        for child in self.children.values():
            child.deliver()

    def _report(self) -> None:
        self._reporting = bool(self.children)
        if self._reporting:
            driver.current().call_at(time.monotonic() + _REPORT_SECONDS, self._report)
        for child in self.children.values():
            child.report()
            child.pause(child.paused and self.line.is_congested())


class _Relay:
    """Stands for the notebook on one child's link."""

    def __init__(self, agent: Agent, number: int, start: protocol.Start) -> None:
        self._agent = agent
        self._line = agent.line
        self._number = number
        self._record: dict[int, int] = {}
        # Messages wait here, with their files by key, until the blocks that they name have arrived.
        self.waiting: deque[tuple[events.Forward, dict[int, Mirror]]] = deque()
        self.paused = False
        self.link = LocalLink(self, start._replace(is_remote=True))

    def obey(self, event: events.AboutChild, mirrors: dict[int, Mirror]) -> None:
        match event:
            case events.Forward(keys=keys, payload=payload):
                needed = [*keys, payload[0]] if payload else keys
                self.waiting.append((event, {key: mirrors[key] for key in needed}))
                self.deliver()
            case events.ForwardControl(message=message):
                self.link.send_control(message)
            case events.Signal(signal=number):
                self.link.signal(number)
            case events.Kill():
                self.link.kill()

    def deliver(self) -> None:
        while self.waiting and not any(each.missing for each in self.waiting[0][1].values()):
            event, mirrors = self.waiting.popleft()
            message: Any = event.message
            if event.payload:
                key, offset, nbytes = event.payload
                block = Block(mirrors[key].file, offset, nbytes)
                message = message._replace(payload=bytes(block.shared_view()))
            self.link.send(message, [mirrors[key].file for key in event.keys])

    def report(self) -> None:
        numbers = {field: self.link.read_record(field) for field in _RECORD_FIELDS}
        if numbers != self._record:
            self._record = numbers
            self._line.send(events.RecordChanged(self._number, numbers))

    def pause(self, paused: bool) -> None:
        """A child that prints faster than the network carries must wait, as on a full pipe."""
        if paused != self.paused:
            self.paused = paused
            self.link.signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def on_started(self) -> None:
        assert self.link.pid
        self._line.send(events.Started(self._number, self.link.pid))

    def on_message(self, message: protocol.FromChild, handles: Sequence[Handle]) -> None:
        if isinstance(message, protocol.QueueBacklog):  # Its readers are on this host.
            outbox.adopt(message, handles)
            return
        if self._line.is_congested():
            self.pause(True)
        self.report()
        for handle in handles:
            file = os.fstat(handle.fd)
            if stat.S_ISREG(file.st_mode):
                for offset, data in pieces(Block(handle, 0, file.st_size)):
                    self._line.send(events.FilePiece(handle.key, file.st_size, offset), data=data)
        self._line.send(events.Relayed(self._number, message))

    def on_exit(self, exitcode: int | None) -> None:
        self.report()
        del self._agent.children[self._number]
        self.waiting.clear()
        self._line.send(events.Exited(self._number, exitcode, self.link.trouble))

    def crashed(self, error: BaseException) -> None:
        self._agent.crashed(error)
