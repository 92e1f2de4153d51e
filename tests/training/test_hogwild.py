"""`mpnb.hogwild`: what it computes, its controls, and how it fails."""

import asyncio
import math
import os
import re
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import mpnb
from mpnb.training import compare, drawing
from mpnb.training.batches import Batches
from mpnb.training.coordinator import average
from mpnb.training.guard import Guard
from mpnb.training.trainer import Check, Recipe, Trainer
from tests.support import is_gone, run_script, wait_until

MODES = ["lock-free", "locked", "averaging"]
CROSS_ENTROPY = nn.functional.cross_entropy


@pytest.fixture(scope="module")
def digits():
    from sklearn.datasets import load_digits  # Slow, and each worker imports this module.

    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.fixture
def train(digits):
    """`hogwild` with defaults. Whatever still runs at the end of the test is ended."""
    runs = []

    def start(**options):
        defaults = {"model": network(), "loss": CROSS_ENTROPY, "data": digits, "optimizer": sgd}
        runs.append(mpnb.hogwild(**defaults | options))
        return runs[-1]

    yield start
    while runs:
        runs.pop().reset()


def plain_loop(model, batches, numbers):
    optimizer = sgd(model.parameters())
    for number in numbers:
        inputs, target = batches[number]
        optimizer.zero_grad()
        CROSS_ENTROPY(model(inputs), target).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("mode", MODES)
def test_digits_are_learned(train, digits, mode):
    images, labels = digits

    def accuracy(model):
        return (model(images[1400:]).argmax(1) == labels[1400:]).float().mean()

    run = train(data=(images[:1400], labels[:1400]), mode=mode, epochs=40, metric=accuracy).wait()
    first, last = run.history[0], run.history[-1]
    assert first.metric < 0.3
    assert accuracy(run.model) > 0.9
    assert last.metric == pytest.approx(accuracy(run.model).item())
    assert (first.updates, last.updates, run.state) == (0, 40 * 44, "done")
    assert {worker for sample in run.history for worker in sample.worker_losses} == {0, 1}


@pytest.mark.parametrize("mode", MODES)
def test_one_worker_is_a_plain_training_loop(train, digits, mode):
    run = train(workers=1, mode=mode, epochs=2, seed=5).wait()
    expected = plain_loop(network(), Batches(digits, 32, seed=5), range(run.total_updates))
    torch.testing.assert_close(weights(run.model), weights(expected))
    assert {sample.staleness for sample in run.history[1:]} == {0}


def test_averaging_takes_the_mean_of_the_copies_by_their_work(train, digits):
    data = [part[:96] for part in digits]  # Three batches: two for one worker, one for the other.
    run = train(data=data, mode="averaging", seed=5).wait()
    first, second = (
        weights(plain_loop(network(), Batches(data, 32, seed=5), numbers))
        for numbers in ([0, 2], [1])
    )
    torch.testing.assert_close(weights(run.model), (2 * first + second) / 3)


def test_a_private_copy_is_stale_by_all_that_others_did_since_the_last_average(digits):
    recipe = Recipe(network(), CROSS_ENTROPY, Batches(digits, 32, 0), sgd, None, "averaging", 2)
    counts = np.array([4, 9])  # Ten of these are in the shared weights, so three are not.
    assert Trainer(recipe, counts, None).train(range(2), 0.1, merged=10).staleness == 2 * 3


def test_averaging_leaves_counters_and_frozen_weights_alone():
    frozen = torch.rand(1000)
    copies = [{"frozen": frozen.clone(), "count": torch.tensor(n)} for n in (7, 8, 9)]
    mean = average(copies, [1 / 3] * 3)
    assert torch.equal(mean["frozen"], frozen)
    assert mean["count"].item() == 7


def on_backward(output, action):
    """Checks of the loss make no backward pass, so this happens only in training."""

    def hook(_gradient):
        action()

    output.register_hook(hook)


@pytest.mark.parametrize("mode", MODES)
def test_each_example_is_used_once_an_epoch_whatever_the_controls_do(train, mode):
    uses = mpnb.share(torch.zeros(3, 101, dtype=torch.int64))

    def loss(output, rows):
        def count():
            uses[mpnb.worker().index, rows] += 1

        on_backward(output, count)
        return output.square().mean()

    data = torch.zeros(101, 64), torch.arange(101)
    run = train(data=data, loss=loss, mode=mode, epochs=60, batch_size=10, workers=2)
    for workers in (3, 1, 2):
        run.workers, before = workers, run.updates
        wait_until(lambda before=before: run.updates > before + 50 or run.state == "done")
        run.pause()
        run.resume()
    assert run.wait().updates == 60 * 11
    assert uses.sum(0).tolist() == [60] * 101


