"""What tasks write into their tensor arguments comes back to the caller.

The worker lists the elements that differ from what it was sent. The caller collects those lists,
refuses any two that meet, and copies them into its tensors: all of them, or none.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from mpnb._pickling import diagnose
from mpnb._pickling.encoder import Encoder
from mpnb._pickling.regions import Arrival, Originals, Source
from mpnb.errors import WriteConflict

if TYPE_CHECKING:
    from mpnb._pickling.elements import Claims, Edit

Subject = Callable[[object], str]


class Patch(NamedTuple):
    """The changed elements of one piece of an entry."""

    entry: int
    offset: int  # Bytes from the entry's start.
    width: int  # Bytes of an element.
    mask: Source  # A bit for each element, set if it changed.
    values: Source


class Changes(NamedTuple):
    patches: list[Patch]


def changes(arrivals: Sequence[Arrival], encoder: Encoder) -> Changes | None:
    """In the worker: what has been written to an item's tensors. `encoder` carries large parts."""
    writable = [arrival for arrival in dict.fromkeys(arrivals) if arrival.entry.itemsize]
    if not writable:
        return None
    from mpnb._pickling import elements, views  # They import torch.

    patches = []
    for arrival in writable:
        for offset, former, present in arrival.differences(views.with_assigned_data(arrival)):
            width, mask, values = elements.compare(former, present, arrival.entry.itemsize)
            if values:
                sources = encoder.store(mask), encoder.store(values)
                patches.append(Patch(arrival.number, offset, width, *sources))
    return Changes(patches) if patches else None


class Writes:
    """In the caller: the changes that are waiting to be copied back."""

    def __init__(self) -> None:
        self._edits: list[tuple[Edit, object, Subject]] = []  # Each with its item.
        self._claims: Claims = {}

    def add(self, originals: Originals, changes: Changes, subject: Subject) -> None:
        """Take one item's changes, or raise and take none. Its message's handles must be held."""
        from mpnb._pickling import elements

        edits = [
            elements.Edit(originals.by_entry[patch.entry], *patch[1:]) for patch in changes.patches
        ]
        for edit in edits:
            if not edit.is_writable():
                what = _describe(edit, originals.item, subject)
                raise WriteConflict(f"{what}, but its memory is read-only; write to a `.clone()`")
            if edit.is_claimed(self._claims):
                raise _conflict(edit, originals.item, subject, "that another item changed too")
            if not edit.finds_former_values():
                raise _conflict(edit, originals.item, subject, _MEANWHILE)
        for edit in edits:
            edit.claim(self._claims)
            self._edits.append((edit, originals.item, subject))

    def apply(self) -> None:
        """Copy everything back, or raise and leave the caller's tensors as they were."""
        edits, self._edits = self._edits, []
        self._claims.clear()
        made: list[Edit] = []
        try:
            # Each is checked just before it is made, since two storages may lie on one array.
            for edit, item, subject in edits:
                if not edit.finds_former_values():
                    raise _conflict(edit, item, subject, _MEANWHILE)
                made.append(edit)
                edit.make()
        except BaseException:
            for edit in reversed(made):
                edit.undo()
            raise


_MEANWHILE = "that the caller, or another task, has changed since the call"


def _describe(edit: "Edit", item: object, subject: Subject) -> str:
    argument = edit.arguments[0]
    path = diagnose.path_to(item, argument)
    where = f" (`argument{path}`)" if path else ""
    return f"{subject(argument)} wrote to {diagnose.short_repr(argument)}{where}"


def _conflict(edit: "Edit", item: object, subject: Subject, clause: str) -> WriteConflict:
    return WriteConflict(
        f"{_describe(edit, item, subject)}, in elements {clause}. For independent runs, have the "
        "task work on `copy.deepcopy` of its argument; to work on it together, `mpnb.share` it"
    )
