"""Runs code just after a module is imported. Only children install this."""

import importlib.abc
import importlib.machinery
import importlib.util
import marshal
import sys
import threading
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]

sources: dict[str, bytes] = {}  # By path: the notebook's files, in a child on another host.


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
        program = _finder.hooks[fullname][2]
        return marshal.loads(program) if program else super().get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        _running.depth += 1
        try:
            super().exec_module(module)
        finally:
            _running.depth -= 1
        if self.name in _finder.hooks:
            _finder.hooks[self.name][0](module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.hooks: dict[str, tuple[Hook, str | None, bytes | None]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.hooks:
            return None
        file = self.hooks[name][1]
        if file is None:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            file = spec.origin if spec else None
        if file is None or not file.endswith(".py"):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


_finder = _Finder()
_running = _Running()


def depth() -> int:
    """How many of the watched modules this thread is in the middle of importing."""
    return _running.depth


def after_import(
    name: str, hook: Hook, file: str | None = None, program: bytes | None = None
) -> None:
    """Call `hook(module)` after each import or reload of it.

    It is imported from `file`, and by running the marshalled `program`, if those are given.
    """
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.hooks[name] = hook, file, program
