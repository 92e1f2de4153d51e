"""Imported by the fork server, so that no child has to do this work."""

import importlib

from mpnb._child import groups

for module in (
    "numpy.random",
    "threadpoolctl",
    "torch.nn.parallel",
    "mpnb._pickling.arrays",
    "mpnb._pickling.models",
    "mpnb._child.bootstrap",
    "mpnb._child.process",
    "mpnb._child.rank",
    "mpnb._child.worker",
    "mpnb.launch",
    "mpnb.processes.context",
):
    importlib.import_module(module)

groups.protect()
