"""The variables of a failed child's frames, for a debugger in its parent.

Each is pickled alone, within limits of size and time, and unpickled only if the debugger uses it.
"""

import contextlib
import ctypes
import math
import reprlib
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from mpnb._pickling import definitions, diagnose, regions
from mpnb._pickling.encoder import Encoder, Packed, Travel, unpack

MAX_BYTES = 32 << 20  # For one error.
_SMALL_BYTES = 16 << 10  # Such a value is kept even when larger ones have used that up.
_MAX_SECONDS = 1.2
_SECONDS_EACH = 0.4
_ALWAYS_QUICK = frozenset({float, bool, type(None)})


@dataclass(eq=False, repr=False)
class Variable:
    """In a debugger, it stands for a value that can't be had."""

    text: str
    packed: Packed | None = None

    def __repr__(self) -> str:
        return self.text

    def __getattr__(self, name: str) -> Any:
        raise AttributeError("only its repr came from the child; use breakpoint() to look inside")

    def load(self) -> Any:
        if self.packed:
            packed, self.packed = self.packed, None
            with contextlib.suppress(Exception, SystemExit):
                vars(self)["value"] = unpack(packed)
        return vars(self).get("value", self)


class Variables(dict[str, Any]):
    """A frame's locals."""

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.load() if type(value) is Variable else value

    def __iter__(self) -> Iterator[str]:
        """With this, a copy made by `dict` or `**` goes through `__getitem__`."""
        return super().__iter__()


class Collector:
    """Packs the variables of one error. The most interesting should come first."""

    def __init__(self, childs_own: Mapping[str, object]) -> None:
        self.childs_own = childs_own  # The globals that the notebook lacks, or has otherwise.
        self._room = MAX_BYTES
        self._deadline = time.monotonic() + _MAX_SECONDS
        self._seen: dict[int, tuple[object, Variable]] = {}

    def pack(self, values: Mapping[str, object]) -> dict[str, object]:
        return {name: self._pack(value) for name, value in list(values.items())}

    def _pack(self, value: object) -> object:
        if type(value) in _ALWAYS_QUICK or (type(value) is int and value.bit_length() < 64):
            return value
        if id(value) not in self._seen:
            draft = Variable(f"<{type(value).__qualname__} object>")
            if (seconds := min(_SECONDS_EACH, self._deadline - time.monotonic())) > 0:
                # The value's own code may never return, as when it waits for a GPU that is stuck.
                thread = threading.Thread(target=self._fill, args=(draft, value), daemon=True)
                with contextlib.suppress(RuntimeError):  # No thread can be had.
                    thread.start()
                    thread.join(seconds)
                if thread.is_alive():
                    _abort(thread)
            self._seen[id(value)] = value, Variable(draft.text, draft.packed)
        return self._seen[id(value)][1]

    def _fill(self, variable: Variable, value: object) -> None:
        meter = _Meter(max(self._room, _SMALL_BYTES))
        try:
            variable.packed = _BoundedEncoder(meter).pack(value)
            self._room -= meter.used
        except _Aborted:
            return
        except BaseException:
            pass
        with contextlib.suppress(BaseException):
            if variable.packed:  # Its repr is needed only if it can't be unpickled.
                variable.text = diagnose.short_repr(value)
            else:
                variable.text = _Repr(is_vast=meter.is_pickle_too_long).repr(value)


class _Aborted(BaseException):
    pass


def _abort(thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Aborted)
    )


class _Meter(list[bytes]):
    """The chunks of a pickle. It ends the pickling as soon as there are too many bytes."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used, self.is_pickle_too_long = limit, 0, False

    def append(self, chunk: bytes) -> None:
        self.is_pickle_too_long = self.used + len(chunk) > self.limit
        self.count_bytes(len(chunk))
        super().append(chunk)

    def count_bytes(self, nbytes: int) -> None:
        self.used += nbytes
        if self.used > self.limit:
            raise OverflowError


class _BoundedEncoder(Encoder):
    """Makes plain bytes, which hold no descriptor and outlive the child."""

    _inline_below = 2 * MAX_BYTES

    def __init__(self, meter: _Meter) -> None:
        self._meter = meter
        super().__init__(Travel.STARTED, may_lend=False)
        self.by_value = True

    def _new_chunks(self) -> list[bytes]:
        return self._meter

    def place(self, region: regions.Region) -> object:
        view = region.layout
        nbytes = math.prod(view.shape) * view.itemsize if view else region.stop - region.start
        self._meter.count_bytes(nbytes)
        return super().place(region)

    def reducer_override(self, obj: Any) -> Any:
        nn = sys.modules.get("torch.nn")
        if nn and isinstance(obj, nn.parallel.DistributedDataParallel):  # It needs its group.
            return nn.ModuleDict, ({"module": obj.module},)
        is_definition = isinstance(obj, definitions.KINDS) and definitions.is_definition(obj)
        if is_definition and definitions.token_of(obj) not in definitions.received:
            return cloudpickle.Pickler.reducer_override(self, obj)  # The child has made it.
        return super().reducer_override(obj)


class _Repr(reprlib.Repr):
    repr_bytes = repr_bytearray = reprlib.Repr.repr_str

    def __init__(self, is_vast: bool) -> None:
        super().__init__()
        self.maxstring, self.maxother, self.maxlevel = 200, 4000, 3
        self._is_vast = is_vast

    def repr_instance(self, obj: Any, level: int) -> str:
        """The repr of a vast object may be as vast, unless it is one that abridges itself."""
        if self._is_vast and level == self.maxlevel and not hasattr(obj, "shape"):
            return object.__repr__(obj)
        return super().repr_instance(obj, level)
