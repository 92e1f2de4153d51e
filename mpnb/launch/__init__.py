"""One function on several ranks, ready for torch.distributed: once, or cell after cell."""

from mpnb.launch.lasting import Ranks
from mpnb.launch.once import ProcessContext, spawn, start_processes

__all__ = ["ProcessContext", "Ranks", "spawn", "start_processes"]
