"""Who a child is, and the share of the machine that it gets."""

import functools
import os
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb._os.forkserver import THREAD_VARIABLES

if TYPE_CHECKING:
    import torch


class Profile(NamedTuple):
    """What a parent decides about a child."""

    name: str
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    threads: int
    device: str = "cpu"
    variables: tuple[tuple[str, str], ...] = ()  # Set on top of the notebook's environment.


@dataclass(frozen=True)
class Worker:
    """The calling worker or rank: `index` of `count`, and the device that is meant for it."""

    index: int
    count: int
    device: "torch.device"


current: Profile | None = None


def worker() -> Worker:
    """In a task or rank, which one this is. Anywhere else it is worker 0 of 1, on the CPU."""
    import torch

    if current is None:
        return Worker(0, 1, torch.device("cpu"))
    return Worker(current.index, current.count, torch.device(current.device))


def adopt(profile: Profile) -> None:
    global current
    threads_before = current.threads if current else 1  # The fork server starts with one.
    if current:
        thread_pools.cache_clear()  # Tasks may have loaded more libraries.
    current = profile
    pin_variables()
    if profile.threads != threads_before:
        import torch

        torch.set_num_threads(profile.threads)
        thread_pools().limit(limits=profile.threads)


@functools.cache
def thread_pools() -> Any:
    """The OpenMP and BLAS libraries. Finding them is slow, so the fork server does it."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def pin_variables() -> None:
    if current:
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(current.threads)))
        os.environ.update(current.variables)


def select_device() -> None:
    if current and current.device.startswith("cuda"):
        import torch

        torch.cuda.set_device(current.device)


def seed_everything(*entropy: int) -> None:
    """Seed `random`, NumPy and torch from these numbers, or with none, at random."""
    import numpy
    import torch

    random.seed(repr(entropy) if entropy else None)
    numpy.random.seed([random.getrandbits(32) for _ in range(2)])
    seed = random.getrandbits(63)
    torch.default_generator.manual_seed(seed)
    if entropy and torch.backends.cuda.is_built():  # Unseeded, each process draws its own.
        torch.cuda.manual_seed_all(seed)
