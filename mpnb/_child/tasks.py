"""A pool worker's loop."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

from mpnb._child import bootstrap, output, profile
from mpnb._child.arguments import Arguments
from mpnb._child.batch import Batch, Order
from mpnb._child.parent import Parent
from mpnb._compat.multiprocessing_internals import wait_for_threads
from mpnb._notebook import parcels, restore, reuse
from mpnb._os import record
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose, failures, regions
from mpnb._pickling.encoder import Encoder, Travel
from mpnb._pickling.plain import PACKED

Pending = tuple[bytes, Sequence[Handle]]


def serve(link: Parent) -> int:
    return Loop(link).run()


class Loop:
    def __init__(self, link: Parent) -> None:
        self.link = link
        self.encoder = Encoder(Travel.RETURNED)
        self.batch: Batch | None = None
        self.early: tuple[int, bool] = 0, False  # A request to hurry that outran its batch.
        self.lock = threading.Lock()
        self.control = threading.Thread(target=self._take_control, name="mpnb-control", daemon=True)
        self.environment: Pending | None = None  # Not yet applied.
        self.code: Pending | None = None
        self.fresh_root = False
        self.restored: restore.Restored | None = None
        self.function: reuse.Reused | None = None
        self.arguments = Arguments(self.arrivals)
        self.initializer: restore.Restored | None = None
        self.last_handles: Sequence[Handle] = ()  # The next batch often needs the same mappings.

    def run(self) -> int:
        try:
            self._serve()
        except SystemExit as request:
            bootstrap.exit_at_once(bootstrap.exit_code(request))  # Its children must not delay it.
        wait_for_threads()
        return 0

    def _serve(self) -> None:
        while True:
            (kind, *body), handles = self.link.receive()
            if kind == "batch":
                self.last_handles = handles
                self._run_batch(Order(*body))
            elif kind == "code":
                self._drop_code()
                self.code, self.fresh_root = (body[0], handles), body[1]
            elif kind == "environment":
                self.environment = body[0], handles
            elif kind == "profile":
                assert profile.current
                profile.adopt(profile.current._replace(count=body[0], threads=body[1]))
            elif kind == "rest":
                self._drop_code()
                self.last_handles = ()
                restore.forget_globals(body[0])
            elif kind == "stop" or not self._initialize(*body):
                return

    def _drop_code(self) -> None:
        self.code = self.restored = self.function = None
        self.arguments = Arguments(self.arrivals)

    def _initialize(self, payload: bytes | None, seed: int | None) -> bool:
        try:
            self._apply_environment()
            profile.select_device()
            if seed is not None:
                profile.seed_everything(seed)
            if payload:
                self.initializer = restore.Restored(payload)
                function, arguments = self.initializer.root
                function(*arguments)
        except SystemExit:
            raise
        except BaseException as error:
            failure = failures.pack_failure(self.encoder, error)
            definitions = parcels.definitions_of(self.encoder)
            output.flush()
            self.link.send(("broken", failure, definitions), list(self.encoder.handles.values()))
            return False
        output.flush()
        self.link.send(("ready",))
        return True

    def _apply_environment(self) -> None:
        if self.environment:
            bootstrap.apply_environment(*self.environment)
            self.environment = None

    def _run_batch(self, order: Order) -> None:
        position = self.link.record
        # From here on a death is this item's fault, even one while its function is loading.
        position[record.POSITION] = order.first
        position[record.BATCH] = order.id
        if len(order.items) > 1 and self.control.ident is None:  # One item is never hurried.
            self.control.start()
        batch = Batch(self.link, order, self.encoder)
        call, star = self.prepare(order)
        position[record.POSITION] = order.first - 1
        with self.lock:
            self.batch = batch
            if self.early[0] == order.id:
                batch.hurry(self.early[1])
        if order.timed:
            self.link.send(("began", order.id))
        batch.run(call, star)
        batch.finish()
        self.arguments.end()
        self.batch = None

    def prepare(self, order: Order) -> tuple[Callable[..., Any], bool]:
        """What to call on each item, and whether to unpack the item into its arguments."""
        try:
            self._apply_environment()
            if self.restored is None:
                assert self.code
                self.restored = restore.Restored(self.code[0])
        except BaseException as error:
            problem = diagnose.unloadable("the function", error)

            def refuse(item: Any) -> None:
                raise problem.with_traceback(None)

            return refuse, False
        restored, star = self.restored, order.style != "map"
        if not (order.any_packed or order.seed or self.fresh_root):
            return restored.root, star

        function = self.function = self.function or reuse.Reused(restored)
        self.arguments.begin(order)
        load, position = self.arguments.load, self.link.record
        seeded, is_apply = order.seed, order.style == "apply"

        def call(item: Any) -> Any:
            keywords, index = None, position[record.POSITION]
            if type(item) in PACKED:
                item = load(item, index)
                if is_apply:
                    item, keywords = item
            task = function.take(index, order.reuse_span) if self.fresh_root else restored.root
            if seeded:
                seed, job = seeded
                # Calls to `apply` are numbered one by one, however they came to be grouped.
                profile.seed_everything(seed, *((job + index,) if is_apply else (job, index)))
            if keywords:
                return task(*item, **keywords)
            return task(*item) if star else task(item)

        return call, False

    def arrivals(self, table: regions.Table) -> list[regions.Arrival]:
        return regions.arrivals(table)

    def _take_control(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for (batch_id, cut), _ in self.link.control.receive():
                    with self.lock:
                        batch = self.batch
                        if batch and batch.id == batch_id:
                            batch.hurry(cut)
                        else:
                            self.early = batch_id, cut or self.early == (batch_id, True)
