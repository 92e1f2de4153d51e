"""Where a pool's workers run."""

from typing import Protocol

from mpnb._engine.link import Link, Listener, LocalLink
from mpnb._os import system
from mpnb._worker.profile import Profile


class Transport(Protocol):
    def start(self, listener: Listener, entry: str, profile: Profile, in_kernel: bool) -> Link:
        """Start a child. In the driver's thread, so it must not block."""

    def threads_each(self, children: int) -> int:
        """How many threads each of so many children can use."""

    def close(self) -> None:
        """Every child has exited."""


class LocalTransport:
    def start(self, listener: Listener, entry: str, profile: Profile, in_kernel: bool) -> Link:
        return LocalLink(listener, entry, profile, in_kernel)

    def threads_each(self, children: int) -> int:
        return max(1, system.usable_cpus() // children)

    def close(self) -> None:
        pass
