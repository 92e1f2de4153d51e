"""A rank's loop. The rank is a `Process`, and this is its target."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpnb import _protocol as protocol
from mpnb._child import (
    control,
    gpu,
    groups,
    interrupts,
    outcomes,
    output,
    parent,
    profile,
    recovery,
    reporting,
    trainers,
)
from mpnb._compat import multiprocessing_internals
from mpnb._notebook import workspace
from mpnb._notebook.state.restore import Restored
from mpnb._notebook.surroundings import environment
from mpnb._os.handles import Handle
from mpnb._pickling import definitions
from mpnb._pickling.encoder import Encoder, Travel

# An exception that passed through these has cut a forward or backward pass short.
_PASSES = ("torch.autograd", "torch.nn.modules.module", "torch.nn.parallel", "torch.distributed")


@dataclass(frozen=True)
class RankCall:
    func: Callable[..., Any]
    args: tuple[Any, ...]
    seed: int | None = None

    def __call__(self, rank: int) -> Any:
        if self.seed is not None:
            profile.seed_everything((self.seed, rank))
        return self.func(rank, *self.args)


def look_up(rank: int, name: str) -> dict[str, Any]:
    variables = definitions.main_namespace()
    return {name: variables[name]} if name in variables else {}


def serve() -> None:
    assert parent.current
    try:
        _Rank(parent.current).serve()
    except interrupts.Terminated:
        output.flush()
        interrupts.die_of(signal.SIGTERM)


class _Rank:
    def __init__(self, link: parent.Parent) -> None:
        self._link = link
        self._group: protocol.JoinGroup | None
        self._group, listeners = link.expect(protocol.JoinGroup)
        groups.expect(self._group.is_one_machine, listeners)
        trainers.adapt()
        self._surroundings: tuple[bytes, Any] | None = None
        self._kept: object = None
        self._call: int | None = None  # The one that is running.
        self._lock = threading.Lock()
        self._stop = interrupts.Stop()
        control.handlers[protocol.Inquire] = control.handlers[protocol.Interrupt] = self._obey
        control.handlers[protocol.Sever] = self._obey

    def serve(self) -> None:
        while True:
            message, handles = self._link.receive()
            match message:
                case protocol.SetEnvironment(payload):
                    self._surroundings = payload, handles
                case protocol.RunRank():
                    handles = list(handles)
                    has_raised = self._answer(message, handles)
                    if message.is_last:
                        self._leave(has_raised)
                        return
                case _:
                    return

    def _answer(self, call: protocol.RunRank, handles: list[Handle]) -> bool:
        encoder, trace = Encoder(Travel.RETURNED), list[tuple[str, int]]()
        outcome: protocol.Outcome
        self._stop, self._call = interrupts.Stop(), call.id
        try:
            outcome = _returned(encoder, self._run(call, handles))
        except interrupts.Terminated:
            raise
        except BaseException as error:
            if call.is_last and isinstance(error, SystemExit):
                raise
            outcome = outcomes.raised(encoder, error)
            trace = _modules_and_lines(error)
        output.flush()
        with self._lock:
            self._call = None
            self._link.send(self._standing(call.id, trace))
        self._link.send(outcome, list(encoder.handles.values()))
        handles.clear()
        return isinstance(outcome, protocol.Raised)

    def _run(self, call: protocol.RunRank, handles: list[Handle]) -> Any:
        if self._surroundings:
            environment.apply(*self._surroundings, setup=True)
        for name, value in profile.current.variables if profile.current else ():
            os.environ.setdefault(name, value)  # Lightning deletes WORLD_SIZE when it is done.
        if group := self._group:
            self._group = None
            if not call.is_last:
                recovery.prepare()
            if group.backend:
                with self._stop.allowed():
                    groups.join(group.backend)
        if call.is_last:  # Nothing need be watched, and closing a connection must really close it.
            self._kept = restored = Restored(call.payload)
            handles.clear()
            return self._invoke(restored.root, count_steps=False)
        loaded = workspace.LoadedCall(call.payload, setup=True)
        try:
            return self._invoke(loaded.before_item(None), count_steps=True)
        finally:
            loaded.end()

    def _invoke(self, function: Callable[[int], Any], count_steps: bool) -> Any:
        profile.renew_streams()
        self._link.send(protocol.Began())
        try:
            with self._stop.allowed(count_steps):
                result = function(profile.worker().index)
        finally:
            profile.keep_streams()
            reporting.flush(finished=True)
        gpu.settle(self._link)
        return result

    def _leave(self, has_raised: bool) -> None:
        if has_raised:
            sys.exit(1)
        multiprocessing_internals.wait_for_threads()
        groups.wait_for_the_others(self._link)

    def _standing(self, call: int, trace: list[tuple[str, int]]) -> protocol.Standing:
        return protocol.Standing(
            call=call,
            steps=self._stop.steps,
            step_seconds=self._stop.step_seconds,
            collectives=groups.collectives(),
            is_stopping=self._stop.is_heard,
            is_severed=groups.is_severed,
            is_mid_pass=any(module.startswith(_PASSES) for module, _ in trace),
            ended_at=None if self._stop.is_signalled else tuple(line for _, line in trace),
        )

    def _obey(self, message: protocol.Inquire | protocol.Interrupt | protocol.Sever) -> None:
        """In the control thread."""
        with self._lock:
            if self._call is None or message.call not in (None, self._call):
                return
            match message:
                case protocol.Inquire(hold=True):
                    self._stop.hold()
                case protocol.Interrupt(after_step=step):
                    self._stop.request(step)
                case protocol.Sever():
                    groups.sever()
            self._link.send(self._standing(self._call, []))


def _modules_and_lines(error: BaseException) -> list[tuple[str, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(str(frame.f_globals.get("__name__")), line) for frame, line in frames]


def _returned(encoder: Encoder, value: object) -> protocol.Returned:
    try:
        return outcomes.returned(encoder, value, f"rank {profile.worker().index} returned a value")
    except Exception as error:
        return outcomes.returned(encoder, protocol.Unsendable(str(error)), "")
