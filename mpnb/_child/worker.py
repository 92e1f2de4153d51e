"""A pool worker's loop."""

import signal
import threading
from collections.abc import Sequence

from mpnb import _protocol as protocol
from mpnb._child import bootstrap, control, outcomes, output, profile
from mpnb._child.batch import BatchRun
from mpnb._child.call import Call
from mpnb._child.parent import Parent
from mpnb._compat.multiprocessing_internals import wait_for_threads
from mpnb._notebook import workspace
from mpnb._notebook.surroundings import environment
from mpnb._os import record
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose
from mpnb._pickling.encoder import Encoder, Travel


def serve(link: Parent) -> int:
    try:
        _Worker(link).serve()
    except SystemExit as request:
        bootstrap.exit_at_once(bootstrap.exit_code(request))  # Its children must not delay it.
    except KeyboardInterrupt:
        bootstrap.exit_at_once(1)
    wait_for_threads()
    return 0


class _Worker:
    def __init__(self, link: Parent) -> None:
        self._link = link
        self._encoder = Encoder(Travel.RETURNED)
        self._environment: tuple[bytes, Sequence[Handle]] = b"", ()
        self._announced: tuple[protocol.BeginCall, Sequence[Handle]] | None = None
        self._call: Call | None = (
            None  # Loaded with its first batch, which a failure can then fail.
        )
        self._run: BatchRun | None = None
        self._stale_globals: list[tuple[str, int]] = []  # An open call may still be using them.
        self._early: protocol.Preempt | None = None  # A request that outran its batch.
        self._lock = threading.Lock()
        self._last_handles: Sequence[Handle] = ()  # The next batch often needs the same mappings.
        signal.signal(signal.SIGINT, self._interrupt)
        control.handlers[protocol.Preempt] = self._preempt

    def serve(self) -> None:
        while True:
            message, handles = self._link.receive()
            match message:
                case protocol.RunBatch():
                    self._last_handles = handles
                    self._run_batch(message, handles)
                case protocol.BeginCall():
                    self._announced = message, handles
                case protocol.EndCall():
                    self._end_call()
                case protocol.SetEnvironment(payload):
                    self._environment = payload, handles
                case protocol.Resize(workers, threads):
                    profile.resize(workers, threads)
                case protocol.Tidy(stale_globals, imports):
                    self._last_handles = ()
                    self._stale_globals += stale_globals
                    if self._call is None:
                        self._forget_globals()
                        environment.import_quietly(imports)
                case protocol.Initialize(payload):
                    self._initialize(payload)
                case _:
                    return

    def _initialize(self, payload: bytes | None) -> None:
        """After a failure, this waits to be killed."""
        outcome: protocol.Ready | protocol.Raised = protocol.Ready()
        try:
            environment.apply(*self._environment, setup=True)
            profile.select_device()
            if payload:
                initializer = workspace.LoadedCall(payload, setup=True)
                profile.renew_streams()
                initializer.before_item(None)()
                profile.keep_streams()
                initializer.end()
        except SystemExit:
            raise
        except BaseException as error:
            outcome = outcomes.raised(self._encoder, error)
        output.flush()
        self._link.send(outcome, list(self._encoder.handles.values()))

    def _run_batch(self, batch: protocol.RunBatch, handles: Sequence[Handle]) -> None:
        position = self._link.record
        # From here on a death is this item's fault, even one while its function is loading.
        position[record.POSITION] = batch.first
        position[record.BATCH] = batch.id
        call: Call | BaseException
        try:
            call = self._load_call()
            batch = call.with_dataclasses(batch, handles)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            call = diagnose.unloadable("the function", error)
        run = BatchRun(self._link, batch, self._encoder)
        position[record.POSITION] = batch.first - 1
        with self._lock:
            self._run = run
            if self._early and self._early.batch == batch.id:
                run.preempt(self._early.cut)
        if batch.is_timed:
            self._link.send(protocol.Began())
        if isinstance(call, Call):
            run.run(call, handles)
        else:
            run.refuse(call)
        self._run = None

    def _load_call(self) -> Call:
        if self._call is None:
            assert self._announced
            (payload, is_setup), handles = self._announced
            environment.apply(*self._environment, setup=is_setup, reseeds=True)
            loaded = workspace.LoadedCall(payload, setup=is_setup, reseeds=True)
            self._call = Call(self._link, loaded, handles)
        return self._call

    def _end_call(self) -> None:
        call, self._call, self._announced = self._call, None, None
        if call:
            call.end()
        self._link.send(protocol.CallEnded())
        if self._stale_globals:
            self._forget_globals()

    def _forget_globals(self) -> None:
        workspace.forget_globals(self._stale_globals)
        self._stale_globals = []

    def _interrupt(self, *_: object) -> None:
        if self._run:  # The task may catch the exception, but no other item may start.
            self._run.cut()
        raise KeyboardInterrupt

    def _preempt(self, request: protocol.Preempt) -> None:
        """In the control thread."""
        with self._lock:
            if self._run and self._run.batch.id == request.batch:
                self._run.preempt(request.cut)
            elif self._early != (request.batch, True):
                self._early = request
