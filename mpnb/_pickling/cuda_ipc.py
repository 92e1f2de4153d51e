"""Storages that others open by name: CUDA memory, and torch's file_system strategy."""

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
    loan: _Loan | None = storage.__dict__.get("mpnb_loan")
    allowed = encoder.may_lend or bool(loan and loan.held)
    if encoder.own_cuda and "mpnb_explicit" not in storage.__dict__:
        return False
    return allowed and storage.is_cuda and not encoder.by_value


def reduce(encoder: Encoder, storage: Any) -> Any:
    if storage.is_cuda:
        torch.cuda.synchronize(storage.device)  # The receiver's streams know nothing of ours.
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
