"""NumPy's private names."""

import sys
from collections.abc import Callable


def numpy_error_stamp() -> Callable[[], object]:
    """A probe whose value is replaced by each `np.seterr`, many times cheaper than `np.geterr`."""
    return sys.modules["numpy"]._core.umath._extobj_contextvar.get  # type: ignore[no-any-return]
