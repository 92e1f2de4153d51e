"""Which modules are the user's own, and the code that each was made by."""

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import marshal
import os
import pathlib
import site
import sys
import sysconfig
import types
import zipimport
from typing import NamedTuple

from mpnb._pickling import definitions

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
_PYC_HEADER = 16


def is_users(module: object) -> bool:
    names = vars(module) if issubclass(type(module), types.ModuleType) else {}
    name, file = names.get("__name__", "__main__"), names.get("__file__")
    if name in ("__main__", "__mp_main__"):
        return False
    if not isinstance(file, str):  # Only a cell's `types.ModuleType(...)` counts.
        is_made = names.get("__spec__") is None and "." not in name
        return is_made and any(
            each is module for each in list(definitions.main_namespace().values())
        )
    is_source = (
        file.endswith(".py")
        or type(names.get("__loader__")) is importlib.machinery.SourceFileLoader
    )
    if not is_source or file.startswith(_LIBRARIES) or "-packages/" in file:
        return False
    top = pathlib.Path(file)
    for _ in range(name.count(".") + (top.stem == "__init__")):
        top = top.parent
    return top.name not in _installed_in(top.parent)


@functools.cache
def _installed_in(folder: pathlib.Path) -> set[str]:
    """What `pip install --target` has put there."""
    found = importlib.metadata.distributions(path=[str(folder)])
    records = [line for each in found for line in (each.read_text("RECORD") or "").splitlines()]
    return {line.partition(",")[0].partition("/")[0] for line in records}


class Program(NamedTuple):
    marshalled: bytes | None
    codes: set[types.CodeType]  # All code within it.


def program_of(module: types.ModuleType, live: list[types.CodeType]) -> Program:
    """As nearly as it can be found. `live` is the code of the module's functions.

    After an edit, only the bytecode cache has it. But that may be older than the import.
    """
    file, loader = vars(module).get("__file__"), vars(module).get("__loader__")
    if file is None:
        return Program(marshal.dumps(compile("", "", "exec")), set())
    if type(loader) not in (importlib.machinery.SourceFileLoader, zipimport.zipimporter):
        return Program(None, set(live))  # It may have rewritten the code, to go with its globals.
    code = None
    with contextlib.suppress(Exception):
        code = compile(loader.get_data(file), file, "exec", dont_inherit=True)  # type: ignore[union-attr]
    if live and not (code and _within(code).issuperset(live)):
        with contextlib.suppress(Exception):
            cache = pathlib.Path(importlib.util.cache_from_source(file))
            cached = marshal.loads(cache.read_bytes()[_PYC_HEADER:])
            if not code or _within(cached).issuperset(live):
                code = cached
    return Program(marshal.dumps(code), _within(code)) if code else Program(None, set())


def borrowed_by(program: Program) -> set[int]:
    """The ids of the objects of each library that it imports, such as `os.environ`."""
    named = map(sys.modules.get, {name for code in program.codes for name in code.co_names})
    libraries = [each for each in named if type(each) is types.ModuleType and not is_users(each)]
    others = [each for each in libraries if each.__name__ != "__main__"]
    return {id(value) for each in others for value in vars(each).copy().values()}


def _within(code: types.CodeType) -> set[types.CodeType]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return {code}.union(*map(_within, inner))
