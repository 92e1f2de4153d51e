"""Who a child is, and the share of the machine that it gets."""

import itertools
import pickle
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpnb._notebook.surroundings import environment
from mpnb._os.forkserver import THREAD_VARIABLES
from mpnb._protocol import Profile

if TYPE_CHECKING:
    import torch


_THREAD_VARIABLES = (
    *THREAD_VARIABLES,
    *("NUMEXPR_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS", "LOKY_MAX_CPU_COUNT"),
)


@dataclass(frozen=True)
class Worker:
    """The calling worker or rank: `index` of `count`, and the device that is meant for it."""

    index: int
    count: int
    device: "torch.device"


current: Profile | None = None
_calls = itertools.count()
_fresh_streams: object = None  # Their state when they were last seeded for this child.
_own_seed: int | None = None  # torch's, if set-up code has used the streams.


def worker() -> Worker:
    """In a task or rank, which one this is. Anywhere else it is worker 0 of 1, on the CPU."""
    import torch

    if current is None:
        return Worker(0, 1, torch.device("cpu"))
    return Worker(current.index, current.count, torch.device(current.device))


def adopt(profile: Profile) -> None:
    global current, _fresh_streams
    current = profile._replace(threads=1)  # As the fork server has.
    resize(profile.count, profile.threads)
    seed_everything(profile.seed)
    _fresh_streams = _streams()


def resize(count: int, threads: int) -> None:
    global current
    assert current
    environment.pin(dict.fromkeys(_THREAD_VARIABLES, str(threads)) | dict(current.variables))
    if threads != current.threads:
        import threadpoolctl
        import torch

        torch.set_num_threads(threads)
        threadpoolctl.threadpool_limits(threads)
    current = current._replace(count=count, threads=threads)


def select_device() -> None:
    if current and current.device.startswith("cuda"):
        import torch

        torch.cuda.set_device(current.device)


def seed_everything(entropy: tuple[int, ...]) -> int:
    """Seed `random`, NumPy and torch from these numbers. Returns a seed for other generators."""
    import numpy
    import torch

    random.seed(repr(entropy))
    numpy.random.seed([random.getrandbits(32) for _ in range(2)])
    seed = random.getrandbits(63)
    torch.default_generator.manual_seed(seed)
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(seed)
    return seed + 1


def renew_streams() -> None:
    """Before a call. An import or an earlier task may have seeded every child alike."""
    global _fresh_streams
    import torch

    assert current
    number = next(_calls)
    if _own_seed != torch.initial_seed() and _streams() != _fresh_streams:
        seed_everything((*current.seed, number) if number else current.seed)
        _fresh_streams = _streams()


def keep_streams() -> None:
    """After set-up code. If it has seeded them, they go on until something else does."""
    global _own_seed
    import torch

    if _streams() != _fresh_streams:
        _own_seed = torch.initial_seed()


def _streams() -> object:
    import numpy
    import torch

    in_numpy = pickle.dumps(numpy.random.get_state(legacy=False))
    return random.getstate(), in_numpy, torch.get_rng_state().numpy().tobytes()