def test_epochs_are_shuffled_differently_and_any_dataset_gives_the_same_batches():
    rows = torch.arange(50)
    batches = Batches((rows, rows), 50, seed=0)
    general = Batches(Subset(TensorDataset(rows, rows), range(50)), 50, seed=0)
    assert not torch.equal(batches[0][0], batches[1][0])
    assert torch.equal(batches[1][0], general[1][0])


def test_the_lock_keeps_steps_apart(train):
    inside = mpnb.share(torch.zeros(2))

    class Jealous(torch.optim.SGD):
        def step(self):
            inside[mpnb.worker().index] = 1
            time.sleep(0.001)
            if inside.sum() > 1:
                raise RuntimeError("two steps overlapped")
            inside[mpnb.worker().index] = 0

    options = {"optimizer": lambda parameters: Jealous(parameters, lr=0.1)}
    assert train(mode="locked", epochs=4, **options).wait().state == "done"
    with pytest.raises(RuntimeError, match="overlapped"):
        train(mode="lock-free", epochs=None, **options).wait()


def test_staleness_counts_the_updates_that_a_gradient_missed(train, digits):
    both_have_read = mpnb.Barrier(2)

    def loss(output, target):
        on_backward(output, both_have_read.wait)
        return CROSS_ENTROPY(output, target)

    # Two updates from the same weights: the first misses nothing, and the second misses one.
    run = train(data=[part[:64] for part in digits], loss=loss, mode="locked").wait()
    reported = [sample.staleness for sample in run.history if sample.worker_losses]
    assert sum(reported) / len(reported) == 0.5


@pytest.mark.parametrize("mode", MODES)
def test_pause_holds_the_weights_and_stop_keeps_them(train, mode):
    run = train(epochs=None, mode=mode)
    wait_until(lambda: run.updates)
    run.pause()
    held, updates = weights(run.model), run.updates
    assert (run.state, run.history[-1].updates) == ("paused", updates)
    with pytest.raises(RuntimeError, match="never end"):
        run.wait()
    run.stop()
    assert (run.state, run.updates) == ("stopped", updates)
    assert torch.equal(weights(run.model), held)


def test_the_learning_rate_acts_while_it_runs(train):
    run = train(epochs=None)
    run.lr = 0
    wait_until(lambda: run.history and run.history[-1].lr == 0)
    run.pause()
    held, updates = weights(run.model), run.updates
    run.resume()
    wait_until(lambda: run.updates > updates + 20)
    assert torch.equal(weights(run.model), held)
    run.lr = 0.1
    wait_until(lambda: not torch.equal(weights(run.model), held))


def test_parameter_groups_keep_their_ratio(train, digits):
    def grouped(parameters):
        first, *rest = parameters
        return torch.optim.SGD([{"params": [first], "lr": 0.1}, {"params": rest}], lr=0.01)

    def change(lr):
        run = train(data=[part[:32] for part in digits], optimizer=grouped, seed=0, start=False)
        run.lr = lr
        run.start()
        return weights(run.wait().model) - weights(network())

    torch.testing.assert_close(change(0.3), 3 * change(0.1), atol=1e-7, rtol=1e-3)


def test_workers_come_and_go_while_it_runs(train):
    run = train(epochs=None, workers=1)
    for workers in (3, 2):
        run.workers = workers
        wait_until(lambda n=workers: run.history and len(run.history[-1].worker_losses) == n)
        wait_until(lambda n=workers: run.history[-1].workers == n)
    assert run.label == "lock-free, 2 workers"


def test_reset_allows_the_same_run_again(train):
    run = train(workers=1).wait()
    trained = weights(run.model)
    with pytest.raises(RuntimeError, match="reset"):
        run.start()
    run.reset()
    assert (run.state, run.updates, run.history) == ("ready", 0, ())
    assert torch.equal(weights(run.model), weights(network()))
    run.start()
    assert torch.equal(weights(run.wait().model), trained)


