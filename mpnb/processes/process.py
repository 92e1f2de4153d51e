"""`Process`: the standard class, started from the fork server with the notebook's code."""

import functools
import multiprocessing
import os
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from mpnb import widgets
from mpnb._compat import kernel, multiprocessing_internals
from mpnb._notebook.code import name_of
from mpnb._notebook.state import capture
from mpnb._os import forkserver
from mpnb._pickling import primitives  # noqa: F401
from mpnb._protocol import Profile
from mpnb._runtime.arguments import Parameters
from mpnb._runtime.child import Starter
from mpnb._runtime.ledger import JobRecord
from mpnb._runtime.link import LocalLink
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor, draw_seed
from mpnb._tracebacks import without_own_frames
from mpnb.processes.popen import Popen, stop_once

METHODS = ("forkserver", "spawn", "fork")
_MAX_INHERITED = 64  # Each may take a descriptor.

default_method: str | None = None


def check_method(method: Any) -> str:
    if method not in METHODS:
        raise ValueError(f"cannot find context for {method!r}; the start methods are {METHODS}")
    return str(method)


def local_starter(method: str | None) -> Starter:
    """A server with nothing preloaded gives a child that has imported nothing."""
    if (method or default_method) == "spawn":
        return functools.partial(LocalLink, server=forkserver.Server())
    return LocalLink


def launch(process: BaseProcess, method: str | None) -> Popen:
    target = multiprocessing_internals.target_of(process)
    title = name_of(process if target is None else target)
    route, starter = Route(), local_starter(method)
    work = capture.capture(process, f"the process for `{title}` holds a value")
    # A service is not shown, and not interrupted: the object that it serves ends it.
    is_service = multiprocessing_internals.is_service(target)
    supervisor = Supervisor(title, is_service=True) if is_service else _cells.supervisor_for(route)
    # A DataLoader has drawn its workers' seeds already, and must shuffle as it does with torch.
    seed = int.from_bytes(os.urandom(8)) if is_service else draw_seed()
    popen = Popen(supervisor)
    try:
        profile = Profile(process.name, 0, 1, threads=1, seed=(seed,))
        if starter is LocalLink and (blocks := work.plain_blocks()[:_MAX_INHERITED]):
            forkserver.shared_server().inherit(blocks)
        popen.start(profile, route, starter, work, _job_for(supervisor, title, route))
        del work
        if not is_service:
            widgets.watch(supervisor, None)
        end_with_the_notebook()
        popen.wait_until_started()
    except BaseException:
        popen.kill()
        raise
    return popen


def _job_for(supervisor: Supervisor, name: str, route: Route) -> JobRecord:
    """Processes that run one function at about the same time are the items of one job."""
    job = supervisor.ledger.recent(name)
    return job or JobRecord(name, "process", True, route.cell, Parameters())


class Process(multiprocessing_internals.StartedBy):
    """`multiprocessing.Process`, whose target or subclass may be defined in a cell.

    It sees the notebook as it is at `start()`, and its output goes under that cell. Interrupting
    that cell stops it.
    """

    _method: str | None = None
    start, join = without_own_frames(BaseProcess.start), without_own_frames(BaseProcess.join)

    def _launch(self) -> Popen:
        return launch(self, self._method)


class ForkServerProcess(Process):
    _method = "forkserver"


class SpawnProcess(Process):
    _method = "spawn"


class _Cells:
    """Keeps the processes that the running cell has started. A script is one long cell."""

    def __init__(self) -> None:
        self._supervisor: Supervisor | None = None
        self._cell: object = None

    def supervisor_for(self, route: Route) -> Supervisor:
        kernel.after_each_cell(self._cell_ends)
        supervisor = self._supervisor
        if supervisor is None or self._cell != route.cell:
            supervisor = self._supervisor = Supervisor("Processes")
            self._cell = route.cell
        return supervisor

    def _cell_ends(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        if self._supervisor and isinstance(error, KeyboardInterrupt):
            stop_once(self._supervisor, error)
        self._supervisor = None


@functools.cache
def end_with_the_notebook() -> None:
    """At exit the standard library waits for its children: right only if a script ran through."""

    def kill_children() -> None:
        if in_kernel or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            for process in multiprocessing.active_children():
                if isinstance(popen := multiprocessing_internals.popen_of(process), Popen):
                    if popen.child.is_stopping and not in_kernel:
                        popen.child.wait()  # It may be writing a checkpoint.
                    process.kill()

    in_kernel = kernel.in_kernel()
    multiprocessing_internals.before_joining_children(kill_children)


def _after_fork() -> None:
    global _cells
    _cells = _Cells()
    end_with_the_notebook.cache_clear()


_cells = _Cells()
os.register_at_fork(after_in_child=_after_fork)
