"""A pool's memory of the functions that it has captured, and of what its workers hold."""

import collections
import copy
import functools
import itertools
import pickle
import threading
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb._notebook import notices
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._notebook.state import capture, remembered
from mpnb._notebook.state.capture import Capture
from mpnb._notebook.state.manifest import GLOBAL
from mpnb._notebook.surroundings import environment
from mpnb._notebook.workspace import CallPayload
from mpnb._pickling import definitions
from mpnb._pickling.definitions import MAIN

_KEEP_SECONDS = 0.4
_MAX_KEPT = 32
_MAX_TOLD = 256
_SLOW_CHECKS, _SLOW_SECONDS = 8, 1.0  # A loop's checks deserve a word once they pass both.
_SLOW_CHECK = 0.002  # Seconds.
_extra_ids = itertools.count(1)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


class Extra:
    """What only the items need, such as the class of an argument."""

    def __init__(self, captured: Capture) -> None:
        self.id = next(_extra_ids)
        self.captured = captured
        self.payload, self.handles = captured.payload, captured.handles
        self.is_checked = True  # Since the latest call.


class Code:
    """A function and the notebook around it, at the moment of a call."""

    def __init__(
        self, function: Any, captured: Capture, around: environment.Environment, payload: bytes
    ) -> None:
        self.function = function
        self.captured = captured
        self.environment = around
        self.payload, self.handles = payload, captured.handles
        # The closures and partials that a loop makes of one function have this in common.
        inner = function.func if isinstance(function, functools.partial) else function
        inner = inner.__func__ if type(inner) is types.MethodType else inner
        self.definition = inner.__code__ if type(inner) is types.FunctionType else inner
        self.family = id(self.definition)
        self.notices: list[str] = []
        self.notebook: dict[str, Any] | None = None  # Its names at the call, for lazy items.
        self.extras: dict[frozenset[int], Extra] = {}
        self.used = self._made = time.monotonic()
        self._checks, self._check_seconds = 0, 0.0

    def is_worth_keeping(self) -> bool:
        """Whether it holds no large data but globals that the notebook still has."""
        notebook = definitions.main_namespace()
        return all(
            key[:2] == (GLOBAL, MAIN) and notebook.get(str(key.name)) is unit.value
            for key, unit in self.captured.units.items()
            if unit.is_heavy
        )

    def is_current(self, function: Any) -> bool:
        start, root = time.monotonic(), self.captured.root
        if not (self.captured.is_current() and (not root.mutable or root.matches(function))):
            return False
        now = time.monotonic()
        self._checks += 1
        self._check_seconds += now - start
        dominates = self._check_seconds > max(_SLOW_SECONDS, (now - self._made) / 2)
        if dominates and self._checks >= _SLOW_CHECKS:
            self._check_seconds = float("-inf")
            seconds, key = max((_check_time(u), k.title) for k, u in self.captured.units.items())
            if seconds > _SLOW_CHECK:
                self.notices.append(notices.slow_check(key, seconds))
        return True


def _check_time(unit: capture.Unit) -> float:
    start = time.monotonic()
    unit.matches(unit.value)
    return time.monotonic() - start


class _Assigner(NamedTuple):
    """A task's function that assigns globals."""

    code: types.CodeType
    owner: object  # What the notebook had under the first part of its name.
    uses: frozenset[str]  # The globals of the call that it was part of.


