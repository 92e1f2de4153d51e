"""Every notebook runs in a real kernel, with its exercise's solution, and its claims hold.

No claim here is about speed.
"""

import json
import re
import subprocess
import sys
import tomllib

import nbformat
import pytest

from tests.support import ROOT, user_environment

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SOLUTION = re.compile(r"<summary>Solution.*?```python\n(.*?)```", re.DOTALL)
PATIENCE = 600  # Seconds.

# Expressions that must be true in the kernel once the notebook has run.
CLAIMS = {
    "01_quickstart": [
        "len(nets) == 20 and all(type(net) is Net for net in nets)",
        "accuracy(nets[best], test) > 0.93",
        "scores[:, 2].min() > scores[:, 0].max()",  # The learning rate matters more than width.
        "list(table.state) == ['restored'] * 15 + ['done'] * 5",
        "table.accuracy.tolist() == scores.flatten().tolist()",
    ],
    "02_pool": [
        "{'slow', 'quick'} < set(arrivals) and ValueError in map(type, arrivals)",
        "orders['map'] == orders['imap'] == sorted(orders['imap_unordered'])",
        "finished['stock, with alone'] < 4",
        "finished['stock, close and join'] == finished['mpnb, with alone'] == 4",
        # Worker 1's share of the ten tasks.
        "sum(worker for worker, *_ in naps[2]) != 5",
        "5 in [sum(worker for worker, *_ in naps[size]) for size in (1, 5)]",
        # The slider's plot has a box for each chunk, on one axis for every size.
        "[len(plot_chunks(size).axes[0].patches) for size in (1, 2, 3, 10)] == [10, 5, 4, 1]",
        "{plot_chunks(size).axes[0].get_xlim() for size in (1, 10)} == {(0, 11)}",
    ],
    "03_start_methods": [
        "'sees: changed' in inherited['fork']",
        "all('sees: original' in inherited[method] for method in ('spawn', 'forkserver'))",
        "list(seconds) == methods",
        "'bootstrapping phase' in output and 'exit code: 1' in output",
        "'AttributeError' in under_spawn and 'HUNG' in under_spawn",
        "under_fork.split() == ['[9]', '[9]']",
        "'HUNG' in after_fork and 'released' in after_fork and 'got it' not in after_fork",
        "(before, after) == ([9], ['the new version'])",
        "unchanged == after",
        "'got it' in run(mended)",
    ],
    "04_tensors_and_queues": [
        "lengths == [1, 1, 2] and visits == ['the notebook']",
        # Whether the write arrived, and whether the tensor is now shared.
        "outcomes == [(True, True), (True, True), (False, False), (True, False), (True, True)]",
        "table.tolist() == [[1] * 3, [2] * 3] and isinstance(conflict, mp.WriteConflict)",
        "tensor.is_shared() and tensor[0] == 99 and numbers[0] == 0",
        "locked == [2 * STEPS] * 4 and min(unlocked) < 2 * STEPS",
        "grads == {'stock': None, 'mpnb': None}",
        "isinstance(received['stock'], OSError) and received['mpnb'].tolist() == [1, 1, 1]",
        "[name for name, seen in late.items() if seen] == ['stock Queue']",
        "read == {False: [4] * 5, True: [0, 1, 2, 3, 4]}",
    ],
    "05_dataloader": [
        "careless == [16, 16, 16, 4] and careful == [16] * 4",
        "torch.equal(first, second)",
    ],
    "06_spawn_and_ddp": [
        "[each['data'] for each in pair] == [data, data] and alone[0]['pid'] != os.getpid()",
        "sums == [[3, 30], [3, 30]]",
        "distance(parallel, single) < 1e-9 and distance(by_hand, single) < 1e-9",
        "distance(model, single) > 0.1 and held_out > 0.75",
        "batch_norm_gap > 1e-3",
        "distance(in_pieces, single) < 1e-9",
        "rates == [0.3] * 4 + [0.03]",
    ],
    "07_hogwild": [
        "all(accuracy(run.model) > 0.9 for run in digit_runs)",
        "len({run.updates for run in digit_runs}) == 1",
        "all(error(run.model) < 0.2 for run in [*matrix_runs[:3], doubled])",
        "error(matrix_runs[3].model) > 0.4",  # Averaging at the same rate is far behind.
        "not any(sample.staleness for sample in digit_runs[0].history[1:])",
        "any(sample.staleness for sample in digit_runs[2].history[1:])",  # In spite of the lock.
        "playground.state == 'ready'",
    ],
    "08_a3c": [
        "trained_rewards.mean() > 3 * random_rewards.mean()",
        # The curve climbs. A worker that happened to start late would begin part of the way up.
        "any(each[-20:, 1].mean() > 2 * each[:20, 1].mean() for each, _ in results)",
        "max(made) < counted <= sum(made)",
        "not other_optimizer.state",
    ],
    "09_when_things_go_wrong": [
        "[type(each) for each in counts] == [int, int, int, IndexError, int]",
        "'in count_steps' in where and job.partial() == {1: 2, 2: 4}",
        "log == [] and not powers.any() and shared.tolist() == returned == [1, 2, 4, 8]",
        "[type(each) for each in fitted] == [str, mpnb.WorkerDied, str, str, str]",
        "isinstance(overnight[0], mpnb.TaskTimeout) and overnight[1:] == [2, 4]",
    ],
}
# The errors of the cells that are tagged to raise, which nbclient and Run All go past.
ERRORS = {
    "06_spawn_and_ddp": ["ProcessRaisedException"],
    "09_when_things_go_wrong": ["IndexError"],
}
# A word from each line in red. These notebooks lose writes on purpose.
NOTICES = {
    "04_tensors_and_queues": ["visits"],
    "09_when_things_go_wrong": ["`log`", "`powers`"],
}
PRINTED = {"09_when_things_go_wrong": ["(32, tensor([64]))", "torch.Size([3])"]}  # By %debug.


