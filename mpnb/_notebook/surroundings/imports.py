"""How a child imports what the notebook has imported: quietly, and with a hook after each."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import marshal
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any, NamedTuple, TextIO

from mpnb._os.handles import Handle, libc

Hook = Callable[[ModuleType], None]

_STARTED = time.time()

sources: dict[str, bytes] = {}  # By path: the notebook's files, in a child on another host.


class Origin(NamedTuple):
    """Where one of the user's modules comes from."""

    file: str
    program: bytes | None  # Its marshalled code, since the file may be edited at any time.


class _Running(threading.local):
    depth = 0


class _Loader(importlib.machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        return sources[path] if path in sources else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        if path in sources:
            raise OSError  # So that no cached bytecode is read or written.
        return super().path_stats(path)

    def get_code(self, fullname: str) -> CodeType | None:
        origin = _origins.get(fullname)
        return (
            marshal.loads(origin.program)
            if origin and origin.program
            else super().get_code(fullname)
        )

    def exec_module(self, module: ModuleType) -> None:
        is_users = self.name in _origins
        _running.depth += is_users
        try:
            with _quiet() if is_users else contextlib.nullcontext():
                super().exec_module(module)
        finally:
            _running.depth -= is_users
        for hook in _hooks[self.name].values():
            hook(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _hooks:
            return None
        if name in _origins:
            file = _origins[name].file
        else:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            if not (spec and (file := spec.origin or "").endswith(".py")):
                return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


_hooks: dict[str, dict[str, Hook]] = {}
_origins: dict[str, Origin] = {}
_failed: set[str] = set()
_finder = _Finder()
_running = _Running()


def depth() -> int:
    """How many of the user's modules this thread is in the middle of importing."""
    return _running.depth


def after_import(name: str, hook: Hook, origin: Origin | None = None) -> None:
    """Call `hook(module)` after each import or reload of it; and now, for a loaded library."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _hooks.setdefault(name, {})[hook.__module__] = hook
    if origin:
        if _origins.get(name) != origin:
            _failed.discard(name)
        _origins[name] = origin
    elif name in sys.modules:
        hook(sys.modules[name])


def predates_its_file(name: str) -> bool:
    """Whether a task, or the fork server, may have imported a version before the notebook's."""
    if name not in _origins or isinstance(vars(sys.modules[name]).get("__loader__"), _Loader):
        return False
    with contextlib.suppress(OSError):
        return os.path.getmtime(_origins[name].file) > _STARTED
    return False


def forget(name: str) -> None:
    """The notebook has dropped this module, so the next import reads its file."""
    for table in sys.modules, _origins, _hooks:
        table.pop(name, None)


def import_quietly(names: Iterable[str]) -> None:
    """A failure is left for the code that needs the module, which will meet it again."""
    missing = [name for name in names if name not in sys.modules and name not in _failed]
    with _quiet() if missing else contextlib.nullcontext():
        for name in missing:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit):
                _failed.add(name)


class _Muted:
    """A library may keep the stream that it finds at its import, so this one speaks again."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if _is_quiet else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_is_quiet = False


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The notebook has already shown what these imports print."""
    global _is_quiet
    if _is_quiet:
        yield
        return
    with contextlib.ExitStack() as undo, open(os.devnull, "w") as nowhere:
        libc.fflush(None)
        for fd, redirect in (1, contextlib.redirect_stdout), (2, contextlib.redirect_stderr):
            saved = Handle(os.dup(fd), 0)
            undo.callback(lambda saved=saved, fd=fd: os.dup2(saved.fd, fd))  # type: ignore[misc]
            os.dup2(nowhere.fileno(), fd)
            undo.enter_context(redirect(_Muted(sys.stdout if fd == 1 else sys.stderr)))  # type: ignore[type-var]
        undo.callback(libc.fflush, None)
        if last_resort := logging.lastResort:
            undo.callback(last_resort.setLevel, last_resort.level)
            last_resort.setLevel(logging.CRITICAL + 1)
        _is_quiet = True
        try:
            yield
        finally:
            _is_quiet = False
