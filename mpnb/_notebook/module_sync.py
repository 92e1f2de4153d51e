"""A child imports one of the user's modules, and then lays the notebook's state over it."""

import contextlib
import importlib
import marshal
import sys
import types
from typing import Any

from mpnb._notebook import imports, modules, units
from mpnb._notebook.modules import Overlay, Path
from mpnb._pickling import definitions, diagnose

_overlays: dict[str, Overlay] = {}
_generations: dict[str, int] = {}  # Of the modules that are loaded here.
_assigned: dict[str, dict[Path, object]] = {}
_finished: dict[str, Overlay] = {}


def expect(overlays: dict[str, Overlay]) -> None:
    """Take the notebook's overlays, for the modules imported from now on."""
    _overlays.update(overlays)
    for name, overlay in overlays.items():
        imports.after_import(name, _after_import, overlay.file, overlay.program)


def update_loaded() -> None:
    # In the order of the notebook's reloads, so that `from a import f` finds the new `f`.
    for name in sorted(_overlays, key=lambda name: _overlays[name].generation):
        overlay, module = _overlays[name], sys.modules.get(name)
        if module and _generations.setdefault(name, overlay.generation) != overlay.generation:
            _reload(module)
    _finish()


def _reload(module: types.ModuleType) -> None:
    """What still holds the old functions, such as another module, gets the new code too."""
    old = _functions(module)
    importlib.reload(module)
    new = _functions(module)
    for path in old.keys() & new.keys():
        _set_code(old[path], new[path].__code__)
        old[path].__defaults__ = new[path].__defaults__
        old[path].__kwdefaults__ = new[path].__kwdefaults__


def _functions(module: types.ModuleType) -> dict[Path, types.FunctionType]:
    found = modules.members(module, module.__name__)
    file = str(module.__file__)
    return {path: each for path, value in found if (each := modules.function_in(value, file))}


def _set_code(function: types.FunctionType, code: types.CodeType) -> None:
    with contextlib.suppress(ValueError):  # Its closure has changed as well.
        function.__code__ = code


def _after_import(module: types.ModuleType) -> None:
    name = module.__name__
    _generations[name] = _overlays[name].generation
    _assigned.pop(name, None)
    _finished.pop(name, None)
    if imports.depth():
        _lay_over(module, early=True)
    else:
        _finish()


def _finish() -> None:
    for name, overlay in list(_overlays.items()):
        if name in sys.modules and _finished.get(name) is not overlay:
            _finished[name] = overlay
            try:
                _lay_over(sys.modules[name], early=False)
            except BaseException:
                _finished.pop(name, None)
                raise


def _lay_over(module: types.ModuleType, early: bool) -> None:
    """Assign what has changed in the notebook since this was last done.

    `early`, while another module is half imported, leaves out what must wait for it.
    """
    name = module.__name__
    overlay = _overlays[name]
    first_time = name not in _assigned or _assigned[name].get(()) is None
    assigned = _assigned.setdefault(name, {})
    assigned[()] = None if early else True
    functions = _functions(module)
    for path in overlay.codes.keys() & functions.keys():
        _set_code(functions[path], marshal.loads(overlay.codes[path]))
    owners = {(): module, **dict(modules.members(module, name)), **functions}
    for path in overlay.deleted:
        if path[:-1] in owners and assigned.get(path) != "deleted":
            definitions.remove(owners[path[:-1]], path[-1])
            assigned[path] = "deleted"
    for path, packed in overlay.values.items():
        if path[:-1] not in owners or packed == assigned.get(path):
            continue
        try:
            value = units.load(packed)
        except Exception as error:
            if early:
                continue
            raise diagnose.unloadable(f"`{name}.{'.'.join(path)}`", error)  # noqa: B904
        if first_time and _has_grown(owners.get(path), value):
            if early:
                continue
            _import_users_of(name)
        _assign(owners[path[:-1]], path[-1], value)
        assigned[path] = packed


def _has_grown(old: Any, new: Any) -> bool:
    return type(old) is type(new) and isinstance(new, list | dict | set) and len(new) > len(old)


def _import_users_of(name: str) -> None:
    """Modules add to a registry as they are imported, and must not find their entries in it."""
    mention = name.rpartition(".")[2].encode()
    for other, overlay in list(_overlays.items()):
        if other not in sys.modules and mention in (overlay.program or b""):
            with contextlib.suppress(Exception):  # If a task needs it, that import will say why.
                importlib.import_module(other)


def _assign(owner: Any, name: str, value: Any) -> None:
    """Update a container in place, since other modules may have imported it by name."""
    old: Any = vars(owner).get(name)
    if type(old) is not type(value) or old is value:
        definitions.assign(owner, name, value)
    elif not modules.is_container(old):
        from mpnb._pickling import models

        definitions.assign(owner, name, models.adopt_parameters(old, value))
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, dict | set):
        old.clear()
        old.update(value)
    else:
        vars(old).clear()
        vars(old).update(vars(value))
