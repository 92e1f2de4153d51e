"""The standard library's private names."""

import abc
import atexit
import logging
import multiprocessing.process
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Any

MEMBER_MAP = "_member_map_"


def enum_state(cls: Any) -> dict[str, Any]:
    """The table of an enum's values, without the combinations of flags that it has cached."""
    table = cls._value2member_map_.items()
    named = {key: each for key, each in table if each.name in cls.__members__}
    return {"_value2member_map_": named}


def member_state(member: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if name != "_inverted_"}


def start_abc(cls: type) -> None:
    abc._abc_init(cls)  # type: ignore[attr-defined]


def virtual_subclasses(cls: type) -> list[type]:
    alive = filter(None, (ref() for ref in abc._get_dump(cls)[0]))  # type: ignore[attr-defined]
    return sorted(alive, key=id)


environ_data: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# Every `setLevel` and `logging.disable` empties this, so a mark left in it shows a change.
logging_cache: dict[Any, Any] = logging.root._cache  # type: ignore[attr-defined]
forget_exit_functions: Callable[[], None] = atexit._clear


def is_imported(name: str) -> bool:
    """False while its import is under way, in any thread."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return sys.modules.get(name) is not None and not getattr(spec, "_initializing", False)


def become_process(name: str, identity: tuple[int, ...], authkey: bytes) -> None:
    """Have `multiprocessing.current_process()` describe this child."""
    process: Any = multiprocessing.current_process()
    process.name, process._identity, process.authkey = name, identity, authkey


def run_exit_functions() -> None:
    """What the interpreter and multiprocessing do at exit, which `os._exit` would skip."""
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
