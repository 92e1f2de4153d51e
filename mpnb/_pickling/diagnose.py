"""Turns a failure to pickle or unpickle into an error that names the culprit."""

import collections
import contextlib
import errno
import functools
import itertools
import re
import reprlib
import types
from collections.abc import Iterator
from typing import Any

from mpnb._pickling.encoder import ATOMS, Encoder, Travel
from mpnb.errors import SerializationError

EVERYWHERE = "have each process create its own, with `%%everywhere` or `mpnb.everywhere`"
IN_AN_INITIALIZER = "create it in an initializer, with `%%everywhere`, or inside the function"
IN_THE_TASK = "create it in the worker, and send only what is needed to do so"
PLAIN_DATA = "return plain data in its place"

_PLUMBING = "mpnb.", "cloudpickle."
_MODULE_PART = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_MAX_DEPTH = 12
_MAX_CHILDREN = 10_000
_MAX_SUSPECTS = 4
_MAX_TRIED = 100


def unsendable(subject: str, obj: object, error: BaseException, advice: str) -> BaseException:
    """The error to raise when `obj` failed to pickle. `subject` says what it is to the user."""
    if _speaks_for_itself(error):
        return error
    path, culprit = _descend(obj)
    kind = type(culprit)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    link = f"whose `{path}`" if path else "which"
    failure = SerializationError(
        f"{subject}, {link} is a `{name.removeprefix('__main__.')}`; {advice} ({summarize(error)})"
    )
    failure.__cause__ = _from_the_users_frame(error)
    return failure


def unloadable(subject: str, error: BaseException) -> BaseException:
    if _speaks_for_itself(error):
        return error
    failure = SerializationError(f"{subject} could not be unpickled: {summarize(error)}")
    failure.__cause__ = _from_the_users_frame(error)
    return failure


def _from_the_users_frame(error: BaseException) -> BaseException:
    trace = error.__traceback__
    while trace and str(trace.tb_frame.f_globals.get("__name__")).startswith(_PLUMBING):
        trace = trace.tb_next
    return error.with_traceback(trace)


def summarize(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _speaks_for_itself(error: BaseException) -> bool:
    out_of_files = isinstance(error, OSError) and error.errno == errno.EMFILE
    return out_of_files or isinstance(error, KeyboardInterrupt | MemoryError | SerializationError)


class _ShortRepr(reprlib.Repr):
    def repr_instance(self, obj: Any, level: int) -> str:
        shape = getattr(obj, "shape", None)
        if isinstance(shape, tuple) and shape:  # Formatting a tensor's values takes milliseconds.
            return f"{type(obj).__name__}{list(shape)}"
        return " ".join(super().repr_instance(obj, level).split())


_short = _ShortRepr()
_short.maxstring = _short.maxother = 60
_short.maxlevel = 3


def short_repr(obj: object) -> str:
    try:
        text = _short.repr(obj)
    except Exception:
        text = f"<{type(obj).__name__}>"
    return text if len(text) <= 100 else text[:99] + "…"


def _descend(obj: object) -> tuple[str, object]:
    """The path to the innermost object that does not pickle, and that object."""
    seen = {id(obj)}
    paths = [("", obj, 0)]
    deepest = "", obj
    while paths:
        path, obj, depth = paths.pop()
        deepest = path, obj
        # A part that fails only because it leads back up is not the cause, so try a few.
        failing = ((step, child) for step, child in _children(obj) if _fails(child))
        suspects = list(itertools.islice(failing, _MAX_SUSPECTS))
        if not suspects:
            break
        for step, child in reversed(suspects):
            if id(child) not in seen and depth < _MAX_DEPTH and len(seen) < _MAX_TRIED:
                seen.add(id(child))
                paths.append((path + step, child, depth + 1))
    return deepest


def path_to(obj: object, target: object) -> str:
    """How `target` is reached from `obj`, as in `[0].weight`. Empty if it is not found."""
    seen = {id(obj): obj}
    level = [("", obj)]
    while level and len(seen) < _MAX_CHILDREN:
        deeper = []
        for path, each in level:
            if each is target:
                return _MODULE_PART.sub(_as_written, path)
            for step, child in _children(each):
                if id(child) not in seen:
                    seen[id(child)] = child
                    deeper.append((path + step, child))
        level = deeper
    return ""


def _as_written(part: re.Match[str]) -> str:
    return f"[{part[1]}]" if part[1].isdigit() else f".{part[1]}"


def _fails(obj: object) -> bool:
    try:
        Encoder(Travel.RETURNED).visit(obj)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return True
    return False


def _children(obj: Any) -> list[tuple[str, object]]:
    children: list[tuple[str, object]] = []
    with contextlib.suppress(Exception, SystemExit):  # The object's own code may fail in any way.
        children += itertools.islice(_parts(obj), _MAX_CHILDREN)
    return [(step, child) for step, child in children if type(child) not in ATOMS]


def _parts(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(type(obj).__reduce__, types.FunctionType):
        obj.__reduce__()  # If this refuses, no part is to blame.
    if isinstance(obj, dict):
        yield from ((f"[{short_repr(key)}]", value) for key, value in list(obj.items()))
    elif isinstance(obj, list | tuple | set | frozenset | collections.deque):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    elif isinstance(obj, types.MethodType):
        yield ".__self__", obj.__self__
    elif isinstance(obj, functools.partial):
        yield from ((f".{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif isinstance(obj, BaseException):
        yield ".args", obj.args
    # What pickle would take: a dict, or a pair of them if there are slots.
    try:
        state = obj.__getstate__()
    except TypeError:  # It is built on a C type.
        state = vars(obj)
    for attributes in state if isinstance(state, tuple) else [state]:
        if isinstance(attributes, dict):
            yield from ((f".{name}", value) for name, value in attributes.items())
