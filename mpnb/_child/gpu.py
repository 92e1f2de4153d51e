"""What a child that has used CUDA owes its parent."""

import sys

from mpnb._child.parent import Parent
from mpnb._compat import torch_internals
from mpnb._os import record


def in_use() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_initialized()


def settle(link: Parent) -> None:
    """Finish queued kernels, so that the parent sees what they write to its tensors."""
    if in_use():
        for device in torch_internals.devices_in_use():
            sys.modules["torch"].cuda.synchronize(device)
        publish_memory(link)


def publish_memory(link: Parent) -> None:
    if in_use():
        cuda = sys.modules["torch"].cuda
        link.record[record.GPU_BYTES] = sum(map(cuda.memory_reserved, range(cuda.device_count())))
