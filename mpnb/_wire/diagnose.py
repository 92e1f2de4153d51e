"""Turns a failure to pickle or unpickle into an error that names the culprit."""

import collections
import errno
import itertools
import reprlib
import types
from collections.abc import Iterator
from typing import Any

from mpnb._wire.encoder import ATOMS, Encoder, Travel
from mpnb.errors import SerializationError

IN_AN_INITIALIZER = "create it in an initializer or inside the function"
IN_THE_TASK = "create it in the worker, and send only what is needed to do so"
PLAIN_DATA = "return plain data in its place"

_MAX_DEPTH = 12
_MAX_CHILDREN = 10_000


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
    failure.__cause__ = error
    return failure


def unloadable(subject: str, error: BaseException) -> BaseException:
    if _speaks_for_itself(error):
        return error
    failure = SerializationError(f"{subject} could not be unpickled: {summarize(error)}")
    failure.__cause__ = error
    return failure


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
    paths = collections.deque([("", obj, 0)])
    deepest = "", obj
    while paths:
        path, obj, depth = paths.pop()
        if _fails_alone(obj):
            return path, obj
        deepest = path, obj
        if depth < _MAX_DEPTH:
            for step, child in itertools.islice(_children(obj), _MAX_CHILDREN):
                if type(child) not in ATOMS and id(child) not in seen and _fails(child):
                    seen.add(id(child))
                    paths.append((path + step, child, depth + 1))
                    if len(paths) > 3:
                        break
    return deepest


def _fails(obj: object) -> bool:
    try:
        Encoder(Travel.RETURNED).visit(obj)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return True
    return False


def _fails_alone(obj: object) -> bool:
    """Whether it fails with no part to blame; a part that only leads back up is not the cause."""
    return not any(
        type(child) not in ATOMS and _fails(child)
        for _, child in itertools.islice(_children(obj), _MAX_CHILDREN)
    )


def _children(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(obj, dict):
        yield from ((f"[{short_repr(key)}]", value) for key, value in list(obj.items()))
    elif isinstance(obj, list | tuple | set | frozenset | collections.deque):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    elif isinstance(obj, types.MethodType):
        yield ".__self__", obj.__self__
    names = [*getattr(obj, "__dict__", ())]
    names += [name for base in type(obj).__mro__ for name in vars(base).get("__slots__", ())]
    if hasattr(obj, "func") and hasattr(obj, "keywords"):
        names += ["func", "args", "keywords"]
    for name in names:
        if not name.startswith("__"):
            yield f".{name}", getattr(obj, name, None)
