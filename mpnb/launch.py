"""`spawn`: one function on several ranks, ready for torch.distributed."""

import contextlib
import multiprocessing.connection
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessContext as TorchContext
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from mpnb import _protocol as protocol
from mpnb import widgets
from mpnb._child.groups import LOOPBACK
from mpnb._cluster import transport_for
from mpnb._compat import multiprocessing_internals
from mpnb._notebook import capture
from mpnb._notebook.code import name_of
from mpnb._os import system
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose
from mpnb._runtime import driver, outcomes
from mpnb._runtime.arguments import Parameters
from mpnb._runtime.child import GRACE_SECONDS, Child
from mpnb._runtime.ledger import JobRecord
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor, draw_seed
from mpnb._runtime.transport import Transport
from mpnb.errors import describe_exit
from mpnb.processes import process
from mpnb.processes.popen import Popen

# A rank that is done stays so long for the others, which may still be reading from it. Then it
# leaves, so that one that waits for it in a collective gets an error.
_LINGER = 1.0
_ECHO_SECONDS = 0.5
# What a rank raises because another has failed.
_ECHO = re.compile(r"by (remote )?peer|Broken pipe|DistNetworkError|Connection was likely closed")


class _Rank(Popen):
    def __init__(self, launch: "_Launch") -> None:
        super().__init__(launch.supervisor, launch.job)
        self.launch: _Launch | None = launch
        self.result: Any = None
        self.raised: BaseException | None = None
        self.failed_at = 0.0
        self.lingers = False

    def on_message(
        self, child: Child, message: protocol.FromChild, handles: Sequence[Handle]
    ) -> None:
        assert self.launch
        match message:
            case protocol.Lingering():
                self.lingers = True
                child.call_at(time.monotonic() + _LINGER, _release)
                self.launch.review()
            case protocol.Returned():
                try:
                    self.result = outcomes.value_of(message, "its result")
                except Exception as error:
                    self._fail(error, time.time())
            case protocol.Raised():
                raised = outcomes.error_of(message)
                if not (child.is_leaving and isinstance(raised, KeyboardInterrupt)):
                    self._fail(raised, message.time)
            case _:
                super().on_message(child, message, handles)

    def _fail(self, error: BaseException, at: float) -> None:
        self.raised, self.failed_at, self.error = error, at, diagnose.summarize(error)

    def on_exit(self, child: Child) -> None:
        launch, self.launch = self.launch, None
        self.failed_at = self.failed_at or time.time()
        if self.raised:
            child.exitcode = child.exitcode or 1
        super().on_exit(child)
        assert launch
        launch.review()

    @property
    def is_echo(self) -> bool:
        return self.raised is not None and bool(_ECHO.search(self.error or ""))

    def exception(self) -> Exception:
        index, pid, code = self.child.profile.index, self.pid or 0, self.exitcode or 0
        where = self.child.where
        if self.raised:
            text = f"Process {index}{where} terminated with the following error: {self.error}"
            error = ProcessRaisedException(text, index, pid)
            error.__cause__ = self.raised
            return error
        name = next((each.name for each in signal.Signals if each == -code), None)
        how = f"signal {name or -code}" if code < 0 else f"exit code {code}"
        why = f": {self.error}" if self.error not in (None, describe_exit(code)) else ""
        text = f"process {index}{where} terminated with {how}{why}"
        return ProcessExitedException(text, index, pid, code, name)


def _release(child: Child) -> None:
    child.send(protocol.Stop())


class _Launch:
    """What the ranks of one call have in common."""

    def __init__(
        self, name: str, transport: Transport, backend: str | None, is_local: bool
    ) -> None:
        self.name = name
        self.supervisor = Supervisor(f"spawn({name})")
        self.route = Route()
        self.job = JobRecord(name, "spawn", True, self.route.cell, Parameters())
        self.transport: Transport | None = transport
        self.backend = backend
        self.is_local = is_local
        self.ranks: list[_Rank] = []
        self.all_started = False

    def review(self) -> None:
        """In the driver's thread: release the ranks once all are done, and then the transport."""
        living = [rank for rank in self.ranks if hasattr(rank, "child") and rank.exitcode is None]
        if self.all_started and all(rank.lingers for rank in living):
            for rank in living:
                _release(rank.child)
            if self.transport and not living:
                self.transport.close()
                self.transport = None

    def starting_is_over(self) -> None:
        self.all_started = True
        self.review()


class _RankProcess(multiprocessing_internals.StartedBy):
    """A rank as an entry of `ProcessContext.processes` and of `active_children()`."""

    def __init__(self, rank: _Rank, daemon: bool) -> None:
        super().__init__(name=rank.child.profile.name, daemon=daemon)
        self._rank = rank
        self.start()

    def _launch(self) -> Popen:
        return self._rank