class CodeCache:
    def __init__(self, vet: Callable[[Capture], None]) -> None:
        self._vet = vet  # Raises if the children could not be given a capture.
        self._recent: dict[object, Code] = {}
        self._used_by_setup: frozenset[str] = frozenset()
        self._assigners: dict[str, _Assigner] = {}  # By qualified name.
        self._generations: collections.Counter[str] = collections.Counter()
        self._assigned: set[str] = set()  # Globals that workers set up for themselves.
        self._heavy: dict[str, int] = {}  # Versions of the large globals sent to workers.
        self._told: dict[tuple[int, str], object] = {}
        self._lock = threading.RLock()

    def code_for(
        self, function: Callable[..., Any], *, setup: bool = False, lazy_items: bool = False
    ) -> Code:
        """With `setup`, what the function makes or changes in a worker lasts."""
        __tracebackhide__ = True
        if not callable(function):
            raise TypeError(f"the function must be callable, but it is a {type(function).__name__}")
        with self._lock:
            code = self._code_for(function, setup)
        if lazy_items:
            code = copy.copy(code)
            code.notebook, code.extras = definitions.main_namespace().copy(), {}
        return code

    def _code_for(self, function: Any, setup: bool) -> Code:
        __tracebackhide__ = True
        around = environment.current()
        for name, assigner in list(self._assigners.items()):
            if _owner_of(name) is not assigner.owner:
                self._retire(name)
        is_method = type(function) is types.MethodType  # A new object at each attribute access.
        key = (id(function.__self__), id(function.__func__)) if is_method else id(function), setup
        code = self._recent.get(key)
        if code and code.environment is around and code.is_current(function):
            code.used = 0.0
            for extra in list(code.extras.values()):
                extra.is_checked = False
            return code
        # Earlier data goes, so that its memory can serve this call.
        self._recent = {k: old for k, old in self._recent.copy().items() if old.is_worth_keeping()}
        del code
        if isinstance(inner := getattr(function, "func", function), types.FunctionType):
            self._assigned.update(definitions.names_in(inner.__code__).stored)
        # What lasts in a worker may go on to read these, so they must stay fresh there.
        lasting = self._used_by_setup.union(*(each.uses for each in self._assigners.values()))
        subject = f"the function is `{name_of(function)}`"
        captured = capture.capture(
            function, subject, also=lasting, optional=self._assigned, remember=True
        )
        self._admit(captured, setup)
        holds_data = captured.root.mutable and not (setup or _is_constant_partial(function))
        title = _title_of_data(function) if holds_data else None
        payload = pickle.dumps(CallPayload(captured.payload, title, dict(self._generations)), 5)
        if len(self._recent) >= _MAX_KEPT:
            self._recent.clear()
        code = self._recent[key] = Code(function, captured, around, payload)
        return code

    def extra_for(self, code: Code, needed: dict[int, Any]) -> Extra | None:
        tokens = frozenset(needed.keys() - code.captured.definitions.keys())
        if not tokens:
            return None
        extra = code.extras.get(tokens)
        if extra is None or not (extra.is_checked or extra.captured.is_current()):
            captured = capture.capture_definitions(
                needed,
                beside=code.captured,
                notebook=code.notebook,
                optional=self._assigned.__contains__,
                remember=True,
            )
            with self._lock:
                self._admit(captured, setup=False)
            if len(code.extras) >= _MAX_KEPT:
                code.extras.clear()
            extra = code.extras[tokens] = Extra(captured)
        extra.is_checked = True
        return extra

    def _admit(self, captured: Capture, setup: bool) -> None:
        self._vet(captured)
        for key, unit in captured.units.items():
            if key[:2] == (GLOBAL, MAIN) and unit.is_heavy and unit.version:
                self._heavy[str(key.name)] = unit.version
        if setup and not captured.names <= self._used_by_setup:
            self._used_by_setup |= captured.names
            self._recent.clear()
        for function in captured.assigners:
            name, code = function.__qualname__, function.__code__
            self._assigned.update(definitions.names_in(code).stored)
            if name in self._assigners and self._assigners[name].code is not code:
                self._retire(name)
            if name not in self._assigners and not setup:
                self._assigners[name] = _Assigner(code, _owner_of(name), captured.names)
                self._recent.clear()

    def end_assignments(self) -> None:
        """The next call does not see what earlier tasks have assigned with `global`."""
        with self._lock:
            for name in list(self._assigners):
                self._retire(name)

    def _retire(self, name: str) -> None:
        """A function has been defined again, so what it assigned in the workers ends."""
        self._generations.update(definitions.names_in(self._assigners.pop(name).code).stored)
        self._recent.clear()

    def is_news(self, code: Code, notice: str) -> bool:
        """True once for each notice and definition of the function."""
        if (code.family, notice) in self._told:
            return False
        if len(self._told) >= _MAX_TOLD:
            self._told.clear()
        # Holding the code keeps its id from being used again.
        is_code = isinstance(code.definition, types.CodeType)
        self._told[code.family, notice] = code.definition if is_code else None
        return True

    def tidy(self) -> list[tuple[str, int]]:
        """Let go of unused captures. Returns the large globals that workers should drop."""
        now = time.monotonic()
        for key, code in self._recent.copy().items():
            code.used = code.used or now
            if now - code.used > _KEEP_SECONDS:
                self._recent.pop(key, None)
        remembered.release_stale()
        heavy = self._heavy.copy()
        gone = [name for name in heavy if remembered.current_version(name) != heavy[name]]
        for name in gone:
            del self._heavy[name]
        return [(name, heavy[name]) for name in gone]

    def forget_what_lasts(self) -> None:
        """The workers are being replaced, so nothing need stay fresh for what they made."""
        with self._lock:
            self._used_by_setup = frozenset()
            self._assigners.clear()
            self._recent.clear()

    def clear(self) -> None:
        self._recent.clear()


def _owner_of(qualified_name: str) -> object:
    return definitions.main_namespace().get(qualified_name.partition(".")[0])


def _is_constant_partial(function: Any) -> bool:
    return type(function) is functools.partial and is_immutable(
        (function.func, *function.args, *function.keywords.values())
    )


def _title_of_data(function: Any) -> str:
    """What the user calls the data in a partial, a bound method or a callable object."""
    if isinstance(function, functools.partial):
        values = [*function.args, *function.keywords.values()]
        otherwise = f"the partial of `{name_of(function)}`"
    else:
        values = [getattr(function, "__self__", function)]
        otherwise = f"the `{type(values[0]).__name__}` that is called"
    ids = {id(value) for value in values if not is_immutable(value)}
    notebook = definitions.main_namespace().copy()
    names = [f"`{name}`" for name, value in notebook.items() if id(value) in ids and name[0] != "_"]
    return f"{otherwise} ({', '.join(names)})" if names else otherwise
