"""What one child says apart from results: text, displays, log records and bars."""

import codecs
import re

from mpnb._protocol import ClearOutput, Display, Log, Output, Progress, Text
from mpnb._runtime.route import Route
from mpnb.status import Track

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
        self._streams: dict[tuple[bool, int], _Lines] = {}
        self._tracks: dict[object, Track] = {}

    def take(self, message: Output) -> None:
        match message:
            case Text():
                self._text(message)
            case Display(bundle):
                self.route.display(bundle)
            case ClearOutput(wait):
                self.route.clear(wait)
            case Log(fields, handled_by):
                self.route.log(fields, handled_by)
            case Progress(bar, Track() as track):
                self._tracks[bar] = track
            case Progress(bar, None):
                self._tracks.pop(bar, None)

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

    def _text(self, message: Text) -> None:
        stream, data, from_pipe = message
        lines = self._streams.get((from_pipe, stream))
        if lines is None:
            lines = self._streams[from_pipe, stream] = _Lines()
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
