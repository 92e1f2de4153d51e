"""torch's operators and the graphs that call them, as made by `torch.fx` and `torch.export`."""

import io
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from mpnb._compat import torch_internals
from mpnb._pickling.encoder import Encoder, register


def _reduce_operator(encoder: Encoder, op: object) -> Any:
    """Naming its class imports the module that defines a higher-order one."""
    return _operator, (torch_internals.operator_path(op), type(op))


def _operator(path: str, kind: type) -> Any:
    return operator.attrgetter(path)(torch)


@dataclass(frozen=True)
class _Output:
    """Stands for an earlier node, among a node's arguments."""

    name: str


def _output_of(node: fx.Node) -> Any:
    return _Output(node.name)


class _Node(NamedTuple):
    op: str
    target: Any
    args: Any
    kwargs: Any
    name: str
    type: Any


def _reduce_graph(encoder: Encoder, graph: fx.Graph) -> Any:
    """As a list, since pickle would recurse along the nodes. Their notes hold fake tensors."""
    nodes = []
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), _output_of)
        nodes.append(_Node(node.op, node.target, args, kwargs, node.name, node.type))
    return _graph, (nodes, torch_internals.code_generator(graph))


def _graph(nodes: list[_Node], code_generator: Any) -> fx.Graph:
    graph = fx.Graph()
    made: dict[str, fx.Node] = {}

    def resolve(argument: Any) -> Any:
        return made[argument.name] if isinstance(argument, _Output) else argument

    for op, target, args, kwargs, name, kind in nodes:
        args, kwargs = fx.node.map_aggregate((args, kwargs), resolve)
        made[name] = graph.create_node(op, target, args, dict(kwargs), name, kind)
    graph.set_codegen(code_generator)
    return graph


def _reduce_graph_module(encoder: Encoder, module: fx.GraphModule) -> Any:
    """torch's traces the code again, which drops hooks and `eval()`, and fails on an export."""
    kind = type(module)  # Made for this one instance.
    if kind.__reduce__ is not fx.GraphModule.__reduce__:
        return NotImplemented
    state = {name: value for name, value in vars(module).items() if value is not module.graph}
    state["meta"] = {}
    return _new_module, (kind.__base__, kind.__name__), (state, module.graph), None, None, _fill


def _new_module(base: Any, name: str) -> Any:
    module = base.__new__(base)
    type(module).__name__ = name
    return module


def _fill(module: fx.GraphModule, state: tuple[dict[str, Any], fx.Graph]) -> None:
    vars(module).update(state[0])
    module.graph = state[1]


def _reduce_program(encoder: Encoder, program: torch.export.ExportedProgram) -> Any:
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return torch.export.load, (io.BytesIO(archive.getvalue()),)


for _kind in torch_internals.operator_kinds():
    register(_kind, _reduce_operator)
register(fx.Graph, _reduce_graph)
register(fx.GraphModule, _reduce_graph_module)
register(torch.export.ExportedProgram, _reduce_program)
