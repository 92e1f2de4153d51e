"""Storages that others open by name: CUDA memory, and torch's file_system strategy."""

import functools
import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from mpnb._compat import torch_internals
from mpnb._os import segments
from mpnb._os.handles import Handle
from mpnb._pickling.encoder import Encoder, register

_SMALL = 1 << 20
_BUNDLE_BYTES = 16 << 20


@dataclass
class _Loan:
    """The owner keeps the storage alive for as long as any process holds the lease."""

    address: int
    name: tuple[Any, ...]
    number: int
    lease: "weakref.ref[Handle]"
    held: Handle | None = None  # In a borrower.


class _Bundle:
    """Small storages share a lease, so that thousands of them need few descriptors."""

    def __init__(self) -> None:
        self.storages: list[UntypedStorage] = []
        self.nbytes = 0


_lent: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
_open_bundle: weakref.WeakKeyDictionary[Handle, _Bundle] = weakref.WeakKeyDictionary()


def applies(encoder: Encoder, storage: UntypedStorage) -> bool:
    """Whether a GPU storage is lent. If not, it is copied through the host's memory."""
    if encoder.by_value or (encoder.own_cuda and "mpnb_explicit" not in storage.__dict__):
        return False
    loan: _Loan | None = storage.__dict__.get("mpnb_loan")
    return bool(loan and loan.held) or (encoder.may_lend and not obstacle(storage.device))


@functools.cache
def obstacle(device: torch.device) -> str:
    """Why a device's memory can't be lent safely. Empty if it can."""
    if device.type != "cuda":
        return "only CUDA has a way to"
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
    settings = ",".join(os.environ.get(name, "") for name in names).replace(" ", "")
    if "microsoft" in os.uname().release.lower():
        return "CUDA IPC is not reliable under WSL"
    if "expandable_segments:True" in settings:
        return "CUDA IPC is not reliable with `expandable_segments`"
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the {backend} allocator has no CUDA IPC"
    probe = UntypedStorage(1, device=device)
    try:
        torch_internals.export_cuda(probe)
    except RuntimeError as error:
        return f"CUDA IPC was refused ({str(error).splitlines()[0]})"
    return ""


def finish_work(storage: UntypedStorage) -> None:
    """Wait for every stream of its device, since the receiver knows nothing of them."""
    if storage.is_cuda:
        torch.cuda.synchronize(storage.device)


def reduce(encoder: Encoder, storage: Any) -> Any:
    finish_work(storage)
    loan: _Loan | None = storage.__dict__.get("mpnb_loan")
    if loan and loan.address != storage.data_ptr():
        loan = None
    lease = loan and loan.lease()
    if not (loan and lease):
        export = torch_internals.export_cuda if storage.is_cuda else torch_internals.shared_name
        name, number = (loan.name, loan.number) if loan else (export(storage), _new_number())
        lease = _lease_for(storage)
        loan = storage.mpnb_loan = _Loan(storage.data_ptr(), name, number, weakref.ref(lease))
        _lent[number] = storage
    explicit = "mpnb_explicit" in storage.__dict__
    return _borrowed, (encoder.carry(lease), loan.number, loan.name, storage.is_cuda, explicit)


def _new_number() -> int:
    return int.from_bytes(os.urandom(8))


def _lease_for(storage: UntypedStorage) -> Handle:
    nbytes = max(storage.nbytes(), 512)  # The least that torch allocates.
    if nbytes > _SMALL:
        return segments.lend(storage)
    lease, bundle = next(iter(_open_bundle.items()), (None, None))
    if lease is None or bundle is None or bundle.nbytes > _BUNDLE_BYTES:
        bundle = _Bundle()
        lease = segments.lend(bundle)
        _open_bundle.clear()
        _open_bundle[lease] = bundle
    bundle.storages.append(storage)
    bundle.nbytes += nbytes
    return lease


def _borrowed(key: int, number: int, name: Any, is_cuda: bool, explicit: bool) -> UntypedStorage:
    storage: Any = _lent.get(number)
    if storage is None:
        lease = Handle.find(key)
        storage = (torch_internals.import_cuda if is_cuda else torch_internals.storage_from_name)(
            name
        )
        storage.mpnb_loan = _Loan(storage.data_ptr(), name, number, weakref.ref(lease), lease)
        _lent[number] = storage
    if explicit:
        storage.mpnb_explicit = True
    return storage  # type: ignore[no-any-return]


def _reduce_cuda_event(encoder: Encoder, event: Any) -> Any:
    return _cuda_event, (event.device, event.ipc_handle())


def _cuda_event(device: torch.device, handle: bytes) -> Any:
    return torch.cuda.Event.from_ipc_handle(device, handle)


register(torch.cuda.Event, _reduce_cuda_event)