class ProcessContext(TorchContext):
    """Running ranks, from `spawn(..., join=False)`."""

    def __init__(self, ranks: list[_Rank], launch: _Launch, daemon: bool) -> None:
        super().__init__([_RankProcess(rank, daemon) for rank in ranks], [])
        self._ranks = ranks
        self._job = launch.job
        self.status = launch.supervisor.status
        self.cancel = launch.supervisor.cancel

    @property
    def results(self) -> list[Any]:
        """What each rank returned, once `join` has returned True."""
        if any(rank.exitcode != 0 for rank in self._ranks):
            raise ValueError("there are results only once every rank has finished without an error")
        return [rank.result for rank in self._ranks]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until a rank ends, and return whether all have.

        If one has failed, this stops the others and raises its error. They get `grace_period`
        seconds to end by themselves, and as long again between SIGTERM and SIGKILL.
        """
        self._job.background = False
        try:
            if self.sentinels and not any(rank.exitcode for rank in self._ranks):
                multiprocessing.connection.wait(self.sentinels, timeout)
            for sentinel, index in list(self.sentinels.items()):
                if self._ranks[index].exitcode is not None:
                    self.processes[self.sentinels.pop(sentinel)].join()
            if any(rank.exitcode for rank in self._ranks):
                raise self._stop_after_failure(grace_period)
        finally:
            self._job.background = True
        return not self.sentinels

    def _stop_after_failure(self, grace: float | None) -> Exception:
        only_echoes = all(rank.is_echo for rank in self._ranks if rank.exitcode)
        patience = grace if grace is not None else _ECHO_SECONDS if only_echoes else 0
        deadline = time.monotonic() + patience
        for rank in self._ranks:
            rank.wait(deadline - time.monotonic())
        for rank in self._ranks:
            driver.current().call(
                rank.child.stop, signal.SIGTERM, GRACE_SECONDS if grace is None else grace
            )
        for each in self.processes:
            each.join()
        failed = [rank for rank in self._ranks if rank.exitcode]
        return min(failed, key=lambda r: (not r.error, r.is_echo, r.failed_at)).exception()


def spawn(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str | None = None,
    *,
    backend: str | None = None,
    cluster: Any = None,
    show: bool | None = None,
) -> Any:
    """Run `fn(rank, *args)` in `nprocs` processes, and return their results as a list.

    RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are set, so `init_process_group`
    needs only a backend. If a rank fails, all are stopped and its error is raised, as torch's
    `ProcessRaisedException` or `ProcessExitedException`.

    Args:
        join: With False, return a `ProcessContext` at once, and leave the ranks running.
        daemon: Whether a script that ends stops the ranks, or waits for them.
        start_method: See `set_start_method`.
        backend: "gloo" or "nccl", to set up the process group first. With "nccl" each rank gets
            a GPU of its own, `worker().device`.
        cluster: A `distributed.Client`, to run the ranks on its cluster.
        show: Whether to show the live view. The default shows it for work that takes a while.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")
    if start_method is not None:
        process.check_method(start_method)
    if isinstance(args, torch.Tensor | str):
        raise TypeError(f"args must be a tuple, as in args=(x,), not a {type(args).__name__}")
    transport = transport_for(cluster)
    launch = _Launch(name_of(fn), transport, backend, cluster is None)
    supervisor = launch.supervisor
    try:
        nprocs = transport.check_size("nprocs", nprocs)
        _check_backend(backend, nprocs, launch.is_local)
        subject = f"`{launch.name}` is spawned with (function, args)"
        work = capture.capture((fn, tuple(args)), subject, own_cuda=True)
        transport.vet(work)
        _start_ranks(launch, transport, nprocs, work, start_method)
        del work
        launch.job.background = not join
        widgets.watch(supervisor, show)
        process.end_with_the_notebook()
        for rank in launch.ranks:
            rank.wait_until_started()
        context = ProcessContext(launch.ranks, launch, daemon)
    except BaseException:
        for rank in launch.ranks:
            rank.kill()
        raise
    finally:
        driver.current().call(launch.starting_is_over)
    if not join:
        return context
    try:
        while not context.join():
            pass
    except KeyboardInterrupt:
        supervisor.interrupt()
        raise
    return context.results


start_processes = spawn


def _check_backend(backend: str | None, nprocs: int, is_local: bool) -> None:
    if backend not in (None, "gloo", "nccl"):
        raise ValueError(f"backend must be 'gloo', 'nccl' or None, not {backend!r}")
    if backend == "nccl" and is_local and nprocs > (gpus := torch.cuda.device_count()):
        raise ValueError(
            f"backend='nccl' needs a GPU for each rank, but nprocs={nprocs} and there are "
            f"{gpus} GPUs; backend='gloo' needs none"
        )


def _start_ranks(
    launch: _Launch, transport: Any, nprocs: int, work: capture.Capture, method: str | None
) -> None:
    listeners: list[Handle] = []
    if launch.is_local:
        meeting = {"LOCAL_WORLD_SIZE": str(nprocs), **_meeting_place(listeners)}
        places = [{"LOCAL_RANK": str(index), **meeting} for index in range(nprocs)]
        starter = process.local_starter(method)
    else:
        places, starter = transport.place_ranks(nprocs), transport.start
    seed = draw_seed()
    for index, place in enumerate(places):
        variables = {"RANK": str(index), "WORLD_SIZE": str(nprocs), **place}
        device = f"cuda:{place['LOCAL_RANK']}" if launch.backend == "nccl" else "cpu"
        threads = transport.threads_each(nprocs)
        name, pairs = f"Rank-{index}", (*variables.items(),)
        profile = protocol.Profile(name, index, nprocs, threads, (seed, index), device, pairs)
        launch.ranks.append(rank := _Rank(launch))
        rank.start(profile, "mpnb._child.process:run_rank", launch.route, starter, work)
        group = protocol.JoinGroup(launch.backend, launch.is_local)
        driver.current().run(rank.child.send, group, listeners[:])
        listeners.clear()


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
