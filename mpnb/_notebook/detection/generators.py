"""Random generators that the user has made, as opposed to a library's global one."""

import hashlib
import os
import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

in_modules: dict[str, list[Any]] = {}  # In a child: those that the user's modules hold, by place.


def kinds() -> tuple[type, ...]:
    """A NumPy `Generator` is found by its bit generator, which has all of its state."""
    found: list[type] = [random.Random]
    if numpy := sys.modules.get("numpy.random"):
        found += numpy.RandomState, numpy.BitGenerator
    if torch := sys.modules.get("torch"):
        found.append(torch.Generator)
    return tuple(found)


def is_generator(value: Any) -> bool:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    if numpy and isinstance(value, numpy.Generator):
        return True
    is_global = (
        value is getattr(random.seed, "__self__", None)
        or (numpy and value is numpy.rand.__self__)
        or (torch and value is torch.default_generator)
    )
    return isinstance(value, kinds()) and not (is_global or isinstance(value, random.SystemRandom))


def states(generators: Iterable[Any]) -> list[bytes]:
    return list(map(_state, generators))


def _state(generator: Any) -> bytes:
    if hasattr(generator, "manual_seed"):
        return bytes(generator.get_state().tolist())
    return pickle.dumps(generator.__getstate__())


def reseed(generators: Iterable[Any], seed: int | None, name: str) -> None:
    """Give each a stream of its own, which depends only on the seed and on where it was found."""
    for place, generator in enumerate(generators):
        entropy = os.urandom(16) if seed is None else f"{seed} {name} {place}".encode()
        number = int.from_bytes(hashlib.sha256(entropy).digest()[:8])
        if hasattr(generator, "manual_seed"):
            generator.manual_seed(number)
        elif isinstance(generator, random.Random):
            generator.seed(number)
        else:  # This also renews what `spawn` derives from. `RandomState` takes 32-bit words.
            generator.__init__(divmod(number, 1 << 32))
