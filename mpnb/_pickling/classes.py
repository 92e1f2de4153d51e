"""Taking a class apart, and building it again without running the user's code a second time.

A metaclass or an `__init_subclass__` from a cell has done its work already: the result is in the
class's attributes and in the notebook's globals. A library's does run, as it may keep records.
"""

import abc
import contextlib
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from mpnb._compat import cloudpickle_internals, stdlib_internals

_SHAPING = ("__module__", "__slots__", "__orig_bases__")
_CTYPES_SHAPING = ("_fields_", "_pack_", "_align_", "_layout_", "_anonymous_", "_type_", "_length_")
IMMUTABLE = 1 << 8  # The flag of a class that is written in C.
_NOT_SENT = {
    *("__dict__", "__weakref__", "__slotnames__", "__classdictcell__"),
    *("__annotate_func__", "__annotations_cache__"),
}
_VIRTUAL_SUBCLASSES, _MEMBERS = "_abc_impl", "__members__"


def is_dynamic(cls: type) -> bool:
    """Whether a class can't be imported, and can be rebuilt. An immutable one is written in C."""
    return not (cls.__flags__ & IMMUTABLE or cloudpickle_internals.is_importable(cls) or _home(cls))


def _home(cls: type) -> types.ModuleType | None:
    """The package that offers a class which its own module does not, as with `mpmath.matrix`."""
    top, dot, _ = str(cls.__module__).partition(".")
    package = sys.modules.get(top) if dot else None
    return package if getattr(package, "__dict__", {}).get(cls.__name__) is cls else None


def reduce_static(cls: type) -> Any:
    """A class that is written in C may have no name to be imported by, like `type({}.keys())`."""
    if cloudpickle_internals.is_importable(cls):
        return NotImplemented
    if package := _home(cls):
        return getattr, (package, cls.__name__)
    return _find_static, (cls.__module__, cls.__qualname__)


@functools.cache
def _find_static(module: str, name: str) -> type:
    with contextlib.suppress(ImportError):
        __import__(module)
    found: list[type] = [object]
    for cls in found:  # It grows.
        if cls.__flags__ & IMMUTABLE:
            if (cls.__module__, cls.__qualname__) == (module, name):
                return cls
            found += type.__subclasses__(cls)
    raise TypeError(f"the class `{module}.{name}` does not exist in this process")


def skeleton(cls: type) -> tuple[Callable[..., type], tuple[Any, ...]]:
    body = {name: vars(cls)[name] for name in _SHAPING + _final(cls) if name in vars(cls)}
    if isinstance(vars(cls).get("__dict__"), property):
        body["__dict__"] = vars(cls)["__dict__"]
    # A metaclass that is written in C may have no name to be imported by.
    inherited = type(cls) is type(cls.__bases__[0])
    parts = None if inherited else type(cls), cls.__name__, cls.__bases__, body
    if issubclass(cls, enum.Enum):
        return _make_enum, (parts, _describe_members(cls))
    return _make_class, parts


def _final(cls: type) -> tuple[str, ...]:
    """The attributes that can only be given as the class is made."""
    is_ctypes = any(base.__module__ == "_ctypes" for base in cls.__mro__)
    return _CTYPES_SHAPING if is_ctypes else ()


