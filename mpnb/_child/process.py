"""What a `Process` and a rank run."""

import sys
from collections.abc import Callable
from typing import Any

from mpnb import _protocol as protocol
from mpnb._child import gpu, groups, outcomes, profile, reporting
from mpnb._child.parent import Parent
from mpnb._compat import multiprocessing_internals
from mpnb._notebook import environment
from mpnb._notebook.restore import Restored
from mpnb._pickling import failures
from mpnb._pickling.encoder import Encoder, Travel

_definitions: list[Any] = []  # Of the work, which may use them until the process ends.


def _load(link: Parent) -> Any:
    """The work. Its descriptors are let go, so that closing a connection really closes it."""
    surroundings, handles = link.expect(protocol.SetEnvironment)
    environment.apply(surroundings.payload, handles, setup=True)
    profile.select_device()
    work, handles = link.expect(protocol.RunProcess)
    restored = Restored(work.payload)
    _definitions.append(restored.definitions)
    link.send(protocol.Ready())
    return restored.root


def run_process(link: Parent) -> int:
    try:
        process = _load(link)
    except Exception as error:
        link.send(outcomes.process_failed(error))
        raise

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
            link.send(outcomes.process_failed(error))
            sys.stderr.write(f"Process {process.name}:\n{failures.format_failure(error)}")
            raise SystemExit(1) from None
        finally:
            reporting.flush()

    process.run = run
    return multiprocessing_internals.bootstrap(process, link.sentinel)


def run_rank(link: Parent) -> int:
    encoder = Encoder(Travel.RETURNED)
    try:
        result = _rank(link, *_load(link))
        returned = outcomes.returned(encoder, result, "it returned a value")
    except SystemExit:
        raise
    except BaseException as error:
        raised = outcomes.raised(encoder, error)
        link.send(raised, list(encoder.handles.values()))
        return 1
    link.send(returned, list(encoder.handles.values()))
    multiprocessing_internals.wait_for_threads()
    groups.wait_for_the_others(link)
    return 0


def _rank(link: Parent, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    (backend, single_machine), listeners = link.expect(protocol.JoinGroup)
    groups.expect(single_machine, listeners)
    if backend:
        groups.join(backend)
    try:
        result = function(profile.worker().index, *args)
    finally:
        reporting.flush()
    gpu.settle(link)
    return result
