"""In a child: its counterpart of each object that the notebook's modules hold."""

import types
from dataclasses import dataclass, field
from typing import Any

from mpnb._notebook.detection import generators
from mpnb._notebook.detection.bulk import Bulk
from mpnb._notebook.detection.changes import Baseline
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._notebook.detection.surface import Surface
from mpnb._notebook.detection.training import Weights
from mpnb._notebook.state import restore
from mpnb._notebook.state.restore import Restored
from mpnb._notebook.surroundings import places, values
from mpnb._notebook.surroundings.modules import Overlay
from mpnb._notebook.surroundings.values import Author, Group
from mpnb._pickling.definitions import EMPTY


@dataclass(eq=False)
class _Twin:
    obj: Any
    title: str  # Of the place that its group was loaded for.
    place: int  # In that group.
    group: Group | None  # That it was made from. None once a task has spoiled it.
    baseline: Baseline | None = None  # None if it can't change, or is set-up code's own.
    held: list[object] = field(default_factory=list)
    surface: Surface | None = None  # If a task's change to it deserves a notice.


_groups: dict[int, Group] = {}  # The notebook's, by the serial of each member.
_twins: dict[int, _Twin] = {}
_offered: dict[int, Any] = {}  # What this child's own imports have made in their places.
_watch: values.Watch | None = None
_claimed: set[int] = set()  # The ids of the twins' objects.
_with_tensors: dict[int, Weights] = {}
trained: set[int] = set()  # Those that this call's tasks change. Each item gets them anew.
_unseeded: list[Any] = []
reseeds = False  # Ranks, processes and initializers get exact copies of random generators.


def expect(groups: list[Group]) -> None:
    global _groups, _watch
    _groups = {serial: group for group in groups for serial in group.versions}
    for serial in _twins.keys() - _groups.keys():
        _drop(serial)
        _watch = None


def _drop(serial: int) -> None:
    if twin := _twins.pop(serial, None):
        _claimed.discard(id(twin.obj))
        generators.in_modules.pop(f"{twin.title} {twin.place}", None)
        _with_tensors.pop(serial, None)


def seed_generators() -> None:
    if reseeds and _unseeded:
        generators.reseed(_unseeded, None, "")
        _unseeded.clear()


def version(serial: int) -> int:
    return _groups[serial].versions[serial]


def size(serial: int) -> int:
    return _groups[serial].sizes.get(serial, 0)


def stale() -> set[int]:
    return {serial for serial, twin in _twins.items() if twin.group != _groups[serial]}


def offer(module: types.ModuleType, overlay: Overlay) -> None:
    for path, serial in overlay.entries.items():
        if isinstance(serial, int) and serial not in _twins and path not in overlay.changed:
            _offered.setdefault(serial, places.read(module, path))


def withdraw_offers() -> None:
    _offered.clear()


def get(serial: int, title: str) -> Any:
    global _watch
    group, twin = _groups[serial], _twins.get(serial)
    if twin and twin.group == group:
        return twin.obj
    _watch = None
    code: list[object] = [Restored(payload) for payload in group.code]
    if twin and twin.group and twin.group.versions == group.versions:  # Only its code has changed.
        twin.group, twin.held = group, [*code, twin.held[-1]]
        return twin.obj
    olds = [_twins[each].obj if each in _twins else _unclaimed(each) for each in group.versions]
    bulks: list[Bulk] = []
    # An object that is right already stays, since anything may refer to it.
    objects = olds if not twin and group.equals(olds) else group.load(bulks)
    if len(objects) == 1 and _take_contents(olds[0], objects[0]):
        objects = olds
    for place, (each, old, obj) in enumerate(zip(group.versions, olds, objects, strict=True)):
        baseline = None if is_immutable(obj) else Baseline(obj)
        if old is not obj and baseline:  # A notebook's global may be another name for it.
            for key in [key for key, held in restore.held.items() if held.value is old]:
                restore.forget(key)
        _drop(each)
        _twins[each] = _Twin(obj, title, place, group, baseline, [*code, bulks])
        _claimed.add(id(obj))
        if baseline and "._" not in title:  # A private name is likely a cache.
            _twins[each].surface = Surface(obj, baseline)
        if baseline and (weights := Weights.of(baseline)):
            _with_tensors[each] = weights
        if baseline and baseline.generators:
            generators.in_modules[f"{title} {place}"] = baseline.generators
            _unseeded.extend(baseline.generators)
    return _twins[serial].obj


def _unclaimed(serial: int) -> Any:
    """Two places that were one at the import may have parted since."""
    obj = _offered.get(serial, EMPTY)
    return EMPTY if id(obj) in _claimed else obj


def _take_contents(old: Any, new: Any) -> bool:
    """Update a container in place, since a default argument or a closure may hold it."""
    if type(old) is not type(new) or old is new:
        return False
    if type(old) is list:
        old[:] = new
        return True
    if values.is_record(old):
        old, new = vars(old), vars(new)
    if type(old) not in (dict, set):
        return False
    old.clear()
    old.update(new)
    return True


def find_trained() -> list[str]:
    """The titles of the values whose tensors have just been found changed."""
    titles = []
    for serial, weights in _with_tensors.items():
        twin = _twins[serial]
        if serial not in trained and twin.baseline and weights.have_changed():
            trained.update(_groups[serial].versions)
            titles.append(twin.title)
    return titles


def find_changed() -> list[str]:
    """The titles of the other values that this call's tasks have changed."""
    if _watch and _watch.is_same():
        return []
    titles = (
        twin.title
        for serial, twin in _twins.items()
        if serial not in trained and twin.baseline and twin.baseline.is_known
        if twin.surface and not twin.baseline.matches() and twin.surface.shows_the_change()
    )
    return list(dict.fromkeys(titles))


def spoil(serials: set[int]) -> None:
    for serial in serials & _twins.keys():
        _twins[serial].group = None


def review(author: Author) -> set[int]:
    """The objects that have been changed in place, and must be loaded again."""
    global _watch
    trained.clear()
    if _watch and _watch.is_same():
        return set()
    _watch, spoiled = None, set[int]()
    for twin in _twins.values():
        if twin.group and twin.baseline and not twin.baseline.matches():
            if author is Author.SETUP:
                twin.baseline = None
            else:
                spoiled.update(twin.group.versions)
    spoil(spoiled)
    return spoiled


def note() -> None:
    global _watch
    if _watch is None:
        baselines = [twin.baseline for twin in _twins.values() if twin.baseline]
        _watch = values.Watch([(values.plain_parts(each), each.matches) for each in baselines])
