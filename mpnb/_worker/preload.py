"""Imported by the fork server, so that no child has to do this work."""

import numpy.random  # noqa: F401
import threadpoolctl  # noqa: F401
import torch.distributed
import torch.nn.parallel  # noqa: F401

import mpnb._wire.arrays
import mpnb._wire.tensors
import mpnb._worker.bootstrap
import mpnb._worker.tasks  # noqa: F401
