"""`hogwild`, which checks its arguments and starts a run, and the `Run` that it returns."""

import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

import mpnb
from mpnb import _checks
from mpnb._compat import kernel
from mpnb.training.batches import Batches
from mpnb.training.run import HeadlessRun
from mpnb.training.trainer import Mode, Recipe

if TYPE_CHECKING:
    from mpnb.training.panel import Panel


class Run(HeadlessRun):
    """What `hogwild` returns. `workers` and `lr` may be assigned while it trains."""

    _panel: "Panel | None" = None

    def show(self) -> None:
        """Display the live panel under the current cell."""
        self._show(stop_with_cell=False)

    def _show(self, stop_with_cell: bool) -> None:
        from mpnb.training.panel import Panel

        self._ended()
        self._panel = Panel(self, stop_with_cell)

    def _redraw(self) -> None:
        if self._panel:
            self._panel.wake()

    def _ended(self) -> None:
        if self._panel:
            self._panel.freeze()


def hogwild(
    model: torch.nn.Module,
    loss: Callable[..., torch.Tensor],
    data: Any,
    optimizer: Callable[..., torch.optim.Optimizer],
    *,
    workers: int = 2,
    mode: Mode = "lock-free",
    epochs: int | None = 1,
    batch_size: int = 32,
    metric: Callable[[Any], Any] | None = None,
    average_every: int = 10,
    seed: int | None = None,
    threads: int = 1,
    label: str | None = None,
    start: bool = True,
    show: bool = True,
) -> Run:
    """Train `model` in place, in the background, with several processes.

    Args:
        loss: Called as `loss(model(*inputs), target)`.
        data: Tensors `(*inputs, target)`, or a `Dataset` of such tuples.
        optimizer: Makes an optimizer from parameters: `lambda p: torch.optim.SGD(p, lr=0.1)`.
        workers: How many processes. They divide each epoch's batches among them.
        mode: "lock-free" steps the shared weights with no coordination. "locked" holds a lock for
            each step. "averaging" trains private copies, and averages them after each worker has
            made `average_every` updates.
        epochs: Passes over the data. None trains until `stop()`.
        metric: `metric(model)` gives a number for the history, such as held-out accuracy. It gets
            a copy of the model in eval mode, with gradients off.
        seed: Fixes the order of the batches. The default is drawn from torch's generator.
        threads: Torch threads in each worker.
        label: The run's name in the panel and in `compare`.
        start: With False, the run waits for `start()` or for the panel's button.
        show: Whether to show the panel, in a notebook.
    """
    _check_model(model)
    if mode not in (modes := typing.get_args(Mode)):
        raise ValueError(f"mode must be one of {', '.join(map(repr, modes))}, not {mode!r}")
    if not callable(loss):
        raise TypeError(f"loss must be a function of the output and the target, not {loss!r}")
    if not (metric is None or callable(metric)):
        raise TypeError(f"metric must be a function of the model, not {metric!r}")
    seed = int(torch.randint(2**31, ())) if seed is None else _checks.whole_number("seed", seed, 0)
    batches = Batches(data, _checks.whole_number("batch_size", batch_size, 1), seed)
    average_every = _checks.whole_number("average_every", average_every, 1)
    epochs = _checks.optional_whole_number("epochs", epochs, 1)
    threads = _checks.whole_number("threads", threads, 1)
    lr = _learning_rate(optimizer, model)

    recipe = Recipe(mpnb.share(model), loss, batches, optimizer, metric, mode, average_every)
    run = Run(recipe, epochs, workers, lr, threads, label)
    if start:
        run.start()
    if show and kernel.in_kernel():
        run._show(stop_with_cell=True)
    return run


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}")
    if elsewhere := [each.device for each in model.parameters() if not each.is_cpu]:
        raise ValueError(f"hogwild trains on the CPU, but the model is on {elsewhere[0]}")


def _learning_rate(factory: Any, model: torch.nn.Module) -> float:
    """Make one optimizer here, to learn its rate and to find mistakes before any worker starts."""
    example = "such as `lambda parameters: torch.optim.SGD(parameters, lr=0.1)`"
    if not callable(factory):
        raise TypeError(f"each worker makes its own optimizer, so pass a function, {example}")
    # Stand-ins, to tell whether the factory uses what it is given.
    given = [
        torch.nn.Parameter(each.detach(), requires_grad=each.requires_grad)
        for each in model.parameters()
    ]
    made = factory(iter(given))
    if not isinstance(made, torch.optim.Optimizer):
        raise TypeError(f"optimizer returned {made!r}; pass a function that makes one, {example}")
    if not {each for group in made.param_groups for each in group["params"]} <= set(given):
        raise ValueError(f"optimizer must use only the parameters that it is given, {example}")
    lr = made.param_groups[0].get("lr")
    if not lr:
        raise ValueError(f"the optimizer needs a learning rate above 0, not {lr!r}")
    return float(lr)
