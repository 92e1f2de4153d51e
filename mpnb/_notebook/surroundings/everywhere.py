"""Set-up code that runs in the notebook, and once in each child before its next call."""

import functools
import os
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from mpnb._notebook.state import capture, restore
from mpnb._notebook.state.manifest import GLOBAL, Key
from mpnb._notebook.state.restore import Restored
from mpnb._notebook.state.units import Unit
from mpnb._notebook.surroundings.places import Path
from mpnb._os.handles import Handle
from mpnb._pickling import definitions
from mpnb._pickling.definitions import EMPTY, MAIN


class Setup(NamedTuple):
    number: int
    title: str
    payload: bytes  # The function, and the globals that it read when it ran in the notebook.
    tokens: dict[str, int]  # Of the functions and classes that it bound, by name.


class Registered(NamedTuple):
    setup: Setup
    handles: Sequence[Handle]
    units: list[Unit]


registered: dict[Hashable, Registered] = {}  # In the order in which they are to run.
made: dict[str, Any] = {}  # The globals that they have bound in this process.
made_in_modules: dict[tuple[str, Path], Any] = {}  # And the places, by module.
_definitions: list[object] = []


def register(function: Callable[[], object], key: Hashable) -> None:
    """Run it here. It takes the place of an earlier one with this key, unless it fails."""
    __tracebackhide__ = True
    title = f"`{getattr(function, '__qualname__', function)}`"
    stored = _stored_by(function)
    captured = capture.capture(
        function, f"the set-up code is {title}", optional=stored, remember=True
    )
    bound = _run(function)
    tokens = {
        name: definitions.token_of(obj)
        for name, obj in bound.items()
        if definitions.is_definition(obj)
    }
    setup = Setup(int.from_bytes(os.urandom(8)), title, captured.payload, tokens)
    registered[key] = Registered(
        setup, captured.handles, [*captured.units.values(), *captured.pinned]
    )


def _stored_by(function: object) -> tuple[str, ...]:
    is_function = isinstance(function, types.FunctionType)
    return definitions.names_in(function.__code__).stored if is_function else ()  # type: ignore[attr-defined]


def _run(function: Callable[[], object]) -> dict[str, Any]:
    """Returns the globals that it has bound."""
    __tracebackhide__ = True
    namespace = definitions.main_namespace()
    before, stored = namespace.copy(), _stored_by(function)
    function()
    bound = {
        name: obj
        for name, obj in namespace.copy().items()
        if name in stored or before.get(name, EMPTY) is not obj
    }
    # Code travels as usual, so that the globals which it reads stay fresh.
    code = *definitions.KINDS, types.ModuleType
    made.update({name: obj for name, obj in bound.items() if not issubclass(type(obj), code)})
    release_rebound()
    return bound


def release_rebound() -> None:
    """A name that the notebook has assigned since is an ordinary global again."""
    namespace = definitions.main_namespace()
    for name in [name for name, obj in made.items() if namespace.get(name, EMPTY) is not obj]:
        del made[name]
    capture.made_everywhere.intersection_update(made)
    capture.made_everywhere.update(made)


def catch_up(setups: list[Setup], handles: Sequence[Handle]) -> None:
    """In a child: run those that are new to it, and keep them all for its own children."""
    __tracebackhide__ = True
    for setup in setups:
        if setup.number in registered:
            continue
        try:
            restored = Restored(setup.payload)
            bound = _run(restored.root)
        except Exception as error:
            error.add_note(f"This was raised by {setup.title}, which runs everywhere.")
            raise
        for name in bound.keys() & setup.tokens.keys():  # So that it is the notebook's own class.
            definitions.build(setup.tokens[name], functools.partial(bound.get, name), ())
        for name in bound:
            restore.held.pop(Key(GLOBAL, MAIN, name), None)
        _definitions.append((restored.definitions, bound))
        registered[setup.number] = Registered(setup, handles, [])
