"""A child's libraries are imported, set and patched as the notebook's are."""

import ast
import textwrap

import pytest

from tests.cells import cell  # noqa: F401
from tests.support import run_script, wait_until

# ruff: noqa: F811

# Imports, what a task reads, a statement that changes it, and one that changes it back.
CHANGES = {
    "a flag": (
        "from PIL import ImageFile",
        "ImageFile.LOAD_TRUNCATED_IMAGES",
        "ImageFile.LOAD_TRUNCATED_IMAGES = True",
        "ImageFile.LOAD_TRUNCATED_IMAGES = False",
    ),
    "a property": ("import mpmath", "str(+mpmath.pi)", "mpmath.mp.dps = 50", "mpmath.mp.dps = 15"),
    "an imported object": (
        "from mpmath import mp, pi",
        "mp.dps, str(mp.sqrt(2))",
        "mp.prec = 99",
        "mp.prec = 53",
    ),
    "a wrapped function": (
        "import functools, json",
        "json.dumps(1)",
        "old = json.dumps; json.dumps = functools.wraps(old)(lambda x, **k: old(x, **k) + ' ')",
        "json.dumps = old",
    ),
    "a builtin": (
        "import math",
        "math.cbrt(8)",
        "old = math.cbrt; math.cbrt = lambda x: -old(x)",
        "math.cbrt = old",
    ),
    "a method": (
        "pass",
        "nn.PReLU()(torch.ones(1)).requires_grad",
        "old = nn.PReLU.forward; nn.PReLU.forward = torch.no_grad()(old)",
        "nn.PReLU.forward = old",
    ),
    "a new attribute": (
        "import fractions as fr",
        "hasattr(fr.Fraction, 'half')",
        "setattr(fr.Fraction, 'half', property(lambda self: self / 2))",
        "del fr.Fraction.half",
    ),
    "a table": (
        "import mimetypes",
        "mimetypes.suffix_map.get('.x')",
        "mimetypes.suffix_map.update({'.x': '.y'})",
        "del mimetypes.suffix_map['.x']",
    ),
    "decimal": (
        "import decimal",
        "decimal.Decimal(1) / 3",
        "decimal.setcontext(decimal.Context(prec=5))",
        "decimal.setcontext(decimal.Context())",
    ),
    "copyreg": (
        "import copy, copyreg, string",
        "type(copy.copy(string.Formatter()))",
        "copyreg.pickle(string.Formatter, lambda _: (int, ()))",
        "copyreg.dispatch_table.pop(string.Formatter)",
    ),
    "NumPy": (
        "pass",
        "str(np.ones(1) / 3)",
        "np.set_printoptions(formatter={'float': '{:.1f}'.format})",
        "np.set_printoptions()",
    ),
    "pandas": (
        "import pandas as pd",
        "pd.get_option('display.max_rows')",
        "pd.set_option('display.max_rows', 3)",
        "pd.reset_option('display.max_rows')",
    ),
    "scikit-learn": (
        "import sklearn",
        "sklearn.get_config()",
        "sklearn.set_config(transform_output='pandas')",
        "sklearn.set_config(transform_output='default')",
    ),
    "matplotlib": (
        "import matplotlib",
        "matplotlib.rcParams['font.family']",
        "matplotlib.rc('font', family='serif')",
        "matplotlib.rc('font', family='sans-serif')",
    ),
    "Gymnasium": (
        "import gymnasium as gym",
        "'Still-v0' in gym.registry and gym.spec('Still-v0').entry_point()",
        "gym.register('Still-v0', entry_point=lambda: 7)",
        "gym.envs.registration.registry.__delitem__('Still-v0')",
    ),
    "safe globals": (
        "import argparse",
        "argparse.Namespace in torch.serialization.get_safe_globals()",
        "safe = torch.serialization.safe_globals([argparse.Namespace]); safe.__enter__()",
        "safe.__exit__(None, None, None)",
    ),
    "a global hook": (
        "pass",
        "nn.Identity()(1)",
        "hook = nn.modules.module.register_module_forward_hook(lambda *_: 2)",
        "hook.remove()",
    ),
    "denormals": (
        "pass",
        "torch.tensor(1e-38) / 100",
        "torch.set_flush_denormal(True)",
        "torch.set_flush_denormal(False)",
    ),
    "a variable": (
        "import os",
        "os.getenv('TONE')",
        "os.environ['TONE'] = 'a'",
        "del os.environ['TONE']",
    ),
    "the directory": (
        "import os; home = os.getcwd()",
        "os.getcwd()",
        "os.chdir('/')",
        "os.chdir(home)",
    ),
}
AGREE = "seen.append(f())\nassert (got := pool.map(f, range(2))) == [seen[-1]] * 2, (got, seen)"


