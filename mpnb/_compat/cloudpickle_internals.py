"""cloudpickle's private names."""

import sys
from typing import Any

from cloudpickle import cloudpickle


def is_importable(obj: Any) -> bool:
    """A user's module that is still being imported is not: a child would run it all again."""
    home = obj if isinstance(obj, type(sys)) else sys.modules.get(obj.__module__)
    spec = getattr(home, "__spec__", None)
    if getattr(spec, "_initializing", False) and "-packages" not in str(spec and spec.origin):
        return False
    return bool(cloudpickle._should_pickle_by_reference(obj))


def is_importable_name(obj: Any) -> bool:
    return cloudpickle._lookup_module_and_qualname(obj) is not None
