import multiprocessing
import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from joblib import Parallel, delayed

import mpnb
from tests.support import is_gone, wait_until

pytestmark = pytest.mark.usefixtures("installed")


def pool_size(_=None):
    """It is 1 outside mpnb."""
    return mpnb.worker().count


def sizes(count=2, **options):
    return Parallel(count, **options)(delayed(pool_size)(index) for index in range(3))


def test_scikit_learn_gives_lokys_numbers(notebook):
    notebook.run(
        """
        import joblib
        from sklearn.datasets import make_classification
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import GridSearchCV, cross_validate

        class Model(LogisticRegression):
            pass

        X, y = make_classification(300, flip_y=0.2, random_state=0)
        scoring = {"loss": "neg_log_loss", "on_mpnb": on_mpnb}

        def numbers():
            search = GridSearchCV(Model(), {"C": [0.01, 1]}, scoring="neg_log_loss", n_jobs=2)
            search.fit(X, y)
            folds = cross_validate(Model(), X, y, scoring=scoring, n_jobs=2, return_estimator=True)
            assert type(folds["estimator"][0]) is Model
            scores = [*search.cv_results_["mean_test_score"], *folds["test_loss"]]
            return scores, set(folds["test_on_mpnb"])

        ours, places = numbers()
        assert places == {1}
        with joblib.parallel_config(backend="loky"):
            assert numbers() == (ours, {0})
        joblib.externals.loky.get_reusable_executor().shutdown()
        """,
        timeout=110,
    )


def test_each_call_sees_the_notebook_and_shows_the_live_view(notebook):
    notebook.run(
        """
        import time
        from joblib import Parallel, delayed

        def scaled(x):
            time.sleep(pause)
            print("saw", x)
            return x * scale

        scale, pause = 2, 0
        assert Parallel(2)(delayed(scaled)(x) for x in range(9)) == [*range(0, 18, 2)]
        """
    )
    cell = notebook.run("scale, pause = 3, 0.3\nParallel(2)(delayed(scaled)(x) for x in range(9))")
    assert cell.result == str([*range(0, 27, 3)])
    notebook.wait(lambda: cell.stdout.count("saw") == 9)
    notebook.wait(lambda: any("scaled" in each.get("text/html", "") for each in cell.displays))


@pytest.mark.parametrize("options", [{}, {"prefer": "processes"}, {"backend": "multiprocessing"}])
def test_processes_are_mpnbs(options):
    assert sizes(**options) == [2, 2, 2]


@pytest.mark.parametrize(
    "options", [{"prefer": "threads"}, {"require": "sharedmem"}, {"backend": "threading"}]
)
def test_threads_stay_threads(options):
    assert Parallel(2, **options)(delayed(os.getpid)() for _ in "ab") == [os.getpid()] * 2


def test_n_jobs():
    assert sizes(3) == [3, 3, 3]
    assert Parallel()([delayed(os.getpid)()]) == [os.getpid()]
    assert joblib.effective_n_jobs(-1) == joblib.cpu_count()
    with pytest.raises(ValueError, match="n_jobs"):
        sizes(0)


def test_workers_stay_warm_until_uninstall():
    pids = {pid for _ in range(3) for pid in Parallel(2)(delayed(os.getpid)() for _ in "abcd")}
    assert len(pids) <= 2
    mpnb.uninstall()
    wait_until(lambda: all(map(is_gone, pids)))


def test_stopped_workers_are_started_again(notebook):
    notebook.run("%load_ext mpnb\nfrom joblib import Parallel, delayed")
    call = "Parallel(2)([delayed(os.getpid)()])"
    first = notebook.run(call).result
    notebook.run("%mpnb stop")
    assert notebook.run(call).result != first


def test_arguments_are_copies():
    def spoil(tensor, array, value):
        tensor += value
        array += value
        return tensor[0].item(), array[0]

    for size in (1, 1 << 19):
        tensor, array = torch.zeros(size), np.zeros(size)
        results = Parallel(2, batch_size=1)(delayed(spoil)(tensor, array, x) for x in range(1, 7))
        assert results == [(x, x) for x in range(1, 7)]
        assert not (tensor.any() or tensor.is_shared() or array.any())


def test_all_batches_see_the_notebook_as_it_was_at_the_call(notebook):
    notebook.run(
        """
        import torch
        from joblib import Parallel, delayed

        def look():
            return scale, torch.is_grad_enabled()

        with torch.no_grad():
            for scale in (1, 2):
                results = Parallel(2, return_as="generator")(delayed(look)() for _ in range(99))
                wanted, scale = scale, None
                assert set(results) == {(wanted, False)}
        """
    )


def test_the_notebooks_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    sizes()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_memmap_takes_output(tmp_path):
    out = np.memmap(tmp_path / "out", float, "w+", shape=3)
    Parallel(2)(delayed(np.put)(out, index, index + 1) for index in range(3))
    assert out.tolist() == [1, 2, 3]


def test_from_several_threads():
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(sizes, [2, 3, 2])) == [[2] * 3, [3] * 3, [2] * 3]


def test_a_nested_call_uses_threads():
    def inner():
        return Parallel(2)(delayed(os.getpid)() for _ in "ab") == [os.getpid()] * 2

    assert Parallel(2)(delayed(inner)() for _ in "ab") == [True, True]


def test_the_input_may_itself_call_joblib():
    assert Parallel(2)(delayed(sum)(sizes()) for _ in range(8)) == [6] * 8


def test_generators(flag):
    go = flag()

    def work(index):
        return index if index else go.wait() and 0

    results = Parallel(2, return_as="generator_unordered")(delayed(work)(x) for x in range(2))
    assert next(results) == 1
    go.set()
    assert list(results) == [0]
    results = Parallel(2, return_as="generator")(delayed(abs)(-x) for x in range(500))
    assert list(results) == [*range(500)]


def test_an_error_stops_the_other_tasks(flag):
    running = flag()
    tasks = [delayed(running.set_and_hang)(), delayed(lambda: running.wait() and 1 / 0)()]
    with Parallel(2) as parallel:
        with pytest.raises(ZeroDivisionError) as caught:
            parallel(tasks)
        assert "1 / 0" in traceback.extract_tb(caught.tb)[-1].line
        wait_until(lambda: is_gone(running.pids()[0]))
        assert parallel(delayed(abs)(x) for x in (-1, -2)) == [1, 2]


def test_faults_are_errors():
    with pytest.raises(mpnb.WorkerDied):
        Parallel(2)([delayed(os._exit)(1)])
    with pytest.raises(mpnb.SerializationError):  # It is sent from the callback's thread.
        Parallel(2)(delayed(str)(x) for x in [*range(50), threading.Lock()])
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(2, timeout=0.1)([delayed(lambda: threading.Event().wait())()])
    assert sizes() == [2, 2, 2]


def test_backend_options():
    with joblib.parallel_config(backend="mpnb", inner_max_num_threads=3):
        assert Parallel(2)([delayed(torch.get_num_threads)()]) == [3]
    parallel = Parallel(2, initializer=os.umask, initargs=(0o57,))
    assert parallel([delayed(os.umask)(0)]) == [0o57]