@pytest.mark.parametrize(("imports", "read", "change", "undo"), CHANGES.values(), ids=CHANGES)
def test_a_change_follows_the_notebook_and_a_tasks_does_not_last(cell, imports, read, change, undo):
    cell(f"{imports}\nseen = []\ndef f(_=0): return repr(({read}))\n{AGREE}")
    try:
        cell(f"{change}\n{AGREE}")
    finally:
        cell(undo)
    cell(f"{AGREE}\nassert seen[0] == seen[2] != seen[1], seen")
    cell(f"pool.resize(1)\ndef task(_):\n    {change}\n    return f()")
    cell(f"assert pool.map(task, [0]) == [seen[1]]\n{AGREE}")


def test_what_set_up_code_changes_lasts_until_the_notebook_changes_it(cell):
    cell("""
        import os
        def read(_): return os.getenv("MINE"), os.getenv("OTHER"), torch.get_default_dtype()
        def set_up(): os.environ["MINE"] = "own"; torch.set_default_dtype(torch.float64)
        def append(_): os.environ["MINE"] += "+"
        with mpnb.Pool(1, set_up, show=False) as own:
            own.map(append, [0])
            os.environ["OTHER"] = "new"
            assert own.map(read, [0]) == [("own+", "new", torch.float64)]
            os.environ["MINE"] = "notebook"
            own.map(append, [0])
            assert own.map(read, [0]) == [("notebook", "new", torch.float64)]
        del os.environ["MINE"], os.environ["OTHER"]
    """)


def test_a_directory_may_be_removed_once_the_notebook_has_left_it(cell):
    cell("""
        import os, contextlib, tempfile
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            pool.broadcast(int)
        assert pool.broadcast(os.getcwd) == [os.getcwd()] * 2
    """)


def test_what_a_tasks_import_registers_lasts(cell, kernel):
    (kernel.folder / "envs.py").write_text("import gymnasium; gymnasium.register('Own-v0', 'a:b')")
    cell("""
        import gymnasium
        def f(_):
            import envs
            return "Own-v0" in gymnasium.registry
        pool.resize(1)
        assert pool.map(f, [0]) == pool.map(f, [0]) == [True]
    """)


def test_an_idle_worker_imports_ahead_with_the_notebooks_variables(cell, kernel, flag):
    imported, folder = flag(), kernel.folder / "site-packages"
    folder.mkdir()
    (folder / "eager.py").write_text(
        "import os; shade = os.environ['SHADE']\n"
        f"open({str(imported.path)!r}, 'a').write(f'{{os.getpid()}} ')"
    )
    pids = ast.literal_eval(cell("import os, sys\npool.broadcast(os.getpid)").result)
    cell(f"sys.path.append({str(folder)!r})\nos.environ['SHADE'] = 'red'\nimport eager")
    wait_until(lambda: set(pids) <= set(imported.pids()), 60)
    cell("assert pool.broadcast(lambda: eager.shade) == ['red'] * 2")


def test_a_figure_shows_though_the_fork_server_has_imported_pyplot(cell):
    cell("import matplotlib.pyplot as plt")
    done = cell("pool.restart()\npool.apply(lambda: plt.plot([1]) and None)")
    assert any("image/png" in each for each in done.displays)


def test_a_setting_is_in_place_when_a_task_first_imports_its_library(fresh_kernel):
    fresh_kernel.run("""
        import importlib, mpnb, sys
        importlib.import_module("gymnasium").register("Still-v0", entry_point="a:b")
        def f():
            was_imported = "gymnasium" in sys.modules
            return was_imported, "Still-v0" in importlib.import_module("gymnasium").registry
        with mpnb.Pool(1) as pool:
            assert pool.apply(f) == (False, True)
    """)


