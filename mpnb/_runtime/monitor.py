"""What one child says apart from results: text, displays, log records, bars and curves."""

import codecs
import re
import time
from typing import Any

from mpnb._os.channel import Message
from mpnb._runtime.route import Route
from mpnb.status import Curve, Track

_MAX_POINTS = 512
_MAX_CURVES = 16
_MAX_PARTIAL = 1 << 20
_CURSOR_UP = "\x1b[A"
# "label:  40%|####      | 4/10 [00:01<00:02, 3.00it/s]", or "label: 4it [00:01, 3.00it/s]".
_TQDM = re.compile(r"(?:(.*?):\s)?\s*(?:(\d+)%\|.*\| (?:(\d+)/(\d+) )?.*|(\d+)\w+ )\[\d+:\d\d[<,:]")


class _Lines:
    """Cuts one stream's bytes into whole lines."""

    def __init__(self) -> None:
        self.decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.partial = ""
        self.after_bar = False


class Monitor:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._streams: dict[tuple[str, int], _Lines] = {}
        self._tracks: dict[object, Track] = {}
        self._curves: dict[str, list[tuple[float, float]]] = {}

    def take(self, message: Message) -> bool:
        """Deal with a message, unless it is not of a monitor's kinds."""
        kind, *body = message
        if kind in ("text", "bytes"):
            self._text(kind, *body)
        elif kind in ("display", "clear", "log"):
            getattr(self.route, kind)(*body)
        elif kind == "track":
            self._track(*body)
        elif kind == "report":
            self._report(*body)
        else:
            return False
        return True

    def end_lines(self) -> None:
        """The work has ended, so a line without an end will get none."""
        if self._streams:
            for (_, stream), lines in self._streams.items():
                if lines.partial.strip("\r"):
                    self.route.write(stream, [lines.partial + "\n"])
            self._streams.clear()
        if self._tracks:
            self._tracks = {}

    def tracks(self) -> tuple[Track, ...]:
        return tuple(self._tracks.copy().values())

    def curves(self) -> tuple[Curve, ...]:
        return tuple(Curve(name, tuple(points)) for name, points in self._curves.copy().items())

    def clear_curves(self) -> None:
        self._curves = {}

    def _text(self, kind: str, stream: int, data: bytes) -> None:
        lines = self._streams.get((kind, stream))
        if lines is None:
            lines = self._streams[kind, stream] = _Lines()
        text = lines.decode(data)
        if (text.startswith("\r") or lines.after_bar) and self._is_bar(lines, text):
            return
        *whole, lines.partial = (lines.partial + text).split("\n")
        if len(lines.partial) > _MAX_PARTIAL:
            whole.append(lines.partial)
            lines.partial = ""
        self.route.write(stream, [line + "\n" for line in whole])

    def _is_bar(self, lines: _Lines, text: str) -> bool:
        """Turn a tqdm bar into a track, and swallow the cursor moves that follow it."""
        rest = text.replace(_CURSOR_UP, "").strip()
        if match := _TQDM.match(rest[:1000]):
            label, percent, done, total, count = match.groups()
            if done is None:
                done, total = (percent, 100) if count is None else (count, None)
            self._tracks["tqdm"] = Track(label or "", int(done), int(total) if total else None)
            lines.after_bar = True
        elif rest:
            lines.after_bar = False
        return lines.after_bar

    def _track(self, bar: int, state: Any) -> None:
        if state:
            self._tracks[bar] = Track(*state)
        else:
            self._tracks.pop(bar, None)

    def _report(self, curves: dict[str, list[tuple[float, float]]]) -> None:
        now = time.monotonic()
        for name, new in curves.items():
            if name in self._curves or len(self._curves) < _MAX_CURVES:
                points = self._curves.get(name, []) + [(now - age, value) for age, value in new]
                self._curves[name] = _evenly(points) if len(points) > _MAX_POINTS else points


def _evenly(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """At most half of the limit, spread over the whole time, with the latest among them."""
    step = (points[-1][0] - points[0][0]) / (_MAX_POINTS // 2) or 1.0
    return [points[0], *{(at - points[0][0]) // step: (at, value) for at, value in points}.values()]
