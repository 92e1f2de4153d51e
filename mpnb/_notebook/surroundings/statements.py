"""What the notebook's own statements import, and what they assign through an imported name.

The text only says where to look. What is sent is the value found there at each call, so a
statement that never ran does no harm.
"""

import ast
import contextlib
import functools
import sys
import tokenize
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping

from mpnb._compat import kernel
from mpnb._notebook.surroundings import places
from mpnb._notebook.surroundings.places import Item, Path
from mpnb._pickling import definitions

Targets = dict[Path, bool]  # True if the place is assigned; False if it is changed in place.

# These belong to the notebook's front end, or are mpnb's to set in each child.
_LEFT_OUT = {"IPython", "ipykernel", "ipywidgets", "matplotlib_inline", "mpnb", "__main__"}
_NOT_FOLLOWED = {
    "os": {"environ", "environb"},
    "sys": {
        *("stdin", "stdout", "stderr", "displayhook", "excepthook", "breakpointhook"),
        *("modules", "meta_path", "path_hooks", "path", "argv"),
    },
    "logging": {"root"},
    "warnings": {"filters"},
    "matplotlib": {"rcParams"},
    "matplotlib.pyplot": {"rcParams"},
}
_RUN_THEIR_TEXT = {"time", "timeit", "capture", "prun", "everywhere"}
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "remove", "pop", "clear"}

_seen: set[str] = set()
_imported: dict[Path, None] = {}  # Dotted names, whose last part may be a module's attribute.
_aliases: dict[
    str, dict[Path, None]
] = {}  # What each name has been bound to; "*" for star imports.
_targets: Targets = {}  # From a name of the notebook's down.


def cells() -> list[str]:
    history = getattr(kernel.shell(), "history_manager", None)
    return history.input_hist_parsed if history else []  # type: ignore[no-any-return]


def read_new_text() -> None:
    for source in *cells(), _script(definitions.main_namespace().get("__file__")):
        read(source)


@functools.cache
def _script(file: str | None) -> str:
    if file:
        with contextlib.suppress(OSError, ValueError), tokenize.open(file) as text:
            return text.read()
    is_command = sys.argv[:1] == ["-c"] and "-c" in sys.orig_argv
    return sys.orig_argv[sys.orig_argv.index("-c") + 1] if is_command else ""


def inherit(modules: Iterable[str], assigned: Mapping[str, Targets]) -> None:
    """In a child, which has no text of its own: what it is to pass on to its children."""
    _imported.update(dict.fromkeys(tuple(name.split(".")) for name in modules))
    for module, paths in assigned.items():
        _aliases[f"<{module}>"] = {tuple(module.split(".")): None}
        _targets.update({(f"<{module}>", *path): each for path, each in paths.items()})


def read(source: str) -> None:
    if source in _seen:
        return
    _seen.add(source)
    try:
        with warnings.catch_warnings(action="ignore"):  # The user has seen them once.
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
    for node in sorted(nodes, key=lambda node: node.lineno):
        match node:
            case ast.Import(names):
                for each in names:
                    path = tuple(each.name.split("."))
                    _note_import(each.asname or path[0], path if each.asname else path[:1], path)
            case ast.ImportFrom(str(module), names, 0):
                for each in names:
                    path = (*module.split("."), *filter("*".__ne__, [each.name]))
                    _note_import(each.asname or each.name, path, path)
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                _note_target(node, assigned=True)
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, ast.Constant(str(name)), *_]):
                _note_target(ast.Attribute(owner, name), assigned=True)
            case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
                _note_target(owner, assigned=False)
            case ast.Call(
                ast.Attribute(_, "run_cell_magic" | "run_line_magic"),
                [ast.Constant(magic), *_, ast.Constant(str(text))],
            ) if magic in _RUN_THEIR_TEXT:
                read(kernel.shell().transform_cell(text) if kernel.shell() else text)


def _note_import(name: str, bound_to: Path, imported: Path) -> None:
    if imported[0] not in _LEFT_OUT and imported[:2] != ("google", "colab"):
        _imported[imported] = None
        _aliases.setdefault(name, {})[bound_to] = None


def _note_target(node: ast.expr, assigned: bool) -> None:
    path: Path = ()
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            path = node.attr, *path
        elif isinstance(node.slice, ast.Constant):
            path = Item(node.slice.value), *path
        else:  # With a computed key, all of the container must follow.
            path, assigned = (), False
        node = node.value
    if isinstance(node, ast.Name):
        path = node.id, *path
        _targets[path] = _targets.pop(path, False) or assigned  # The latest goes last.


def imports() -> list[str]:
    """The modules that are named and loaded, and those that their imported attributes are from."""
    names: dict[str, None] = {}
    for path in _imported:
        module, rest = _split(path)
        if module and len(rest) < 2:
            names[module] = None
            # `from transformers import BertModel` imports more than `transformers`.
            value = getattr(sys.modules[module], "__dict__", {}).get(rest[0]) if rest else None
            names.update(dict.fromkeys(_home_of(value)))
    for value in list(definitions.main_namespace().values()):  # At a prompt there is no text.
        if type(value) is types.ModuleType:
            names.update(dict.fromkeys(_home_of(value)))
    return list(names)


def modules_behind(namespace: dict[str, object]) -> list[str]:
    """The modules that a namespace's values come from, or else their classes."""
    values = list(namespace.values())
    return list(
        dict.fromkeys(name for value in values for name in _home_of(value) or _home_of(type(value)))
    )


def _home_of(value: object) -> list[str]:
    name = None
    if issubclass(type(value), types.ModuleType):
        name = vars(value).get("__name__")
    elif issubclass(type(value), (type, types.FunctionType)):
        name = getattr(value, "__module__", None)
    if (
        not isinstance(name, str)
        or name.partition(".")[0] in _LEFT_OUT
        or name.startswith("google.colab")
    ):
        return []
    return [name] if name in sys.modules else []


def assignments() -> dict[str, Targets]:
    """For each loaded module, the places in it that the notebook's text assigns or adds to."""
    found: dict[str, Targets] = {}
    for (name, *steps), assigned in _targets.items():
        for start in _meanings(str(name)):
            module, path = _split((*start, *steps))
            if not module or path in ((), ("__dict__",)):
                continue
            if path[0] in _NOT_FOLLOWED.get(module, ()):
                continue
            value = places.read(sys.modules[module], path)
            if assigned or type(value) in (list, dict, set):
                paths = found.setdefault(module, {})
                paths[path] = paths.pop(path, False) or assigned
    return found


def _meanings(name: str) -> Iterator[Path]:
    yield from _aliases.get(name, ())
    value = definitions.main_namespace().get(name)
    for package in _aliases.get("*", ()):
        if places.read(sys.modules.get(".".join(map(str, package))), (name,)) is value:
            yield (*package, name)
    if name not in _aliases and issubclass(type(value), types.ModuleType):
        yield from (tuple(home.split(".")) for home in _home_of(value))


def _split(path: Path) -> tuple[str, Path]:
    """The longest start of a path that names a loaded module, and the rest."""
    for count in range(len(path), 0, -1):
        if (name := ".".join(map(str, path[:count]))) in sys.modules:
            return name, path[count:]
    return "", path
