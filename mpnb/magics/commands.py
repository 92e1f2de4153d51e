"""The magics themselves. Their docstrings are their `?` help."""

# IPython's decorators have no annotations.
# mypy: allow-untyped-decorators

import ast
import functools
import re
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display
from IPython.utils.process import arg_split  # type: ignore[attr-defined]
from IPython.utils.text import DollarFormatter

import mpnb  # Its names load on first use, which keeps `%load_ext` quick.
from mpnb._compat import kernel
from mpnb._tracebacks import without_own_frames
from mpnb.magics.cells import assigned_at_top, compile_cell, evaluate
from mpnb.magics.options import count, deliver, with_backend, with_out, with_seed
from mpnb.magics.ranks import close_default_ranks, default_ranks, start_default_ranks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mpnb import Ranks

NO_POOL = "The default pool is not running. `%mpnb pool` starts it."
_COMMANDS = (
    "pool",
    "ranks",
    "status",
    "stacks",
    "memory",
    "timeline",
    "restart",
    "stop",
    "install",
    "uninstall",
)


@magics_class
class MpnbMagics(Magics):
    shell: InteractiveShell

    @magic_arguments()
    @argument(
        "command",
        choices=_COMMANDS,
        metavar="COMMAND",
        help=f"One of: {', '.join(_COMMANDS)}.",
    )
    @argument("n", type=count, nargs="?", metavar="N", help="How many workers, or ranks.")
    @with_backend
    @with_seed
    @line_magic
    def mpnb(self, line: str) -> "Figure | Ranks | None":
        """Look at or control the default pool, which `%%pmap` and `mpnb.map` use.

        %mpnb pool [N]   Start it, or resize it to N workers.
        %mpnb ranks [N]  Return the ranks of `%%ranks`. With N, start new ones.
        %mpnb status     Show every pool, launch and process that is running.
        %mpnb stacks     Show where each of their processes is now.
        %mpnb memory     Show this notebook's shared tensors.
        %mpnb timeline   Plot what each worker did, and when.
        %mpnb restart    Replace its workers with fresh ones.
        %mpnb stop       Stop them all. The default pool starts again when it is next used.
        %mpnb install    Run multiprocessing, DataLoader and joblib on mpnb, until `uninstall`.
        """
        from mpnb._runtime import stacks, supervisor
        from mpnb.default import running_default_pool, stop_default_pool
        from mpnb.widgets import static, text

        options = parse_argstring(self.mpnb, line)
        if options.command == "ranks" and options.n:
            return start_default_ranks(options.n, options.backend, options.seed)
        if options.backend or options.seed is not None:
            raise UsageError("--backend and --seed are only for `%mpnb ranks N`.")
        if options.command == "ranks":
            return default_ranks()
        if options.n is not None and options.command != "pool":
            raise UsageError(f"`%mpnb {options.command}` takes no number.")
        pool = running_default_pool()
        if options.command == "pool":
            pool = mpnb.default_pool(options.n)
            size = options.n or len(pool.status().workers)
            print(f"The default pool has {text.plural(size, 'worker')}.")
        elif options.command == "memory":
            display(
                static.memory_bundle(mpnb.shared_memory(), pool.status() if pool else None),
                raw=True,
            )
        elif options.command == "stacks":
            print(stacks.show([each for group in supervisor.living() for each in group.running()]))
        elif options.command == "install":
            mpnb.install()
        elif options.command == "uninstall":
            mpnb.uninstall()
        elif options.command == "stop":
            groups = supervisor.living()
            children = [child for group in groups for child in group.running()]
            for group in groups:
                group.cancel()
            stop_default_pool()
            close_default_ranks()
            for child in children:
                child.wait()
            print(f"Stopped {text.plural(len(children), 'process')}.")
        elif options.command == "status" and (groups := supervisor.living()):
            display(*(static.status_bundle(group.status()) for group in groups), raw=True)
        elif pool is None:
            print(NO_POOL)
        elif options.command == "restart":
            pool.restart()
            print("The default pool has fresh workers.")
        else:
            return pool.timeline()
        return None

    @no_var_expand
    @magic_arguments(name="%pmap TARGET in ITERABLE")
    @with_out
    @argument("--background", action="store_true", help="Return an AsyncResult at once.")
    @argument("--checkpoint", metavar="FOLDER", help="Store results there, and skip those it has.")
    @with_seed
    @cell_magic
    @without_own_frames
    def pmap(self, line: str, body: str) -> Any:
        """Run the cell once per item on the default pool, and list each run's last expression.

        The cell sees the notebook's variables. What it assigns stays in that one run.

            %%pmap width, lr in grid --out scores
            net = train(width, lr)
            accuracy(net)
        """
        target, iterable, rest = _parse_pmap(line)
        # Only the options are expanded, since braces in the loop are Python's own.
        expand, variables = DollarFormatter().vformat, self.shell.user_ns
        words = [expand(word.strip("'\""), (), variables) for word in arg_split(rest)]
        options = self.pmap.parser.parse_args(words)
        # As parameters, the names head the columns of the table of items.
        names = target.removeprefix("(").removesuffix(")").split(", ")
        plain = all(map(str.isidentifier, names)) and len(set(names)) == len(names)
        parameter, prelude = (", ".join(names), "") if plain else ("_item", f"{target} = _item")
        cell = compile_cell(
            self.shell, f"%%pmap {line}", body, parameter=parameter, prelude=prelude
        )
        items, pool, star = evaluate(self.shell, iterable), mpnb.default_pool(), "," in parameter
        keywords = {"seed": options.seed, "checkpoint": options.checkpoint}
        if options.background:
            start = pool.starmap_async if star else pool.map_async
            return deliver(self.shell, start(cell.function, items, **keywords), options.out)
        run = pool.starmap if star else pool.map
        return deliver(self.shell, run(cell.function, items, **keywords), options.out, cell)

    @magic_arguments(name="%workers")
    @with_out
    @with_seed
    @cell_magic
    @without_own_frames
    def workers(self, line: str, body: str) -> Any:
        """Run the cell once in each worker of the default pool, and list its last expressions.

        What the cell defines stays in those workers, for later tasks to use.

            %%workers
            model = load_model().to(mpnb.worker().device)
        """
        options = parse_argstring(self.workers, line)
        cell = compile_cell(self.shell, f"%%workers {line}", body, keep_names=True)
        results = mpnb.default_pool().broadcast(cell.function, seed=options.seed)
        return deliver(self.shell, results, options.out, cell)

    @magic_arguments(name="%everywhere")
    @cell_magic
    @without_own_frames
    def everywhere(self, line: str, body: str) -> None:
        """Run the cell now, and in every present and future worker, process, rank and loader.

        Each has its own copy of what the cell makes. Running it again replaces the earlier version.

            %%everywhere
            db = sqlite3.connect("runs.db")
        """
        from mpnb._checkpoint import setups

        parse_argstring(self.everywhere, line)
        cell = compile_cell(self.shell, "%%everywhere", body, keep_names=True)
        key = kernel.editor_cell_id() or assigned_at_top(body) or body
        setups.run_everywhere(cell.function, key)


@functools.lru_cache(32)
def _parse_pmap(line: str) -> tuple[str, str, str]:
    """Part `x in xs --out ys` into the target, the iterable and the options.

    Python would read `xs --background` as arithmetic, so the shortest valid loop wins.
    """
    for end in [*(option.start() for option in re.finditer(r"\s--[a-z]", line)), len(line)]:
        try:
            source = f"for {line[:end]}: pass"
            loop = ast.parse(source).body[0]
        except SyntaxError:
            continue
        assert isinstance(loop, ast.For)
        return ast.unparse(loop.target), ast.unparse(loop.iter), line[end:]
    raise UsageError(f"Expected `%%pmap x in xs [--out NAME] [--background]`, not `%%pmap {line}`.")
