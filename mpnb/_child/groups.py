"""Makes torch.distributed safe in a child, whether mpnb or the user's code sets the group up."""

import contextlib
import functools
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from mpnb._child import profile
from mpnb._child.parent import Parent
from mpnb._compat import multiprocessing_internals
from mpnb._os.handles import Handle
from mpnb._protocol import Lingering

LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_EAGER_SECONDS = 2

# Freeing a gloo group joins its threads while it holds the GIL, which they may be waiting for.
_groups: list[Any] = []
_served: dict[int, Any] = {}  # Stores, by port.
_listeners: dict[int, socket.socket] = {}
_single_machine = False


@functools.cache
def protect() -> None:
    import torch.distributed

    if torch.distributed.is_available():
        multiprocessing_internals.around_group_creation(_make_group)
        multiprocessing_internals.around_store_creation(_make_store)


def expect(single_machine: bool, listeners: Sequence[Handle]) -> None:
    """In a rank: whether all ranks are here, and the socket that was opened for the store."""
    global _single_machine
    _single_machine = single_machine
    for handle in listeners:
        listener = socket.socket(fileno=os.dup(handle.fd))
        _listeners[listener.getsockname()[1]] = listener


def join(backend: str) -> None:
    import torch.distributed

    device = profile.worker().device
    torch.distributed.init_process_group(backend, device_id=device if backend == "nccl" else None)


def wait_for_the_others(link: Parent) -> None:
    """Stay until the parent says to leave: other ranks may still need our sockets."""
    if _groups:
        link.send(Lingering())
        with contextlib.suppress(KeyboardInterrupt):
            link.receive()


def _make_group(make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if _single_machine:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
    _groups.append(make(*args, **options))
    return _groups[-1]


def _make_store(
    make: Callable[..., Any],
    host: str,
    port: int,
    rank: int,
    world_size: int,
    timeout: timedelta,
    *more: Any,
    **options: Any,
) -> Any:
    from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

    global _single_machine
    host = LOOPBACK if host == "localhost" else host
    _single_machine = _is_loopback(host)
    if _single_machine and rank == 0 and port not in _served:
        # Left to itself, the store would listen on every interface.
        listener = (_listeners.pop(port, None) or _listen(host, port)).detach()
        store = _served[port] = TCPStore(
            host, port, world_size, True, timeout, multi_tenant=True, master_listen_fd=listener
        )
    else:
        if _single_machine:
            _wait_for_listener(host, port)
        store = make(host, port, rank, world_size, timeout, *more, **options)
    # The store of a destroyed group lives on with it, and still has its keys.
    earlier = (store.add(f"mpnb/arrivals/{world_size}", 1) - 1) // world_size
    first = store.compare_set("mpnb/first size", "", str(world_size)) == str(world_size).encode()
    return store if first and not earlier else PrefixStore(f"mpnb/{world_size}/{earlier}", store)


def _wait_for_listener(host: str, port: int) -> None:
    """A client that comes before its server would sleep for up to a second."""
    deadline = time.monotonic() + _EAGER_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError), socket.create_connection((host, port)):
            return
        time.sleep(0.002)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
