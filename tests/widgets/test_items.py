"""A sweep's curves, table and errors."""

import math

import pytest

from mpnb.widgets import items, panels
from mpnb.widgets.scene import scene_of
from tests.widgets.snapshots import finished, item, of_class, rows, status, texts, words


def sweep(*listed, **changes):
    failed = sum(bool(each.error) for each in listed)
    counts = {"total": len(listed), "done": len(listed) - failed, "failed": failed}
    return scene_of(status(finished(0, items=listed, **counts, **changes)))


def test_each_item_has_a_curve_named_by_the_arguments_that_differ():
    html = items.curves(sweep(item(0, 3, 2, lr=0.1, depth=2), item(1, 3, 2, 1, lr=0.2, depth=2)))
    assert texts(html, "tip") == ["#0 lr=0.1 · 2", "#1 lr=0.2 · 1"]
    lines = [each.get("d") for each in of_class(html, "line")]
    assert lines == ["M0 0 500 100h0", "M0 0 500 100 1000 200h0"]
    assert texts(html, "x-axis") == ["0 1 2"]
    assert texts(html, "y-axis") == ["1 1.5 2 2.5 3"]
    assert "lowest 1 at #1 lr=0.2" in words(html)


@pytest.mark.parametrize(
    "wild", [(2, 50), (2, 600, 2.1), (2, 1e30), (1e9, 1e8), (2, math.nan), (2, 1e9, math.inf)]
)
def test_a_run_that_diverges_is_marked_and_flattens_no_other(wild):
    scene = sweep(item(0, 2, 1), item(1, *wild))
    html = items.curves(scene)
    assert texts(html, "y-axis") == ["1 1.2 1.4 1.6 1.8 2"]
    assert len(of_class(html, "flag")) == 1
    assert "1 diverged" in words(html)
    assert ["▲" in row["loss ↑"] for row in rows(items.sweep_table(scene))] == [False, True]


def test_the_one_run_that_learns_is_not_called_diverged():
    stuck = [item(n, 0.5, 0.5 + n / 10, name="reward") for n in range(9)]
    html = items.curves(sweep(*stuck, item(9, 0.5, 500, name="reward")))
    assert "highest 500 at #9" in words(html)
    assert not of_class(html, "flag")


@pytest.mark.parametrize(
    "values",
    [(1, 1), (0, 0), (math.nan, math.nan), (-1e308, 1e308), (5e-324, 1e-323), (1e9, 1e9 + 1e-6)],
)
def test_any_range_can_be_drawn(values):
    assert "nan" not in of_class(items.curves(sweep(item(0, *values))), "line")[0].get("d")


def test_values_over_many_decades_get_a_log_scale():
    html = items.curves(sweep(item(0, *(10.0**-n for n in range(5)))))
    assert texts(html, "y-axis") == ["0.0001 0.001 0.01 0.1 1"]


def test_a_crowd_is_coloured_by_an_argument():
    html = items.curves(sweep(*(item(n, 2, 1, seed=n, lr=n % 2) for n in range(40))))
    assert texts(html, "legend") == ["lr=0 lr=1"]
    assert len(of_class(html, "series")) == 40


def test_a_thousand_items_are_all_drawn_in_bounded_space():
    scene = sweep(*(item(n, *map(math.sin, range(300)), lr=n) for n in range(1000)))
    lines = of_class(items.curves(scene), "line")
    assert sum(each.get("d").count("M") for each in lines) == 1000
    assert len(panels.summary(scene)) < 300_000


def test_the_summary_has_a_table_with_the_best_item_first():
    scene = sweep(item(0, error="OSError: no", lr=1), item(1, 3, 2, lr=2), item(2, 3, 1, lr=3))
    table = items.sweep_table(scene)
    assert list(rows(table)[0]) == ["Item", "lr", "loss ↑", "State", "Time", "Worker", "Error"]
    assert [list(row.values()) for row in rows(table)] == [
        ["#2", "3", "1", "✓ done", "1.5 s", "0", ""],
        ["#1", "2", "2", "✓ done", "1.5 s", "0", ""],
        ["#0", "1", "", "✕ failed", "1.5 s", "0", "OSError: no"],
    ]
    assert table in panels.summary(scene)


def test_errors_are_grouped_by_message_with_the_earliest_first():
    failed = [item(n, error="A: a" if n < 5 else "B: b", x=n) for n in range(6)]
    assert texts(items.errors(sweep(*failed)), "error") == [
        "✕ #5 x=5 B: b",
        "✕ 5 failed A: a #4 x=4 · #3 x=3 · #2 x=2 and 2 more",
    ]
    assert "Rank 5" in words(items.errors(sweep(*failed, kind="spawn")))


def test_every_job_of_a_cell_keeps_its_curves():
    jobs = [finished(n, name=name, items=(item(0, 2, 1),)) for n, name in enumerate("ffg")]
    names = texts(items.curves(scene_of(status(*jobs))), "tip")
    assert names == ["f (1) #0 · 1", "f (2) #0 · 1", "g #0 · 1"]
