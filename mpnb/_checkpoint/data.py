"""Tensors, arrays and frames by their elements, however those are laid out or shared."""

import io
import pickle
import sys
from typing import Any

import xxhash

from mpnb._compat import torch_internals
from mpnb._os.handles import view_of
from mpnb._pickling.plain import all_plain

_LONG = 64  # Elements. From here on, pickling a list in one go is quicker than a step for each.


class RecentDigests:
    """`digest_if_bulk` for a list's items, which often have one large array in common."""

    def __init__(self) -> None:
        self._now: dict[int, tuple[object, bytes]] = {}
        self._before: dict[int, tuple[object, bytes]] = {}

    def next_item(self) -> None:
        self._before, self._now = self._now, {}

    def __call__(self, obj: object) -> bytes | None:
        _, digest = self._now.get(id(obj)) or self._before.get(id(obj)) or (obj, None)
        if digest := digest or digest_if_bulk(obj):
            self._now[id(obj)] = obj, digest
        return digest


def digest_if_bulk(obj: object) -> bytes | None:
    """Of all its elements, if those can be taken at once."""
    return _bulk_digest(obj) if _has_bulk(obj) else None


def _has_bulk(obj: Any) -> bool:
    kind = type(obj)
    if kind in (list, tuple, dict):
        return len(obj) > _LONG and all_plain([*obj, *obj.values()] if kind is dict else list(obj))
    if _is(kind, "numpy", "ndarray"):
        return kind.__module__ == "numpy" and not obj.dtype.hasobject
    return _is(kind, "torch", "Tensor") and _is_dense(obj)


def _bulk_digest(obj: Any) -> bytes:
    if type(obj) in (list, tuple, dict):
        pickler = pickle.Pickler(file := io.BytesIO(), 5)
        pickler.fast = True  # With no memo, it does not matter which equal strings are one object.
        pickler.dump(obj)
        return xxhash.xxh3_128_digest(file.getbuffer())
    if _is(type(obj), "torch", "Tensor"):
        return xxhash.xxh3_128_digest(_bytes_of(obj))
    numpy = sys.modules["numpy"]
    array = numpy.asarray(obj)
    flat = numpy.ascontiguousarray(array.T if array.flags.fnc else array).reshape(-1)
    return xxhash.xxh3_128_digest(flat.view("u1") if flat.nbytes else b"")


def beside_bulk(obj: Any) -> list[Any]:
    """All else that a task can see of it."""
    kind = type(obj)
    if kind in (list, tuple, dict):
        return [kind.__name__]
    if _is(kind, "numpy", "ndarray"):
        return [kind, obj.dtype, obj.shape, obj.flags.fnc]
    axes = sorted(range(obj.ndim), key=obj.stride)
    layout = str(obj.dtype), obj.device.type, obj.is_contiguous() or tuple(axes), *obj.shape
    is_trained = obj.requires_grad and obj.is_leaf
    training = (obj.grad, torch_internals.gradient_hooks(obj)) if is_trained else None
    return [kind, layout, vars(obj) or None, training]


def parts_of(obj: Any) -> list[Any] | None:
    """For the kinds whose own pickles depend on how they were made."""
    kind, pandas = type(obj), sys.modules.get("pandas")
    if _is(kind, "numpy", "ndarray") and kind.__name__ == "ndarray":
        return [kind, obj.dtype, obj.shape, obj.reshape(-1).tolist()]
    if _is(kind, "torch", "TypedStorage"):
        return [kind, obj.dtype, torch_internals.untyped(obj)]
    if _is(kind, "torch", "UntypedStorage"):
        torch = sys.modules["torch"]
        return [kind, torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj)]
    if _is(kind, "pyarrow", "ChunkedArray") or _is(kind, "pyarrow", "Array"):
        return _arrow_parts(obj)
    if not pandas:
        return None
    if kind is pandas.DataFrame:
        columns = [column.array for _, column in obj.items()]
        return [kind, obj.columns, obj.index, obj.attrs or None, *columns]
    if kind is pandas.Series:
        return [kind, obj.name, obj.index, obj.attrs or None, obj.array]
    if issubclass(kind, pandas.arrays.ArrowExtensionArray):
        return [kind, obj.dtype, obj.__arrow_array__()]
    return [kind, obj.to_numpy()] if kind is pandas.arrays.NumpyExtensionArray else None


def is_shared(obj: Any) -> bool:
    """Whether a task's writes to something with a bulk digest would reach this process."""
    if _is(type(obj), "numpy", "ndarray"):
        from mpnb._pickling import arrays

        return bool(obj.flags.writeable) and arrays.is_shared(obj)
    if type(obj) in (list, tuple, dict) or obj.is_meta:
        return False
    from mpnb._pickling import storages

    storage = obj.untyped_storage()
    if not obj.is_cpu:
        return "mpnb_explicit" in vars(storage)
    return bool(
        storages.is_shared(storage)
        or storages.shared_block(storage)
        or storages.mapped_file(storage)
    )


def is_frame(obj: object) -> bool:
    return _is(type(obj), "pandas", "DataFrame") or _is(type(obj), "pandas", "Series")


def memory_of(obj: Any) -> Any:
    """What lives for as long as any view of a tensor or array does."""
    while _is(type(getattr(obj, "base", None)), "numpy", "ndarray"):
        obj = obj.base
    return obj.untyped_storage() if _is(type(obj), "torch", "Tensor") else obj


def _is(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _is_dense(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    is_odd = tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)
    return not is_odd and tensor.layout is torch.strided


def _bytes_of(tensor: Any) -> bytes | memoryview:
    """Not by `numpy()`, after which the tensor could never be resized again."""
    torch = sys.modules["torch"]
    if tensor.is_meta or not tensor.numel():
        return b""
    plain = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)
    dense = plain.cpu().resolve_conj().resolve_neg().contiguous()
    return view_of(dense.data_ptr(), dense.nbytes, dense)


def _arrow_parts(array: Any) -> list[Any]:
    """Its buffers hold more than its elements, and are cut into chunks by chance."""
    pyarrow = sys.modules["pyarrow"]
    whole = pyarrow.chunked_array([array]) if isinstance(array, pyarrow.Array) else array
    batch = pyarrow.record_batch([whole.combine_chunks()], names=["values"])
    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), batch.schema) as stream:
        stream.write(batch)
    return [type(array), xxhash.xxh3_128_digest(sink.getvalue())]
