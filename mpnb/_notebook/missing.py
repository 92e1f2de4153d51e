"""What a child has in place of a module's value that can't get there."""

from typing import Any

from mpnb._pickling import diagnose
from mpnb.errors import SerializationError


class Missing:
    """It says what is wrong when it is used, so that calls which don't need it still work."""

    def __init__(self, problem: str) -> None:
        self.__problem = problem

    def __refuse(self, *args: object, **keywords: object) -> Any:
        raise SerializationError(f"{self.__problem}; {diagnose.EVERYWHERE}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools ask every member of a module for such names.
            raise AttributeError(name)
        return self.__refuse()

    __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __setitem__ = __refuse
    __enter__ = __exit__ = __next__ = __reduce__ = __str__ = __refuse
