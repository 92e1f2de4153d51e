"""Exceptions with their tracebacks and causes, from one process to another."""

import ast
import functools
import itertools
import os
import traceback
from types import CodeType, FunctionType, TracebackType
from typing import NamedTuple

from mpnb._pickling import diagnose
from mpnb._pickling.encoder import Encoder, Packed, unpack
from mpnb.errors import SerializationError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_CHAIN = 20
_MAX_FRAMES = 200

Place = tuple[int, int, int, int]  # First line and column, last line and column.


class Frame(NamedTuple):
    file: str
    function: str
    first_line: int
    module: str
    place: Place


class Failure(NamedTuple):
    packed: Packed | None  # The exception, unless it can't be pickled.
    summary: str
    frames: list[Frame]
    notes: list[str]
    linked: dict[str | int, "Failure"]  # Its cause, its context and the members of a group.


def pack_failure(encoder: Encoder, error: BaseException, above: tuple[int, ...] = ()) -> Failure:
    """Never raises: an exception that can't be pickled still gives its type and message."""
    summary = diagnose.summarize(error)
    packed = None
    try:
        packed = encoder.pack(error)
    except BaseException as problem:
        subject = f"the task raised {summary}"
        summary = str(diagnose.unsendable(subject, error, problem, "keep it out of the exception"))
    links: dict[str | int, BaseException | None] = {"__cause__": error.__cause__}
    if not error.__suppress_context__:
        links["__context__"] = error.__context__
    if isinstance(error, BaseExceptionGroup):
        links.update(enumerate(error.exceptions))
    above += (id(error),)  # The links may form a cycle.
    linked = {
        name: pack_failure(encoder, other, above)
        for name, other in links.items()
        if other is not None and id(other) not in above and len(above) <= _MAX_CHAIN
    }
    notes = [str(note) for note in getattr(error, "__notes__", ())]
    return Failure(packed, summary, _frames(error.__traceback__), notes, linked)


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
    return error.with_traceback(_traceback(failure.frames))


def annotate(error: BaseException, note: str) -> BaseException:
    vars(error).setdefault("__notes__", []).append(note)
    return error


def format_failure(error: BaseException) -> str:
    """A traceback as text, without mpnb's frames."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(_PACKAGE)]
    return "".join(shown.format())


def _frames(trace: TracebackType | None) -> list[Frame]:
    frames: list[Frame] = []
    while trace:
        code = trace.tb_frame.f_code
        if not code.co_filename.startswith(_PACKAGE):
            positions = itertools.islice(code.co_positions(), max(0, trace.tb_lasti) // 2, None)
            line, last_line, column, last_column = next(positions, (None,) * 4)
            line = line or trace.tb_lineno or 1
            place = line, column or 0, last_line or line, last_column or 0
            module = str(trace.tb_frame.f_globals.get("__name__"))
            frames.append(Frame(code.co_filename, code.co_name, code.co_firstlineno, module, place))
        trace = trace.tb_next
    if len(frames) > _MAX_FRAMES:
        del frames[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return frames


def _traceback(frames: list[Frame]) -> TracebackType | None:
    """Real frames, made by raising at the same lines and columns, so every tool can show them."""
    chain = None
    for filename, name, first_line, module, place in reversed(frames):
        code = _raising_code(filename, name, first_line, place)
        try:
            # A generator's frame does not link back to ours, which would keep their locals alive.
            next(FunctionType(code, {"__name__": module})())
        except RuntimeError as raised:
            made = raised.__traceback__ and raised.__traceback__.tb_next
            assert made
            chain = TracebackType(chain, made.tb_frame, made.tb_lasti, made.tb_lineno)
    return chain


@functools.lru_cache(_MAX_FRAMES)
def _raising_code(filename: str, name: str, first_line: int, place: Place) -> CodeType:
    tree = ast.parse("def frame(): raise RuntimeError; yield")
    for node in ast.walk(tree.body[0]):
        node.lineno, node.col_offset, node.end_lineno, node.end_col_offset = place  # type: ignore[attr-defined]
    tree.body[0].lineno = min(first_line, place[0])  # IPython counts source lines from here.
    code = next(c for c in compile(tree, filename, "exec").co_consts if isinstance(c, CodeType))
    return code.replace(co_name=name, co_qualname=name)
