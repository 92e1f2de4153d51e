"""`shared_memory`: what is shared, under which name, and who holds it."""

import contextlib
import gc
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

from mpnb._compat import torch_internals
from mpnb._notebook.state import remembered
from mpnb._os import handles, record, segments, system
from mpnb._pickling import definitions, snapshots
from mpnb._pickling.encoder import ATOMS
from mpnb.status import SharedBlock, SharedMemory

_MAX_DEPTH = 4
_MAX_PARTS = 2000


def shared_memory(*, thorough: bool = True) -> SharedMemory:
    """A snapshot of the shared tensors and arrays that this process holds.

    torch keeps no list of what `share_memory_()` has shared, so all objects are searched for it.
    Without `thorough` only the notebook's variables are, which takes far less time.
    """
    remembered.release_stale()
    children = {link.pid: numbers for link, numbers in list(record.of_children.items())}  # type: ignore[attr-defined]
    spare = segments.spare_bytes() + sum(each[record.SPARE_BYTES] for each in children.values())
    has_torch = hasattr(sys.modules.get("torch"), "compile")
    blocks = tuple(_blocks([pid for pid in children if pid], thorough) if has_torch else ())
    return SharedMemory(blocks, _other_bytes(has_torch), spare, system.available_memory())


def _other_bytes(has_torch: bool) -> int:
    """What is held besides the blocks: copies of large values, and the rest of blocks' slabs."""
    copies = [snapshot.block for snapshot in list(snapshots.by_origin.values())]
    held = handles.bytes_held() + sum(block.nbytes for block in copies if not block.handle.mapping)
    if has_torch:
        from mpnb._pickling import storages

        held -= sum(each.nbytes() for each in storages.known() if storages.home_of(each))
    return max(0, held)


def _blocks(children: list[int], thorough: bool) -> Iterator[SharedBlock]:
    import torch

    from mpnb._pickling import storages

    found: dict[int, tuple[Any, str | None, Any]] = {}  # By address: storage, name, example.

    def note(storage: Any, name: str | None = None, view: Any = None) -> None:
        if storage.device.type == "cpu" and storage.nbytes() and storage.is_shared():
            _, _, best = found.get(storage.data_ptr(), (None, None, None))
            if best is None or (name and view.nbytes > best.nbytes):
                found[storage.data_ptr()] = storage, name, view

    unnamed = [(None, each) for each in _every(torch.Tensor)] if thorough else []
    for name, view in itertools.chain(_variables(torch), unnamed):
        base = view
        while not isinstance(base, torch.Tensor | None):
            base = getattr(base, "base", None)
        with contextlib.suppress(
            RuntimeError, NotImplementedError, ValueError
        ):  # It has no storage.
            if base is not None:
                note(base.untyped_storage(), name, view)
    for storage in storages.known():
        note(storage)
    mapped = {pid: system.mapped_inodes(pid) for pid in children} if found else {}
    for storage, name, view in found.values():
        home = storages.home_of(storage)
        fd = home.block.handle.fd if home else torch_internals.shared_file(storage)
        inode = None if fd is None else os.fstat(fd).st_ino
        holders = os.getpid(), *(pid for pid, inodes in mapped.items() if inode in inodes)
        shape = None if view is None else tuple(view.shape)
        dtype = None if view is None else str(view.dtype).removeprefix("torch.")
        yield SharedBlock(name, shape, dtype, storage.nbytes(), holders)


def _every(kind: type) -> list[Any]:
    objects = gc.get_objects()
    kinds = {each for each in set(map(type, objects)) if kind in each.__mro__}
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def _variables(torch: Any) -> Iterator[tuple[str, Any]]:
    """The notebook's tensors and arrays with their paths, the shortest first."""
    import numpy

    level = [
        (name, value)
        for name, value in list(definitions.main_namespace().items())
        if not name.startswith("_") and name not in ("In", "Out", "exit", "quit")
    ]
    for _ in range(_MAX_DEPTH):
        deeper: list[tuple[str, Any]] = []
        for path, value in level:
            if issubclass(type(value), torch.Tensor | numpy.ndarray):
                yield path, value
            elif type(value) not in ATOMS and len(deeper) < 5 * _MAX_PARTS:
                with contextlib.suppress(RuntimeError):  # Another thread is changing it.
                    parts = itertools.islice(_parts(torch, value), _MAX_PARTS)
                    deeper += [(path + step, part) for step, part in parts]
        level = deeper


def _parts(torch: Any, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        named = itertools.chain(value.named_parameters(), value.named_buffers())
        yield from ((f".{name}", tensor) for name, tensor in named)
    elif issubclass(kind, torch.optim.Optimizer):
        yield from ((f".state[{index}]", state) for index, state in enumerate(value.state.values()))
    elif issubclass(kind, dict):
        pairs = itertools.islice(value.items(), _MAX_PARTS)
        yield from (
            (f"[{key!r}]", part)
            for key, part in pairs
            if type(key) in (str, int) and type(part) not in ATOMS
        )
    elif issubclass(kind, list | tuple):
        numbered = enumerate(value[:_MAX_PARTS])
        yield from ((f"[{index}]", part) for index, part in numbered if type(part) not in ATOMS)
    elif kind.__module__ == "__main__" or issubclass(kind, torch.utils.data.Dataset):
        yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
