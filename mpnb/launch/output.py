"""Names the ranks that printed each line, and shows once what several of them printed alike."""

import math
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mpnb._runtime import driver
from mpnb._runtime.route import Route
from mpnb.launch.rank import Rank

_HOLD_SECONDS = 0.5  # How long a line waits for its twins.
_MAX_HELD = 500
_DISPLAY = 0  # In place of a stream, for rich output.


@dataclass
class _Line:
    stream: int
    text: str
    ranks: set[int]
    due: float


class LabelledRoute(Route):
    def __init__(self, ranks: Sequence[Rank]) -> None:
        super().__init__()
        self._indexes: dict[Hashable, int] = {id(rank.child.monitor): rank.index for rank in ranks}
        self._held: list[_Line] = []
        self._holding = threading.RLock()
        self._has_timer = False

    def write(self, stream: int, lines: list[str], child: Hashable = None) -> None:
        if child not in self._indexes:
            super().write(stream, lines, child)
            return
        now = time.monotonic()
        with self._holding:
            for text in lines:
                self._merge(_Line(stream, text, {self._indexes[child]}, now + _HOLD_SECONDS))
                self._release(now)

    def display(self, bundle: str, child: Hashable) -> None:
        self.write(_DISPLAY, [bundle], child)

    def clear(self, wait: bool, child: Hashable) -> None:
        self._release(math.inf)
        super().clear(wait, child)

    def finish(self) -> None:
        self._release(math.inf)
        super().finish()

    def _merge(self, new: _Line) -> None:
        """Each rank's lines stay in their order."""
        held = self._held
        start = next((at for at in range(len(held), 0, -1) if held[at - 1].ranks >= new.ranks), 0)
        for place in range(start, len(held)):
            if (held[place].stream, held[place].text) == (new.stream, new.text):
                held[place].ranks |= new.ranks
                return
        held.insert(start, new)

    def _release(self, now: float) -> None:
        with self._holding:
            held, everyone = self._held, len(self._indexes)
            ready = (
                at
                for at, line in enumerate(held, 1)
                if line.due <= now or len(line.ranks) == everyone
            )
            count = max(ready, default=0) if len(held) < _MAX_HELD else len(held)
            for line in held[:count]:
                self._pass_on(line)
            del held[:count]
            if held and not self._has_timer:
                self._has_timer, timers = True, driver.current()
                timers.call(timers.call_at, min(line.due for line in held), self._time_is_up)

    def _pass_on(self, line: _Line) -> None:
        if line.stream == _DISPLAY:
            super().display(line.text, min(line.ranks))
        else:
            super().write(line.stream, [f"[{_label(line.ranks)}] {line.text}"], min(line.ranks))

    def _time_is_up(self) -> None:
        self._has_timer = False
        self._release(time.monotonic())


def _label(ranks: set[int]) -> str:
    first, last = min(ranks), max(ranks)
    if first == last:
        return f"rank {first}"
    if last - first == len(ranks) - 1:
        return f"ranks {first}-{last}"
    return f"ranks {', '.join(map(str, sorted(ranks)))}"
