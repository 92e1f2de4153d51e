"""Imported by the fork server, so that no child has to do this work."""

import importlib

from mpnb._child import groups, profile
from mpnb._notebook import settings

for module in (
    "numpy.random",
    "torch.nn.parallel",
    "mpnb._pickling.arrays",
    "mpnb._pickling.models",
    "mpnb._child.bootstrap",
    "mpnb._child.process",
    "mpnb._child.tasks",
    "mpnb.launch",
    "mpnb.processes.context",
):
    importlib.import_module(module)

groups.protect()
profile.thread_pools()
settings.torch_settings()
