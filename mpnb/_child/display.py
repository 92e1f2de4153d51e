"""`display` for a child, which has no IPython shell: the notebook's shell shows the result."""

import base64
import functools
import importlib
import io
import json
import os
import sys
from types import ModuleType
from typing import Any

from mpnb._child import parent
from mpnb._protocol import ClearOutput, Display

# Where IPython defines or exports these functions. IPython 7 has no `display_functions`.
MODULES = "IPython.core.display_functions", "IPython.core.display", "IPython.display"


def display(*objects: Any, raw: bool = False, display_id: Any = None, **options: Any) -> Any:
    """Show objects under the cell that started this work."""
    display_id = os.urandom(16).hex() if display_id is True else display_id
    if options.get("clear"):
        clear_output(wait=True)
    for obj in objects:
        data, metadata = (obj, {}) if raw else _formatter().format(obj)
        if data:
            publish_display_data(
                data,
                metadata | (options.get("metadata") or {}),
                transient={"display_id": display_id} if display_id else None,
                update=options.get("update", False),
            )
    if display_id:
        return importlib.import_module("IPython.display").DisplayHandle(display_id)
    return None


def publish_display_data(data: dict[str, Any], metadata: Any = None, **options: Any) -> None:
    # A widget's model lives here, where no browser can reach it.
    data = {kind: value for kind, value in data.items() if "jupyter.widget" not in kind}
    bundle = json.dumps([data, metadata, options], default=_jsonable)
    _send(Display(bundle))


def clear_output(wait: bool = False) -> None:
    _send(ClearOutput(wait))


def take_over(module: ModuleType) -> None:
    for function in (display, publish_display_data, clear_output):
        setattr(module, function.__name__, function)


def png_of(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches="tight")
    return file.getvalue()


def _jsonable(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _send(message: Display | ClearOutput) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if parent.current:
        parent.current.send(message)


@functools.cache
def _formatter() -> Any:
    from IPython.core.formatters import DisplayFormatter

    formatter = DisplayFormatter()
    formatter.formatters["image/png"].for_type("matplotlib.figure.Figure", png_of)
    return formatter
