"""Where a job's outcomes go: one list, or a result for each call. `iterator` has the third sink."""

from collections.abc import Callable
from typing import Any

from mpnb._pickling.writeback import Writes
from mpnb._pool.results import AsyncResult
from mpnb.errors import CancelledError

_MISSING: Any = object()


class ListSink:
    """For `map`, `starmap` and `broadcast`. Tasks' writes are copied back together, at the end."""

    def __init__(self, return_exceptions: bool, on_failure: Callable[["ListSink"], None]) -> None:
        self.stops_on_error = not return_exceptions
        self.writes: Writes | None = None
        self.result: AsyncResult[list[Any]] | None = None
        self._on_failure = on_failure
        self._values: list[Any] = []
        self._failed: set[int] = set()

    def accept(self, first: int, values: list[Any]) -> None:
        self._values += [_MISSING] * (first - len(self._values))
        self._values[first : first + len(values)] = values

    def reject(self, index: int, error: BaseException) -> None:
        self._failed.add(index)
        self.accept(index, [error])

    def end(self, error: BaseException | None) -> None:
        result, self.result = self.result, None  # No cycle, so results are freed when dropped.
        if result and error is None:
            result._settle(True, self._values)
        elif result:
            self._on_failure(self)
            result._settle(False, error)

    def with_writes(self, value: Any, add: Callable[[Writes], None]) -> Any:
        self.writes = self.writes or Writes()
        add(self.writes)
        return value

    def finished_items(self) -> dict[int, Any]:
        return {
            index: value
            for index, value in enumerate(self._values)
            if value is not _MISSING and index not in self._failed
        }


class CallsSink:
    """For a run of `apply` calls. Each one's writes are copied back before its result is ready."""

    stops_on_error = False
    writes: Writes | None = None

    def __init__(self, return_exceptions: bool) -> None:
        # The callers' threads use these two to add each call.
        self.count = 0
        self.results: dict[int, AsyncResult[Any]] = {}
        self._return_exceptions = return_exceptions

    def accept(self, first: int, values: list[Any]) -> None:
        for index, value in enumerate(values, first):
            if result := self.results.pop(index, None):
                result._settle(True, value)

    def reject(self, index: int, error: BaseException) -> None:
        if result := self.results.pop(index, None):
            result._settle(self._return_exceptions and not isinstance(error, CancelledError), error)

    def end(self, error: BaseException | None) -> None:
        for index in list(self.results) if error is not None else ():
            self.results.pop(index)._settle(False, error)

    def with_writes(self, value: Any, add: Callable[[Writes], None]) -> Any:
        add(writes := Writes())
        writes.apply()
        return value
