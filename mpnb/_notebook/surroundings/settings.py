"""The table of process-wide settings that follow the notebook: how to read and write each.

A setting is a mapping. Each key follows on its own, so a worker can keep one variable that its
initializer set while the notebook changes another.
"""

import contextlib
import functools
import operator
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from mpnb._compat import library_state, stdlib_internals, torch_state
from mpnb._notebook.surroundings import imports
from mpnb._pickling import definitions, operators
from mpnb._pickling.definitions import EMPTY

Accessors = Mapping[str, tuple[Callable[[], Any], Callable[[Any], object]]]


class Setting(NamedTuple):
    name: str
    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Any, Any], object]  # A key, and its value or `EMPTY`.
    probe: Callable[[], object] | None = None  # Cheaper than `read`, and changes when that does.
    # Whether these imports may have added this key. It then stays, as they can't be run again.
    is_from: Callable[[Any, list[str]], bool] = lambda key, imported: False


def _values(name: str, accessors: Accessors) -> Setting:
    """Single values, each with a getter and a setter."""
    getters = [get for get, _ in accessors.values()]

    def probe() -> list[Any]:
        return list(map(operator.call, getters))

    return Setting(
        name,
        lambda: dict(zip(accessors, probe(), strict=True)),
        lambda key, value: accessors[key][1](value),
        probe,
    )


