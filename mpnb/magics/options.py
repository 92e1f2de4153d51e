"""The options that several magics have."""

import keyword
from argparse import ArgumentTypeError

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic_arguments import argument

from mpnb.magics.cells import Cell


def count(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise ArgumentTypeError(f"expected a whole number of at least 1, not {word!r}")
    return int(word)


def whole_number(word: str) -> int:
    if not word.isdecimal():
        raise ArgumentTypeError(f"expected a whole number, not {word!r}")
    return int(word)


def _variable(word: str) -> str:
    if not word.isidentifier() or keyword.iskeyword(word):
        raise ArgumentTypeError(f"{word!r} is not a variable name")
    return word


with_out = argument(
    "--out", type=_variable, metavar="NAME", help="Assign the results to NAME, and show nothing."
)
with_seed = argument("--seed", type=whole_number, help="Seed `random`, NumPy and torch.")
with_backend = argument("--backend", choices=["gloo", "nccl"], help="Set up a process group first.")


def deliver(
    shell: InteractiveShell, results: object, name: str | None, cell: Cell | None = None
) -> object:
    """What a magic returns, given the NAME of its `--out`."""
    if name is not None:
        shell.user_ns[name] = results
        return None
    if isinstance(results, list) and results and all(each is None for each in results):
        return None  # As IPython shows nothing for a cell that ends in `train()`.
    return results if cell is None or cell.has_result else None
