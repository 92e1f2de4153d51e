"""Replacing a library's functions and classes, also where they have been imported already."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from mpnb._takeover import fallback
from mpnb.errors import SerializationError

# These build on the standard library's private parts, or look after their processes themselves.
_LEFT_ALONE = (
    "concurrent.futures.",
    "dask.",
    "distributed.",
    "joblib.",
    "loky.",
    "multiprocessing.context.",
    "multiprocessing.pool.",
    "multiprocessing.sharedctypes.",
)

Function = Callable[..., Any]


def _is_left_alone(caller: types.FrameType) -> bool:
    return f"{caller.f_globals.get('__name__')}.".startswith(_LEFT_ALONE)


class StandIn:
    """Takes a function's place. Once retired, and in other processes, it is the original."""

    def __init__(self, name: str, replacement: Function) -> None:
        self.original: Function = pkgutil.resolve_name(name)
        self._name, self._replacement = name, replacement
        functools.update_wrapper(self, self.original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function = self.original if _is_left_alone(sys._getframe(1)) else self._replacement
        return function(*args, **kwargs)

    def retire(self) -> None:
        self._replacement = self.original

    def __reduce__(self) -> tuple[Function, tuple[str]]:
        return pkgutil.resolve_name, (self._name,)

    def __repr__(self) -> str:
        return f"<mpnb's stand-in for {self._name.replace(':', '.')}>"


def replace_functions(replacements: Mapping[str, Function], undo: contextlib.ExitStack) -> None:
    """The keys are names such as "multiprocessing:Queue"."""
    stand_ins = [StandIn(name, replacement) for name, replacement in replacements.items()]
    for each in stand_ins:
        undo.callback(each.retire)
    undo.callback(_rebind, {id(each): each.original for each in stand_ins})
    _rebind({id(each.original): each for each in stand_ins})


def _rebind(new_by_id: Mapping[int, object]) -> None:
    """In every module, the notebook included, since `from x import y` has copied the name."""
    for home, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and not home.startswith("mpnb."):
            namespace = object.__getattribute__(module, "__dict__")  # Loads no lazy module.
            for name, value in namespace.copy().items():
                if id(value) in new_by_id:
                    namespace[name] = new_by_id[id(value)]


def replace_class(
    standard: type[Any], ours: type[Any], context_parameter: str, undo: contextlib.ExitStack
) -> None:
    """Make each new instance of `standard`, or of a subclass, one of `ours` as well.

    The class itself stays, so that `isinstance` and subclasses work, whenever they were written.
    """
    original = standard.__init__

    @functools.wraps(original)
    def initialize(self: Any, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        kind = type(self)
        call = inspect.signature(original).bind(self, *args, **kwargs)
        if not _is_left_alone(sys._getframe(1)):
            self.__class__ = ours if kind is standard else type(kind.__name__, (kind, ours), {})
            try:
                ours.__init__(self, *args, **kwargs)
                return
            except SerializationError as error:
                if not fallback.is_needed(error):
                    raise
            self.__class__ = kind
            call.arguments[context_parameter] = fallback.context()
        original(*call.args, **call.kwargs)

    undo.callback(setattr, standard, "__init__", original)
    standard.__init__ = initialize
