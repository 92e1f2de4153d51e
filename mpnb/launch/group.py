"""The ranks of one launch: where they run and meet, and the calls that they are given."""

import contextlib
import os
import signal
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mpnb import _checks
from mpnb import _protocol as protocol
from mpnb._child import rank as rank_loop
from mpnb._child.groups import LOOPBACK
from mpnb._cluster import transport_for
from mpnb._compat import multiprocessing_internals
from mpnb._notebook.code import Code
from mpnb._notebook.state import capture
from mpnb._notebook.surroundings import environment
from mpnb._os import system
from mpnb._os.handles import Handle
from mpnb._runtime import driver
from mpnb._runtime.arguments import Parameters
from mpnb._runtime.child import GRACE_SECONDS, Child
from mpnb._runtime.ledger import JobRecord
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor, draw_seed
from mpnb._runtime.waiting import Waiters
from mpnb.launch.rank import Rank, dismiss
from mpnb.processes import process

_groups: "weakref.WeakSet[RankGroup]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_groups.clear)


class RankGroup:
    """Made in the caller's thread. It checks the options, and starts nothing until `start`."""

    def __init__(
        self, title: str, size: tuple[str, int], backend: str | None, cluster: Any, seed: int | None
    ) -> None:
        """`size` is the number of ranks, after the name of the user's argument."""
        self.ranks: list[Rank] = []
        self.supervisor = Supervisor(title)
        self.changed = Waiters()
        self.calls = 0
        self._driver = driver.current()
        self._backend, self._is_local = backend, cluster is None
        self._seed = _checks.optional_whole_number("seed", seed, 0)
        self._is_starting = True
        self.transport: Any = transport_for(cluster)
        with self.closing_on_error():
            self.size: int = self.transport.check_size(*size)
            _check_backend(backend, self.size, self._is_local)

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for rank in self.ranks:
                rank.kill()
            self._driver.call(self._starting_is_over)
            raise

    def start(self, route: Route, method: str | None = None, daemon: bool = False) -> None:
        _wait_for_earlier_ranks()
        _groups.add(self)
        listeners: list[Handle] = []
        if self._is_local:
            meeting = {"LOCAL_WORLD_SIZE": str(self.size), **_meeting_place(listeners)}
            places = [{"LOCAL_RANK": str(index), **meeting} for index in range(self.size)]
            starter = process.local_starter(method)
        else:
            places, starter = self.transport.place_ranks(self.size), self.transport.start
        seed = draw_seed() if self._seed is None else self._seed
        for index, place in enumerate(places):
            profile = self._profile(index, place, seed)
            runner = multiprocessing_internals.StartedBy(
                target=rank_loop.serve, name=profile.name, daemon=daemon
            )
            self.ranks.append(rank := Rank(self.supervisor, index, self._review))
            rank.start(profile, route, starter, capture.capture(runner, profile.name))
            join = protocol.JoinGroup(self._backend, self._is_local)
            self._driver.call(rank.child.send, join, listeners if index == 0 else ())
        self._driver.call(self._starting_is_over)

    def _profile(self, index: int, place: dict[str, str], seed: int) -> protocol.Profile:
        variables = {"RANK": str(index), "WORLD_SIZE": str(self.size), **place}
        return protocol.Profile(
            name=f"Rank {index}",
            index=index,
            count=self.size,
            threads=self.transport.threads_each(self.size),
            seed=(seed, index),
            device=f"cuda:{place['LOCAL_RANK']}" if self._backend == "nccl" else "cpu",
            variables=tuple(variables.items()),
        )

    def call(
        self, ranks: Sequence[Rank], work: capture.Capture | Code, route: Route, name: str | None
    ) -> JobRecord:
        """Give these ranks a call. Code lasts in them; a bare capture is their last.

        One without a name is mpnb's own, and is not shown.
        """
        is_last = not isinstance(work, Code)
        surroundings = work.environment if isinstance(work, Code) else environment.current()
        kind = "spawn" if is_last else "ranks"
        job = JobRecord(name or "", kind, False, route.cell, Parameters(("rank",)))
        if len(ranks) < self.size:
            job.add_arguments(0, [rank.index for rank in ranks])

        def send() -> None:
            self.calls += 1
            for rank in ranks:
                if rank.exitcode is None:
                    rank.child.send_environment(surroundings)
                    rank.call(protocol.RunRank(self.calls, work.payload, is_last), work, route)
                    if name:
                        rank.begin_item(job)

        self._driver.run(send)
        return job

    def mark_stopped(self) -> None:
        """In the driver's thread, which may have yet to send a call that was interrupted."""

        def mark() -> None:
            for rank in self.busy():
                rank.is_stopped = True

        self._driver.run(mark)

    def control(self, rank: Rank, message: protocol.Control) -> None:
        self._driver.call(rank.send_control, message)

    def close(self) -> None:
        """Idle ranks exit, and the others are stopped. Safe in a finalizer."""
        self._driver.call(self._close)

    def _close(self) -> None:
        for rank in self._living():
            if rank.is_busy and not rank.is_ending:
                rank.child.stop(signal.SIGTERM)
            dismiss(rank.child)
            rank.child.call_at(time.monotonic() + GRACE_SECONDS, Child.kill)

    def _living(self) -> list[Rank]:
        return [rank for rank in self.ranks if hasattr(rank, "child") and rank.exitcode is None]

    def busy(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.is_busy]

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        self._driver.check_usable()
        return self.changed.wait_until(condition, timeout)

    def _starting_is_over(self) -> None:
        self._is_starting = False
        self._review()

    def _review(self) -> None:
        """In the driver's thread: release the ranks once all are done, and then the transport."""
        left = self._living()
        if not self._is_starting and all(rank.lingers for rank in left):
            for rank in left:
                dismiss(rank.child)
            if self.transport and not left:
                self.transport.close()
                self.transport = None
        self.changed.wake()


def _wait_for_earlier_ranks() -> None:
    """Those that were stopped may still be writing a checkpoint, and hold ports and GPUs."""
    ending = [(group, rank) for group in list(_groups) for rank in group.busy() if rank.is_ending]
    try:
        for group, rank in ending:
            group.wait_for(lambda: not rank.is_busy)  # noqa: B023
    except KeyboardInterrupt:
        for _, rank in ending:
            rank.kill()
        raise


def _check_backend(backend: str | None, size: int, is_local: bool) -> None:
    if backend not in (None, "gloo", "nccl"):
        raise ValueError(f"backend must be 'gloo', 'nccl' or None, not {backend!r}")
    if backend == "nccl" and is_local and size > (gpus := torch.cuda.device_count()):
        raise ValueError(
            f"backend='nccl' needs a GPU for each of the {size} ranks, but there are "
            f"{gpus} GPUs; backend='gloo' needs none"
        )


def _meeting_place(listeners: list[Handle]) -> dict[str, str]:
    """The port stays open from here to rank 0, so nothing else can take it meanwhile."""
    inherited = "RANK" in os.environ  # Then the variables are those of an outer launch.
    users = {} if inherited else os.environ
    place = {"MASTER_ADDR": users.get("MASTER_ADDR") or LOOPBACK}
    if port := users.get("MASTER_PORT"):
        return place | {"MASTER_PORT": port}
    with system.naming_the_descriptor_limit():
        listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    with contextlib.closing(listener):
        place["MASTER_PORT"] = str(listener.getsockname()[1])
        if place["MASTER_ADDR"] in (LOOPBACK, "localhost"):
            listeners.append(Handle(listener.detach()))
    return place
