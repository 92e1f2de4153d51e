"""A pool's memory of the functions that it has captured, and of what its workers hold."""

import functools
import itertools
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

from mpnb._notebook import capture, environment
from mpnb._notebook.capture import GLOBAL, Capture
from mpnb._notebook.immutables import is_immutable
from mpnb._pickling import definitions
from mpnb._pickling.definitions import MAIN

_KEEP_SECONDS = 0.4
_MAX_KEPT = 32
_extra_ids = itertools.count(1)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


class Code:
    """A function and the notebook around it, at the moment of a call."""

    def __init__(self, function: Any, captured: Capture, around: environment.Environment) -> None:
        self.function = function
        self.captured = captured
        self.environment = around
        # A callable object or a partial holds data, which one item must not leave for the next.
        self.fresh_root = captured.root.mutable and not _is_constant_partial(function)
        self._heavy = [(key, unit) for key, unit in captured.units.items() if unit.is_heavy]
        # The closures and partials that a loop makes of one function take about the same time.
        inner = function.func if type(function) is functools.partial else function
        self.family = id(inner.__code__ if type(inner) is types.FunctionType else inner)
        self.used = time.monotonic()

    def is_worth_keeping(self) -> bool:
        """Whether it holds no large data but globals that the notebook still has."""
        notebook = definitions.main_namespace()
        return all(
            key[:2] == (GLOBAL, MAIN) and notebook.get(str(key[2])) is unit.value
            for key, unit in self._heavy
        )

    def is_current(self, function: Any) -> bool:
        return self.captured.is_current() and (
            not self.captured.root.mutable or self.captured.root.matches(function)
        )


class Extra:
    """What only the items need: the class of an argument, or an argument that they all have."""

    def __init__(self, captured: Capture) -> None:
        self.id = next(_extra_ids)
        self.captured = captured


class CodeCache:
    def __init__(self, vet: Callable[[Capture], None]) -> None:
        self._vet = vet  # Raises if the children could not be given a capture.
        self._recent: dict[object, Code] = {}
        self._lasting: frozenset[str] = frozenset()  # Globals that workers' lasting state may use.
        self._assigned: set[str] = set()  # Globals that workers set up for themselves.
        self._heavy: dict[str, object] = {}  # Versions of the large globals sent to workers.

    def code_for(self, function: Callable[..., Any]) -> Code:
        around = environment.current()
        is_method = type(function) is types.MethodType  # A new object at each attribute access.
        key = (id(function.__self__), id(function.__func__)) if is_method else id(function)  # type: ignore[attr-defined]
        code = self._recent.get(key)
        if code and code.environment is around and code.is_current(function):
            code.used = 0.0
            return code
        __tracebackhide__ = True
        if not callable(function):
            raise TypeError(f"the function must be callable, but it is a {type(function).__name__}")
        # Earlier data goes, so that its memory can serve this call.
        self._recent = {
            key: old for key, old in self._recent.copy().items() if old.is_worth_keeping()
        }
        del code
        self._assigned.update(_assigned_by(function))
        captured = self._capture(function, f"the function is `{name_of(function)}`", self._lasting)
        if captured.assigned:
            self.note_lasting(captured)
        if len(self._recent) >= _MAX_KEPT:
            self._recent.clear()
        code = self._recent[key] = Code(function, captured, around)
        return code

    def initializer_for(self, function: Any, arguments: tuple[Any, ...]) -> Code:
        __tracebackhide__ = True
        around = environment.current()
        subject = "the initializer and its arguments form a tuple"
        self._assigned.update(_assigned_by(function))
        captured = self._capture((function, arguments), subject, ())
        self.note_lasting(captured)
        return Code(function, captured, around)

    def extra_for(self, code: Code, needed: dict[int, Any]) -> Extra:
        captured = capture.capture_definitions(
            needed,
            skip=code.captured.definitions,
            skip_units=code.captured.units,
            optional=self._assigned.__contains__,
            remember=True,
        )
        self._admit(captured)
        return Extra(captured)

    def extra_holding(self, root: Any) -> Extra:
        return Extra(self._capture(root, "the item is a value", ()))

    def note_lasting(self, captured: Capture) -> None:
        """Objects made by this code stay in the workers, so its helpers must stay fresh there."""
        self._assigned |= captured.assigned
        if not captured.lasting <= self._lasting:
            self._lasting |= captured.lasting
            self._recent.clear()

    def tidy(self) -> list[str]:
        """Let go of unused captures. Returns the large globals that workers should drop."""
        now = time.monotonic()
        for key, code in self._recent.copy().items():
            code.used = code.used or now
            if now - code.used > _KEEP_SECONDS:
                self._recent.pop(key, None)
        capture.release_stale()
        heavy = self._heavy.copy()
        gone = [name for name in heavy if capture.current_version(name) != heavy[name]]
        for name in gone:
            del self._heavy[name]
        return gone

    def clear(self) -> None:
        self._recent.clear()

    def _capture(self, root: Any, subject: str, also: Iterable[str]) -> Capture:
        __tracebackhide__ = True
        captured = capture.capture(root, subject, also=also, optional=self._assigned, remember=True)
        self._admit(captured)
        return captured

    def _admit(self, captured: Capture) -> None:
        self._vet(captured)
        for (kind, space, name), unit in captured.units.items():
            if (kind, space) == (GLOBAL, MAIN) and unit.is_heavy:
                self._heavy[str(name)] = unit.version


def _is_constant_partial(function: Any) -> bool:
    return type(function) is functools.partial and is_immutable(
        (function.func, *function.args, *function.keywords.values())
    )


def _assigned_by(function: Any) -> tuple[str, ...]:
    is_function = isinstance(function, types.FunctionType)
    return definitions.names_in(function.__code__).stored if is_function else ()
