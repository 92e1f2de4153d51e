"""What may go to another host, and in what form."""

import functools
import sys
import weakref
from collections.abc import Mapping
from multiprocessing.managers import BaseProxy
from multiprocessing.process import AuthenticationString  # type: ignore[attr-defined]
from typing import Any, NoReturn

from mpnb._cluster.files import Excerpt
from mpnb._notebook.state.capture import GLOBAL, ROOT, Capture, Key, Unit
from mpnb._notebook.surroundings import environment
from mpnb._os import segments
from mpnb._os.handles import Block
from mpnb._pickling.encoder import Encoder, Packed, Travel
from mpnb._pickling.primitives import Shared
from mpnb._protocol import ToChild
from mpnb.errors import SerializationError

_SPILL_FROM = 1 << 12
_RECENT_PAYLOADS = 8


class Cargo:
    """One transport's checks, and its memory of what it has prepared."""

    def __init__(self) -> None:
        self._vetted: weakref.WeakSet[Unit] = weakref.WeakSet()
        self._spill = functools.lru_cache(_RECENT_PAYLOADS)(segments.store_bytes)

    def vet(self, captured: Capture) -> None:
        self._vet({unit: _title(key) for key, unit in captured.units.items()})
        self._vet({unit: f"`{name}`" for name, unit in environment.current().units.items()})

    def _vet(self, titles: Mapping[Unit, str]) -> None:
        for unit, title in titles.items():
            suspect = unit.handles or b"multiprocessing" in unit.packed[0]
            if suspect and unit not in self._vetted:
                _Refusing(title).visit(unit.value)
                self._vetted.add(unit)

    def spill(self, message: Any) -> tuple[ToChild, Block | None]:
        """A large payload goes as a block, which a host gets only once."""
        payload = getattr(message, "payload", None)
        if payload is None or len(payload) < _SPILL_FROM:
            return message, None
        return message._replace(payload=b""), self._spill(payload)

    def clear(self) -> None:
        self._spill.cache_clear()


def _title(key: Key) -> str:
    if key[0] == GLOBAL:
        return f"the global `{key[2]}`"
    if key == ROOT:
        return "the function, or an argument that it starts with,"
    return f"the attribute `{key[2]}`" if isinstance(key[2], str) else "an outer variable"


class _Refusing(Encoder):
    """Raises for anything that works only among the processes of one machine."""

    def __init__(
        self, subject: str, travel: Travel = Travel.RETURNED, steady: bool = False
    ) -> None:
        super().__init__(travel, steady=steady)
        self._subject = subject

    def reducer_override(self, obj: Any) -> Any:
        if _is_tensor(obj) and obj.is_cuda:
            self._refuse(
                "a CUDA tensor", "send `.cpu()`, and use `.to(mpnb.worker().device)` there"
            )
        reduced = super().reducer_override(obj)
        # Descriptors for values come later, so one that is here now is for something shared.
        if self.handles or isinstance(obj, Shared | BaseProxy | AuthenticationString):
            if _is_tensor(obj) or hasattr(obj, "__array_interface__"):
                self._refuse(
                    f"a {type(obj).__name__} in shared memory",
                    "send a private copy, as from `copy.deepcopy`, and return what has changed",
                )
            self._refuse(f"a {type(obj).__name__}", "use arguments and return values in its place")
        return reduced

    def _refuse(self, what: str, advice: str) -> NoReturn:
        raise SerializationError(
            f"{self._subject} is or holds {what}, which can't reach a cluster's hosts; {advice}"
        )


class ItemEncoder(_Refusing):
    def __init__(self, steady: bool) -> None:
        super().__init__("the task's argument", Travel.ARGUMENT, steady)

    def pack(self, obj: object) -> Packed:
        packed = super().pack(obj)
        # The rest of their files holds other items, which may go to other hosts.
        self.handles = {id(each): Excerpt(each.block) for each in self.snapshots}
        return packed


def _is_tensor(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))
