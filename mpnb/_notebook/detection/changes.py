"""The one answer to "has it changed?": a value is unchanged while it pickles the same.

Two shortcuts keep that cheap. A large container is compared by the identity of its contents (see
`bulk`), and the memory of a large tensor or array by its bytes (see `regions`). Whatever can't be
pickled counts as changed.
"""

import contextlib
import functools
import hashlib
import operator
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mpnb._notebook.detection import bulk, generators
from mpnb._notebook.detection.bulk import Bulk
from mpnb._notebook.detection.immutables import is_immutable, is_immutable_kind
from mpnb._os.handles import view_of
from mpnb._pickling import definitions, regions
from mpnb._pickling.encoder import ATOMS, Encoder, Travel

Check = Callable[[], bool]

_PIECE = 1 << 23  # Bytes.


def unchanged(mapping: Mapping[Any, Any]) -> Check:
    """A check that a mapping still holds the very same objects under the same names."""
    keys, values = list(mapping), list(mapping.values())
    return lambda: list(mapping) == keys and all(map(operator.is_, list(mapping.values()), values))


class StatePickler(Encoder):
    """Pickles one value, but names each large container by a number, and notes what it meets."""

    def __init__(
        self, earlier: Sequence[Bulk], may_lend: bool = True, own_cuda: bool = False
    ) -> None:
        super().__init__(Travel.STARTED, may_lend=may_lend, own_cuda=own_cuda)
        self.for_baseline = False
        self.met: dict[int, Any] = {}
        self.memories: set[int] = set()  # Storages that several tensors may be views of.
        self.bulks: list[Bulk] = []
        self._earlier = iter(earlier)
        self._bulk_numbers: dict[int, int] = {}  # By the id of a container in that bulk.
        self._unlisted = 0  # From this bulk on, inner containers are not yet in that table.

    def persistent_id(self, obj: Any) -> object:
        kind = type(obj)
        if kind in ATOMS:
            return None
        if self.bulks and (number := self._bulk_number(obj)) is not None:
            return number, self.bulks[number].places.get(id(obj), 0)
        if kind in bulk.CONTAINERS:
            if len(obj) >= bulk.LARGE and id(obj) not in self.met and self._set_apart(obj):
                return len(self.bulks) - 1, 0
            if kind is tuple:
                return None
        self.met[id(obj)] = obj
        return None

    def _bulk_number(self, container: Any) -> int | None:
        for number in range(self._unlisted, len(self.bulks)):
            self._bulk_numbers.update(dict.fromkeys(self.bulks[number].places, number))
        self._unlisted = len(self.bulks)
        return self._bulk_numbers.get(id(container))

    def _set_apart(self, container: Any) -> bool:
        earlier = next(self._earlier, None)
        found = bulk.bulk_of(container, earlier, self.for_baseline)
        tables = [table.keys() for table in (self.met, self._bulk_numbers) if table]
        if found is None or not all(ids.isdisjoint(found.places.keys()) for ids in tables):
            self._earlier = iter([earlier, *self._earlier] if earlier else ())
            return False
        self.met[id(container)] = container
        self._bulk_numbers[id(container)] = len(self.bulks)
        self.bulks.append(found)
        self.definitions.update(found.definitions)
        return True

    def place(self, region: regions.Region) -> object:
        self.memories.add(region.storage)
        return super().place(region)

    def mutable_parts(self) -> list[Any]:
        """The objects that another value may have in common with this one, in the order met."""
        kinds = set(map(type, self.met.values()))
        mutable = {kind for kind in kinds if not is_immutable_kind(kind)}
        # A library's class may put one of its own lists into the pickle of each instance.
        bases = {base for kind in mutable for base in kind.__mro__}
        libraries = [base for base in bases if not definitions.is_definition(base)]
        constants = {id(value) for base in libraries for value in vars(base).values()}
        constants.add(id(regions.PLACEHOLDER))
        parts = [part for part in self.met.values() if type(part) in mutable]
        return [
            part
            for part in parts
            if id(part) not in constants and not (callable(part) and is_immutable(part))
        ]


class _Fingerprinter(StatePickler):
    """Copies no memory, and leaves out the state of random generators."""

    def __init__(self, earlier: Sequence[Bulk] = ()) -> None:
        super().__init__(earlier, may_lend=False)
        self.generators: dict[int, Any] = {}
        self.inlines = False
        self.pickle_bytes = self.buffer_bytes = 0
        self._generator_kinds = generators.kinds()

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), self._generator_kinds) and generators.is_generator(obj):
            self.generators[id(obj)] = obj
            return object, ()
        return super().reducer_override(obj)

    def place(self, region: regions.Region) -> object:
        address, nbytes = region.address + region.start, region.stop - region.start
        self.buffer_bytes += nbytes
        if region.fetch:
            return checksum_on_device(region.owner, region.start, region.stop)
        if not nbytes or regions.is_as_sent(address, nbytes):
            return address, nbytes
        return zlib.crc32(view_of(address, nbytes, None))

    def fingerprint(self, value: Any) -> object:
        try:
            data, _ = self.pack(value)
        except Exception:
            return None
        self.pickle_bytes = len(data) + sum(len(each.stored.data) for each in self.bulks)
        return hashlib.sha256(data).digest(), [each.stored for each in self.bulks]


def checksum_on_device(storage: Any, start: int, stop: int) -> list[int]:
    """Fletcher's sums, since copying a model from its GPU after each batch would take too long."""
    import torch

    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[start:stop]
    sums = []
    for piece in data.split(_PIECE):
        running = piece.cumsum(0)
        sums += [running[-1:].sum(), running.sum()]
    return torch.stack(sums).tolist()


class Baseline:
    """A value as it is now, to be compared with itself later. Nothing is kept for sending."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._pickler = pickler = _Fingerprinter()
        pickler.for_baseline = True
        self._fingerprint = pickler.fingerprint(value)
        self.is_known = self._fingerprint is not None
        self.pickle_bytes, self.buffer_bytes = pickler.pickle_bytes, pickler.buffer_bytes
        self.generators = list(pickler.generators.values())
        self.met = pickler.met.values()  # All that it holds, but for atoms and what is in bulks.

    def matches(self) -> bool:
        if not self.is_known:
            return False
        return _Fingerprinter(self._pickler.bulks).fingerprint(self._value) == self._fingerprint

    @functools.cached_property
    def parts(self) -> list[Any]:
        inner = [container for each in self._pickler.bulks for container in each.inner]
        return self._pickler.mutable_parts() + inner

    def private_tensors(self) -> list[Any]:
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        found = [each for each in self.met if issubclass(type(each), tensor)]
        return [each for each in found if not _is_shared(each)]


def _is_shared(tensor: Any) -> bool:
    with contextlib.suppress(Exception):  # A sparse or lazy one has no storage to ask.
        return bool(tensor.is_cpu and tensor.is_shared())
    return False
