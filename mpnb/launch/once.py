"""`spawn`: ranks that take one call and exit, behind torch's `ProcessContext`."""

import signal
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessContext as TorchContext

from mpnb import widgets
from mpnb._child.rank import RankCall
from mpnb._compat import multiprocessing_internals
from mpnb._notebook.code import name_of
from mpnb._notebook.state import capture
from mpnb._runtime import driver
from mpnb._runtime.child import GRACE_SECONDS
from mpnb._runtime.ledger import JobRecord
from mpnb._runtime.route import Route
from mpnb._tracebacks import without_own_frames
from mpnb.launch.group import RankGroup
from mpnb.launch.rank import Rank, first_to_fail
from mpnb.processes import process
from mpnb.processes.popen import Popen, stopping_on_interrupt

_SETTLE_SECONDS = 0.5


class _RankProcess(multiprocessing_internals.StartedBy):
    """A rank as an entry of `ProcessContext.processes` and of `active_children()`."""

    def __init__(self, rank: Rank, daemon: bool) -> None:
        super().__init__(name=rank.child.profile.name, daemon=daemon)
        self._rank = rank
        self.start()

    def _launch(self) -> Popen:
        return self._rank


class ProcessContext(TorchContext):
    """Running ranks, from `spawn(..., join=False)`."""

    def __init__(self, group: RankGroup, job: JobRecord, daemon: bool, named: object) -> None:
        super().__init__([_RankProcess(rank, daemon) for rank in group.ranks], [])
        self._group, self._job = group, job
        self._named = named  # The notebook's classes, of which the results may be instances.
        self._results: list[Any] | None = None
        self._culprit: Rank | None = None
        self.status = group.supervisor.status
        self.stacks = group.supervisor.stacks
        self.cancel = group.supervisor.cancel

    @property
    def results(self) -> list[Any]:
        """What each rank returned, once `join` has returned True."""
        if any(rank.exitcode != 0 for rank in self._group.ranks):
            raise ValueError("there are results only once every rank has finished without an error")
        if self._results is None:
            self._results = [rank.result() for rank in self._group.ranks]
        return self._results

    @without_own_frames
    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until a rank ends, and return whether all have. An interrupt stops them.

        If one has failed, this stops the others and raises its error. They get `grace_period`
        seconds to end by themselves, and as long again between SIGTERM and SIGKILL.
        """
        group, self._job.background = self._group, False
        try:
            with stopping_on_interrupt(group.supervisor):
                group.wait_for(
                    lambda: not self.sentinels or self._ended() or self._failed(), timeout
                )
                ended = self._ended()  # First, so that none of them fails unseen.
                if self._failed():
                    self._culprit = self._culprit or self._stop_after_failure(grace_period)
                    ended = self._ended()
                for sentinel in ended:
                    self.processes[self.sentinels.pop(sentinel)].join()
        finally:
            self._job.background = True
        if self._culprit:
            raise self._culprit.exception()
        return not self.sentinels

    def _ended(self) -> list[int]:
        return [
            each for each, index in self.sentinels.items() if not self._group.ranks[index].is_busy
        ]

    def _failed(self) -> list[Rank]:
        return [rank for rank in self._group.ranks if rank.has_failed]

    def _stop_after_failure(self, grace: float | None) -> Rank:
        group = self._group
        group.wait_for(lambda: not all(rank.is_echo for rank in self._failed()), _SETTLE_SECONDS)
        group.wait_for(lambda: not group.busy(), grace or 0)
        culprit = first_to_fail(group.ranks)
        group.wait_for(lambda: not culprit.is_busy, _SETTLE_SECONDS)  # It is on its way out.
        for rank in group.busy():
            if not rank.child.is_stopping:
                seconds = GRACE_SECONDS if grace is None else grace
                driver.current().call(rank.child.stop, signal.SIGTERM, seconds)
        group.wait_for(lambda: not group.busy(), _SETTLE_SECONDS)  # The rest end in the background.
        return culprit


@without_own_frames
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
    seed: int | None = None,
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
        seed: Seed `random`, NumPy and torch, differently in each rank. The default is drawn from
            torch's generator.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")
    if start_method is not None:
        process.check_method(start_method)
    if isinstance(args, torch.Tensor | str):
        raise TypeError(f"args must be a tuple, as in args=(x,), not a {type(args).__name__}")
    name, route = name_of(fn), Route()
    group = RankGroup(f"spawn({name})", ("nprocs", nprocs), backend, cluster, seed)
    with group.closing_on_error():
        subject = f"`{name}` is spawned with a call"
        work = capture.capture(RankCall(fn, tuple(args)), subject, own_cuda=True)
        group.transport.vet(work)
        group.start(route, start_method, daemon)
        job = group.call(group.ranks, work, route, name)
        job.background, named = not join, work.definitions
        del work
        widgets.watch(group.supervisor, show)
        process.end_with_the_notebook()
        for rank in group.ranks:
            rank.wait_until_started()
        context = ProcessContext(group, job, daemon, named)
    if not join:
        return context
    while not context.join():
        pass
    return context.results


start_processes = spawn
