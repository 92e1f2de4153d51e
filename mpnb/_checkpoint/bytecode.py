"""What a function's code says and reads, wherever its text stands."""

import dis
import functools
import types
from typing import NamedTuple

Chain = tuple[str, ...]  # A global's name, and the attributes that are at once taken from it.

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}


class Import(NamedTuple):
    module: str  # With a dot for each level, if it is relative.
    names: tuple[str, ...]  # After `from`.


class Uses(NamedTuple):
    reads: list[Chain]
    assignments: list[Chain]  # As in `json.dumps = patched`.
    imports: list[Import]


def content(code: types.CodeType) -> list[object]:
    """All but its file and its line numbers."""
    instructions: list[object] = [code.co_code, code.co_exceptiontable, code.co_consts]
    if "__firstlineno__" in code.co_names:  # Since Python 3.13, a class's body holds its line.
        ops = _operations(code)
        stores = [op == ("STORE_NAME", "__firstlineno__") for op in ops[1:]]
        instructions[2] = [op for op, is_line in zip(ops, stores, strict=False) if not is_line]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return [code.co_name, counts, *names, *instructions]


def uses(code: types.CodeType) -> list[Uses]:
    """Of this code first, and then of all code within it."""
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [own_uses(code), *(each for const in inner for each in uses(const))]


@functools.lru_cache(1024)
def own_uses(code: types.CodeType) -> Uses:
    found, ops = Uses([], [], []), _operations(code)
    chain: Chain = ()
    for place, (name, value) in enumerate(ops):
        if chain and name in _ATTRIBUTES:
            chain += (str(value),)
            continue
        if chain:
            found.reads.append(chain)
            found.assignments.extend([(*chain, str(value))] if name == "STORE_ATTR" else [])
        chain = (str(value),) if name in _LOADS else ()
        if name == "IMPORT_NAME":
            (_, level), (_, names) = ops[place - 2 : place]
            assert isinstance(level, int) and isinstance(names, tuple | None)
            found.imports.append(Import("." * level + str(value), names or ()))
    return found


def assigned_first(code: types.CodeType) -> set[str]:
    """The globals that it assigns before it reads them."""
    touches = [op for op in _operations(code) if op[0] in _LOADS or op[0] == "STORE_GLOBAL"]
    first = {str(name): operation for operation, name in reversed(touches)}
    return {name for name, operation in first.items() if operation == "STORE_GLOBAL"}


def _operations(code: types.CodeType) -> list[tuple[str, object]]:
    every = dis.get_instructions(code)
    return [(op.opname, op.argval) for op in every if op.opname != "EXTENDED_ARG"]
