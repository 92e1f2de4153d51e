"""Where CPython and NumPy keep a container's pointers. tests/test_tables.py pins this."""

import sys
import sysconfig
from collections import Counter, defaultdict
from typing import Any

from mpnb._os.handles import view_of

_START = object.__basicsize__  # After the reference count, which is always changing, and the type.

# Which word from `_START` points to the table: `ob_item`, `table` or `ma_keys`.
_TABLE_AT: dict[type, int] = {list: 1, set: 3, dict: 2, Counter: 2, defaultdict: 2}
_SPLIT_VALUES_AT = 3  # `ma_values`
_ARRAY_DATA_AT = 0

# Only in versions whose layout has been checked.
_KNOWN = sys.version_info < (3, 16) and not sysconfig.get_config_var("Py_GIL_DISABLED")
KINDS = frozenset(_TABLE_AT if _KNOWN else ())


def memory_of(container: Any) -> tuple[memoryview, bytes, int, int]:
    """A view of its header, what that holds now, and the table's address and size.

    The table is there only while the header stays the same.
    """
    kind = type(container)
    header = view_of(id(container) + _START, kind.__basicsize__ - _START, container)
    saved = header.tobytes()
    words = memoryview(saved).cast("P")
    if kind not in _TABLE_AT:
        return header, saved, words[_ARRAY_DATA_AT], container.nbytes
    nbytes = container.__sizeof__() - kind.__basicsize__
    if nbytes < len(container) or (issubclass(kind, dict) and words[_SPLIT_VALUES_AT]):
        raise ValueError("the container shares its table with others")
    return header, saved, words[_TABLE_AT[kind]], nbytes