def test_a_new_run_on_the_same_model_stops_the_old_one(train):
    old = train(epochs=None)
    wait_until(lambda: old.updates)
    new = train(model=old.model, start=False)
    assert old.state == "stopped"
    held = weights(old.model)
    new.start()
    new.wait().reset()
    assert torch.equal(weights(old.model), held)


def test_wait_times_out_and_await_waits(train):
    run = train(epochs=None)
    with pytest.raises(TimeoutError):
        run.wait(0.01)

    async def stop_and_await():
        asyncio.get_running_loop().call_soon(run.stop)
        return await run

    assert asyncio.run(stop_and_await()).state == "stopped"


def test_the_metric_gets_a_copy_in_eval_mode(train):
    def vandal(model):
        for parameter in model.parameters():
            parameter.fill_(math.nan)
        return not model.training and not torch.is_grad_enabled()

    model = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 10))
    run = train(model=model, metric=vandal).wait()
    assert weights(model).isfinite().all()
    assert model.training and model[0].running_mean.any()
    assert {sample.metric for sample in run.history} == {1}


@pytest.mark.parametrize("mode", MODES)
def test_stop_ends_a_stuck_worker(train, mode, monkeypatch):
    monkeypatch.setattr("mpnb.training.run.STOP_PATIENCE", 0.05)
    pid = mpnb.share(torch.tensor(0))

    def stuck(output, target):
        pid.fill_(os.getpid())
        threading.Event().wait()

    run = train(loss=stuck, mode=mode)
    wait_until(pid.item)
    run.stop()
    assert run.state == "stopped"
    wait_until(lambda: is_gone(pid.item()))


@pytest.mark.parametrize("mode", MODES)
def test_a_worker_that_dies_in_its_step_fails_the_run(train, mode):
    class Fatal(torch.optim.SGD):
        def step(self):
            if mpnb.worker().index == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    run = train(optimizer=lambda parameters: Fatal(parameters, lr=0.1), mode=mode, epochs=None)
    with pytest.raises(mpnb.WorkerDied):
        run.wait()
    assert run.state == "failed"
    with pytest.raises(mpnb.WorkerDied):
        run.stop()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": lambda output, target: output.sum() * math.nan}, FloatingPointError, "is nan"),
        ({"loss": lambda output, target: 1 / 0}, ZeroDivisionError, "division"),
        ({"metric": lambda model: (1, 2)}, TypeError, "one number"),
        ({"data": Subset(torch.zeros(9, 2), range(9))}, TypeError, "must be a tuple"),
    ],
)
def test_wait_raises_what_went_wrong_in_a_worker(train, options, error, message):
    run = train(**options)
    with pytest.raises(error, match=message):
        run.wait()


def regression():
    torch.manual_seed(0)
    x = 3 * torch.randn(256, 4)
    return {"model": nn.Linear(4, 1), "loss": nn.MSELoss(), "data": (x, x.sum(1, keepdim=True))}


def sgd_at(lr):
    return lambda parameters: torch.optim.SGD(parameters, lr=lr)


@pytest.mark.parametrize("mode", MODES)
def test_after_an_overflow_the_same_model_trains_at_a_lower_rate(train, mode):
    problem = regression()
    first = weights(problem["model"])
    with pytest.raises(FloatingPointError, match="diverged") as caught:
        train(**problem, optimizer=sgd_at(1), mode=mode, epochs=50).wait()
    assert torch.equal(weights(problem["model"]), first)
    assert "weights that it began with" in caught.value.__notes__[-1]
    assert (caught.value.run.state, caught.value.run.model) == ("failed", problem["model"])
    train(**problem, optimizer=sgd_at(0.01), mode=mode, epochs=50).wait()
    assert problem["model"].weight.tolist() == [pytest.approx([1] * 4, abs=0.01)]


def test_a_run_fails_even_if_its_weights_no_longer_fit_the_model(train):
    run = train(**regression(), optimizer=sgd_at(0.01), epochs=None)
    run.pause()
    bias, run.model.bias, run.lr = run.model.bias, None, 1
    run.resume()
    with pytest.raises(FloatingPointError):
        run.wait(20)
    assert "could not all be put back" in run.note
    run.model.bias = bias


def test_the_error_of_a_run_inside_a_task_arrives_as_itself(pool):
    def diverge():
        mpnb.hogwild(**regression(), optimizer=sgd_at(1), workers=1).wait()

    with pytest.raises(FloatingPointError, match="diverged"):
        pool.apply(diverge)


