"""Keeps accelerate, and the transformers `Trainer` on top of it, from training each rank alone."""

import functools
import os
import warnings
from types import ModuleType
from typing import Any

from mpnb._child import profile
from mpnb._compat import distributed_internals
from mpnb._notebook.surroundings import environment, imports


def adapt() -> None:
    if profile.worker().count > 1:
        imports.after_import("accelerate.accelerator", _adapt_accelerate)
        imports.after_import("transformers.training_args", _adapt_arguments)


def _adapt_accelerate(module: ModuleType) -> None:
    import torch

    # Without a GPU it joins the other ranks only if it is told to use the CPU.
    if not (torch.cuda.device_count() or torch.xpu.device_count()):
        environment.pin({"ACCELERATE_USE_CPU": os.environ.get("ACCELERATE_USE_CPU", "true")})
    prepare = module.Accelerator.prepare

    @functools.wraps(prepare)
    def checked(accelerator: Any, *args: Any, **options: Any) -> Any:
        if accelerator.num_processes == 1:
            warnings.warn(
                "this Accelerator knows of no other rank, so each will train alone; make it, or "
                "its Trainer, in the ranks, and give `cpu=True` to a PartialState on the CPU",
                stacklevel=2,
            )
        return prepare(accelerator, *args, **options)

    module.Accelerator.prepare = checked


def _adapt_arguments(module: ModuleType) -> None:
    """`TrainingArguments` from the notebook carry its device, and a world of one process."""

    def arrive(arguments: Any, state: dict[str, Any]) -> None:
        vars(arguments).update(state)
        if getattr(state.get("distributed_state"), "num_processes", None) == 1:
            distributed_internals.set_up_devices_again(arguments)

    module.TrainingArguments.__setstate__ = arrive
