"""One map's use of a checkpoint.

    source --items--> look_up (the source's thread) --restored--> take_restored (the driver's)
    lane --values--> store

Each item is looked up before its job is given it.
"""

import collections
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from mpnb._checkpoint import data, fingerprint, results, setups
from mpnb._checkpoint.fingerprint import Fingerprint, Refused
from mpnb._checkpoint.folder import CallFolder, Checkpoint, Entry
from mpnb._checkpoint.keys import ItemKey, Keys
from mpnb._checkpoint.setups import Setups
from mpnb._notebook.code import name_of
from mpnb._pickling import diagnose
from mpnb.errors import SerializationError
from mpnb.status import Curve

T = TypeVar("T")

_MAX_NAMED = 4


class Finished(NamedTuple):
    index: int  # type: ignore[assignment]
    value: Any
    seconds: float
    curves: tuple[Curve, ...]


class _Missing(NamedTuple):
    name: str
    key: ItemKey


class Sweep:
    def __init__(
        self,
        checkpoint: Checkpoint,
        function: Callable[..., Any],
        own: Setups,
        workers: Sequence[object],
        steady: bool,
    ) -> None:
        """Before the function is captured, since this may import what it imports."""
        self.entry_bytes = 0  # Of the latest that was restored.
        self._checkpoint, self._own = checkpoint, own
        self._name = name_of(function).partition(" --")[0]
        self._family = str(getattr(getattr(function, "func", function), "__qualname__", self._name))
        self._setups = [*setups.run_everywhere_so_far(), own]
        self._histories = set(map(own.history_of, workers))
        self._keys = Keys(lambda: self._hash_call(function, workers), steady)
        self._count = 0
        self._copies: collections.Counter[bytes] = collections.Counter()
        self._restored: collections.deque[Finished] = collections.deque()
        self._missing: dict[int, _Missing] = {}
        self._said: set[str] = set()
        self._is_described = False
        self._refusal: Refused | None = None
        self._checked_at = 0.0  # When the call's shared memory was last seen unchanged.

    def _hash_call(self, function: Callable[..., Any], workers: Sequence[object]) -> Fingerprint:
        found = Fingerprint()
        found.defers_queries = True
        found.add("the function", function)
        for each in self._setups:
            each.add_to(found, workers)
        return found

    def begin(self, facts: Mapping[str, object], write: Callable[[list[str]], None]) -> None:
        """`facts` are what else the results depend on, by title. `write` shows lines."""
        self._keys.add(
            {**facts, "which set-up names were assigned later": self._own.outdated_names()}
        )
        self._key = fingerprint.digest_of(self._keys.parts)
        self._folder = CallFolder(self._checkpoint, self._key.hex())
        self._write = write
        for notice in filter(None, (each.notice for each in self._setups)):
            self._say(notice)
        self._say_unsteady(self._keys.unsteady)

    def look_up(self, item: T) -> T:
        __tracebackhide__ = True
        key, index = self._keys.of_item(item), self._count
        if index == 0 and self._keys.of_item(item).digest != key.digest:
            self._say_unsteady([f"the item ({diagnose.short_repr(item)})"])
        name = f"{key.digest.hex()}-{self._copies[key.digest]}"
        self._copies[key.digest] += 1
        if not self._restore(index, name, key):
            self._describe()
            self._missing[index] = _Missing(name, key)
        self._count += 1
        return item

    def _restore(self, index: int, name: str, key: ItemKey) -> bool:
        if (entry := self._folder.read(name)) is None:
            return False
        try:
            value = results.loads(entry.pickled, key.names)
        except Exception as error:
            self._say(f"a stored result can't be loaded ({diagnose.summarize(error)})", "loaded")
            return False
        self.entry_bytes = len(entry.pickled)
        self._restored.append(Finished(index, value, entry.seconds, entry.curves))
        return True

    def _describe(self) -> None:
        """Before anything runs, so that a folder that can't be written costs no work."""
        if self._is_described:
            return
        parts = {title: digest.hex() for title, digest in self._keys.parts.items()}
        others = self._folder.other_descriptions()
        self._folder.describe({"function": self._family, "parts": parts})
        self._is_described = True
        earlier = [each.get("parts") for each in others if each.get("function") == self._family]
        differences = [_differences(parts, each) for each in earlier if isinstance(each, dict)]
        if differences and not self._keys.unsteady:
            changed = _listed(min(differences, key=len))
            self._say(
                f"the stored results of `{self._name}` are not used, since this differs: {changed}"
            )

    def seed_of(self, index: int) -> tuple[int, ...]:
        digest, _, copy = self._missing[index].name.partition("-")
        return int.from_bytes(self._key), int(digest, 16), int(copy)

    def take_restored(self, stop: int) -> Iterator[list[Finished]]:
        """Runs of consecutive items, up to this index."""
        run: list[Finished] = []
        while self._restored and self._restored[0].index < stop:
            if run and run[-1].index + 1 < self._restored[0].index:
                yield run
                run = []
            run.append(self._restored.popleft())
        if run:
            yield run

    def refuse_writes(self, value: T, add_writes: object) -> T:
        """In place of a sink's `with_writes`, so that the caller's tensors stay as they were."""
        self._refusal = _refusal(f"`{self._name}` wrote to a tensor in its arguments")
        return value

    def store(self, finished: Sequence[Finished], worker: object, arrived: float) -> None:
        """`arrived` is when they came from that worker."""
        if self._refusal:
            raise self._refusal
        missing = [self._missing.pop(each.index) for each in finished]
        self._check_shared_memory(missing, arrived)
        if self._own.history_of(worker) not in self._histories:
            self._say(
                "some results are not stored, since their worker has run other broadcasts than "
                "the workers had when this map began"
            )
        else:
            for (name, key), each in zip(missing, finished, strict=True):
                self._folder.write(name, Entry(self._pickle(each, key), each.seconds, each.curves))

    def _check_shared_memory(self, missing: list[_Missing], arrived: float) -> None:
        """One look at the call's own serves all results that had arrived before it."""
        watched = {id(each.value): each for _, key in missing for each in key.shared}
        if arrived >= self._checked_at:
            watched |= {id(each.value): each for each in self._keys.shared}
        now = time.monotonic() if arrived >= self._checked_at else self._checked_at
        for title, value, digest in watched.values():
            if data.digest_if_bulk(value) != digest:
                raise _refusal(
                    f"the shared memory in {title} was written to while `{self._name}` ran"
                )
        self._checked_at = now

    def _pickle(self, finished: Finished, key: ItemKey) -> bytes:
        try:
            return results.dumps(finished.value, key.names)
        except Exception as error:
            raise SerializationError(
                f"the result of item {finished.index} of `{self._name}` can't be stored in a "
                f"checkpoint; {diagnose.PLAIN_DATA} ({diagnose.summarize(error)})"
            ) from None

    def _say_unsteady(self, titles: list[str]) -> None:
        if titles:
            self._say(
                f"no later call will find these results, since {_listed(titles)} pickles "
                "differently each time; make it inside the function"
            )

    def _say(self, text: str, topic: str = "") -> None:
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            self._write([f"[mpnb checkpoint: {text}]\n"])


def _refusal(what: str) -> Refused:
    return Refused(
        f"{what}, and a checkpoint stores only results; work on a copy and return it, "
        "or leave out `checkpoint`"
    )


def _differences(now: dict[str, str], then: dict[str, str]) -> list[str]:
    """A part that only one of them has is there because another has changed."""
    changed = [title for title in now if then.get(title, now[title]) != now[title]]
    return changed or sorted(now.keys() ^ then.keys())


def _listed(titles: list[str]) -> str:
    names = list(dict.fromkeys(map(str.strip, titles)))
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
