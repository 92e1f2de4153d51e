"""What one child says apart from results: text, displays, log records and bars."""

import codecs

from mpnb._protocol import ClearOutput, Display, Log, Output, Progress, Text
from mpnb._runtime.route import Route
from mpnb.status import Track

_MAX_UNFINISHED = 1 << 20
_MAX_REDRAWN = 500  # Characters.
_CURSOR_UP = "\x1b[A"


class _Stream:
    """Cuts one stream's bytes into whole lines."""

    def __init__(self) -> None:
        self.decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.unfinished = ""


class Monitor:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._streams: dict[tuple[bool, int], _Stream] = {}
        self._tracks: dict[int, Track] = {}

    def take(self, message: Output) -> None:
        match message:
            case Text():
                self._text(message)
            case Display(bundle):
                self.route.display(bundle, id(self))
            case ClearOutput(wait):
                self.route.clear(wait, id(self))
            case Log(fields, handled_by):
                self.route.log(fields, handled_by, id(self))
            case Progress(bar, Track() as track):
                self._tracks[bar] = track
            case Progress(bar, None):
                self._tracks.pop(bar, None)

    def end_lines(self) -> None:
        """The work has ended, so a line without an end will get none."""
        if self._streams:
            for (from_pipe, number), stream in self._streams.items():
                if stream.unfinished.strip("\r"):
                    self._text(Text(number, b"\n", from_pipe))
            self._streams.clear()
        if self._tracks:
            self._tracks = {}

    def tracks(self) -> tuple[Track, ...]:
        return tuple(self._tracks.copy().values())

    def _text(self, message: Text) -> None:
        number, data, from_pipe = message
        stream = self._streams.get((from_pipe, number))
        if stream is None:
            stream = self._streams[from_pipe, number] = _Stream()
        *whole, rest = (stream.unfinished + stream.decode(data)).split("\n")
        lines = [f"{line}\n" for line in whole]
        if len(rest) > _MAX_UNFINISHED:
            lines, rest = [*lines, f"{rest}\n"], ""
        if self.route.in_kernel:
            lines = [f"{_last_state(line[:-1])}\n" for line in lines]
            rest = _last_state(rest) + "\r" * rest.endswith("\r")
            self.route.show_unfinished(id(stream), rest.rstrip("\r")[-_MAX_REDRAWN:])
        elif "\r" in rest:  # A terminal redraws it by itself.
            lines, rest = [*lines, rest], ""
        stream.unfinished = rest
        if lines:
            self.route.write(number, lines, id(self))


def _last_state(line: str) -> str:
    """Of a line that rewrites itself."""
    return line.replace(_CURSOR_UP, "").rstrip("\r").rpartition("\r")[2]
