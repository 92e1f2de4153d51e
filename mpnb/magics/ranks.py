"""`%%spawn` and `%%ranks`, and the default group of ranks."""

# IPython's decorators have no annotations.
# mypy: allow-untyped-decorators

from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

import mpnb
from mpnb._tracebacks import without_own_frames
from mpnb.magics.cells import compile_cell
from mpnb.magics.options import count, deliver, whole_number, with_backend, with_out, with_seed

_default: "mpnb.Ranks | None" = None


def default_ranks() -> "mpnb.Ranks":
    if _default is None or _default.closed:
        raise UsageError("No ranks are running. `%mpnb ranks 2 --backend gloo` starts some.")
    return _default


def start_default_ranks(n: int, backend: str | None, seed: int | None) -> "mpnb.Ranks":
    global _default
    close_default_ranks()
    _default = mpnb.Ranks(n, backend=backend, seed=seed)
    return _default


def close_default_ranks() -> None:
    if _default is not None:
        _default.close()


@magics_class
class RankMagics(Magics):
    shell: InteractiveShell

    @magic_arguments(name="%spawn")
    @argument("-n", type=count, required=True, metavar="N", help="How many ranks.")
    @with_backend
    @with_seed
    @with_out
    @cell_magic
    @without_own_frames
    def spawn(self, line: str, body: str) -> Any:
        """Run the cell in N new processes, and list each one's last expression.

        The cell sees `rank`, `world_size` and the notebook's variables.

            %%spawn -n 2 --backend gloo
            total = torch.tensor(rank + 1)
            torch.distributed.all_reduce(total)
            total
        """
        options = parse_argstring(self.spawn, line)
        prelude = f"world_size = {options.n}"
        cell = compile_cell(self.shell, f"%%spawn {line}", body, parameter="rank", prelude=prelude)
        results = mpnb.spawn(
            cell.function, nprocs=options.n, backend=options.backend, seed=options.seed
        )
        return deliver(self.shell, results, options.out, cell)

    @magic_arguments(name="%ranks")
    @argument("only", type=whole_number, nargs="*", metavar="RANK", help="The default is all.")
    @with_seed
    @with_out
    @cell_magic
    @without_own_frames
    def ranks(self, line: str, body: str) -> Any:
        """Run the cell in the ranks of `%mpnb ranks`, and list each one's last expression.

        The cell sees `rank`, `world_size` and the notebook's variables. What it makes or changes
        stays in the ranks, until the notebook changes that name.

            %%ranks
            model = DistributedDataParallel(net)
        """
        options = parse_argstring(self.ranks, line.replace(",", " "))
        ranks = default_ranks()
        prelude = f"world_size = {len(ranks)}"
        cell = compile_cell(
            self.shell, f"%%ranks {line}", body, parameter="rank", prelude=prelude, keep_names=True
        )
        results = ranks.run(cell.function, only=options.only or None, seed=options.seed)
        return deliver(self.shell, results, options.out, cell)
