"""The start and the end of every child: pool workers, `Process`es and ranks alike."""

import contextlib
import faulthandler
import io
import os
import pkgutil
import sys
import types
from typing import NoReturn

from mpnb._child import breakpoints, control, groups, output, parent, profile, signals
from mpnb._compat import stdlib_internals
from mpnb._compat.multiprocessing_internals import fork_by_default
from mpnb._notebook import message
from mpnb._notebook.surroundings import environment
from mpnb._os import record, segments
from mpnb._os.handles import Handle
from mpnb._pickling import definitions, encoder, failures
from mpnb._protocol import Start


def main(handles: list[Handle]) -> NoReturn:
    """Run the entry point that the parent's first message names, and exit with its code."""
    pid = os.getpid()
    code = 1
    try:
        code = _run(handles)
    except SystemExit as request:
        code = exit_code(request)
    except (EOFError, BrokenPipeError):
        pass  # The parent has gone.
    except BaseException as error:
        sys.stderr.write(failures.format_failure(error))
    finally:
        try:
            if os.getpid() == pid:
                stdlib_internals.run_exit_functions()
        finally:
            exit_at_once(code)


def exit_at_once(code: int) -> NoReturn:
    try:
        if parent.current:  # Not in a process that this one has forked.
            for value in list(definitions.main_namespace().values()):
                if isinstance(value, io.IOBase):
                    with contextlib.suppress(ValueError, OSError):
                        value.flush()
            parent.current.record[record.EXIT] = code + 1
            output.flush()
    finally:
        # Tearing the interpreter down is slow, and in a process group's destructor it can hang.
        os._exit(code)


def _run(handles: list[Handle]) -> int:
    channel, control_channel, stdout, stderr, record_file = handles
    link = parent.current = parent.Parent(channel, control_channel, record_file)
    output.redirect(stdout, stderr)
    handles.clear()
    del channel, control_channel, stdout, stderr, record_file
    faulthandler.enable(2, all_threads=False)
    stdlib_internals.forget_exit_functions()
    segments.on_spare_change = lambda nbytes: link.record.__setitem__(record.SPARE_BYTES, nbytes)
    sys.modules["__main__"] = types.ModuleType("__main__")
    definitions.main_namespace()["__builtins__"] = sys.modules["builtins"]
    message.is_child = True

    start, _ = link.expect(Start)
    who = start.profile
    if start.in_kernel:
        who = who._replace(variables=(*who.variables, output.FIGURES))
    if start.is_remote:
        encoder.parent_is_remote = True
        environment.run_on_another_host()
    profile.adopt(who)
    stdlib_internals.become_process(who.name, (who.index + 1,), start.authkey)
    signals.answer_probes()
    control.start(link)
    breakpoints.take_over()
    groups.protect()
    fork_by_default()
    output.route_rich_output(start.in_kernel)
    return int(pkgutil.resolve_name(start.entry)(link))


def exit_code(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    print(request.code, file=sys.stderr)
    return 1
