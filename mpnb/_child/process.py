"""What a `Process` and a rank run."""

import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from mpnb._child import bootstrap, gpu, groups, profile, reporting
from mpnb._child.parent import Parent
from mpnb._compat import multiprocessing_internals
from mpnb._notebook import parcels
from mpnb._notebook.restore import Restored
from mpnb._pickling import diagnose, failures
from mpnb._pickling.encoder import Encoder, Travel

_definitions: list[Any] = []  # Of the work, which may use them until the process ends.


def _load(link: Parent) -> Any:
    """The work. Its descriptors are let go, so that closing a connection really closes it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The notebook may ignore it.
    (_, payload), handles = link.receive()
    bootstrap.apply_environment(payload, handles)
    profile.select_device()
    (_, payload), handles = link.receive()
    restored = Restored(payload)
    _definitions.append(restored.definitions)
    link.send(("loaded",))
    return restored.root


def run_process(link: Parent) -> int:
    try:
        process = _load(link)
    except Exception as error:
        link.send(("error", diagnose.summarize(error)))
        raise
    link.receive()

    def run() -> None:
        del process.run
        try:
            process.run()
            gpu.settle(link)
        except SystemExit:
            raise
        except KeyboardInterrupt:
            raise SystemExit(1) from None  # The notebook shows its own.
        except BaseException as error:
            link.send(("error", diagnose.summarize(error)))
            sys.stderr.write(f"Process {process.name}:\n{failures.format_failure(error)}")
            raise SystemExit(1) from None
        finally:
            reporting.flush()

    process.run = run
    # Nothing is ever sent on the control socket, so it turns readable only if the parent dies.
    return multiprocessing_internals.bootstrap(process, link.control.socket.fileno())


def run_rank(link: Parent) -> int:
    encoder = Encoder(Travel.RETURNED)
    try:
        result = _rank(link, *_load(link))
        parcel = parcels.pack_parcel(encoder, result, "it returned a value", diagnose.PLAIN_DATA)
    except SystemExit:
        raise
    except BaseException as error:
        when = time.time()
        failure = failures.pack_failure(encoder, error)
        report = "raised", failure, parcels.definitions_of(encoder), when
        link.send(report, list(encoder.handles.values()))
        return 1
    link.send(("returned", parcel), list(encoder.handles.values()))
    multiprocessing_internals.wait_for_threads()
    groups.wait_for_the_others(link)
    return 0


def _rank(link: Parent, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    (_, backend, single_machine), listeners = link.receive()
    groups.expect(single_machine, listeners)
    if backend:
        groups.join(backend)
    try:
        result = function(profile.worker().index, *args)
    finally:
        reporting.flush()
    gpu.settle(link)
    return result
