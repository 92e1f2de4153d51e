"""Turning the body of a cell into a function that can run in another process."""

import ast
import functools
import io
import symtable
import tokenize
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

Names = frozenset[str]

_REMEMBERED = 32
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Cell:
    function: Callable[..., Any]
    has_result: bool  # It ends in an expression, and no semicolon hides that.


def compile_cell(
    shell: InteractiveShell,
    magic_line: str,
    body: str,
    *,
    parameter: str = "",
    prelude: str = "",
    keep_names: bool = False,
) -> Cell:
    """A function over the notebook's globals that runs `prelude`, then `body`.

    `parameter` may list several, with commas.
    It returns the body's last expression. The names that the body binds are local to one call,
    or with `keep_names` global in the process that runs it.
    """
    source = f"# {magic_line}\n{body}"  # So that line numbers are those on the screen.
    filename = _remember(shell, source)
    return _define(shell, source, filename, parameter, prelude, keep_names)


def _names(source: str, filename: str, prelude: str, keep_names: bool) -> tuple[Names, Names]:
    """The names that are global, and the local ones that may be read before they are bound."""
    compile(source, filename, "exec")  # Refuses `return` and `yield`, as any cell does.
    statements = ast.parse(source, filename).body
    nodes = [node for statement in statements for node in ast.walk(statement)]
    if any(isinstance(node, ast.alias) and node.name == "*" for node in nodes):
        raise UsageError("`import *` does not work in this cell. Name what to import.")
    symbols = symtable.symtable(source, filename, "exec").get_symbols()
    bound = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    kept = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    kept |= bound if keep_names else set()
    read_first = _read_before_binding([*ast.parse(prelude).body, *statements]) & bound
    return frozenset(kept), frozenset(read_first - kept)


@functools.lru_cache(_REMEMBERED)  # A pool then has the function from the cell's last run.
def _define(
    shell: InteractiveShell,
    source: str,
    filename: str,
    parameter: str,
    prelude: str,
    keep_names: bool,
) -> Cell:
    kept, inherited = _names(source, filename, prelude, keep_names)
    statements = ast.parse(source, filename).body
    last = statements[-1] if statements else None
    if isinstance(last, ast.Expr):
        statements[-1] = ast.copy_location(ast.Return(last.value), last)
    for node in _in_own_scope(statements):
        if isinstance(node, ast.AnnAssign):
            node.simple = 0  # A function may not annotate a global by its bare name.

    module = ast.parse(f"def cell({parameter}): pass")
    definition = module.body[0]
    assert isinstance(definition, ast.FunctionDef)
    parameters = {each.arg for each in definition.args.args}
    declarations = _declarations(kept - parameters, inherited - parameters)
    opening = [*declarations, *ast.parse(prelude).body]
    definition.body = [*map(_on_first_line, opening), *statements] or definition.body
    defined: dict[str, Any] = {}
    exec(compile(module, filename, "exec"), shell.user_global_ns, defined)
    function = defined["cell"]
    # Under this name, tracebacks look for the source in the whole cell and not in a `def`.
    function.__code__ = function.__code__.replace(co_name="<module>")
    function.__name__ = source.partition("\n")[0].removeprefix("# ").strip()  # For the live view.
    return Cell(function, isinstance(last, ast.Expr) and not _ends_in_semicolon(source))


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    code = [each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT]
    return code[-1] == ";"


def assigned_at_top(body: str) -> Names:
    """The names that a cell's outermost statements define, by which its next version is known."""
    statements = ast.parse(body).body
    targets = [
        target for each in statements if isinstance(each, ast.Assign) for target in each.targets
    ]
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    return frozenset(names | {each.name for each in statements if isinstance(each, _SCOPES)})


def evaluate(shell: InteractiveShell, source: str) -> Any:
    __tracebackhide__ = True
    code = compile(source, _remember(shell, source), "eval")
    return eval(code, shell.user_global_ns, shell.user_ns)


def _remember(shell: InteractiveShell, source: str) -> str:
    """A file name under which tracebacks show this source as the running cell's."""
    return shell.compile.cache(source, len(shell.user_ns.get("_ih", [""])) - 1)


def _declarations(kept: Names, inherited: Names) -> list[ast.stmt]:
    lines = [f"global {name}" for name in sorted(kept)]
    for name in sorted(inherited):
        # In `model = DDP(model)` the local starts as the global: the notebook's or the worker's.
        lines += [f"def _inherit(): global {name}; return {name}"]
        lines += [f"try: {name} = _inherit()", "except NameError: pass"]
    return ast.parse("\n".join(lines)).body


def _on_first_line(statement: ast.stmt) -> ast.stmt:
    for node in ast.walk(statement):
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    return statement


def _in_own_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, _SCOPES):
            yield node
            yield from _in_own_scope(ast.iter_child_nodes(node))


def _read_before_binding(statements: list[ast.stmt]) -> set[str]:
    """The names that may be read before the code binds them.

    Only these are taken from the notebook: its leftover `f` may be a file, which can't travel.
    """
    found: set[str] = set()

    def visit(nodes: Iterable[ast.AST | None], bound: set[str]) -> set[str]:
        for node in filter(None, nodes):
            match node:
                case ast.Name(name, ast.Store()):
                    bound.add(name)
                case ast.Name(name) if name not in bound:
                    found.add(name)
                case ast.arg(name) | ast.alias(name, None) | ast.alias(_, str(name)):
                    bound.add(name.partition(".")[0])
                case ast.AugAssign(ast.Name(name), _, value):
                    visit([ast.Name(name, ast.Load()), value], bound)
                case ast.Assign(targets, value):
                    visit([value, *targets], bound)
                case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
                    visit([value, value and target], bound)
                case ast.If(test, body, orelse):
                    visit([test], bound)
                    bound |= visit(body, set(bound)) & visit(orelse, set(bound))
                case ast.For(target, iterable, body, orelse):
                    visit([iterable, target, *body], set(bound))
                    visit(orelse, set(bound))
                case ast.comprehension(target, iterable, conditions):
                    visit([iterable, target, *conditions], bound)
                case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                    visit([*node.generators, *ast.iter_child_nodes(node)], set(bound))
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    bound.add(name)
                    visit(ast.iter_child_nodes(node), set(bound))
                case ast.ExceptHandler(caught, name, body):
                    visit([caught, *body], bound | {name or ""})
                case ast.Try(body, handlers, orelse, finalbody):
                    for branch in ([*body, *orelse], handlers, finalbody):
                        visit(branch, set(bound))
                case ast.While() | ast.match_case() | ast.Lambda():
                    visit(ast.iter_child_nodes(node), set(bound))
                case _:
                    visit(ast.iter_child_nodes(node), bound)
        return bound

    visit(statements, set())
    return found
