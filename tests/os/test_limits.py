"""Limits of the machine, and the POSIX paths that stand in for Linux's."""

import os
import subprocess
import sys

import pytest

from mpnb._os import system
from tests.os.unprivileged import run_unprivileged
from tests.support import ROOT, run_script, user_environment


def test_running_out_of_descriptors_is_a_named_error_and_passes():
    printed = run_unprivileged(
        """
        import os, resource, torch, mpnb
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        pool = mpnb.Pool(1)

        def attempt(step):
            files = []
            try:
                while True:
                    files.append(os.open(os.devnull, os.O_RDONLY))
            except OSError:
                pass
            try:
                step()
            except OSError as error:
                print(error)
            for fd in files:
                os.close(fd)

        def big(_):
            return torch.ones(1 << 20)

        pool.map(big, [torch.ones(1)])
        attempt(lambda: pool.map(big, [torch.ones(1 << 20)]))
        attempt(lambda: pool.map(big, [0]))
        attempt(lambda: mpnb.Pool(1).map(abs, [0]))
        try:
            mpnb.Pool(50)
        except ValueError as error:
            print(error)
        print(pool.map(big, [0])[0].sum().item())
        """,
    )
    *errors, too_many, result = printed.splitlines()
    assert len(errors) == 3 and all("(the limit is 128)" in each for each in errors)
    assert "`ulimit -n` is 128" in too_many and result == "1048576.0"


@pytest.mark.skipif(not system.LINUX, reason="only Linux counts descriptors in flight")
def test_too_many_descriptors_in_flight_is_a_named_error_and_passes():
    source = """
        import resource, torch, mpnb
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        pool, hog, other = mpnb.Pool(1), mpnb.Queue(), mpnb.Queue()
        big = torch.ones(1 << 20)
        pool.map(len, [big])
        for _ in range(4):
            hog.put([mpnb.Pipe()[0] for _ in range(70)])
        other.put(mpnb.Pipe()[0])
        for step in lambda: pool.map(len, [big]), other.get:
            try:
                step()
            except OSError as error:
                print(error)
        for _ in range(4):
            hog.get()
        print(pool.map(len, [big]))
    """
    *errors, result = run_unprivileged(source).splitlines()
    assert len(errors) == 2 and all("unread messages (the limit is 256)" in e for e in errors)
    assert result == "[1048576]"


def test_a_fork_server_that_cannot_start_says_why(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, mpnb
        os.environ["PYTHONHOME"] = "/nowhere"
        mpnb.map(abs, [1])
        """,
        check=False,
    )
    assert "WorkerDied" in done.stderr and "the fork server ended" in done.stderr
    assert "encodings" in done.stderr


def test_preloaded_modules_are_in_new_workers(tmp_path):
    done = run_script(
        tmp_path,
        """
        import sys, mpnb
        mpnb.warm_up()
        mpnb.preload("wave")
        print(mpnb.map(lambda name: name in sys.modules, ["wave", "torch._dynamo", "IPython"]))
        """,
    )
    assert done.stdout == "[True, True, False]\n"


@pytest.mark.skipif(not system.LINUX, reason="needs affinity masks")
def test_workers_times_threads_fit_the_affinity_mask(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, torch, mpnb
        pool = mpnb.Pool(1)
        assert pool.apply(torch.get_num_threads) == mpnb._os.system.usable_cpus()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        pool.resize(2)
        print(pool.broadcast(torch.get_num_threads), mpnb.Pool().broadcast(torch.get_num_threads))
        """,
    )
    assert done.stdout == "[1, 1] [1]\n"


@pytest.mark.skipif(not system.LINUX, reason="needs cgroups")
@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_the_cgroup_quota_counts(tmp_path, monkeypatch, files, cpus):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert system.usable_cpus() == cpus


@pytest.mark.skipif(not system.LINUX, reason="needs cgroups")
def test_the_cgroup_memory_limit_counts(tmp_path, monkeypatch):
    files = {"memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 50"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    assert system.available_memory() == 350


@pytest.mark.skipif(not system.LINUX, reason="needs cgroups")
def test_a_jobs_limits_count_under_cgroup_version_1(tmp_path, monkeypatch):
    files = {
        "self": "5:cpu,cpuacct:/slurm/job_7/step_0\n4:memory:/slurm/job_7/step_0\n0::/",
        "cpu/slurm/job_7/cpu.cfs_quota_us": "100000",
        "cpu/slurm/job_7/cpu.cfs_period_us": "100000",
        "memory/slurm/job_7/memory.limit_in_bytes": "1000",
        "memory/slurm/job_7/memory.usage_in_bytes": "700",
        "memory/slurm/job_7/memory.stat": "inactive_file 0\ntotal_inactive_file 50",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (system.available_memory(), system.usable_cpus()) == (350, 1)


@pytest.mark.timeout(600)
def test_the_pool_passes_on_the_posix_paths():
    tests = ["tests/pool/test_pool.py", "tests/pool/test_faults.py", "-k", "not cluster"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        cwd=ROOT,
        env=user_environment(MPNB_PORTABLE="1"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_windows_is_pointed_to_wsl(tmp_path):
    done = run_script(tmp_path, "import sys; sys.platform = 'win32'; import mpnb", check=False)
    assert done.stderr.splitlines()[-1].endswith("please use it inside WSL.")