def test_a_huge_loss_that_never_overflows_is_not_done(train):
    run = train(**regression(), optimizer=sgd_at(0.5), workers=1)
    with pytest.raises(FloatingPointError, match=r"is now \S+e\+1\d"):
        run.wait()
    assert torch.equal(weights(run.model), weights(regression()["model"]))


def test_a_network_that_collapses_goes_back_to_its_last_good_weights(train, digits):
    run = train(epochs=None)
    wait_until(lambda: run.updates > 500)
    run.pause()
    run.lr = 10
    run.resume()
    with pytest.raises(FloatingPointError, match="diverged"):
        run.wait(60)
    assert (run.model(digits[0]).argmax(1) == digits[1]).float().mean() > 0.85
    assert "last good weights, from update" in drawing.overview(run)
    run.reset()
    assert (run.note, weights(run.model).tolist()) == ("", weights(network()).tolist())


def test_a_network_that_collapses_before_it_has_learned_says_so(train):
    run = train(epochs=None, optimizer=sgd_at(10), workers=1)
    wait_until(lambda: "diverged" in drawing.overview(run))


def test_a_last_step_that_spoils_unused_weights_is_undone(train):
    class Spoiling(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data[1] = math.nan

    model, data = nn.Embedding(2, 2), [torch.zeros(4, dtype=torch.int64)] * 2
    with pytest.raises(FloatingPointError):
        train(model=model, data=data, optimizer=lambda p: Spoiling(p, lr=0.1)).wait()
    assert model.weight.isfinite().all()


@pytest.mark.parametrize(
    "losses",
    [
        [2.3, 1.0, 500, 0.9, 0.5],  # A spike.
        [1e-9, 1e-4, 1e-3, 1e-4, 1e-3],  # A model that was trained before.
        [100, 95, 104, 101, 103],  # Noise.
        [-5, -50, -49, -500, -450],
        [2.3, 0.01, 0.5, 0.6, 0.7],  # A higher rate.
    ],
)
def test_a_loss_that_only_wanders_has_not_diverged(losses):
    guard = Guard(Check(0, losses[0], {}, 0))
    for number, loss in enumerate(losses):
        guard.add(Check(1000 * number, loss, {}, 0))
    guard.raise_if_diverged()
    assert guard.good.loss <= min(losses) + abs(min(losses))


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_checks_disturb_no_buffer_and_copy_an_awkward_model(train, digits):
    def awkward():
        torch.manual_seed(0)
        return nn.Sequential(nn.BatchNorm1d(64), nn.utils.weight_norm(nn.Linear(64, 10)))

    run = train(model=awkward(), workers=1, seed=5).wait()
    expected = plain_loop(awkward(), Batches(digits, 32, seed=5), range(run.total_updates))
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("paused", [False, True])
def test_a_run_whose_pool_is_terminated_stops_and_says_so(train, paused):
    run = train(epochs=None)
    wait_until(lambda: run.updates)
    if paused:
        run.pause()
    run._coordinator.pool.terminate()
    wait_until(lambda: run.state == "stopped")
    assert "stopped from outside" in drawing.overview(run.wait())
    assert not torch.equal(weights(run.model), weights(network()))


def test_the_overview_marks_changes_and_its_bar_rests_with_the_run(train):
    run = train(epochs=None, workers=1)
    wait_until(lambda: run.updates)
    running = drawing.overview(run)
    assert "mp-part-running" in running and "mp-mark" not in running
    run.workers, run.lr = 2, 0.05
    wait_until(lambda: (run.history[-1].workers, run.history[-1].lr) == (2, 0.05))
    run.pause()
    run.workers = 3
    paused = drawing.overview(run)
    assert "mp-part-running" not in paused and paused.count("mp-mark") == 3
    assert "workers → 2" in paused and "lr → 0.05" in paused
    assert re.findall(r"\d+ workers?", paused) == ["3 workers"]


OTHER = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nn.Linear}, "must be a torch.nn.Module"),
        ({"model": nn.Linear(1, 1, device="meta")}, "on the CPU"),
        ({"optimizer": sgd(OTHER.parameters())}, "pass a function"),
        ({"optimizer": lambda _: sgd(OTHER.parameters())}, "only the parameters that it is given"),
        ({"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0)}, "above 0"),
        ({"data": DataLoader(range(3))}, "pass its .dataset"),
        ({"data": (torch.zeros(3), torch.zeros(4))}, r"\[3, 4\]"),
        ({"data": (torch.zeros(0), torch.zeros(0))}, "empty"),
        ({"mode": "lockfree"}, "'lock-free'"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"workers": 100_000}, "workers"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_bad_arguments_are_refused_at_once(train, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**options)


@pytest.mark.parametrize("lr", [-1, math.nan, math.inf, "0.1"])
def test_a_bad_learning_rate_is_refused(train, lr):
    run = train(start=False)
    with pytest.raises(ValueError, match="lr must be"):
        run.lr = lr
    assert run.lr == 0.1


def test_compare_overlays_runs_and_labels_stay_text(train):
    label = r"_<b>$\broken{$"
    run = train(epochs=3, label=label).wait()
    saved = run.history
    figure = compare({label: run, "saved": saved})
    by_time, by_updates = figure.axes
    assert [line.get_xdata()[-1] for line in by_updates.lines] == [run.updates] * 2
    assert by_time.get_ylabel() == "training loss"
    entries = by_updates.get_legend().get_texts()
    assert [each.get_text() for each in entries] == [label, "saved"]
    assert not any(each.get_parse_math() for each in entries)
    assert "_&lt;b&gt;" in drawing.overview(run)
    with pytest.raises(ValueError, match="started"):
        compare([train(start=False)])


def test_a_plain_script_needs_no_guard_and_no_notebook_library(tmp_path):
    source = """
        import sys, torch, mpnb

        model, x = torch.nn.Linear(1, 1), torch.randn(256, 1)
        optimizer = lambda parameters: torch.optim.SGD(parameters, lr=0.1)
        mpnb.hogwild(model, torch.nn.MSELoss(), (x, 3 * x), optimizer, epochs=30).wait()
        print(round(model.weight.item(), 2), {"IPython", "ipywidgets"} & set(sys.modules))
        mpnb.hogwild(model, torch.nn.MSELoss(), (x, x), optimizer, epochs=None)  # Left running.
    """
    done = run_script(tmp_path, source)
    assert (done.stdout, done.stderr) == ("3.0 set()\n", "")


ENDLESS_RUN = """
    import torch
    factor, large = 1, torch.ones(1_000_000)
    def loss(output, target):
        return (output - target).square().mean() / factor * large[0]
    x = torch.randn(64, 1)
    sgd = lambda parameters: torch.optim.SGD(parameters, lr=0.01)
    run = mpnb.hogwild(torch.nn.Linear(1, 1), loss, (x, x), sgd, epochs=None, workers=1)
"""


def test_later_cells_and_an_interrupt_leave_a_run_alone(kernel):
    shown = kernel.run(ENDLESS_RUN)
    assert "application/vnd.jupyter.widget-view+json" in shown.displays[0]
    kernel.run("factor = float('nan'); del large; run.workers = 2")
    waiting = kernel.start("print('waiting', flush=True); run.wait()")
    kernel.wait(lambda: waiting.stdout)
    kernel.interrupt()
    assert kernel.finish(waiting).error == "KeyboardInterrupt"
    ending = kernel.run("""
        import time
        while run.state == "running" and not any(1 in each.worker_losses for each in run.history):
            time.sleep(0.01)
        run.stop()
        run.wait().state
    """)
    assert ending.result == "'stopped'"
    assert "Loss by worker" in shown.displays[-1]["text/html"]


def test_running_a_cell_again_stops_the_run_whose_panel_it_wipes(kernel):
    kernel.run(ENDLESS_RUN)
    assert kernel.run("old = run; old.state").result == "'running'"
    assert "Stopped this cell's earlier run" in kernel.run(ENDLESS_RUN).stdout
    assert kernel.run("old.state, run.state").result == "('stopped', 'running')"
    kernel.run("old = run; old.show()")
    kernel.run(ENDLESS_RUN)
    assert kernel.run("old.state").result == "'running'"  # Its panel is under another cell now.
    kernel.run("old.stop(); run.stop()")


def test_the_stop_magic_ends_a_run(kernel):
    kernel.run(ENDLESS_RUN)
    kernel.run("%load_ext mpnb\n%mpnb stop")
    assert "stopped from outside" in kernel.run("run.wait(20)").result
