"""mpnb works when it is installed outside its checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, Kernel, run_script

MAP = """
import mpnb
SCALE = 3
def scale(x):
    return x * SCALE, mpnb.__file__
print(*mpnb.map(scale, [14])[0])
"""


def call(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_cell_and_a_script(tmp_path, monkeypatch, source):
    project, site, home = tmp_path / "project", tmp_path / "site", tmp_path / "home"
    shutil.copytree(ROOT / "mpnb", project / "mpnb", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=project)
        [what] = (project / "dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            call("git", *step, cwd=project)
        what = f"git+{project.as_uri()}"
    options = ["--no-deps", "--no-build-isolation", "--target", site]
    call(sys.executable, "-m", "pip", "install", *options, what, cwd=tmp_path)
    assert (site / "mpnb/py.typed").exists() and (site / "mpnb/widgets/style.css").exists()

    home.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))
    expected = f"42 {site / 'mpnb' / '__init__.py'}\n"
    assert run_script(home, MAP).stdout == expected
    kernel = Kernel(home)
    try:
        kernel.run("%load_ext mpnb")
        assert kernel.run(MAP).stdout == expected
    finally:
        kernel.close()
