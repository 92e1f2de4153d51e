"""Imported by the fork server, so that no child has to do this work."""

import importlib

from mpnb._wire import settings
from mpnb._worker import groups, profile

for module in (
    "numpy.random",
    "torch.nn.parallel",
    "mpnb._wire.arrays",
    "mpnb._wire.models",
    "mpnb._worker.bootstrap",
    "mpnb._worker.process",
    "mpnb._worker.tasks",
    "mpnb.launch",
    "mpnb.processes.context",
):
    importlib.import_module(module)

groups.protect()
profile.thread_pools()
settings.torch_settings()
