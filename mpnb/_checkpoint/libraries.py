"""Libraries count by their versions and settings, where the user's own code counts by content."""

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import pathlib
import pkgutil
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import xxhash

from mpnb._notebook import origins
from mpnb._notebook.surroundings import places, settings, statements

# These can't change a result, or else change as the notebook imports more and builds models.
_IGNORED_SETTINGS = {"torch's safe globals"}
_IGNORED_LIBRARIES = {"sys", "logging", "warnings", "transformers"}
_ALWAYS_USED = {"copyreg", "decimal"}
_UNDECLARED_REQUIREMENTS = {"torch": ["numpy"]}


def is_library(module: object) -> bool:
    is_module = isinstance(module, types.ModuleType) and module is not sys.modules["__main__"]
    return is_module and not origins.is_users(module)


def top_of(name: str) -> str:
    return name.partition(".")[0]


def is_users(name: str) -> bool:
    """Whether a module is the user's, or in a folder of theirs. It need not be imported."""
    top = top_of(name)
    if module := sys.modules.get(top):
        file, folders = getattr(module, "__file__", None), getattr(module, "__path__", ())
    elif spec := importlib.util.find_spec(top):
        file, folders = spec.origin, spec.submodule_search_locations or ()
    else:
        return False
    stand_in = types.ModuleType(top)
    for stand_in.__file__ in [file] if file else [f"{each}/__init__.py" for each in folders]:
        if origins.is_users(stand_in):
            return True
    return top == "__main__" or origins.is_users(module)


def find(name: str) -> types.ModuleType | None:
    """One of the user's modules is imported here, so that workers run what the key was made of."""
    if name not in sys.modules and is_users(name):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    return sys.modules.get(name)


def with_requirements(tops: Collection[str]) -> list[str]:
    """What only carries a value to the workers is no part of a key."""
    found = set(tops) - {"mpnb", "cloudpickle"} | _ALWAYS_USED
    todo = list(found)
    while todo:
        new = set(_requirements(todo.pop())) - found
        found |= new
        todo += new
    return sorted(found)


def version(top: str) -> object:
    """Of what is loaded, which may be older than what is installed."""
    if top in sys.stdlib_module_names:
        return None
    if origins.is_users(sys.modules.get(top)):  # Then only its compiled parts count as a library.
        inner = sorted(name for name in sys.modules.copy() if top_of(name) == top)
        return [file_digest(name) for name in inner if is_library(sys.modules[name])]
    loaded = getattr(sys.modules.get(top), "__dict__", {}).get("__version__")
    installed = _installed_version(top)
    if not isinstance(installed, str) or not isinstance(loaded, str):
        return installed
    return installed if _release(loaded) == _release(installed) else (str(loaded), installed)


def _release(version: str) -> str:
    return ".".join(re.findall(r"\d+", version.partition("+")[0])[:3])


@functools.cache
def _installed_version(top: str) -> str | bytes | None:
    if found := _distributions(top):
        return " ".join(sorted(map(_build_of, found)))
    return file_digest(top)  # Such as an extension that the user has compiled.


def _build_of(distribution: importlib.metadata.Distribution) -> str:
    """A package from a folder or from git is often installed again under the same version."""
    if distribution.read_text("direct_url.json") is None:
        return distribution.version
    files = re.findall(r"^.*\.(?:py|so),.*", distribution.read_text("RECORD") or "", re.M)
    return f"{distribution.version}+{xxhash.xxh3_128_hexdigest(''.join(sorted(files)).encode())}"


def file_digest(name: str) -> bytes | None:
    """Without importing anything."""
    top, *inner = name.split(".")
    with contextlib.suppress(Exception):
        spec: Any = importlib.util.find_spec(top)
        for part in inner:
            spec = importlib.machinery.PathFinder.find_spec(part, spec.submodule_search_locations)
        return xxhash.xxh3_128_digest(pathlib.Path(spec.origin).read_bytes())
    return None


@functools.cache
def _distributions(top: str) -> list[importlib.metadata.Distribution]:
    if top in sys.stdlib_module_names:
        return []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return [importlib.metadata.distribution(top)]
    return [importlib.metadata.distribution(name) for name in _by_top().get(top, ())]


@functools.cache
def _by_top() -> dict[str, list[str]]:
    """`packages_distributions` takes seconds, since it looks at each file that a record lists."""
    found: dict[str, list[str]] = {}
    for each in importlib.metadata.distributions():
        for top in _tops_in(each):
            found.setdefault(top, []).append(each.name)
    return found


def _tops_in(distribution: importlib.metadata.Distribution) -> set[str]:
    record = distribution.read_text("RECORD") or ""
    listed = distribution.read_text("top_level.txt") or ""
    return {*re.findall(r"^(\w+)(?:/.*|\.[\w.-]+)?\.(?:py|so),", record, re.M), *listed.split()}


@functools.cache
def _requirements(top: str) -> list[str]:
    lines = [line for each in _distributions(top) for line in each.requires or ()]
    tops = [*_UNDECLARED_REQUIREMENTS.get(top, ())]
    for line in lines:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if "extra" not in line.partition(";")[2]:
                name = re.split(r"[^\w.-]", line)[0]
                tops += _tops_in(importlib.metadata.distribution(name)) - {"mpnb"}
    return tops


def with_settings() -> list[str]:
    return [name for name in settings.LIBRARIES if name not in _IGNORED_LIBRARIES]


def settings_of(top: str) -> Iterator[tuple[str, object]]:
    for each in settings.of(top):
        if each.name not in _IGNORED_SETTINGS:
            entries = sorted(each.read().items(), key=lambda entry: str(entry[0]))
            yield f"the settings of {each.name}", (entries, _entry_points(top, entries))


def _entry_points(top: str, entries: list[tuple[Any, Any]]) -> list[object]:
    """Gymnasium's registry may name the user's class in a string."""
    texts = [spec.entry_point for _, spec in entries] if top == "gymnasium" else []
    modules = {text: find(text.partition(":")[0]) for text in texts if isinstance(text, str)}
    found = []
    for text, module in modules.items():
        with contextlib.suppress(AttributeError):
            found += [pkgutil.resolve_name(text)] if module and not is_library(module) else []
    return found


def raised_warnings() -> list[object]:
    """Only a filter that makes an error of a warning can change a result."""
    filters = sys.modules["warnings"].filters
    return [
        (each[1], each[2].__qualname__, *each[3:])
        for each in filters
        if each[0] == "error" and isinstance(each[2], type)
        if top_of(each[2].__module__) != "IPython"
    ]


def patches() -> Iterator[tuple[str, str, object]]:
    """What the notebook's text assigns in libraries: each library, title and present value."""
    statements.read_new_text()
    for name, targets in sorted(statements.assignments().items()):
        if is_library(module := sys.modules[name]):
            for path in sorted(targets, key=repr):
                yield top_of(name), places.title(name, path), places.read(module, path)
