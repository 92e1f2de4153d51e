import ast
import inspect
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch.multiprocessing

import mpnb
from tests.support import run_script

LEFT_OUT = {
    "ENV_VAR_PARALLEL_START": "ranks always start in parallel",
    "SpawnContext": "torch's deprecated name for ProcessContext",
    "init_reductions": "mpnb registers nothing with the standard pickler",
}


def test_every_public_name_of_torch_multiprocessing_is_here():
    theirs = set(torch.multiprocessing.__all__) | {
        name
        for name, value in vars(torch.multiprocessing).items()
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    }
    assert theirs - set(dir(mpnb)) == LEFT_OUT.keys()


@pytest.mark.parametrize("name", dir(mpnb))
def test_every_name_can_be_imported(name):
    assert getattr(mpnb, name) is not None


def test_type_checkers_see_the_same_names():
    tree = ast.parse(Path(mpnb.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    typed = {alias.asname for node in imports for alias in node.names} - {None}
    assert typed == set(dir(mpnb)) - {"__version__"}


def test_a_star_import_hides_no_builtin():
    assert not set(mpnb.__all__) & set(dir(sys.modules["builtins"]))


@pytest.mark.parametrize("name", ["spawn", "start_processes"])
def test_launchers_take_torchs_arguments_in_order(name):
    theirs = list(inspect.signature(getattr(torch.multiprocessing, name)).parameters)
    assert list(inspect.signature(getattr(mpnb, name)).parameters)[: len(theirs)] == theirs


def test_importing_mpnb_imports_nothing_else():
    source = "import sys, mpnb; print([m for m in sys.modules if m.startswith(('mpnb.', 'torch'))])"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[]\n"


@pytest.mark.parametrize("strategy", sorted(mpnb.get_all_sharing_strategies()))
def test_a_tensor_is_shared_under_each_strategy(strategy, tmp_path):
    run_script(
        tmp_path,
        f"""
        import torch, mpnb as mp
        mp.set_sharing_strategy("{strategy}")
        items, started, sent = mp.Queue(), torch.zeros(1).share_memory_(), torch.zeros(1)
        items.put(sent)

        def work(rank):
            started.add_(1)
            items.get().add_(2)
            items.put(torch.full((1,), 3).share_memory_())
            return mp.get_sharing_strategy()

        assert mp.spawn(work) == ["{strategy}"]
        assert (started, sent, items.get()) == (1, 2, 3)
        """,
    )
