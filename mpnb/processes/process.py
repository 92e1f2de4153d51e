"""`Process`: the standard class, started from the fork server with the notebook's code."""

import functools
import multiprocessing
import os
import sys
from typing import Any

from mpnb import widgets
from mpnb._child.profile import Profile
from mpnb._compat import multiprocessing_internals
from mpnb._notebook import capture
from mpnb._os import forkserver
from mpnb._pickling import primitives  # noqa: F401
from mpnb._runtime.child import Child, Starter
from mpnb._runtime.crew import Crew
from mpnb._runtime.link import LocalLink
from mpnb._runtime.route import Route, kernel_shell

METHODS = ("forkserver", "spawn", "fork")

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


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


class Process(multiprocessing_internals.StartedBy):
    """`multiprocessing.Process`, whose target or subclass may be defined in a cell.

    It sees the notebook as it is at `start()`, and its output goes under that cell. Interrupting
    that cell stops it.
    """

    _method: str | None = None

    def _launch(self) -> Child:
        target = multiprocessing_internals.target_of(self)
        title = name_of(self if target is None else target)
        route = Route()
        starter = local_starter(self._method)
        work = capture.capture(self, f"the process for `{title}` holds a value")
        # A service is not shown, and not interrupted: the object that it serves ends it.
        crew = None if multiprocessing_internals.is_service(target) else _cells.crew_for(route)
        child = Child(Profile(self.name, 0, 1, threads=1), route, crew, title)
        try:
            child.start(starter, "mpnb._child.process:run_process", work)
            del work
            if crew:
                widgets.watch(crew, None)
            end_with_the_notebook()
            child.wait_until_begun()
        except BaseException:
            child.kill()
            raise
        return child

    def join(self, timeout: float | None = None) -> None:
        try:
            super().join(timeout)
        except KeyboardInterrupt:
            _cells.interrupt()
            raise


class ForkServerProcess(Process):
    _method = "forkserver"


class SpawnProcess(Process):
    _method = "spawn"


class _Cells:
    """Keeps the processes that the running cell has started. A script is one long cell."""

    def __init__(self) -> None:
        self._crew: Crew | None = None
        self._cell: object = None
        self._shell: Any = None

    def crew_for(self, route: Route) -> Crew:
        if self._shell is None and (shell := kernel_shell()):
            self._shell = shell
            shell.events.register("post_run_cell", self._cell_ends)
        crew = self._crew
        if crew is None or self._cell is not route.cell:
            crew = self._crew = Crew("Processes", "process")
            self._cell = route.cell
        return crew

    def interrupt(self) -> None:
        if self._crew and self._cell is Route().cell:
            self._crew.interrupt()

    def _cell_ends(self, result: Any) -> None:
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            self.interrupt()
        self._crew = None


@functools.cache
def end_with_the_notebook() -> None:
    """At exit the standard library waits for its children: right only if a script ran through."""

    def kill_children() -> None:
        if in_kernel or isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            for process in multiprocessing.active_children():
                if isinstance(process, multiprocessing_internals.StartedBy):
                    process.kill()

    in_kernel = kernel_shell() is not None
    multiprocessing_internals.before_joining_children(kill_children)


def _after_fork() -> None:
    global _cells
    _cells = _Cells()
    end_with_the_notebook.cache_clear()


_cells = _Cells()
os.register_at_fork(after_in_child=_after_fork)