def _put(mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
    if value is EMPTY:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _any_import(key: object, imported: list[str]) -> bool:
    return bool(imported)


def _registry(name: str, entries: dict[Any, Any]) -> Setting:
    return Setting(name, lambda: entries, functools.partial(_put, entries), is_from=_any_import)


# On another host, which may lack the notebook's folders and has libraries of its own.
own_directory: str | None = None
own_path: list[str] = []


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _enter(directory: str | None) -> None:
    if own_directory and not os.path.isdir(directory or ""):
        directory = own_directory
    os.chdir(directory or ".")


def _holds_libraries(folder: str) -> bool:
    return "-packages" in folder or folder.startswith(sysconfig.get_path("stdlib"))


def _set_path(path: list[str]) -> None:
    """A library that has added a folder of its own may import from it at any time."""
    kept = [entry for entry in map(str, sys.path) if _holds_libraries(entry)]
    if own_path:
        path = [entry for entry in path if not _holds_libraries(entry)]
    sys.path[:] = path + [entry for entry in dict.fromkeys(own_path + kept) if entry not in path]


pinned: dict[bytes, bytes] = {}  # In a child: variables that override the notebook's.


def _set_variable(name: bytes, value: object) -> None:
    _put(os.environb, name, pinned.get(name, value))


def _process() -> Iterator[Setting]:
    variables = stdlib_internals.environ_data
    yield Setting("os.environ", lambda: variables, _set_variable)
    yield _registry("sources", imports.sources)
    yield _values(
        "sys",
        {
            "directory": (_working_directory, _enter),
            "path": (lambda: sys.path, _set_path),
            "argv": (lambda: sys.argv, lambda argv: setattr(sys, "argv", argv)),
            "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
            "digits": (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
        },
    )


def _logging(logging: Any) -> Iterator[Setting]:
    def levels() -> dict[str, int]:
        loggers = [("", logging.root), *logging.root.manager.loggerDict.copy().items()]
        return {name: each.level for name, each in loggers if getattr(each, "level", 0) or not name}

    def set_level(name: str, level: Any) -> None:
        logging.getLogger(name).setLevel(0 if level is EMPTY else level)

    def handle_at_root(wanted: bool) -> None:
        """A child's last resort passes records to the notebook. It stands in for the root's too."""
        if logging.lastResort:
            (logging.root.addHandler if wanted else logging.root.removeHandler)(logging.lastResort)

    def stamp() -> object:
        return stdlib_internals.logging_cache.setdefault("mpnb", object())

    yield Setting(
        "logging levels", levels, set_level, stamp, lambda name, imported: name in imported
    )
    yield _values(
        "logging",
        {
            "disable": (lambda: logging.root.manager.disable, logging.disable),
            "root handler": (lambda: bool(logging.root.handlers), handle_at_root),
        },
    )


def _warnings(warnings: Any) -> Iterator[Setting]:
    def by_name(kind: type) -> object:
        """A library's category is not worth an import."""
        return kind if definitions.is_definition(kind) else (kind.__module__, kind.__name__)

    def read() -> dict[str, Any]:
        filters = [each for each in warnings.filters if isinstance(each[2], type)]
        return {"filters": [(*each[:2], by_name(each[2]), *each[3:]) for each in filters]}

    def write(_: str, filters: list[Any]) -> None:
        warnings.resetwarnings()
        for action, message, kind, *place in filters:
            if isinstance(kind, tuple):
                kind = getattr(sys.modules.get(kind[0]), kind[1], None)
            if kind:
                warnings.filters.append((action, message, kind, *place))

    yield Setting("warnings", read, write, lambda: warnings.filters)


def _copyreg(copyreg: Any) -> Iterator[Setting]:
    table = copyreg.dispatch_table

    def read() -> dict[str, Any]:
        """Without what a library registers for its own classes."""
        return {
            f"{kind.__module__}.{kind.__qualname__}": (kind, reducer)
            for kind, reducer in table.copy().items()
            if getattr(reducer, "__module__", None) == "__main__" or kind.__module__ == "__main__"
        }

    def write(name: str, entry: Any) -> None:
        table.pop(read().get(name, [None])[0], None)
        table.update([] if entry is EMPTY else [entry])

    yield Setting("copyreg", read, write, lambda: table)


def _decimal(decimal: Any) -> Iterator[Setting]:
    def field(name: str) -> Any:
        def get() -> object:
            value = getattr(decimal.getcontext(), name)
            return value.copy() if name == "traps" else value

        return get, lambda value: setattr(decimal.getcontext(), name, value)

    names = "prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps"
    yield _values("decimal", {name: field(name) for name in names})


def _numpy(np: Any) -> Iterator[Setting]:
    def set_print_option(name: str, value: Any) -> None:
        np.set_printoptions(**np.get_printoptions() | {name: value})  # It resets `formatter`.

    yield Setting("NumPy's printing", np.get_printoptions, set_print_option)
    yield Setting("NumPy's errors", np.geterr, lambda name, how: np.seterr(**{name: how}))
    yield _values("NumPy", {"error call": (np.geterrcall, np.seterrcall)})


def _torch(torch: Any) -> Iterator[Setting]:
    def safe_globals() -> dict[str, Any]:
        entries = torch.serialization.get_safe_globals()
        return {re.sub(" at 0x[0-9a-f]+", "", repr(each)): each for each in entries}

    def mark_safe(name: str, entry: Any) -> None:
        entries = safe_globals()
        _put(entries, name, entry)
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(list(entries.values()))

    printing = torch_state.print_options()
    yield _values("torch", torch_state.flags())
    yield Setting("torch's precision", *torch_state.precision())
    yield Setting("torch's printing", lambda: printing, functools.partial(_put, printing))
    yield _values("torch's global hooks", torch_state.global_hooks())
    yield Setting(
        "torch's safe globals", safe_globals, mark_safe, torch_state.safe_globals, _any_import
    )
    # Loading an operator is what defines it.
    yield Setting("torch's operators", operators.of_cells, lambda *_: None, operators.stamp)


def _pandas(pandas: Any) -> Iterator[Setting]:
    tree = library_state.pandas_options()

    def options(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            is_branch = isinstance(value, dict)
            yield from options(value, f"{prefix}{name}.") if is_branch else [(prefix + name, value)]

    def write(name: str, value: Any) -> None:
        if value is not EMPTY:
            with contextlib.suppress(pandas.errors.OptionError):  # A plug-in's, not imported here.
                pandas.set_option(name, value)

    yield Setting("pandas", lambda: dict(options(tree)), write, lambda: tree)


def _sklearn(sklearn: Any) -> Iterator[Setting]:
    yield Setting("scikit-learn", sklearn.get_config, lambda k, v: sklearn.set_config(**{k: v}))


def _matplotlib(matplotlib: Any) -> Iterator[Setting]:
    def read() -> dict[str, Any]:
        """Not through `rcParams`' own methods, one of which would choose a backend."""
        items = dict.items(matplotlib.rcParams)
        return {name: value for name, value in items if name not in ("backend", "interactive")}

    def probe() -> object:
        return list(dict.values(matplotlib.rcParams))

    yield Setting("matplotlib", read, matplotlib.rcParams.__setitem__, probe)


def _mpmath(mpmath: Any) -> Iterator[Setting]:
    write = functools.partial(setattr, mpmath.mp, "prec")
    yield _values("mpmath", {"precision": (lambda: mpmath.mp.prec, write)})


def _gymnasium(gymnasium: Any) -> Iterator[Setting]:
    yield _registry("Gymnasium's registry", gymnasium.registry)


def _transformers(_: Any) -> Iterator[Setting]:
    """Building a model registers which of its layers give hidden states. Unpickling does not."""

    def write(name: str, layers: Any) -> None:
        if layers is not EMPTY:
            dict.update(library_state.recorded_outputs(load=True), {name: layers})

    yield Setting("transformers", library_state.recorded_outputs, write, is_from=_any_import)


# By the module that a process must have imported for the settings to exist there.
LIBRARIES: dict[str, Callable[[Any], Iterator[Setting]]] = {
    "sys": lambda _: _process(),
    "logging": _logging,
    "warnings": _warnings,
    "copyreg": _copyreg,
    "decimal": _decimal,
    "numpy": _numpy,
    "torch": _torch,
    "pandas": _pandas,
    "sklearn": _sklearn,
    "matplotlib": _matplotlib,
    "mpmath": _mpmath,
    "gymnasium": _gymnasium,
    "transformers": _transformers,
}


@functools.cache
def of(library: str) -> list[Setting]:
    return list(LIBRARIES[library](sys.modules[library]))


def loaded_libraries() -> list[str]:
    return [name for name in LIBRARIES if stdlib_internals.is_imported(name)]
