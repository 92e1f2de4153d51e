"""The keywords that a pool's methods take beyond `multiprocessing.Pool`'s, and their checks."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from mpnb import _checks
from mpnb._checkpoint.folder import Checkpoint


class Keywords(TypedDict, total=False):
    task_timeout: float | None
    retries: int
    return_exceptions: bool
    seed: int | None


class MapKeywords(Keywords, total=False):
    checkpoint: str | os.PathLike[str] | None


class Options(NamedTuple):
    chunksize: int | None = None
    timeout: float | None = None
    retries: int = 0
    return_exceptions: bool = False
    seed: int | None = None
    write_back: bool = True  # Whether what tasks write into tensor arguments reaches the caller.
    checkpoint: Checkpoint | None = None


_DEFAULTS = Options()


def options_from(keywords: Mapping[str, Any], chunksize: Any = None) -> Options:
    if not keywords and chunksize is None:
        return _DEFAULTS
    for name in keywords.keys() - MapKeywords.__annotations__.keys():
        known = ", ".join(MapKeywords.__annotations__)
        raise TypeError(f"got an unexpected keyword argument {name!r}; mpnb adds only {known}")
    folder = keywords.get("checkpoint")
    return Options(
        _checks.optional_whole_number("chunksize", chunksize, 1),
        _checks.seconds("task_timeout", keywords.get("task_timeout")),
        _checks.whole_number("retries", keywords.get("retries", 0), 0),
        bool(keywords.get("return_exceptions")),
        _checks.optional_whole_number("seed", keywords.get("seed"), 0),
        checkpoint=None if folder is None else Checkpoint(folder),
    )
