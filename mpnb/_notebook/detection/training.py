"""Tells whether a task has trained a model, at a cost that suits every batch."""

import contextlib
import sys
from typing import Any, NamedTuple

from mpnb._notebook.detection.changes import Baseline


class Weights:
    """The private tensors of a value: their elements, their gradients and where they are kept."""

    def __init__(self, whole: Baseline, tensors: list[Any]) -> None:
        self._elements = Baseline(list(map(_Elements, tensors)))
        ids, module = set(map(id, tensors)), sys.modules["torch"].nn.Module
        ids.update(id(part) for part in whole.met if isinstance(part, module))  # Layers too.
        holders = [vars(part) if isinstance(part, module) else part for part in whole.met]
        self._places = [
            (holder, key, value)
            for holder in holders
            if type(holder) is list or isinstance(holder, dict)
            for key, value in (enumerate(holder) if isinstance(holder, list) else holder.items())
            if id(value) in ids
        ]

    @staticmethod
    def of(whole: Baseline) -> "Weights | None":
        tensors = whole.private_tensors()
        return Weights(whole, tensors) if tensors else None

    def have_changed(self) -> bool:
        is_written = self._elements.is_known and not self._elements.matches()
        return is_written or not all(_still_holds(*place) for place in self._places)


def _still_holds(holder: Any, key: Any, tensor: Any) -> bool:
    """An equal tensor will do, since weight normalization makes a new one at each use."""
    try:
        return holder[key] is tensor or bool(tensor.equal(holder[key]))
    except Exception:
        return False


class _Elements(NamedTuple):
    """Pickles without a tensor's attributes, where libraries such as `torch.compile` keep notes."""

    tensor: Any

    def __reduce__(self) -> Any:
        with contextlib.suppress(ValueError):  # A lazy parameter has no elements yet.
            tensor = self.tensor
            return tuple, ((tensor.detach(), tensor.requires_grad, tensor.is_leaf and tensor.grad),)
        return tuple, ()
