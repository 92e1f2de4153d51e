"""Makes torch.distributed safe in a child, whether mpnb or the user's code sets the group up."""

import contextlib
import functools
import ipaddress
import os
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from mpnb._child import profile
from mpnb._child.parent import Parent
from mpnb._compat import distributed_internals
from mpnb._os.handles import Handle
from mpnb._protocol import Lingering

LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_EAGER_SECONDS = 2
_RECONNECT_TIMEOUT = timedelta(seconds=30)

# Freeing a gloo group joins its threads while it holds the GIL, which they may be waiting for.
_groups: list[Any] = []
_connections: set[tuple[int, int]] = set()  # gloo's, each as a descriptor and its inode.
_store_ports: set[int] = set()
_served: dict[int, Any] = {}  # Stores, by port.
_listeners: dict[int, socket.socket] = {}
_single_machine = False
_reconnections = 0
is_severed = False


@functools.cache
def protect() -> None:
    import torch.distributed

    if torch.distributed.is_available():
        distributed_internals.around_group_creation(_make_group)
        distributed_internals.around_store_creation(_make_store)


def expect(single_machine: bool, listeners: Sequence[Handle]) -> None:
    """In a rank: whether all ranks are here, and the socket that was opened for the store."""
    global _single_machine
    _single_machine = single_machine
    for handle in listeners:
        listener = _borrowed(handle.fd)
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


def _living() -> list[Any]:
    return list(filter(distributed_internals.is_registered, _groups))


def collectives() -> dict[str, int]:
    """How many this rank has begun in each group. Any thread may ask."""
    return {group.group_name: distributed_internals.collectives_of(group) for group in _living()}


def sever() -> None:
    """From any thread. gloo has no abort, but a collective fails when its sockets do."""
    global is_severed
    is_severed = True
    for descriptor, _ in _connections & _sockets():
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            connection.shutdown(socket.SHUT_RDWR)


def reconnect() -> None:
    """In all ranks at once. Wrappers and device meshes hold the groups, so those must stay."""
    from torch.distributed import PrefixStore, ProcessGroupGloo  # type: ignore[attr-defined]

    global is_severed, _reconnections
    sever()
    _connections.clear()
    _reconnections += 1
    for group in _living():
        old, *others = distributed_internals.backends_of(group)
        if others or not isinstance(old, ProcessGroupGloo):
            raise RuntimeError("only a gloo process group can be reconnected")
        store = PrefixStore(f"mpnb/again/{_reconnections}", group.get_group_store())
        with _noting_connections():
            new = ProcessGroupGloo(store, group.rank(), group.size(), _RECONNECT_TIMEOUT)
        distributed_internals.replace_backend(group, old, new, _reconnections)
    is_severed = False


@contextlib.contextmanager
def _noting_connections() -> Iterator[None]:
    before = _sockets()
    yield
    for descriptor, inode in _sockets() - before:
        with contextlib.suppress(OSError), _borrowed(descriptor) as each:
            # Meanwhile the store may have accepted a latecomer. A listener has no peer, and raises.
            if each.family != socket.AF_UNIX and _store_ports.isdisjoint(
                (each.getsockname()[1], each.getpeername()[1])
            ):
                _connections.add((descriptor, inode))


def _sockets() -> set[tuple[int, int]]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def _borrowed(descriptor: int) -> socket.socket:
    return socket.socket(fileno=os.dup(descriptor))


def _make_group(make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if _single_machine:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK_INTERFACE)
    with _noting_connections():
        group, store = make(*args, **options)
    if store is not None and group not in _groups:  # A rank that is not a member gets none.
        _groups.append(group)
    return group, store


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
    _store_ports.add(port)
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
