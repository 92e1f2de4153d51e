"""Keeps a line open to each worker of a cluster, as workers come and go.

It has an event loop of its own, since the client's stops when the user closes the client.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import pkgutil
import platform
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client
from distributed.comm.addressing import get_address_host
from distributed.comm.core import Comm, connect

from mpnb._cluster import agent, relay
from mpnb._cluster.files import HostFiles
from mpnb._cluster.line import Line
from mpnb._cluster.link import Peer, Place
from mpnb._pickling import diagnose
from mpnb._runtime import driver

_VERSION = "mpnb:__version__"
_ROLL_CALL_SECONDS = 0.5
_DIRECT_SECONDS = 2.0
_INQUEST_SECONDS = 1.0
_TICK_SECONDS = 0.1


class UnsuitableWorker(RuntimeError):
    """A Dask worker that can be reached, but can't run this notebook's code."""


class Session:
    """`peers` is replaced and never changed, so any thread may read it."""

    def __init__(self, client: Client) -> None:
        self.peers: dict[str, Peer] = {}
        self._client = client
        self._scheduler = client.scheduler.address if client.scheduler else None
        self._patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        self._driver = driver.current()
        self._attendants: dict[str, asyncio.Task[None]] = {}
        self._stocks: dict[str, list[HostFiles]] = collections.defaultdict(list)
        self._scheduler_trouble = self._latest_trouble = ""
        self._opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        threading.Thread(target=self._run, name="mpnb-cluster", daemon=True).start()

    # For other threads.

    def wait_until_open(self) -> None:
        self._opened.result()

    def living_peers(self) -> list[Peer]:
        """The workers in reach, with those of one host together. An error if there is none."""
        if peers := self.peers:
            return [peers[address] for address in sorted(peers)]
        raise ConnectionError(
            self._scheduler_trouble
            or (self._latest_trouble and f"no Dask worker is left: {self._latest_trouble}")
            or "the Dask cluster has no workers; wait for some with `client.wait_for_workers(n)`"
        )

    def run_on(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        request = self._run_on(address, function, *args)
        return asyncio.run_coroutine_threadsafe(request, self._loop).result()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has closed already.
            self._loop.call_soon_threadsafe(self._closing.set)

    # Membership.

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._following = runner.get_loop().create_task(self._follow_the_cluster())
            runner.run(self._closing.wait())  # Leaving the runner cancels every other task.

    async def _follow_the_cluster(self) -> None:
        greeted = asyncio.gather(*await self._roll_call())
        greeted.add_done_callback(self._declare_open)
        while True:  # Meanwhile too, so that a worker that has just died is not waited for.
            await asyncio.sleep(_ROLL_CALL_SECONDS)
            for arrival in await self._roll_call():
                arrival.cancel()  # A latecomer that is unsuitable is only left out.

    def _declare_open(self, greeted: asyncio.Future[Any]) -> None:
        if error := greeted.exception():
            self._opened.set_exception(error)
        else:
            self._opened.set_result(None)

    async def _roll_call(self) -> list[asyncio.Future[None]]:
        """Drop the workers that have left, and greet new ones. Returns those greetings."""
        members = await self._members()
        for address in self._attendants.keys() - members.keys():
            left = f"the Dask worker at {address} has left the cluster"
            self._dismiss(address, self._scheduler_trouble or left)
        arrivals = []
        for address in members.keys() - self._attendants.keys():
            arrivals.append(self._loop.create_future())
            attendant = self._attend(address, members[address], arrivals[-1])
            self._attendants[address] = asyncio.create_task(attendant)
        return arrivals

    async def _members(self) -> dict[str, int]:
        try:
            members: dict[str, int] = await self._ask(self._client.nthreads)
        except Exception as error:
            self._scheduler_trouble = f"the Dask scheduler at {self._scheduler} was lost: {error}"
            return {}
        self._scheduler_trouble = ""
        return members

    def _dismiss(self, address: str, why: str) -> None:
        if attendant := self._attendants.get(address):
            attendant.cancel(why)

    async def _attend(self, address: str, slots: int, arrival: asyncio.Future[None]) -> None:
        """Serve one worker for as long as it lasts. The next roll call may greet it again."""
        peer, why = None, f"the connection to the Dask worker at {address} was lost"
        try:
            try:
                peer = await self._greet(address, slots)
            except UnsuitableWorker as error:
                self._latest_trouble = str(error)
                if not arrival.done():
                    arrival.set_exception(error)
                await self._closing.wait()
                return
            self.peers = self.peers | {address: peer}
            _settle(arrival)
            await peer.line.run(peer)
            self._withdraw(address)
            # Workers close when their scheduler does, and then that is the cause to name.
            await asyncio.wait([asyncio.create_task(self._members())], timeout=_INQUEST_SECONDS)
            why = self._scheduler_trouble or why
        except asyncio.CancelledError as verdict:
            why = str(verdict) or why
        except Exception as error:
            why = f"the Dask worker at {address} can't be reached: {diagnose.summarize(error)}"
        finally:
            self._latest_trouble = why
            self._withdraw(address)
            del self._attendants[address]
            _settle(arrival)
            if peer:
                self._driver.call(peer.lose, why)

    def _withdraw(self, address: str) -> None:
        self.peers = {each: peer for each, peer in self.peers.items() if each != address}

    # Connecting.

    async def _greet(self, address: str, slots: int) -> Peer:
        # Functions of the standard library, since our own may not load there.
        python = await self._run_on(address, platform.python_version)
        if python.split(".")[:2] != platform.python_version().split(".")[:2]:
            raise _mismatch(address, "Python", python, platform.python_version())
        try:
            version = await self._run_on(address, pkgutil.resolve_name, _VERSION)
        except ImportError as error:
            raise UnsuitableWorker(
                f"the Dask worker at {address} needs `mpnb[cluster]` installed: {error}"
            ) from None
        if version != (ours := pkgutil.resolve_name(_VERSION)):
            raise _mismatch(address, "mpnb", version, ours)
        identity, interface = await self._run_on(address, agent.install)
        comm, round_trip = await self._connect(address, identity)
        host = get_address_host(address)

        def give_up(problem: str) -> None:
            why = f"the Dask worker at {address} failed: {problem}"
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._dismiss, address, why)

        place = Place(address, host, slots, interface, round_trip)
        return Peer(place, Line(comm), self._stocks[host], give_up)

    async def _connect(self, address: str, identity: str) -> tuple[Comm, float]:
        """A comm to the worker's agent, through the scheduler if need be, and its round trip."""
        if self._client.direct_to_workers is not False:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_DIRECT_SECONDS):
                    return await self._open(address, identity)
        await self._ask(lambda: self._client.run_on_scheduler(relay.install))
        async with asyncio.timeout(self._patience):
            detour = {"op": relay.OPERATION, "worker": address, "reply": False}
            return await self._open(self._scheduler, identity, detour)

    async def _open(self, address: Any, identity: str, *detour: Any) -> tuple[Comm, float]:
        comm = await connect(address, **self._client.connection_args)
        try:
            for request in (*detour, {"op": agent.OPERATION, "reply": False}):
                await comm.write(request)
            return comm, min([await _ping(comm, identity) for _ in range(agent.GREETINGS)])
        except BaseException:
            comm.abort()
            raise

    # Requests through the client.

    async def _run_on(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        results = await self._ask(lambda: self._client.run(function, *args, workers=[address]))
        return results[address]

    async def _ask(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """Make a call in the client's loop, and wait only while there is hope of an answer."""

        async def ask() -> Any:
            return await request()

        self._check_client()
        loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
        answer = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(), loop))
        try:
            # Ticks and not a deadline, so that a stall of this process is not blamed on Dask.
            for _ in range(round(self._patience / _TICK_SECONDS)):
                await asyncio.wait([answer], timeout=_TICK_SECONDS)
                if answer.done() and not answer.cancelled():
                    return answer.result()
                self._check_client()
            raise TimeoutError(f"no answer came for {self._patience:g} s")
        finally:
            answer.cancel()

    def _check_client(self) -> None:
        status = self._client.status
        if status != "running":
            raise ConnectionError(
                "its connection has ended" if status == "connecting" else "the client is closed"
            )


async def _ping(comm: Comm, identity: str) -> float:
    began = time.monotonic()
    await comm.write({"op": "ping"})
    # A private address may mean another machine here than it does in the cluster.
    if await comm.read() != identity:
        raise ConnectionError(f"another worker answers at {comm.peer_address}")
    return time.monotonic() - began


def _settle(arrival: asyncio.Future[None]) -> None:
    if not arrival.done():
        arrival.set_result(None)


def _mismatch(address: str, what: str, theirs: str, ours: str) -> UnsuitableWorker:
    return UnsuitableWorker(
        f"the Dask worker at {address} has {what} {theirs}, but this process has {ours}; "
        "start the cluster from a matching environment"
    )