def _make_class(meta: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    meta = meta or type(bases[0])
    library: Any = next(each for each in meta.__mro__ if not is_dynamic(each))
    try:
        with _without_subclass_hooks(bases, spare=lambda base: not is_dynamic(base)):
            namespace = library.__prepare__(name, bases)
            namespace.update(body)
            cls: type = library.__new__(meta, name, bases, namespace)
            library.__init__(cls, name, bases, namespace)
            return cls
    except Exception:  # The library wants the real class body, or the class's keywords.
        return _make_bare(meta, name, bases, body)


def _make_bare(meta: Any, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    meta = meta or type(bases[0])
    with _without_subclass_hooks(bases, spare=lambda base: False):
        cls: type = _in_c(meta, "__new__").__new__(meta, name, bases, body)
    _in_c(meta, "__init__").__init__(cls, name, bases, body)
    if isinstance(cls, abc.ABCMeta):
        stdlib_internals.start_abc(cls)
    return cls


@contextlib.contextmanager
def _without_subclass_hooks(
    bases: tuple[type, ...], spare: Callable[[type], bool]
) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for base in (ancestor for each in bases for ancestor in each.__mro__):
            hook = vars(base).get("__init_subclass__")
            if isinstance(hook, classmethod) and not spare(base):
                remove(base, "__init_subclass__")
                undo.callback(_set, base, "__init_subclass__", hook)
        yield


def _in_c(kind: type, method: str) -> Any:
    """The nearest class that has this method, and not as Python code."""
    written_in_c = types.BuiltinFunctionType | types.WrapperDescriptorType
    return next(base for base in kind.__mro__ if isinstance(vars(base).get(method), written_in_c))


def _set(cls: type, name: str, value: Any) -> None:
    _in_c(type(cls), "__setattr__").__setattr__(cls, name, value)


def remove(cls: type, name: str) -> None:
    _in_c(type(cls), "__delattr__").__delattr__(cls, name)


def attributes(cls: type) -> dict[str, Any]:
    left_out = _NOT_SENT.union(_final(cls))
    found = {
        name: value
        for name, value in vars(cls).items()
        if name not in left_out and not _is_slot(value)
    }
    found["__qualname__"] = cls.__qualname__
    if "__annotate_func__" in vars(cls):  # Since Python 3.14 they are evaluated only now.
        with contextlib.suppress(NameError):
            found["__annotations__"] = inspect.get_annotations(cls)
    if _VIRTUAL_SUBCLASSES in found:
        found[_VIRTUAL_SUBCLASSES] = stdlib_internals.virtual_subclasses(cls)
    if issubclass(cls, enum.Enum):
        found.update(stdlib_internals.enum_state(cls))
        found[_MEMBERS] = {each.name: stdlib_internals.member_state(each) for each in _members(cls)}
    return found


def _is_slot(value: Any) -> bool:
    return type(value) is types.MemberDescriptorType or type(value).__name__ == "CField"


def assign(cls: Any, name: str, value: Any) -> None:
    if name == _VIRTUAL_SUBCLASSES:
        for subclass in value:
            abc.ABCMeta.register(cls, subclass)
    elif name == _MEMBERS and issubclass(cls, enum.Enum):
        for member, state in value.items():
            vars(find_member(cls, member)).update(state)
    else:
        _set(cls, name, value)


# An enum's members are made with its skeleton, since its attributes refer to them.


def _members(cls: Any) -> list[Any]:
    return [member for name, member in cls.__members__.items() if member.name == name]


def _describe_members(cls: Any) -> tuple[list[Any], dict[str, str]]:
    base = _in_c(cls, "__new__")

    def arguments(member: Any) -> Any:
        if hasattr(base, "__getnewargs__"):
            return base.__getnewargs__(member)
        return () if base is object else base.__reduce__(member)[1]

    members = [(member.name, arguments(member)) for member in _members(cls)]
    return members, {name: member.name for name, member in cls.__members__.items()}


def _make_enum(parts: tuple[Any, ...], description: tuple[list[Any], dict[str, str]]) -> type:
    cls, (members, aliases) = _make_bare(*parts), description
    made = {name: _in_c(cls, "__new__").__new__(cls, *arguments) for name, arguments in members}
    for name, member in made.items():
        vars(member)["_name_"] = name
    _set(cls, stdlib_internals.MEMBER_MAP, {alias: made[name] for alias, name in aliases.items()})
    return cls


def reduce_member(member: Any) -> Any:
    """By name, which works while the class is still being built."""
    cls = type(member)
    return (
        (find_member, (cls, member.name))
        if member.name in cls.__members__
        else (cls, (member.value,))
    )


def find_member(cls: Any, name: str) -> Any:
    return cls.__members__[name]
