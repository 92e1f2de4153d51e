"""Runs children on the workers of a Dask cluster.

    notebook                                               each Dask worker
    engine - RemoteLink - Peer ==== Line (a Dask comm) ==== Agent - LocalLink - child
                          HostFiles -- sealed blocks, once --> Mirror
             Session ---- who is there? ---- scheduler (which relays a line that can't go direct)

An agent starts ordinary children from its own fork server, and passes their messages on unchanged.
"""

from typing import Any

from mpnb._runtime.transport import Transport


def transport_for(cluster: Any) -> Transport:
    if cluster is None:
        return Transport()
    try:
        import distributed  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "`cluster=` needs Dask: install mpnb with the extra `mpnb[cluster]`", name=error.name
        ) from error
    from mpnb._cluster.transport import ClusterTransport

    return ClusterTransport(cluster)
