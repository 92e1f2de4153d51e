"""Damage, full and read-only disks, permissions, clearing, and the format itself."""

import errno
import io
import json
import os
import pickle
import shutil
import stat
from pathlib import Path

import pytest
import torch
import xxhash

import mpnb
from mpnb._checkpoint.folder import CallFolder
from tests.os.unprivileged import run_unprivileged

VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture(scope="module")
def pool(no_leaks):
    with mpnb.Pool(2, show=False) as pool:
        yield pool


def stamped(x):
    return x, os.urandom(8)


def test_a_damaged_entry_runs_again(pool, tmp_path):
    first = pool.map(stamped, range(7), checkpoint=tmp_path)
    files = sorted(tmp_path.rglob("*.result"))
    whole = [file.read_bytes() for file in files]
    files[0].write_bytes(b"")
    files[1].write_bytes(whole[1][:-3])
    files[2].write_bytes(whole[2][:-6] + bytes([whole[2][-6] ^ 1]) + whole[2][-5:])
    files[3].write_bytes(whole[6])
    files[4].write_bytes(bytes(len(whole[4])))
    second = pool.map(stamped, range(7), checkpoint=tmp_path)
    assert [x for x, _ in second] == list(range(7))
    assert len(set(first) & set(second)) == 2
    assert pool.map(stamped, range(7), checkpoint=tmp_path) == second


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error_that_keeps_the_results(pool, tmp_path, monkeypatch):
    real_open = os.open

    def open_until_full(path, *more, **keywords):
        is_full = str(path).endswith(".partial") and len(mpnb.Checkpoint(tmp_path)) == 2
        return (
            real_open("/dev/full", os.O_WRONLY) if is_full else real_open(path, *more, **keywords)
        )

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_until_full)
        with pytest.raises(OSError, match="the checkpoint can't be written") as caught:
            pool.map(stamped, range(3), checkpoint=tmp_path, return_exceptions=True)
    assert caught.value.errno == errno.ENOSPC
    saved = pool.salvage()
    assert sorted(saved) == [0, 1, 2]
    assert len(set(pool.map(stamped, range(3), checkpoint=tmp_path)) & {*saved.values()}) == 2


def test_a_read_only_folder_restores_and_fails_before_any_work():
    printed = run_unprivileged(
        """
        import pathlib, tempfile, mpnb
        with tempfile.TemporaryDirectory() as folder:
            mpnb.map(abs, [-1, -2], checkpoint=folder)
            for each in pathlib.Path(folder).rglob("*"):
                each.chmod(0o500)
            print(mpnb.map(abs, [-2, -1], checkpoint=folder))
            for function in abs, print:
                try:
                    mpnb.map(function, [-1, -3], checkpoint=folder)
                except PermissionError as error:
                    print(error.strerror)
        """
    )
    assert printed == "[2, 1]\n" + "the checkpoint can't be written (Permission denied)\n" * 2


def test_the_folder_is_its_owners_alone(pool, tmp_path):
    folder = tmp_path / "runs"
    pool.map(abs, [1], checkpoint=folder)
    modes = {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.rglob("*"))}
    assert modes == {0o700, 0o600}
    for each in folder, *folder.glob("*"), *folder.glob("*/*"):
        each.chmod(0o777)
        with pytest.raises(PermissionError, match="another user can write"):
            pool.map(abs, [1], checkpoint=folder)
        each.chmod(0o700)
    with pytest.raises(NotADirectoryError):
        pool.map(abs, [1], checkpoint=next(folder.rglob("call.json")))


def test_clearing_deletes_only_its_own_files(pool, tmp_path):
    runs = mpnb.Checkpoint(tmp_path / "runs")
    assert (len(runs), runs.nbytes) == (0, 0)
    pool.map(bytes, [1000, 2000], checkpoint=runs)
    pool.map(abs, [1], checkpoint=runs)
    own = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert (len(runs), runs.nbytes) == (3, sum(each.stat().st_size for each in own))
    assert "3 results" in repr(runs)
    call, name = own[0].parent, f"{'0' * 32}-0.result"
    (tmp_path / "elsewhere").mkdir()
    (call.parent / ("f" * 32)).symlink_to(tmp_path / "elsewhere")
    others = {runs.folder / name, call.parent / name, call / "notes", tmp_path / "elsewhere" / name}
    for each in others:
        each.touch()
    runs.clear()
    assert {each for each in tmp_path.rglob("*") if each.is_file()} == others
    pool.map(abs, [1], checkpoint=runs)
    assert len(runs) == 1


def read_as_the_manual_says(file):
    magic, checksum, body = file.read_bytes().split(b"\n", 2)
    assert magic == b"mpnb checkpoint 1"
    assert checksum.decode() == xxhash.xxh3_128_hexdigest(
        f"{file.parent.name}/{file.stem}\n".encode() + body
    )
    facts, pickled = body.split(b"\n", 1)
    return json.loads(facts), pickled


class NamingClasses(pickle.Unpickler):
    def persistent_load(self, name):
        return type("Stored", (), {"name": name})


def test_a_result_is_an_ordinary_pickle(pool, tmp_path):
    class Result:
        def __init__(self, x):
            self.tensors = torch.ones(x), torch.ones(x).numpy(), torch.nn.Linear(1, 1)

    pool.map(Result, [1, 100_000], checkpoint=tmp_path)
    for file in tmp_path.rglob("*.result"):
        _, pickled = read_as_the_manual_says(file)
        assert b"mpnb" not in pickled
        assert NamingClasses(io.BytesIO(pickled)).load().name.endswith("<locals>.Result")


def test_version_1_opens(tmp_path):
    """This folder was written by release 0.2.0. Never write it again."""
    runs = mpnb.Checkpoint(shutil.copytree(VERSION_1, tmp_path / "runs"))
    for each in runs.folder, *runs.folder.rglob("*"):
        each.chmod(0o700)
    assert len(runs) == 3
    found = []
    for file in runs.folder.rglob("*.result"):
        entry = CallFolder(runs, file.parent.name).read(file.stem)
        facts, pickled = read_as_the_manual_says(file)
        assert (entry.seconds, entry.pickled) == (facts["seconds"], pickled)
        result = NamingClasses(io.BytesIO(entry.pickled)).load()
        found.append((result.name, result.square, entry.curves[0].points))
    assert sorted(found) == [("__main__:Result", x * x, ((0, x),)) for x in (2, 2, 3)]
    runs.clear()
    assert list(runs.folder.iterdir()) == []
