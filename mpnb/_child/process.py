"""What a `Process` runs. A rank is one too."""

import os
import sys
from typing import Any

from mpnb import _protocol as protocol
from mpnb._child import gpu, outcomes, profile, reporting
from mpnb._child.parent import Parent
from mpnb._compat import multiprocessing_internals
from mpnb._notebook.state.restore import Restored
from mpnb._notebook.surroundings import environment
from mpnb._pickling import failures

_definitions: list[Any] = []  # Of the work, which may use them until the process ends.


def _load(link: Parent) -> Any:
    """The work. Its descriptors are let go, so that closing a connection really closes it."""
    surroundings, handles = link.expect(protocol.SetEnvironment)
    environment.apply(surroundings.payload, handles, setup=True)
    profile.select_device()
    work, handles = link.expect(protocol.RunProcess)
    restored = Restored(work.payload)
    _definitions.append(restored.definitions)
    profile.renew_streams()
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
    never_ready, _ = os.pipe()  # The parent's sentinel: a child is killed as soon as that is gone.
    return multiprocessing_internals.bootstrap(process, never_ready)
