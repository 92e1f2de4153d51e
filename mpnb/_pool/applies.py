"""`apply` and `apply_async`."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mpnb._notebook.code import Code
from mpnb._pickling import diagnose
from mpnb._pickling.plain import are_scalars
from mpnb._pool.backlog import GONE, Backlog
from mpnb._pool.calls import Call, Options
from mpnb._pool.items import Item
from mpnb._pool.results import AsyncResult, Callback
from mpnb.errors import CancelledError

if TYPE_CHECKING:
    from mpnb._pool.engine import Engine


def without_partial(
    function: functools.partial[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> tuple[Any, tuple[Any, ...], Mapping[str, Any] | None]:
    """The same call, in a form that lets a loop over new partials of one function share batches.

    Only for scalars: a tensor in a partial is copied, but as an argument it would be shared.
    """
    if not are_scalars((*function.args, *function.keywords.values())):
        return function, args, kwargs
    return function.func, (*function.args, *args), {**function.keywords, **(kwargs or {})}


class ApplyCalls(Call):
    """A run of calls that saw the same notebook, and so can share batches."""

    def __init__(self, engine: "Engine", code: Code, options: Options, background: bool) -> None:
        kind = "apply_async" if background else "apply"
        super().__init__(engine, code, kind, options, background)
        self._backlog = Backlog()
        self._numbered = 0
        self.tally.total = 0

    def prepare(self, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Like `add`, in the caller's thread, under the pool's lock."""
        if not kwargs and are_scalars(args):
            return args
        subject = f"`{self.tally.name}` was called with (args, kwargs)"
        return self.packer.pack((args, dict(kwargs or {})), subject)

    def add(self, item: Any, callback: Callback, error_callback: Callback) -> AsyncResult[Any]:
        result: AsyncResult[Any] = AsyncResult(self, callback, error_callback)
        result._item = item
        if not self.tally.background:
            result._caller = threading.get_ident()
        self.tally.total += 1  # type: ignore[operator]
        # No call comes between these two, so no interrupt can.
        self.callbacks.owed[result] = None
        self._backlog.entries += (result,)
        return result

    def available(self) -> int:
        total = len(self._backlog)
        if total > self._numbered:
            for index, result in enumerate(
                self._backlog.get(self._numbered, total), self._numbered
            ):
                result._index = index
            self._numbered = total
        return total

    def items(self, first: int, stop: int) -> Sequence[Any]:
        return [() if each is GONE else each._item for each in self._backlog.get(first, stop)]

    def item_repr(self, index: int) -> str:
        item = next(iter(self.items(index, index + 1)), None)
        args, kwargs = item.original if type(item) is Item else (item or (), {})
        parts = [*map(diagnose.short_repr, args[:8])]
        parts += [f"{name}={diagnose.short_repr(value)}" for name, value in kwargs.items()]
        return ", ".join(parts)[:200]

    def describe(self, index: int) -> str:
        return f"the call `{self.tally.name}({self.item_repr(index)})`"

    def accept(self, first: int, values: list[Any], nbytes: int) -> None:
        self._settle(first, True, values)

    def reject(self, index: int, error: BaseException) -> None:
        self._settle(index, self.options.return_exceptions, [error])

    def _settle(self, first: int, success: bool, values: list[Any]) -> None:
        self.route.finish()
        stop = first + len(values)
        results = self._backlog.get(first, stop)
        self._backlog.clear(first, stop)
        for result, value in zip(results, values, strict=True):
            if result is not GONE:
                result._settle(success, value)

    def abort(self, error: BaseException) -> None:
        for result in self._backlog.entries[:]:
            if result is not GONE:
                result._settle(False, error)

    def cancel_result(self, result: AsyncResult[Any], even_running: bool) -> bool:
        return self.engine.driver.run(self._cancel, result, even_running)

    def _cancel(self, result: AsyncResult[Any], even_running: bool) -> bool:
        self.engine.take_items(self)
        if result._settled or not self.engine.cancel_item(self, result._index, even_running):
            return False
        self.tally.cancelled = True
        error = CancelledError(f"the call to `{self.tally.name}` was cancelled")
        self._settle(result._index, False, [error])
        self.engine.settle(self)
        return True
