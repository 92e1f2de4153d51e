"""Exceptions with their tracebacks and causes, from one process to another."""

import ast
import functools
import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from mpnb._pickling import diagnose
from mpnb._pickling.encoder import Encoder, Packed, unpack
from mpnb._pickling.variables import Collector, Variables
from mpnb._tracebacks import PACKAGE, entries, is_own, is_plumbing
from mpnb.errors import SerializationError

_BOOTSTRAP = os.path.join(PACKAGE, "_child", "bootstrap.py")
_DEBUGGER = os.path.join(os.path.dirname(traceback.__file__), "bdb.py")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_MAX_CHAIN = 20
_MAX_FRAMES = 200

Place = tuple[int, int, int, int]  # First line and column, last line and column.


class Frame(NamedTuple):
    file: str
    function: str
    first_line: int | None  # A dump does not say.
    module: str
    place: Place
    variables: dict[str, object] = {}  # noqa: RUF012


class Failure(NamedTuple):
    packed: Packed | None  # The exception, unless it can't be pickled.
    summary: str
    frames: list[Frame]
    notes: list[str]
    linked: dict[str | int, "Failure"]  # Its cause, its context and the members of a group.


def pack_failure(
    encoder: Encoder,
    error: BaseException,
    collector: Collector | None = None,
    above: tuple[int, ...] = (),
) -> Failure:
    """Never raises: an exception that can't be pickled still gives its type and message."""
    summary = diagnose.summarize(error)
    packed = None
    try:
        packed = encoder.pack(error)
    except BaseException as problem:
        subject = f"the task raised {summary}"
        summary = str(diagnose.unsendable(subject, error, problem, "keep it out of the exception"))
    frames = pack_frames(error.__traceback__, collector)
    links: dict[str | int, BaseException | None] = {"__cause__": error.__cause__}
    if not error.__suppress_context__:
        links["__context__"] = error.__context__
    if isinstance(error, BaseExceptionGroup):
        links.update(enumerate(error.exceptions))
    above += (id(error),)  # The links may form a cycle.
    linked = {
        name: pack_failure(encoder, other, collector, above)
        for name, other in links.items()
        if other is not None and id(other) not in above and len(above) <= _MAX_CHAIN
    }
    notes = [str(note) for note in getattr(error, "__notes__", ())]
    return Failure(packed, summary, frames, notes, linked)


def unpack_failure(failure: Failure) -> BaseException:
    packed, summary = failure.packed, failure.summary
    error: BaseException
    try:
        error = SerializationError(summary) if packed is None else unpack(packed)
        if not isinstance(error, BaseException):
            raise TypeError(f"it came back as a {type(error).__name__}")
    except BaseException as problem:
        error = diagnose.unloadable(f"the task raised {summary}, which", problem)
    return _restore(error, failure)


def _restore(error: BaseException, failure: Failure) -> BaseException:
    if notes := failure.notes:
        vars(error)["__notes__"] = notes
    for name, other in failure.linked.items():
        if isinstance(name, str):
            object.__setattr__(error, name, unpack_failure(other))  # It may be a frozen dataclass.
        elif isinstance(error, BaseExceptionGroup):
            _restore(error.exceptions[name], other)
    return error.with_traceback(traceback_of(failure.frames))


def annotate(error: BaseException, note: str) -> BaseException:
    vars(error).setdefault("__notes__", []).append(note)
    return error


def format_failure(error: BaseException) -> str:
    """A traceback as text, without mpnb's frames."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not is_plumbing(frame.filename)]
    return "".join(shown.format())


def users_part(files: Sequence[str]) -> list[int]:
    """The indexes of those frames of a child's stack, outermost first, that are worth showing."""
    first = files.index(_BOOTSTRAP) if _BOOTSTRAP in files else 0
    stop = files.index(_DEBUGGER) if _DEBUGGER in files else len(files)
    return [i for i in range(first, stop) if not is_plumbing(files[i])]


