"""Checks of users' arguments, each with a message that names the cause."""

import numbers
import operator
import resource
from collections.abc import Iterable
from typing import Any

from mpnb._os import system

MAX_PROCESSES = 1024
_DESCRIPTORS_EACH = 7
_BYTES_EACH = 16 << 20


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def optional_whole_number(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be more than 0 seconds, not {value!r}")
    return float(value)


def process_count(name: str, value: Any) -> int:
    """Refuse at once a number of local processes that could not all start."""
    count = whole_number(name, value, 1)
    limits = {"mpnb starts no more in one call": MAX_PROCESSES}
    if count > 8:
        files = system.raise_descriptor_limit()
        limits[f"each needs {_DESCRIPTORS_EACH} file descriptors, and `ulimit -n` is {files}"] = (
            files - 32
        ) // _DESCRIPTORS_EACH
        memory = system.available_memory()
        limits[f"only {memory >> 20:,} MiB of memory is available"] = memory // _BYTES_EACH
        processes = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        if processes != resource.RLIM_INFINITY:
            limits[f"`ulimit -u` is {processes}"] = processes
    reason = min(limits, key=limits.__getitem__)
    if count > limits[reason]:
        raise ValueError(f"{name}={count:,} is above the limit of {limits[reason]:,}: {reason}")
    return count


def device_names(devices: Any, on_this_machine: bool = True) -> list[str]:
    """`"cuda"` alone is every GPU, and a number is that GPU."""
    import torch

    gpus = torch.cuda.device_count()
    if devices == "cuda":
        devices = range(max(1, gpus))
    elif isinstance(devices, str) or not isinstance(devices, Iterable):
        devices = [devices]
    names = []
    for each in devices:
        try:
            device = torch.device(f"cuda:{each}" if isinstance(each, int) else each)
        except (RuntimeError, TypeError):
            raise ValueError(f"devices holds {each!r}, which is not a torch device") from None
        if device.type == "cuda":
            device = torch.device("cuda", device.index or 0)
            if on_this_machine and device.index >= gpus:
                raise ValueError(f"devices asks for {device}, but there are {gpus} GPUs")
        names.append(str(device))
    if not names:
        raise ValueError("devices is empty")
    return names