@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_its_claims_hold(path, fresh_kernel):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    solutions = SOLUTION.findall("".join(_sources(path, "markdown")))
    assert solutions

    ran = [
        fresh_kernel.run(
            cell.source,
            check="raises-exception" not in cell.metadata.get("tags", []),
            timeout=PATIENCE,
        )
        for cell in cells + [nbformat.v4.new_code_cell(source) for source in solutions]
    ]
    assert [cell.error for cell in ran if cell.error] == ERRORS.get(path.stem, [])
    assert any("image/png" in data for cell in ran for data in cell.displays + _results(cell))
    # Nothing in red, apart from the note that matplotlib prints at its first ever start.
    noise = "".join(cell.stderr for cell in ran).splitlines()
    noise = [line for line in noise if "font cache" not in line]
    notices = NOTICES.get(path.stem, [])
    assert len(noise) == len(notices), noise
    assert all(any(word in line for line in noise) for word in notices), noise
    printed = "".join(cell.stdout for cell in ran)
    assert all(text in printed for text in PRINTED.get(path.stem, [])), printed
    untrue = [
        claim for claim in CLAIMS[path.stem] if fresh_kernel.run(f"bool({claim})").result != "True"
    ]
    assert not untrue, printed
    assert {file.name for file in fresh_kernel.folder.iterdir()} <= {".ipython"}  # No litter.


def test_the_start_methods_notebook_survives_its_time_limit(fresh_kernel):
    set_up, *experiments = _sources(ROOT / "notebooks/03_start_methods.ipynb", "code")
    fresh_kernel.run(f"{set_up}\nLIMIT = 0")
    timed = [source for source in experiments if "run(" in source and "cuda" not in source]
    assert len(timed) == 6
    for source in timed:
        assert "OUT OF TIME" in fresh_kernel.run(source).stdout


def _sources(path, kind):
    cells = nbformat.read(path, as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == kind]


def _links(path):
    return re.findall(r"\]\(([\w./]+)\)", "".join(_sources(path, "markdown")))


def _results(cell):
    return [each["data"] for each in cell.contents("execute_result")]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_clean_and_its_links_lead_somewhere(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    links = _links(path)
    assert links
    assert [link for link in links if not (path.parent / link).exists()] == []


def test_make_lab_serves_every_file_that_a_notebook_links_to(tmp_path):
    recipe = re.search(r"jupyter lab (.*?) \$", (ROOT / "Makefile").read_text())[1]
    # Jupyter reads its command line as it would for `make lab`, but starts no server.
    source = (
        "import json, sys; from jupyter_server.serverapp import ServerApp; app = ServerApp(); "
        "app.parse_command_line(sys.argv[1:]); "
        "print(json.dumps([app._resolve_file_to_run_and_root_dir(), app.root_dir]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", source, *recipe.split()],
        cwd=ROOT,
        env=user_environment(JUPYTER_CONFIG_DIR=str(tmp_path)),
    )
    opened, served = json.loads(printed)
    assert opened == "notebooks/01_quickstart.ipynb"
    targets = {(path.parent / link).resolve() for path in NOTEBOOKS for link in _links(path)}
    assert [target for target in targets if not target.is_relative_to(served)] == []


def test_binder_has_all_that_the_package_and_the_notebooks_need():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["notebooks"]
    renamed = {"torch": "pytorch-cpu", "matplotlib": "matplotlib-base", "xxhash": "python-xxhash"}
    names = [re.match(r"[\w-]+", each)[0] for each in needed]
    listed = re.findall(r"- ([\w-]+)", (ROOT / "binder/environment.yml").read_text())
    assert [name for name in names if renamed.get(name, name) not in listed] == []


def test_every_notebook_has_claims():
    assert [path.stem for path in NOTEBOOKS] == list(CLAIMS)
