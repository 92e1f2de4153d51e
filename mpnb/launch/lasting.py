"""`Ranks`: ranks that keep their variables and their process group from call to call."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from mpnb import _checks, widgets
from mpnb._child import recovery
from mpnb._child.rank import RankCall, look_up
from mpnb._notebook.code import CodeCache, name_of
from mpnb._protocol import Inquire
from mpnb._runtime.lanes import Lane
from mpnb._runtime.route import Route
from mpnb._runtime.stacks import Stacks, explain_interrupt
from mpnb._tracebacks import without_own_frames
from mpnb.launch import stopping
from mpnb.launch.group import RankGroup
from mpnb.launch.output import LabelledRoute
from mpnb.launch.rank import Rank, first_to_fail
from mpnb.status import Status

_SETTLE_SECONDS = 0.5


class Ranks:
    """`n` ranks that stay, with what they make or change, until `close()`.

    They see the notebook's variables as they are at each call. After an error or an interrupt
    they keep their own; if they had to be restarted, the next call says so. The keywords are
    those of `spawn`.
    """

    @without_own_frames
    def __init__(
        self,
        n: int,
        *,
        backend: str | None = None,
        cluster: Any = None,
        show: bool | None = None,
        seed: int | None = None,
    ) -> None:
        self._new_group = functools.partial(RankGroup, "Ranks", ("n", n), backend, cluster, seed)
        self._show = show
        self._lock = threading.RLock()
        self._stopper = Lane("mpnb-ranks")
        self.closed = False
        self._start()

    @without_own_frames
    def run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        only: Iterable[int] | None = None,
        seed: int | None = None,
    ) -> list[Any]:
        """Call `fn(rank, *args)` in each rank, or `only` in some, and list the results."""
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        seed = _checks.optional_whole_number("seed", seed, 0)
        indexes = range(len(self)) if only is None else sorted({*map(self._index, only)})
        with self._lock:
            self._make_ready()
            function = RankCall(fn, args, seed) if args or seed is not None else fn
            return [rank.result() for rank in self._call(function, indexes, name_of(fn))]

    def __len__(self) -> int:
        return self._group.size

    def __getitem__(self, index: int) -> "Variables":
        """`ranks[1]["loss"]` is a copy of that variable of rank 1."""
        return Variables(functools.partial(self._fetch, self._index(index)))

    @without_own_frames
    def restart(self) -> None:
        """Replace the ranks with fresh ones, which have none of their variables."""
        with self._lock:
            self.close()
            self._start()
            self.closed = False

    def close(self) -> None:
        """End the ranks. Those that are running something are stopped."""
        self.closed = True
        self._release()
        self._wait_for_exit()

    def status(self) -> Status:
        return self._group.supervisor.status()

    def stacks(self) -> Stacks:
        """Where each rank is now."""
        return self._group.supervisor.stacks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.closed = True
        self._release()
        if not self._group.busy():  # Interrupted ranks finish in the background.
            self._wait_for_exit()

    def __repr__(self) -> str:
        return f"<Ranks({len(self)}){', closed' if self.closed else ''}>"

    def _index(self, index: int) -> int:
        if _checks.whole_number("a rank", index, 0) >= len(self):
            raise IndexError(f"there is no rank {index}: the ranks are 0 to {len(self) - 1}")
        return int(index)

    def _fetch(self, index: int, name: str) -> Any:
        with self._lock:
            self._make_ready()
            (rank,) = self._call(RankCall(look_up, (name,)), [index])
            if not (found := rank.value()):
                raise KeyError(f"rank {index} has no variable {name!r}")
            return found[name]

    def _start(self) -> None:
        group = self._group = self._new_group()
        self._release = weakref.finalize(self, group.close)
        self._stopped: Sequence[Rank] = ()  # The ranks of a call that failed or was interrupted.
        with group.closing_on_error():
            self._codes = CodeCache(group.transport.vet)
            group.start(Route())
            for rank in group.ranks:
                rank.close()  # Its sentinel, for which only a `ProcessContext` has a use.
            self._call(abs, range(group.size))  # They join the process group at their first call.

    def _call(
        self, function: Callable[..., Any], indexes: Sequence[int], name: str | None = None
    ) -> list[Rank]:
        group, code = self._group, self._codes.code_for(function, setup=True)
        ranks = [group.ranks[index] for index in indexes]
        route = LabelledRoute(ranks)
        self._collectives_before = group.ranks[0].standing.collectives
        try:
            group.call(ranks, code, route, name)
            if name:
                widgets.watch(group.supervisor, self._show)
            failure = self._wait(ranks)
        except KeyboardInterrupt:
            try:
                explain_interrupt(rank.child for rank in ranks)
            finally:
                self._stop(ranks, stopping.stop_between_steps)
            raise
        finally:
            route.finish()
            self._codes.tidy()
        if failure:
            raise failure
        return ranks

    def _wait(self, ranks: list[Rank]) -> Exception | None:
        """Until the call is over. Returns what it should raise."""
        group = self._group

        def has_failed() -> bool:
            return any(rank.has_failed for rank in ranks)

        while not group.wait_for(lambda: not group.busy() or has_failed(), _SETTLE_SECONDS):
            for rank in group.busy() if len(group.busy()) < group.size else ():
                if other := stopping.awaited_by(rank, group):
                    self._stop(ranks, stopping.stop_now)
                    return RuntimeError(
                        f"rank {rank.index} was waiting in a collective for rank {other.index}, "
                        "which is idle; every rank of a process group must make the same calls"
                    )
                group.control(rank, Inquire(group.calls, hold=False))
        if not has_failed():
            return None
        group.wait_for(lambda: not group.busy(), _SETTLE_SECONDS)  # Most errors hit every rank.
        culprit = first_to_fail(ranks)
        self._stop(ranks, stopping.stop_now)
        return culprit.exception()

    def _stop(self, ranks: list[Rank], how: Callable[[RankGroup], None]) -> None:
        group, self._stopped = self._group, ranks
        group.mark_stopped()
        self._stopper.add(functools.partial(how, group))
        group.wait_for(lambda: not group.busy(), _SETTLE_SECONDS)  # The rest is in the background.

    def _make_ready(self) -> None:
        """Wait for an earlier call to end, and repair what it has left broken."""
        if self.closed:
            raise ValueError("these ranks are closed; `restart()` starts new ones")
        with self._killing_on_interrupt():
            self._stopper.join()
        ranks = self._group.ranks
        if lost := [rank for rank in ranks if rank.exitcode is not None or rank.child.is_leaving]:
            lost[0].child.wait()
            self._restart_because(f"rank {lost[0].index} {lost[0].child.describe_exit()}")
        elif self._stopped:
            try:
                self._repair(ranks)
            except Exception as error:
                self._restart_because(f"they could not be repaired ({error.__cause__ or error})")
            self._stopped = ()

    def _repair(self, ranks: list[Rank]) -> None:
        reconnect = stopping.are_out_of_step(ranks)
        steps = {rank.standing.steps for rank in self._stopped}
        ends = {rank.standing.ended_at for rank in self._stopped}
        are_apart = reconnect or len(steps) > 1 or len(ends) > 1 or None in ends
        have_talked = ranks[0].standing.collectives != self._collectives_before
        leader = None
        if len(self._stopped) == len(ranks) and are_apart and have_talked:
            leader = max(ranks, key=lambda rank: (rank.standing.steps, not rank.error)).index
        if reconnect or leader is not None or any(rank.standing.is_mid_pass for rank in ranks):
            plan = recovery.Plan(reconnect, leader, is_uneven=len(steps) > 1)
            self._call(RankCall(recovery.repair, (plan,)), range(len(ranks)))

    def _restart_because(self, reason: str) -> None:
        print(f"mpnb restarted the ranks, and their variables are gone: {reason}.", file=sys.stderr)
        self.restart()

    def _wait_for_exit(self) -> None:
        with self._killing_on_interrupt():
            for child in self._group.supervisor.running():
                child.wait()

    @contextlib.contextmanager
    def _killing_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            for rank in self._group.ranks if self.closed else self._group.busy():
                rank.kill()
            raise


class Variables:
    """The variables of one rank."""

    __iter__ = None

    def __init__(self, fetch: Callable[[str], Any]) -> None:
        self._fetch = fetch

    @without_own_frames
    def __getitem__(self, name: str) -> Any:
        return self._fetch(name)
