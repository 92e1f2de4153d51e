"""Where pandas and transformers keep settings that they have no public way to list."""

import importlib
import sys
from typing import Any

# Since version 5, and before it.
_RECORDING_MODULES = "transformers.utils.output_capturing", "transformers.utils.generic"


def pandas_options() -> dict[str, Any]:
    """The live tree of options."""
    return sys.modules["pandas._config.config"]._global_config  # type: ignore[no-any-return]


def recorded_outputs(load: bool = False) -> dict[str, Any]:
    """By the name of each model class that has been built: the layers whose outputs it can give."""
    if load:
        importlib.import_module("transformers.modeling_utils")
    for name in _RECORDING_MODULES:
        if (found := getattr(sys.modules.get(name), "_CAN_RECORD_REGISTRY", None)) is not None:
            return found  # type: ignore[no-any-return]
    return {}
