"""What is different for a child whose notebook is on another host."""

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from mpnb._child import tasks
from mpnb._child.batch import Order
from mpnb._child.parent import Parent
from mpnb._notebook import settings
from mpnb._os.handles import Block, libc
from mpnb._pickling import encoder, regions
from mpnb.errors import SerializationError


def serve(link: Parent) -> int:
    (_, name), _ = link.receive()
    encoder.parent_is_remote = True
    _follow_the_notebook_where_possible()
    entry = pkgutil.resolve_name(name)
    return _CheckedLoop(link).run() if entry is tasks.serve else int(entry(link))


def _follow_the_notebook_where_possible() -> None:
    """This host may lack the notebook's folders, and has libraries of its own."""
    table, own_directory, own_path = settings.PYTHON, os.getcwd(), sys.path[:]
    write_path = table["path"].write

    def enter(directory: str | None, _: object) -> None:
        try:
            os.chdir(directory or own_directory)
        except OSError:
            os.chdir(own_directory)

    def extend(new: list[str], old: list[str] | None) -> None:
        write_path([*dict.fromkeys(new + own_path)], old and old + own_path)

    table["directory"] = table["directory"]._replace(write=enter)
    table["path"] = table["path"]._replace(write=extend)


class _CheckedLoop(tasks.Loop):
    """Fails a task that writes to a tensor argument, since the write can't reach its caller."""

    def __init__(self, link: Parent) -> None:
        super().__init__(link)
        self._arrivals: set[regions.Arrival] = set()

    def arrivals(self, table: regions.Table) -> list[regions.Arrival]:
        arrivals = super().arrivals(table)
        self._arrivals.update(arrivals)
        return arrivals

    def prepare(self, order: Order) -> tuple[Callable[..., Any], bool]:
        call, star = super().prepare(order)
        if not order.any_packed:
            return call, star

        def checked(*arguments: Any) -> Any:
            try:
                result = call(*arguments)
                if any(map(_was_written, self._arrivals)):
                    raise SerializationError(
                        "the task wrote in place to a tensor argument, and on a cluster that "
                        "can't reach the caller; work on a copy (`.clone()`, or `copy.deepcopy` "
                        "for a module) and return it"
                    )
                return result
            finally:
                self._arrivals.clear()

        return checked, star


def _was_written(arrival: regions.Arrival) -> bool:
    """Bytes are compared, since a write through `.data` or NumPy leaves no other trace."""
    storage, source = arrival.storage, arrival.source
    if storage is None:  # A NumPy array, which is a value on one machine too.
        return False
    original: Any = source
    if isinstance(source, bytes):
        nbytes = len(source)
    else:
        block = Block.named(*source)
        original, nbytes = block.address(), block.nbytes
    return storage.nbytes() != nbytes or bool(libc.memcmp(storage.data_ptr(), original, nbytes))
