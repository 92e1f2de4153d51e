"""What may go to another host, and in what form."""

import contextlib
import functools
import pickle
import sys
import sysconfig
import weakref
from collections.abc import Mapping
from multiprocessing.managers import BaseProxy
from multiprocessing.process import AuthenticationString  # type: ignore[attr-defined]
from pathlib import Path
from typing import Any, NoReturn

from mpnb._cluster.files import Excerpt
from mpnb._notebook import environment
from mpnb._notebook.capture import GLOBAL, ROOT, Capture, Key, Unit
from mpnb._os import segments
from mpnb._os.channel import Message
from mpnb._os.handles import Block
from mpnb._pickling.encoder import Encoder, Packed, Travel
from mpnb._pickling.glossary import Glossary
from mpnb._pickling.primitives import Shared
from mpnb.errors import SerializationError

_SPILL_FROM = 1 << 12
_RECENT_PAYLOADS = 8


class Cargo:
    """One transport's checks, and its memory of what it has prepared."""

    def __init__(self) -> None:
        self._vetted: weakref.WeakSet[Unit] = weakref.WeakSet()
        self._spill = functools.lru_cache(_RECENT_PAYLOADS)(segments.store_bytes)
        self._export = functools.lru_cache(_RECENT_PAYLOADS)(_export_environment)

    def vet(self, captured: Capture) -> None:
        self._vet({unit: _title(key) for key, unit in captured.units.items()})
        self._vet({unit: f"`{name}`" for name, unit in environment.current().units.items()})

    def _vet(self, titles: Mapping[Unit, str]) -> None:
        for unit, title in titles.items():
            suspect = unit.handles or b"multiprocessing" in unit.packed[0]
            if suspect and unit not in self._vetted:
                _Refusing(title).visit(unit.value)
                self._vetted.add(unit)

    def prepare(self, message: Message) -> tuple[Message, dict[int, Block]]:
        """The message for a host, and its large fields as blocks, which a host gets only once."""
        if message[0] == "environment":
            message = "environment", self._export(message[1])
        spilled = {
            at: self._spill(field)
            for at, field in enumerate(message)
            if type(field) is bytes and len(field) >= _SPILL_FROM
        }
        return tuple(None if at in spilled else each for at, each in enumerate(message)), spilled

    def clear(self) -> None:
        self._spill.cache_clear()
        self._export.cache_clear()


def _title(key: Key) -> str:
    if key[0] == GLOBAL:
        return f"the global `{key[2]}`"
    if key == ROOT:
        return "the function, or an argument that it starts with,"
    return f"the attribute `{key[2]}`" if isinstance(key[2], str) else "an outer variable"


def _export_environment(payload: bytes) -> bytes:
    """Leave out the variables, which may hold secrets, and add the text of the user's modules."""
    values, overlays, patches = pickle.loads(payload)
    del values["environ"]
    values["path"] = [entry for entry in values["path"] if not _holds_libraries(entry)]
    values["sources"] = sources = {}
    for file, *_ in overlays.values():
        with contextlib.suppress(OSError):
            sources[file] = Path(file).read_bytes()
    return pickle.dumps((values, overlays, patches), 5)


def _holds_libraries(folder: str) -> bool:
    return "-packages" in folder or folder.startswith(sysconfig.get_path("stdlib"))


class _Refusing(Encoder):
    """Raises for anything that works only among the processes of one machine."""

    def __init__(self, subject: str) -> None:
        super().__init__(Travel.RETURNED)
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
    """Packs a task's arguments as values. The worker checks that they stay as they are."""

    def __init__(self) -> None:
        super().__init__("the task's argument")
        self.inlines = False  # The check needs their arrivals.

    def reducer_override(self, obj: Any) -> Any:
        self.by_value = _is_tensor(obj) and _was_shared_in_passing(obj)
        return super().reducer_override(obj)

    def pack(self, obj: object, glossary: Glossary | None = None) -> Packed:
        packed = super().pack(obj, glossary)
        # The rest of their files holds other items, which may go to other hosts.
        self.handles = {id(each): Excerpt(each.block) for each in self.snapshots}
        return packed


def _is_tensor(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))


def _was_shared_in_passing(tensor: Any) -> bool:
    """Whether it is shared only because it was once sent to a local process."""
    import torch

    from mpnb._pickling import storages

    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_cpu:
        return False
    storage = tensor.untyped_storage()
    return storages.home_of(storage) is not None and "mpnb_explicit" not in vars(storage)
