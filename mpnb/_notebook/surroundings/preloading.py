"""Has the fork server and idle workers import the notebook's libraries while the user thinks."""

import os
import sys
from typing import NamedTuple

from mpnb._compat import kernel
from mpnb._notebook import origins
from mpnb._notebook.state import remembered
from mpnb._notebook.surroundings import statements
from mpnb._os import forkserver, system
from mpnb._pickling import definitions


class Imports(NamedTuple):
    """Libraries, with the path and the variables that they had, since many read some at import."""

    names: tuple[str, ...] = ()
    path: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()


_wanted = Imports()
_is_library: dict[str, bool] = {}
_searched: set[str] = set()  # The user's modules whose own imports are known.


def imports_wanted() -> Imports:
    """The libraries that the notebook has imported so far. Any thread may ask."""
    return _wanted


def follow_imports(_: object = None) -> None:
    """From now on, IPython calls this after each cell too."""
    global _wanted
    kernel.after_each_cell(follow_imports)
    with remembered.lock:
        statements.read_new_text()
        needed = _libraries_for(statements.imports())
        # Such as the module of a model that `AutoModel` has chosen.
        likely = _libraries_for(statements.modules_behind(definitions.main_namespace()))
        names = tuple(dict.fromkeys([*_wanted.names, *needed, *likely]))
        if names != _wanted.names:
            _wanted = Imports(names, tuple(map(str, sys.path)), tuple(os.environ.items()))
    forkserver.renew_if_outdated()
    if system.LINUX:  # Elsewhere the server can't see whether an import has made it unsafe to fork.
        forkserver.preload(needed)
        forkserver.preload(likely, needed=False)


def stop_following() -> None:
    kernel.after_each_cell(follow_imports, wanted=False)


def _libraries_for(names: list[str]) -> list[str]:
    """The user's modules may be edited, so only the libraries that they use are imported ahead."""
    for name in names:  # It grows.
        if name not in _is_library:
            _is_library[name] = not origins.is_users(sys.modules.get(name))
        if not _is_library[name] and name not in _searched and name in sys.modules:
            _searched.add(name)
            names += statements.modules_behind(vars(sys.modules[name]))
    return [name for name in dict.fromkeys(names) if _is_library[name]]
