"""Ends the call of lasting ranks, and leaves them alive where that is possible.

Ranks that train all stop at the top of their loop, after the same optimizer step, which leaves
nothing to repair. Failing that, each is interrupted where it is. One that is stuck in a collective
has its connections cut, and one that still does not return is killed.
"""

import time

from mpnb._protocol import Inquire, Interrupt, Sever
from mpnb._runtime.child import GRACE_SECONDS
from mpnb.launch.group import RankGroup
from mpnb.launch.rank import Rank

_ANSWER_SECONDS = 0.5
_TICK_SECONDS = 0.05
_STUCK_SECONDS = 5.0  # More than other children get, since killing a rank loses its variables.


def stop_between_steps(group: RankGroup) -> None:
    ranks, call = group.busy(), group.calls
    before = [rank.standing for rank in ranks]
    for rank in ranks:
        group.control(rank, Inquire(call, hold=True))

    def all_answered() -> bool:
        return all(rank.standing is not old for rank, old in zip(ranks, before, strict=True))

    are_held = len(ranks) == group.size and group.wait_for(all_answered, _ANSWER_SECONDS)
    if are_held and (steps := max(rank.standing.steps for rank in ranks)):
        for rank in ranks:
            group.control(rank, Interrupt(call, after_step=steps + 1))
        patience = 1 + 3 * max(rank.standing.step_seconds for rank in ranks)
        group.wait_for(lambda: not group.busy(), min(patience, GRACE_SECONDS))
    stop_now(group)


def stop_now(group: RankGroup) -> None:
    began = time.monotonic()
    while ranks := group.busy():
        waited = time.monotonic() - began
        for rank in ranks:
            responds = rank.standing.call == group.calls and rank.standing.is_stopping
            group.control(rank, Interrupt(group.calls, after_step=None))
            if waited > (GRACE_SECONDS if responds else _STUCK_SECONDS):
                rank.kill()
            elif (waited > _ANSWER_SECONDS and not responds) or awaited_by(rank, group):
                group.control(rank, Sever(group.calls))
        group.wait_for(lambda: not group.busy(), _TICK_SECONDS)


def awaited_by(rank: Rank, group: RankGroup) -> Rank | None:
    """An idle rank that has not made a collective call which this one has."""
    for other in group.ranks if rank.standing.call == group.calls else ():
        for name, count in () if other.is_busy else other.standing.collectives.items():
            if rank.standing.collectives.get(name, 0) > count:
                return other
    return None


def are_out_of_step(ranks: list[Rank]) -> bool:
    """Whether their next collectives would not match."""
    counts = {pair for rank in ranks for pair in rank.standing.collectives.items()}
    return len(counts) > len(dict(counts)) or any(rank.standing.is_severed for rank in ranks)
