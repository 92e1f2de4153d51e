"""Where children run: on this machine, or wherever a subclass puts them."""

from typing import Any

from mpnb import _checks
from mpnb._notebook.state.capture import Capture
from mpnb._os import system
from mpnb._pickling.encoder import Encoder, Travel
from mpnb._protocol import Start
from mpnb._runtime.link import Link, Listener, LocalLink


class Transport:
    batch_seconds = 0.02  # Long enough to hide a round trip, short enough to lose little.
    split_seconds = 0.001  # Sharing less work than this among workers costs more than it saves.

    # In the caller's thread.

    def default_size(self) -> int:
        return system.usable_cpus()

    def check_size(self, name: str, count: Any) -> int:
        """Refuse a number of children that could not all start."""
        return _checks.process_count(name, count)

    def device_names(self, devices: Any) -> list[str]:
        return _checks.device_names(devices)

    # In any thread.

    def threads_each(self, children: int) -> int:
        return max(1, system.usable_cpus() // children)

    def vet(self, captured: Capture) -> None:
        """Raise if the children could not be given this."""

    def item_encoder(self, steady: bool) -> Encoder:
        """`steady` says that nothing changes between one item and the next."""
        return Encoder(Travel.ARGUMENT, steady=steady)

    # In the driver's thread, so these must not block.

    def start(self, listener: Listener, start: Start) -> Link:
        return LocalLink(listener, start)

    def close(self) -> None:
        """Every child has exited."""
