"""Turns a batch's outcomes into values and errors. It runs the user's code, so in a lane."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpnb._pickling import diagnose, failures
from mpnb._pickling.writeback import Writes
from mpnb._pool.items import Item
from mpnb._protocol import Raised, Returned
from mpnb._runtime import outcomes


class Failed(NamedTuple):
    error: BaseException
    summary: str

    @classmethod
    def by(cls, error: BaseException) -> "Failed":
        return cls(error, diagnose.summarize(error))


Errors = dict[int, Failed | None]  # By index, in order. None is for an item that is tried again.


class Opener(NamedTuple):
    items: Sequence[Any]  # As they were sent.
    describe: Callable[[int], str]
    with_writes: Callable[[Any, Callable[[Writes], None]], Any]

    def open(self, first: int, values: list[Any], retried: list[int], by: str) -> Errors:
        """Replace each outcome by its value. The handles of their message must be held."""
        errors: Errors = {}
        for index, (outcome, item) in enumerate(zip(values, self.items, strict=False), first):
            error = None
            if type(outcome) is Returned:
                try:
                    values[index - first] = self._value(index, outcome, item)
                except BaseException as problem:
                    error = problem.with_traceback(None)  # The user's frames are in its cause.
            elif type(outcome) is Raised and index in retried:
                errors[index] = None
            elif type(outcome) is Raised:
                was_sent = type(item) is not Item or item.error is None
                error = outcomes.error_of(outcome) if was_sent else item.error
            if error is not None:
                failures.annotate(error, f"Raised for {self.describe(index)}, in {by}")
                errors[index] = Failed.by(error)
        return errors

    def _value(self, index: int, outcome: Returned, item: Any) -> Any:
        value = outcomes.value_of(outcome, "the task's result")
        if outcome.changes and type(item) is Item:  # It is not, if it has been cancelled.
            return self.with_writes(value, functools.partial(self._add, index, outcome, item))
        return value

    def _add(self, index: int, outcome: Returned, item: Item, writes: Writes) -> None:
        for holder, changes in zip((item, item.common), outcome.changes or (), strict=True):
            if changes and holder and holder.originals:
                writes.add(holder.originals, changes, lambda _: self.describe(index))
