"""The part that runs inside the Dask scheduler, for a notebook that can't reach the workers."""

import asyncio
import contextlib
from typing import Any

from distributed.comm.core import Comm, connect

OPERATION = "mpnb-relay"


def install(dask_scheduler: Any) -> None:
    """Have the scheduler join a comm from its own port to one of its workers."""

    async def serve(comm: Comm, worker: str) -> None:
        try:
            with contextlib.suppress(KeyError, OSError):
                address = dask_scheduler.workers[worker].address
                far = await connect(address, deserialize=False, **dask_scheduler.connection_args)
                await asyncio.gather(_pump(comm, far), _pump(far, comm))
        finally:
            comm.abort()

    dask_scheduler.handlers[OPERATION] = serve


async def _pump(source: Comm, target: Comm) -> None:
    try:
        with contextlib.suppress(OSError):
            while True:
                await target.write(await source.read())
    finally:
        source.abort()
        target.abort()
