"""What a debugger finds in the frames of a child's error."""

import os
import sys
import threading
import time
import traceback

import psutil
import pytest
import torch

import mpnb
from tests.support import run_script


def innermost(error):
    return list(traceback.walk_tb(error.__traceback__))[-1][0]


def evaluate(error, expression):
    """As a debugger does."""
    frame = innermost(error)
    return eval(expression, frame.f_globals, frame.f_locals)


def error_of(pool, function, *args, **options):
    with pytest.raises(ValueError, match="failed") as caught:
        pool.apply(function, args, **options)
    return caught.value


def fail_with(make):
    before, value, after = [1], make(), [2]  # noqa: F841
    raise ValueError("failed")


def fail(number):
    raise ValueError("failed")


def train(width):
    class Head(torch.nn.Linear):
        pass

    model = alias = Head(width, 1)  # noqa: F841
    loss = model(torch.ones(width)).sum()
    loss.backward()
    raise ValueError("failed")


def test_locals_outlive_the_pool(make_pool):
    pool = make_pool(1)
    error = error_of(pool, train, 3)
    pool.terminate()
    assert evaluate(error, "width, type(model).__name__, model is alias") == (3, "Head", True)
    assert evaluate(error, "model.weight.grad.tolist()") == [[1, 1, 1]]
    assert evaluate(error, "torch.equal(model(torch.ones(width)).sum(), loss)")


def test_a_ranks_model_comes_with_its_gradients():
    def step(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([rank + 1.0])).backward()
        torch.distributed.barrier()
        assert rank == 0

    with pytest.raises(mpnb.ProcessRaisedException) as caught:
        mpnb.spawn(step, nprocs=2, backend="gloo")
    assert evaluate(caught.value, "rank, model.module.weight.grad.item()") == (1, 1.5)


class Sleeps:
    def __reduce__(self):
        time.sleep(3600)


class Spins:
    def __reduce__(self):
        raise SystemExit

    def __repr__(self):
        while True:
            pass


class WontLoad:
    def __reduce__(self):
        return int, ("no number",)

    def __repr__(self):
        return "WontLoad()"


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (threading.Lock, "<unlocked _thread.lock"),
        (lambda: torch.empty(1 << 28), "tensor(["),
        (lambda: bytes(1 << 30), r"b'\x00\x00"),
        (Sleeps, "<Sleeps object>"),
        (Spins, "<Spins object>"),
        (WontLoad, "WontLoad()"),
    ],
)
def test_a_local_that_cant_be_had_shows_as_its_repr(pool, make, shown):
    error = error_of(pool, fail_with, make)
    assert evaluate(error, "repr(value)").startswith(shown)
    assert evaluate(error, "before + after") == [1, 2]
    with pytest.raises(AttributeError, match="only its repr"):
        evaluate(error, "value.shape")


def test_a_repr_that_spins_is_stopped():
    def threads():
        return [each for each in threading.enumerate() if each is not threading.main_thread()]

    with mpnb.Pool(1) as pool:
        error_of(pool, fail_with, Spins)
        pool.apply(lambda: [each.join() for each in threads() if "_fill" in each.name])


def test_a_local_is_unpickled_only_when_it_is_used(pool, tmp_path):
    folder = tmp_path / "made"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (folder,)

    error = error_of(pool, fail_with, MakesFolder)
    traceback.format_exception(error)
    assert evaluate(error, "before") == [1]
    assert not folder.exists()
    evaluate(error, "value")
    assert folder.exists()


def test_only_errors_that_are_raised_keep_locals(pool):
    errors = pool.map(fail, range(50), return_exceptions=True)
    assert [innermost(each).f_locals for each in errors] == [{}] * 50
    assert evaluate(error_of(pool, fail, 7, retries=2), "number") == 7
    assert [evaluate(error_of(pool, fail, i), "number") for i in range(20)] == list(range(20))


def test_a_flood_of_failures_keeps_few_locals(pool):
    def fail_large(number):
        ballast = bytes(1 << 20)  # noqa: F841
        raise ValueError("failed")

    before = psutil.Process().memory_info().rss
    results = [pool.apply_async(fail_large, (i,)) for i in range(1000)]
    results[-1].wait()
    assert psutil.Process().memory_info().rss - before < 200 << 20
    with pytest.raises(ValueError, match="failed") as caught:
        results[0].get()
    assert evaluate(caught.value, "number, len(ballast)") == (0, 1 << 20)


def test_a_failed_process_becomes_the_last_error(monkeypatch):
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        monkeypatch.setattr(sys, name, None, raising=False)
    process = mpnb.Process(target=fail, args=(5,))
    process.start()
    process.join()
    assert evaluate(sys.last_value, "number") == 5


def test_a_script_has_pdb(tmp_path):
    source = """
        import io, pdb, sys, mpnb

        def task(x):
            y = x * 11
            pdb.set_trace()
            return 1 / (y - 7)

        SCALE = 1000
        sys.stdin = io.StringIO("p y + 1\\n!y = 7\\nc\\np y * SCALE\\nq\\n")
        try:
            with mpnb.Pool(1) as pool:
                pool.map(task, [2])
        except ZeroDivisionError:
            pdb.post_mortem()
        print(mpnb.map(task, [1] * 3))
    """
    done = run_script(tmp_path, source)
    assert "(Pdb) 23\n" in done.stdout
    assert "(Pdb) 7000\n" in done.stdout
    assert "[0.25, 0.25, 0.25]" in done.stdout
    assert done.stderr.count("no one can answer") == 1


@pytest.mark.parametrize("task", [fail, os._exit, lambda _: threading.Lock()])
@pytest.mark.parametrize(
    "call",
    [
        lambda pool, task: pool.map(task, [1]),
        lambda pool, task: list(pool.imap(task, [1])),
        lambda pool, task: pool.apply_async(task, (1,)).get(),
        lambda pool, task: pool.executor().submit(task, 1).result(),
    ],
)
def test_a_traceback_has_none_of_mpnbs_frames(pool, call, task):
    with pytest.raises((ValueError, mpnb.WorkerDied, mpnb.SerializationError)) as caught:
        call(pool, task)
    assert os.path.dirname(mpnb.__file__) + os.sep not in "".join(traceback.format_tb(caught.tb))
