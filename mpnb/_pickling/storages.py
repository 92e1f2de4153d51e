"""Torch storages in shared memory: moving one there, naming it, and finding it again.

A storage's Python object lives as long as any tensor on it, so its attributes hold what mpnb
knows of it.
"""

import errno
import functools
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from mpnb._compat import torch_internals
from mpnb._os import mappings, segments, system
from mpnb._os.handles import Block, BlockName, Handle, view_of

_CAN_SWAP = torch_internals.can_swap_memory()

# A WeakValueDictionary would add a tenth to the cost of sending a small tensor.
_by_name: dict[BlockName, "weakref.ref[UntypedStorage]"] = {}
_lock = threading.RLock()


@dataclass(slots=True)
class Home:
    """Where a shared storage lives."""

    block: Block
    address: int
    former: object = None  # Its old memory, while an array may still point there.


def _yes() -> bool:
    return True


def _enter(name: BlockName, storage: UntypedStorage) -> None:
    _by_name[name] = weakref.ref(storage, functools.partial(_by_name.pop, name))


def known() -> list[UntypedStorage]:
    """The shared storages that have been named in a message, or moved by mpnb."""
    storages = (reference() for reference in _by_name.copy().values())
    return [storage for storage in storages if storage is not None]


def _settle(storage: Any, block: Block, former: object = None) -> None:
    storage.mpnb_home = Home(block, storage.data_ptr(), former)
    # torch recognizes only its own mappings, and would move the storage out of this one.
    storage.is_shared = _yes
    storage.share_memory_ = weakref.ref(storage)  # A call that returns the storage, with no cycle.
    if block.offset == 0:
        torch_internals.offer_file(storage, block.handle.fd)
    _enter(block.name, storage)


def over(view: memoryview) -> UntypedStorage:
    storage: Any = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
    if not _CAN_SWAP:  # Then sharing would unmap it, under any array that points there.
        storage.mpnb_view = view
    return storage  # type: ignore[no-any-return]


def _over_block(block: Block) -> UntypedStorage:
    handle, offset, nbytes = block
    if not offset:
        return over(block.shared_view())
    # Slicing one storage over the whole slab is several times cheaper than a new view.
    slab: Any = handle.storage_ref and handle.storage_ref()
    if slab is None:
        address = handle.address()
        assert handle.mapping
        slab = over(view_of(address, handle.mapping.size, handle))
        handle.storage_ref = weakref.ref(slab)
    return slab[offset : offset + nbytes]  # type: ignore[no-any-return]


def home_of(storage: Any) -> Home | None:
    home: Home | None = storage.__dict__.get("mpnb_home")
    return home if home and home.address == storage.data_ptr() else None


def is_from_another_process(storage: UntypedStorage) -> bool:
    """Whether a storage that has just arrived is the sender's memory, and not a copy of it."""
    return "mpnb_home" in storage.__dict__ or "mpnb_loan" in storage.__dict__


def shared_block(storage: UntypedStorage) -> Block | None:
    """The block that holds this CPU storage, if it is shared through a descriptor."""
    home = home_of(storage)
    if home:
        return home.block
    nbytes = storage.nbytes()
    if not nbytes:
        return None
    if torch_internals.torch_shares(storage):
        return _borrow(storage)
    # `torch.from_numpy` on a shared array gives shared memory that no storage knows of.
    return None if storage.resizable() else Block.containing(storage.data_ptr(), nbytes)


def is_shared(storage: UntypedStorage) -> bool:
    return bool(home_of(storage)) or torch_internals.torch_shares(storage)


def mapped_file(storage: UntypedStorage) -> mappings.FileMapping | None:
    """The file that writes to a storage reach, as after `torch.from_numpy` of a memmap."""
    if storage.resizable() or not storage.nbytes() or is_shared(storage):
        return None
    mapping = mappings.under(storage, storage.data_ptr())
    return mapping if mapping and mapping.shared and mapping.writable else None


def _borrow(storage: UntypedStorage) -> Block | None:
    fd = torch_internals.shared_file(storage)
    if fd is None:
        return None
    stat = os.fstat(fd)
    key = hash((stat.st_dev, stat.st_ino or id(storage))) & (1 << 63) - 1
    block = Block(Handle(fd, 0, owner=storage).renamed(key), 0, storage.nbytes())
    _enter(block.name, storage)
    return block


def share(
    storage: Any, tensor: torch.Tensor | None = None, *, explicit: bool = False
) -> Block | None:
    """Move a CPU storage into shared memory, in place, so that all of its views follow.

    Returns its block, if this has put it in one.
    """
    nbytes = storage.nbytes()
    with _lock:
        if not nbytes:
            storage.is_shared = _yes
        elif is_shared(storage):
            pass
        elif not storage.resizable() and (block := shared_block(storage)):
            _settle(storage, block)
        elif (mapping := mapped_file(storage)) and mapping.reopen():
            storage.is_shared = _yes
        elif _CAN_SWAP:
            pointed_at = _may_be_pointed_at(tensor)
            block = segments.store(storage.data_ptr(), nbytes, reuse=not explicit)
            other = _over_block(block)
            torch_internals.swap_memory(storage, other)
            _settle(storage, block, other if pointed_at else None)
            return block
        elif tensor is not None and _can_be_rebound(storage, tensor):
            block = segments.store(storage.data_ptr(), nbytes, reuse=not explicit)
            other = _over_block(block)
            _settle(other, block)
            storage.mpnb_successor = other
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(other, *layout)
            return block
        else:
            _share_in_dev_shm(storage, tensor)
    return None


def _can_be_rebound(storage: UntypedStorage, tensor: torch.Tensor) -> bool:
    """On older torch a storage's memory can't be swapped, but its only tensor can leave it."""
    odd = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_inference()
    alone = torch_internals.count_users(storage) == 1 and not _may_be_pointed_at(tensor)
    return alone and not odd and not torch.is_inference_mode_enabled()


def _share_in_dev_shm(storage: Any, tensor: torch.Tensor | None) -> None:
    if _may_be_pointed_at(tensor):
        storage.mpnb_former = torch_internals.keep_memory(storage)
    try:
        with system.naming_the_descriptor_limit():
            storage.share_memory_()
    except RuntimeError as error:
        if os.strerror(errno.ENOSPC) not in str(error):
            raise
        raise MemoryError(
            f"/dev/shm has no room for {storage.nbytes():,} bytes, and torch {torch.__version__} "
            "can share a tensor that has views nowhere else; share a `.clone()`, upgrade torch, "
            "or enlarge /dev/shm (Docker's --shm-size)"
        ) from None


def _may_be_pointed_at(tensor: torch.Tensor | None) -> bool:
    return tensor is None or torch_internals.may_be_exported(tensor)


def attach(name: BlockName) -> UntypedStorage:
    """The storage for a block that a message names: the one already here, if there is one."""
    reference = _by_name.get(name)
    storage = reference() if reference else None
    if storage is None or not is_shared(storage):
        block = Block.named(*name)
        storage = _over_block(block)
        _settle(storage, block)
    return storage


def shared_copy(address: int, nbytes: int) -> UntypedStorage:
    block = segments.store(address, nbytes, reuse=False)
    return attach(block.name)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
