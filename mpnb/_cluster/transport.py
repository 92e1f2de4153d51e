"""Decides where on a cluster each child runs."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from distributed import Client

from mpnb import _checks
from mpnb._child.groups import LOOPBACK
from mpnb._cluster import agent, cargo
from mpnb._cluster.link import Peer, Place, RemoteLink
from mpnb._cluster.session import Session
from mpnb._notebook.state.capture import Capture
from mpnb._pickling.encoder import Encoder
from mpnb._protocol import Profile, Start
from mpnb._runtime.link import Link, Listener
from mpnb._runtime.transport import Transport

_MAX_PER_SLOT = 16
_ROUND_TRIPS_PER_BATCH = 10
_MAX_BATCH_SECONDS = 0.5


class ClusterTransport(Transport):
    def __init__(self, client: Any) -> None:
        if not isinstance(client, Client):
            raise TypeError(
                f"cluster must be a `distributed.Client`, not a {type(client).__name__}; "
                "for a Dask cluster object, pass `Client(cluster)`"
            )
        if client.asynchronous:
            raise TypeError("cluster must be a client made without `asynchronous=True`")
        self._cargo = cargo.Cargo()
        self._ranks: list[Peer] = []
        self._session = session = Session(client)
        weakref.finalize(self, session.close).atexit = False
        try:
            session.wait_until_open()
            slowest = max(peer.place.round_trip for peer in session.living_peers())
        except BaseException:
            session.close()
            raise
        seconds = min(_ROUND_TRIPS_PER_BATCH * slowest, _MAX_BATCH_SECONDS)
        self.batch_seconds = max(Transport.batch_seconds, seconds)
        self.split_seconds = self.batch_seconds / 4  # Less work is not worth its round trip.

    def default_size(self) -> int:
        return sum(peer.place.slots for peer in self._session.living_peers())

    def check_size(self, name: str, count: Any) -> int:
        size, slots = _checks.whole_number(name, count, 1), self.default_size()
        if size > slots * _MAX_PER_SLOT:
            raise ValueError(
                f"{name}={size:,} is above the limit of {slots * _MAX_PER_SLOT:,}: the cluster has "
                f"{slots:,} slots, and mpnb puts at most {_MAX_PER_SLOT} processes in each"
            )
        return size

    def device_names(self, devices: Any) -> list[str]:
        """Names as each host sees them. `"cuda"` alone is the first GPU of each Dask worker."""
        if devices == "cuda":
            return ["cuda:0"] * len(self._session.living_peers())
        return _checks.device_names(devices, on_this_machine=False)

    def place_ranks(self, nprocs: int) -> list[dict[str, str]]:
        """Give each rank a slot, and return the variables that tell it where the others are."""
        slots = self.default_size()
        if nprocs > slots:
            raise ValueError(
                f"nprocs={nprocs:,} needs as many slots, but the cluster has {slots:,} "
                "(one for each thread of each Dask worker)"
            )
        shares = _share_out(self._session.living_peers(), nprocs)
        self._ranks = [peer for peer, count in shares.items() for _ in range(count)]
        places = [peer.place for peer in self._ranks]
        first = places[0]
        master = first.host if first.host != places[-1].host else LOOPBACK
        port = self._session.run_on(first.address, agent.free_port, master)
        return list(rank_variables(places, master, port))

    def threads_each(self, children: int) -> int:
        shares = _share_out(self._session.peers.values(), children)
        return max(1, min((peer.place.slots // n for peer, n in shares.items() if n), default=1))

    def vet(self, captured: Capture) -> None:
        self._cargo.vet(captured)

    def item_encoder(self, steady: bool) -> Encoder:
        return cargo.ItemEncoder(steady)

    def start(self, listener: Listener, start: Start) -> Link:
        return RemoteLink(listener, start, self._choose, self._cargo)

    def close(self) -> None:
        self._cargo.clear()
        self._session.close()

    def _choose(self, profile: Profile) -> Peer:
        peers = self._session.living_peers()
        if self._ranks:
            peer = self._ranks[profile.index]
            if peer not in peers:
                raise ConnectionError(f"the Dask worker at {peer.place.address} was lost")
            return peer

        def crowding(peer: Peer) -> tuple[bool, int, float]:
            devices = [link.profile.device for link in peer.links.values()]
            on_its_gpu = devices.count(profile.device) if profile.device != "cpu" else 0
            return peer.is_silent, on_its_gpu, (len(devices) + 1) / peer.place.slots

        return min(peers, key=crowding)


def rank_variables(places: list[Place], master: str, port: int) -> Iterator[dict[str, str]]:
    """As torchrun sets them. The ranks of one host must be next to each other."""
    hosts = [list(group) for _, group in itertools.groupby(places, lambda place: place.host)]
    for node, neighbours in enumerate(hosts):
        for local_rank, place in enumerate(neighbours):
            variables = {
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(len(neighbours)),
                "GROUP_RANK": str(node),
                "MASTER_ADDR": master,
                "MASTER_PORT": str(port),
            }
            if len(hosts) > 1 and place.interface:
                # gloo would use the address of the host's name, which is often a loopback one.
                variables["GLOO_SOCKET_IFNAME"] = place.interface
            yield variables


def _share_out(peers: Iterable[Peer], count: int) -> dict[Peer, int]:
    """How many children each peer gets, if each goes where it has the most slots to itself."""
    shares = dict.fromkeys(peers, 0)
    for _ in range(count if shares else 0):
        shares[min(shares, key=lambda peer: (shares[peer] + 1) / peer.place.slots)] += 1
    return shares
