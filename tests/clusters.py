"""A real Dask cluster for tests and benchmarks, bound wholly to loopback."""

import contextlib
import logging

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def loopback_cluster(workers=2, threads=1, **options):
    """A client of a `LocalCluster` whose workers are processes. `options` go to the cluster."""
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        processes=True,
        host=LOOPBACK,
        # Without a dashboard there is still an HTTP port, which binds every interface by default.
        dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.ERROR,
        **options,
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client
