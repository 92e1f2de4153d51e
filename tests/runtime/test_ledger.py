"""What `table()` and `status()` say of each item."""

import pandas
import pytest

import mpnb
from tests.support import wait_until


def fit(lr, width=8):
    for step in range(3):
        mpnb.report(loss=lr / (step + 1))
    if lr == 2:
        raise ValueError("no")


def test_the_table_has_a_row_for_each_item_of_the_latest_map(pool):
    assert pool.table() == []
    first = pool.starmap_async(fit, [(3, 16), (2, 32)], return_exceptions=True)
    first.get()
    pool.map(lambda config: mpnb.report(state=1), [{"lr": 5, "index": 9}])
    frame = pandas.DataFrame(first.table())
    assert list(frame) == ["index", "lr", "width", "state", "seconds", "worker", "error", "loss"]
    assert frame[["index", "lr", "width", "state", "loss"]].to_numpy().tolist() == [
        [0, 3, 16, "done", 1],
        [1, 2, 32, "failed", 2 / 3],
    ]
    assert [row["error"] for row in first.table()] == [None, "ValueError: no"]
    assert (frame.seconds > 0).all() and frame.worker.isin([0, 1]).all()
    (row,) = pool.table()
    assert (row["index"], row["index_"], row["state"], row["state_"]) == (0, 9, "done", 1)


def test_the_table_keeps_the_last_value_of_every_name_and_item(pool):
    def task(x):
        for step in range(3):
            mpnb.report(**{f"m{n}": x + step for n in range(20 if x == 0 else 1)})

    pool.map(task, range(1500))
    assert [row["m0"] for row in pool.table()] == [x + 2 for x in range(1500)]
    assert pool.table()[0]["m19"] == 2


def test_a_long_curve_is_thinned_but_keeps_its_ends(pool):
    pool.apply(lambda: any(mpnb.report(x=step) for step in range(50_000)))
    (curve,) = pool.status().jobs[-1].items[0].curves
    assert (curve.points[0], curve.points[-1]) == ((0, 0), (49_999, 49_999))
    assert len(curve.points) <= 512


def test_a_retried_item_and_its_neighbours_are_all_done(pool, flag):
    tried = flag()

    def task(x):
        if x == 1 and not tried.pids():
            tried.set()
            raise OSError
        return x

    assert pool.map(task, range(6), chunksize=6, retries=1) == list(range(6))
    assert [row["state"] for row in pool.table()] == ["done"] * 6


def test_items_that_outlast_a_failure_count_as_they_end(pool, flag):
    began, go = flag(), flag()

    def task(x):
        if x == 0:
            began.set()
            return go.wait()
        began.wait()
        raise ValueError

    result = pool.map_async(task, range(3), chunksize=1)
    result.wait()
    assert [row["state"] for row in result.table()] == ["running", "failed", "cancelled"]
    wait_until(lambda: pool.status().jobs[-1].draining)
    go.set()
    wait_until(lambda: not pool.status().jobs[-1].draining)
    assert [row["state"] for row in result.table()] == ["done", "failed", "cancelled"]
    assert (pool.status().jobs[-1].done, list(result.partial())) == (1, [0])


def test_a_job_that_no_item_failed_has_its_own_error(flag):
    go = flag()
    pool = mpnb.Pool(1, lambda: go.wait() and 1 / 0)
    result = pool.map_async(abs, [1])
    wait_until(lambda: pool.status().jobs)
    go.set()
    with pytest.raises(ZeroDivisionError):
        result.get()
    (job,) = pool.status().jobs
    pool.terminate()
    assert (job.state, job.error) == ("failed", "ZeroDivisionError: division by zero")


def test_a_long_loop_of_calls_keeps_its_early_curves_and_errors(pool):
    for lr in range(100):
        pool.map(fit, [lr], return_exceptions=True)
    items = [item for job in pool.status().jobs for item in job.items]
    assert sorted(item.curves[0].points[0][1] for item in items) == list(range(100))
    assert [item.arguments for item in items if item.error] == [(("lr", "2"),)]
