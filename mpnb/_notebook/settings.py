"""Process-wide settings that follow the notebook: how to read each, and how to write it."""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from mpnb._compat import numpy_internals, stdlib_internals, torch_internals
from mpnb._notebook import imports


class Setting(NamedTuple):
    """`probe` is cheap, and its value changes when the setting does. `write` takes (new, old)."""

    probe: Callable[[], Any]
    write: Callable[[Any, Any], Any]
    read: Callable[[], Any] | None = None  # The probe's value, unless this is given.


def _simple(get: Callable[[], Any], put: Callable[[Any], Any]) -> Setting:
    return Setting(get, lambda new, old: put(new))


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _write_path(new: list[str], old: list[str] | None) -> None:
    added_here = [entry for entry in sys.path if old and entry not in old and entry not in new]
    sys.path[:] = new + added_here


def _write_environ(new: dict[bytes, bytes], old: dict[bytes, bytes] | None) -> None:
    old = dict(os.environb) if old is None else old
    for name in old.keys() - new.keys():
        os.environb.pop(name, None)
    os.environb.update(new.items() - old.items())


def _logging_stamp() -> object:
    return stdlib_internals.logging_cache.setdefault("mpnb", object())


def _read_logging() -> tuple[dict[str, int], int]:
    loggers = [("", logging.root), *list(logging.root.manager.loggerDict.items())]
    levels = {name: each.level for name, each in loggers if isinstance(each, logging.Logger)}
    return {name: level for name, level in levels.items() if level or not name}, (
        logging.root.manager.disable
    )


def _write_logging(new: Any, old: Any) -> None:
    levels, old_levels = new[0], old[0] if old else {}
    for name in levels.keys() | old_levels.keys():
        logger = logging.getLogger(name)
        if logger.level != levels.get(name, 0) != old_levels.get(name, -1):
            logger.setLevel(levels.get(name, 0))
    if logging.root.manager.disable != new[1]:
        logging.disable(new[1])


def _write_root_handler(notebook_has_one: bool) -> None:
    """A child's last resort passes records to the notebook. It stands in for the root's too."""
    if logging.lastResort:
        change = logging.root.addHandler if notebook_has_one else logging.root.removeHandler
        change(logging.lastResort)


def _read_warnings() -> list[Any]:
    return [
        (action, message, (kind.__module__, kind.__name__), module, line)
        for action, message, kind, module, line in warnings.filters
        if isinstance(kind, type)
    ]


def _write_warnings(new: list[Any], old: object) -> None:
    filters: Any = []
    for action, message, (home, name), module, line in new:
        # A category whose module is not loaded here is not worth an import.
        if kind := getattr(sys.modules.get(home), name, None):
            filters.append((action, message, kind, module, line))
    warnings.filters[:] = filters  # type: ignore[index]
    stdlib_internals.warning_filters_changed()


PYTHON = {
    "directory": _simple(_working_directory, lambda path: os.chdir(path or ".")),
    "path": Setting(lambda: sys.path, _write_path, lambda: [*map(str, sys.path)]),
    "environ": Setting(lambda: stdlib_internals.environ_data, _write_environ),
    "argv": _simple(lambda: sys.argv, lambda argv: setattr(sys, "argv", argv)),
    "sources": _simple(lambda: imports.sources, imports.sources.update),
    "recursion": _simple(sys.getrecursionlimit, sys.setrecursionlimit),
    "logging": Setting(_logging_stamp, _write_logging, _read_logging),
    "root handler": _simple(lambda: bool(logging.root.handlers), _write_root_handler),
    "warnings": Setting(lambda: warnings.filters, _write_warnings, _read_warnings),
}


@functools.cache
def torch_settings() -> dict[str, Setting]:
    import numpy as np
    import torch

    get_precision, set_precision = torch_internals.fp32_precision()
    function_modes, any_autocast, is_deterministic = torch_internals.mode_probes()
    print_options = torch_internals.print_options()
    operations = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")] + [
        (backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")
    ]

    def read_precision() -> Any:
        # torch has an old and a new interface, and refuses to read the old one after a mix.
        old = None
        with contextlib.suppress(RuntimeError):
            old = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        return old, [get_precision(*operation) for operation in operations]

    def write_precision(new: Any, _: object) -> None:
        if new[0]:
            torch.set_float32_matmul_precision(new[0][0])
            torch.backends.cudnn.allow_tf32 = new[0][1]
        for operation, precision in zip(operations, new[1], strict=True):
            if get_precision(*operation) != precision:
                set_precision(*operation, precision)

    def read_autocast() -> Any:
        return any_autocast() and [
            (device, torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        ]

    def write_autocast(new: Any) -> None:
        dtypes = dict(new or ())
        for device in ("cpu", "cuda"):
            torch.set_autocast_enabled(device, device in dtypes)
            if device in dtypes:
                torch.set_autocast_dtype(device, dtypes[device])
        torch.set_autocast_cache_enabled(not dtypes)  # Only leaving a `with` would empty it.

    def read_device() -> Any:
        return torch.get_default_device() if function_modes() else None

    def read_determinism() -> Any:
        return is_deterministic() and torch.get_deterministic_debug_mode()

    return {
        "dtype": _simple(torch.get_default_dtype, torch.set_default_dtype),
        "device": _simple(
            read_device,
            lambda device: torch.set_default_device(None if str(device) == "cpu" else device),
        ),
        "grad": _simple(torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly": _simple(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": _simple(
            read_determinism, lambda mode: torch.set_deterministic_debug_mode(int(mode))
        ),
        "autocast": _simple(read_autocast, write_autocast),
        "precision": Setting(
            lambda: (get_precision("cuda", "matmul"), get_precision("cuda", "conv")),
            write_precision,
            read_precision,
        ),
        "printing": _simple(lambda: print_options, print_options.update),
        "sharing": _simple(
            torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy
        ),
        "float errors": Setting(
            numpy_internals.numpy_error_stamp(), lambda new, _: np.seterr(**new), np.geterr
        ),
        **{name: _simple(*pair) for name, pair in torch_internals.backend_flags().items()},
    }