def describe(frame: FrameType, instruction: int) -> Frame:
    code = frame.f_code
    positions = itertools.islice(code.co_positions(), max(0, instruction) // 2, None)
    line, last_line, column, last_column = next(positions, (None,) * 4)
    line = line or frame.f_lineno or 1
    place = line, column or 0, last_line or line, last_column or 0
    module = str(frame.f_globals.get("__name__"))
    return Frame(code.co_filename, code.co_name, code.co_firstlineno, module, place)


def read_dump(text: str) -> list[Frame] | None:
    """The main thread's stack, which `faulthandler` writes last, or None until that is whole."""
    frames: list[Frame] = []
    _, heading, entries = text.rpartition("(most recent call first)")
    for entry in entries.splitlines() if heading else ():  # Or it is the rest of an earlier one.
        if match := _DUMPED_FRAME.fullmatch(entry.encode().decode("unicode_escape", "replace")):
            file, line = match[1], int(match[2])
            frames.insert(0, Frame(file, match[3], None, "__main__", (line, 0, line, 0)))
        if entry == "  ..." or (frames and frames[0].file == _BOOTSTRAP):
            return frames
    return None


def pack_frames(trace: TracebackType | None, collector: Collector | None) -> list[Frame]:
    live = [each for each in entries(trace) if not is_own(each)]
    if len(live) > _MAX_FRAMES:
        del live[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    frames = [describe(each.tb_frame, each.tb_lasti) for each in live]
    if collector:
        # The notebook's frames come first, and among them the innermost.
        for i in sorted(range(len(live)), key=lambda i: (frames[i].module != "__main__", -i)):
            frame = live[i].tb_frame
            values = {} if frame.f_locals is frame.f_globals else frame.f_locals
            frames[i] = frames[i]._replace(variables=collector.pack(values))
        if in_main := [each for each in frames if each.module == "__main__"]:
            own = collector.pack(collector.childs_own)
            for each in in_main:
                each.variables.update(own | each.variables)
    return frames


def traceback_of(frames: list[Frame]) -> TracebackType | None:
    """Real frames, made by raising at the same lines and columns, so every tool can use them."""
    chain = None
    for frame in reversed(frames):
        if made := next(_raise_in(frame)):
            chain = TracebackType(chain, made.tb_frame, made.tb_lasti, made.tb_lineno)
    return chain


def _raise_in(frame: Frame) -> Iterator[TracebackType | None]:
    """A generator does not link back to its callers, whose locals that would keep alive."""
    first_line = frame.first_line or _find_first_line(frame)
    code = _raising_code(frame.file, frame.function, first_line, frame.place)
    module_globals = getattr(sys.modules.get(frame.module), "__dict__", None)
    if type(module_globals) is not dict:
        module_globals = {"__name__": frame.module}
    try:
        exec(code, module_globals, Variables(frame.variables))
    except AssertionError as raised:
        yield raised.__traceback__ and raised.__traceback__.tb_next


def _find_first_line(frame: Frame) -> int:
    header = "lambda" if frame.function == "<lambda>" else f"def {frame.function}("
    above = range(frame.place[0], 0, -1)
    return next((n for n in above if header in linecache.getline(frame.file, n)), 1)


@functools.lru_cache(_MAX_FRAMES)
def _raising_code(filename: str, name: str, first_line: int, place: Place) -> CodeType:
    """Code for the top level, since that takes any mapping for its locals. It looks up no name."""
    first_line = min(first_line, place[0])  # IPython counts source lines from here.
    line, column, last_line, last_column = place
    shifted = line - first_line + 1, column, last_line - first_line + 1, last_column
    tree = ast.parse("assert False")
    for node in ast.walk(tree.body[0]):
        node.lineno, node.col_offset, node.end_lineno, node.end_col_offset = shifted  # type: ignore[attr-defined]
    code = compile(tree, filename, "exec", optimize=0)
    return code.replace(co_name=name, co_qualname=name, co_firstlineno=first_line)