def test_a_cells_operator_works_and_follows_its_edits(cell):
    define = """
        @torch.library.custom_op("cells::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor: return x * factor + {}
    """
    cell(define.format(0))
    cell("""
        factor = 3
        def by_name(): return torch.ops.cells.scale(torch.ones(())).item()
        def slope():
            x = torch.ones((), requires_grad=True)
            return torch.autograd.grad(scale(x), x)[0].item()
        assert pool.apply(by_name) == 3
        scale.register_autograd(lambda _, grad: grad * factor)
        factor = 4
        assert (pool.apply(by_name), pool.apply(slope)) == (4, 4)
    """)
    cell(define.format(1))
    cell("assert pool.broadcast(by_name) == [5, 5] == mpnb.spawn(lambda _: by_name(), nprocs=2)")


def test_a_transformer_gives_its_hidden_states(cell):
    pytest.importorskip("transformers")
    cell("""
        import transformers
        sizes = dict(vocab_size=9, hidden_size=4, num_attention_heads=1, intermediate_size=4)
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes))
        def layers(): return model(torch.tensor([[1]]), output_hidden_states=True).hidden_states
        assert len(pool.apply(layers)) == 3
    """)


def test_an_import_for_its_effect_is_made_quietly(cell, kernel):
    (kernel.folder / "plugin.py").write_text(
        "import codecs, os, sys\n"
        "codecs.register(lambda name: codecs.lookup('utf-8') if name == 'mine' else None)\n"
        "print('loud'); os.write(2, b'loud'); stream = sys.stdout"
    )
    (kernel.folder / "choosy.py").write_text("import sys; assert 'ipykernel' in sys.modules")
    cell("import choosy, plugin\ndel choosy, plugin")
    done = cell("""
        def f(): print("heard", file=__import__("plugin").stream)
        assert pool.apply(str.encode, ("a", "mine")) == b"a"
        pool.apply(f)
    """)
    assert (done.stdout, done.stderr) == ("heard\n", "")
    assert cell("pool.apply(__import__, ('choosy',))", check=False).error == "AssertionError"


def test_the_fork_server_follows_the_notebooks_imports(cell):
    cell("import wave")
    cell("""
        import gc, sys
        # The server freezes what it has before a fork, which hides it from the collector.
        def is_inherited(): return all(each is not wave for each in gc.get_objects())
        pool.restart()
        assert pool.apply(is_inherited)
    """)


def test_a_patch_that_cannot_travel_says_so_when_it_is_used(cell):
    cell("import colorsys, threading\ncolorsys.guard = threading.Lock()\npool.apply(int)")
    failed = cell("pool.apply(lambda: colorsys.guard.locked())", check=False)
    assert failed.error == "SerializationError"
    assert "`colorsys.guard`" in failed.traceback and "%%everywhere" in failed.traceback
    cell("del colorsys.guard")


def test_a_scripts_assignments_reach_children_and_theirs(tmp_path):
    source = """
        import json, mpnb
        json.dumps = lambda _: "patched"
        def inner(_): return __import__("json").dumps(0)
        def outer(_): return mpnb.spawn(inner)
        print(mpnb.spawn(outer))
    """
    assert run_script(tmp_path, textwrap.dedent(source)).stdout == "[['patched']]\n"


def test_names_from_mpmath_work_at_the_notebooks_precision(cell):
    cell("""
        from mpmath import matrix, mp, pi, sqrt
        def f(m): return str(sqrt(2) + pi + (m * matrix([[1]]) / 3)[0, 0])
        with mp.workdps(40):
            assert pool.map(f, [matrix([[1]])]) == [f(matrix([[1]]))]
    """)


def test_a_modules_whole_namespace_is_not_followed(cell):
    cell("""
        import sys
        sys.__dict__.setdefault("version", "")
        with mpnb.Pool(1, int) as other:
            assert other.apply(lambda: sys.stdout.write("")) == 0
    """)


def test_a_computed_query_finds_a_small_series(cell):
    cell("""
        import pandas as pd
        frame, wanted = pd.DataFrame({"a": range(9)}), pd.Series([2, 3])
        assert pool.map(lambda text: len(frame.query(text)), ["a in @wanted"]) == [2]
    """)
