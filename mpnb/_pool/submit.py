"""The caller's side of a call: it joins a source and a sink into a job, and waits if it must."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from mpnb._checkpoint.setups import Setups
from mpnb._checkpoint.sweep import Sweep
from mpnb._notebook.code import Code, name_of
from mpnb._notebook.surroundings import environment
from mpnb._pickling.plain import are_scalars
from mpnb._pool import sources
from mpnb._pool.engine import Engine
from mpnb._pool.items import Packer
from mpnb._pool.iterator import IMapIterator, StreamSink
from mpnb._pool.job import Job, Sink
from mpnb._pool.options import Options
from mpnb._pool.results import AsyncResult, Callback, Callbacks
from mpnb._pool.sinks import CallsSink, ListSink
from mpnb._pool.worker import Startup
from mpnb._protocol import Style
from mpnb._runtime.arguments import Arguments, Parameters
from mpnb._runtime.ledger import JobRecord
from mpnb._runtime.route import Route

T = TypeVar("T")

_NO_CALLBACKS = None, None
_STYLES: dict[str, Style] = {  # By the name of the pool's method.
    **dict.fromkeys(["map", "map_async", "imap", "imap_unordered"], "map"),
    **dict.fromkeys(["starmap", "starmap_async", "broadcast"], "star"),
    **dict.fromkeys(["apply", "apply_async"], "apply"),
}


class Submitter:
    def __init__(self, engine: Engine, pool: Any, watch: Callable[[Any], None]) -> None:
        self.is_open = True
        self.callbacks = Callbacks()
        self.salvage: Callable[[], dict[int, Any]] = dict
        self._engine = engine
        self._pool = weakref.ref(pool)  # A pool that is dropped must end.
        self._watch = watch
        self._lock = threading.RLock()
        self._call_count = 0  # A call's place among the pool's is part of its items' seeds.
        self._setups = Setups()

    def start_workers(self, how: Callable[[Startup], None], keep_running: bool = False) -> None:
        """`keep_running` says that some workers stay, with what lasts in them."""
        engine = self._engine
        self._watch(self._pool())
        if not keep_running:
            engine.code_cache.forget_what_lasts()
            self._setups = Setups()
        initializer = engine.settings.initializer
        code = engine.code_cache.code_for(initializer, setup=True) if initializer else None
        if initializer:
            self._setups.add(initializer)
        engine.driver.run(how, Startup(environment.current(), code))
        engine.wait_until_started()

    def check_running(self) -> None:
        if not self.is_open or self._engine.is_closing:
            raise ValueError("Pool not running")
        self._engine.driver.check_usable()

    def close(self) -> None:
        with self._lock:
            self.is_open = False
            self._engine.driver.call(self._engine.close)

    def stop_waiting_for_readers(self) -> None:
        def read_all() -> None:
            for job in self._engine.jobs:
                if isinstance(job.sink, StreamSink):
                    job.sink.is_unread = True
                    job.changed.wake()

        self._engine.driver.call(read_all)

    # A list in, a list out.

    def map(
        self, kind: str, function: Callable[..., T], iterable: Iterable[Any], options: Options
    ) -> list[T]:
        job, result, values = self._list_job(kind, function, iterable, options, background=False)
        try:
            is_plain = sources.take_if_plain(job, values, may_change=False)
            self._send(job)
            if not is_plain:
                sources.Feeder(job, iter(values), lambda: job.items.finished).run()
            result._wait()
        except BaseException:
            job.interrupt()
            raise
        return result.get()

    def map_async(
        self,
        kind: str,
        function: Callable[..., T],
        iterable: Iterable[Any],
        options: Options,
        callbacks: tuple[Callback, Callback],
    ) -> AsyncResult[list[T]]:
        job, result, values = self._list_job(kind, function, iterable, options, True, callbacks)
        if not sources.take_if_plain(job, values, may_change=True):
            sources.take_all(job, values)
        self._send(job)
        self.callbacks.owed[result] = None
        if result._ready:
            self.callbacks.owed.pop(result, None)
        return result

    def _list_job(
        self,
        kind: str,
        function: Callable[..., Any],
        iterable: Iterable[Any],
        options: Options,
        background: bool,
        callbacks: tuple[Callback, Callback] = _NO_CALLBACKS,
    ) -> tuple[Job, AsyncResult[list[Any]], Sequence[Any]]:
        self.check_running()
        sink = ListSink(options.return_exceptions, self._keep_for_salvage)
        try:
            values = sources.as_sequence(iterable)
            job = self._map_job(kind, function, options, sink, background)
            if job.sweep:
                for value in values:
                    job.sweep.look_up(value)
        except BaseException:
            self.salvage = dict  # This is now the latest map that failed.
            raise
        job.record.total, job.record.rows = len(values), math.inf
        job.pinned = kind == "broadcast"
        if job.pinned:
            self._setups.add_broadcast(function, (values[0], options.seed), self._workers())
        result = sink.result = AsyncResult(job, self.callbacks, *callbacks)
        result._partial = sink.finished_items
        return job, result, values

    def _keep_for_salvage(self, sink: ListSink) -> None:
        self.salvage = sink.finished_items

    # An iterator in, an iterator out.

    def imap(
        self, kind: str, function: Callable[..., T], iterable: Iterable[Any], options: Options
    ) -> IMapIterator[T]:
        sink = StreamSink(kind == "imap", options.return_exceptions)
        job = self._map_job(kind, function, options, sink, background=False)
        with contextlib.suppress(Exception):  # tqdm and DataLoader have a `len` that may fail.
            job.record.total = len(iterable)  # type: ignore[arg-type]
        source = map(job.sweep.look_up, iterable) if job.sweep else iter(iterable)
        feeder = sources.Feeder(job, source, sink.consumed)
        results: IMapIterator[T] = IMapIterator(job, sink, self._pool())
        try:
            self._send(job)
            job.driver.call(feeder.start_thread)
        except BaseException:
            job.interrupt()
            raise
        return results

    # Calls in, a result for each. A run of them that saw the same notebook is one job.

    def apply(
        self,
        function: Callable[..., T],
        args: Iterable[Any],
        kwargs: Mapping[str, Any] | None,
        options: Options,
    ) -> T:
        try:
            result = self.apply_async(function, args, kwargs, options, background=False)
            result._wait()
        except BaseException:  # Perhaps before `result` was assigned.
            for unfinished in list(self.callbacks.owed):
                if unfinished._caller == threading.get_ident() and (job := unfinished._job):
                    job.is_interrupted, self._engine.applies = True, None
                    try:
                        job.explain_interrupt()
                    finally:
                        unfinished.cancel()
            raise
        return result.get()

    def apply_async(
        self,
        function: Callable[..., T],
        args: Iterable[Any],
        kwargs: Mapping[str, Any] | None,
        options: Options,
        callbacks: tuple[Callback, Callback] = _NO_CALLBACKS,
        background: bool = True,
    ) -> AsyncResult[T]:
        engine, args = self._engine, tuple(args)
        if type(function) is functools.partial:
            function, args, kwargs = _without_partial(function, args, kwargs)
        if options.checkpoint is not None:
            raise TypeError("only maps take `checkpoint`; use `starmap` with one item")
        code = self._code(function)
        with self._lock:
            self.check_running()
            job = self._run_of_calls(code, options, background)
            sink = job.sink
            assert isinstance(sink, CallsSink)
            item: Any = args
            if kwargs or not are_scalars(args):
                call, job.items.any_packed = Arguments(args, dict(kwargs or {})), True
                subject = f"`{job.record.name}` was called with (args, kwargs)"
                item = job.packer.pack(tuple(call), subject, label=call)
            result: AsyncResult[T] = AsyncResult(job, self.callbacks, *callbacks)
            result._index = index = sink.count
            result._caller = 0 if background else threading.get_ident()
            try:
                # No call comes between these lines, so no interrupt can.
                sink.results[index], self.callbacks.owed[result] = result, None
                job.items.entries += (item,)
                job.record.total = sink.count = index + 1
                self._call_count += 1
            finally:
                engine.driver.call_when_awake(engine.submit, job, self._pool())
            if not (engine.all_busy and index):
                engine.driver.wake()
        self._announce(job)
        return result

    def _run_of_calls(self, code: Code, options: Options, background: bool) -> Job:
        job = self._engine.applies
        if (
            job
            and (job.code is code or _is_same(job.code, code))
            and (job.options, job.record.background) == (options, background)
            and not job.stopped
            and job.route.is_here()
        ):
            return job
        sink = CallsSink(options.return_exceptions)
        job = self._job("apply_async" if background else "apply", code, options, sink, background)
        job.has_all_items = True
        self._number(job)
        self._engine.ledger.open(job.record)
        self._engine.applies = job
        return job

    # What all have in common.

    def _code(self, function: Callable[..., Any], **how: bool) -> Code:
        self._revive()
        return self._engine.code_cache.code_for(function, **how)

    def _revive(self) -> None:
        engine = self._engine
        self.check_running()
        if engine.scheduler.paused and engine.start_error is None:
            # The notebook may have mended the initializer since.
            any_ready = any(child.is_ready for child in engine.supervisor.running())
            self.start_workers(engine.launch, keep_running=any_ready)

    def _map_job(
        self,
        kind: str,
        function: Callable[..., Any],
        options: Options,
        sink: Sink,
        background: bool,
    ) -> Job:
        engine, is_list, sweep = self._engine, isinstance(sink, ListSink), None
        if options.checkpoint is not None:
            self._revive()
            sweep = Sweep(options.checkpoint, function, self._setups, self._workers(), is_list)
            engine.code_cache.end_assignments()  # No key covers what earlier tasks have loaded.
        code = self._code(function, setup=kind == "broadcast", lazy_items=not is_list)
        job = self._job(kind, code, options, sink, background)
        if sweep:
            seed = engine.settings.seed if options.seed is None else options.seed
            devices = sorted({name.partition(":")[0] for name in engine.settings.devices})
            facts = {"the seed": seed, "the devices": devices, "map or starmap": job.style}
            sweep.begin(facts, functools.partial(job.route.write, 2))
            job.sweep, job.seed_of = sweep, sweep.seed_of
        return job

    def _workers(self) -> list[object]:
        self._engine.wait_until_started()  # One that is ending will be replaced first.
        return list(map(self._engine.identity, range(self._engine.scheduler.size)))

    def _job(self, kind: str, code: Code, options: Options, sink: Sink, background: bool) -> Job:
        engine, route = self._engine, Route()
        style = _STYLES[kind]
        parameters = Parameters.of(code.function, is_star=style != "map")
        record = JobRecord(name_of(code.function), kind, background, route.cell, parameters)
        is_list = isinstance(sink, ListSink)  # Its items can't change while they are packed.
        packer = Packer(engine.code_cache, engine.transport, code, steady=is_list)
        job = Job(engine, packer, style, options, record, route, sink)
        if engine.last_pace[0] == code.family and not options.chunksize:
            job.item_seconds = engine.last_pace[1]
        return job

    def _send(self, job: Job) -> None:
        engine = self._engine
        with self._lock:
            self.check_running()
            engine.applies = None
            self._number(job)
            self._call_count += not job.pinned
            (engine.ledger.open if job.pinned else engine.ledger.open_map)(job.record)
            engine.driver.call(engine.submit, job, self._pool())
        self._announce(job)

    def _number(self, job: Job) -> None:
        """Decide its items' seeds. Calls to `apply` count one by one, however they are grouped."""
        own, pools, number = job.options.seed, self._engine.settings.seed, self._call_count
        is_apply = job.style == "apply"
        if job.sweep:
            return
        if own is not None:
            job.seed_of = lambda index: (own, 0) if is_apply else (own, 0, index)
        elif pools is not None:
            job.seed_of = lambda index: (
                (pools, number + index) if is_apply else (pools, number, index)
            )

    def _announce(self, job: Job) -> None:
        while job.code.notices:
            job.route.write(2, [f"{job.code.notices.pop(0)}\n"])
        self._watch(self._pool())


def _is_same(earlier: Code, code: Code) -> bool:
    """A capture is forgotten after a pause, but that must not change what tasks see."""
    return earlier.environment is code.environment and earlier.payload == code.payload


def _without_partial(
    function: functools.partial[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> tuple[Any, tuple[Any, ...], Mapping[str, Any] | None]:
    """The same call, in a form that lets a loop over new partials of one function share batches.

    Only for scalars: writes to a tensor in a partial are dropped, but an argument's come back.
    """
    if not are_scalars((*function.args, *function.keywords.values())):
        return function, args, kwargs
    return function.func, (*function.args, *args), {**function.keywords, **(kwargs or {})}
