"""Operators made with `torch.library.custom_op`. One travels as the recipe for it."""

from typing import Any

from mpnb._compat import torch_state
from mpnb._compat.torch_state import OperatorHead, OperatorRules
from mpnb._pickling import encoder

_of_cells: dict[str, Any] = {}


def of_cells() -> dict[str, Any]:
    """By name, each with its rules, so that a new rule shows as a change."""
    _of_cells.clear()
    for name, op in list(torch_state.operators().items()):
        if torch_state.head_of(op).function.__module__ == "__main__":
            _of_cells[name] = op
    return {name: (op, torch_state.rules_of(op)) for name, op in _of_cells.items()}


def stamp() -> object:
    return [torch_state.operator_stamp(), *map(torch_state.rules_of, _of_cells.values())]


def reduce(_: encoder.Encoder, op: Any) -> Any:
    head = torch_state.head_of(op)
    if head.function.__module__ != "__main__":
        return _find, (head.function.__module__, f"{head.namespace}::{head.name}")
    return _define, (head,), torch_state.rules_of(op), None, None, _register


def _find(module: str, name: str) -> Any:
    __import__(module)
    return torch_state.operators()[name]


def _define(head: OperatorHead) -> Any:
    __import__("torch")
    op = torch_state.operators().get(f"{head.namespace}::{head.name}")
    return op if op and torch_state.head_of(op) == head else torch_state.make_operator(head)


def _register(op: Any, rules: OperatorRules) -> None:
    had = torch_state.rules_of(op)
    for device, kernel in rules.kernels.items() - had.kernels.items():
        op.register_kernel(device, kernel)
    for kind, rule in rules.dispatch.items():
        op.register_torch_dispatch(kind, rule)
    for device, dtype in rules.autocast.items():
        op.register_autocast(device, dtype)
    if rules.fake is not had.fake and rules.fake:
        op.register_fake(rules.fake)
    if rules.backward:
        op.register_autograd(rules.backward, setup_context=rules.setup_context)
    if rules.vmap:
        op.register_vmap(rules.vmap)
