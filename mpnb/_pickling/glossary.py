"""The classes, functions and names that a run of pickles have in common, sent once.

Items and results are pickled one by one, so that no two of them share an object. Most of the cost
of a small one is naming its class and finding that again. With a glossary, the pickler starts with
those *words* in its memo, and the pickle opens by taking them from the unpickler's buffers.
"""

import io
import pickle
import pickletools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpnb._pickling.definitions import is_definition
from mpnb._pickling.encoder import Encoder, is_rebuilder
from mpnb._pickling.regions import Arrival

LEARN_AFTER = 16  # Pickles. For fewer, making a glossary costs more than it saves.
MAX_SAMPLE_BYTES = 2048
_MAX_WORDS = 24  # Each adds a little to every pickle.


class Glossary:
    """The sender's side. `Encoder.pack` takes it."""

    def __init__(self, words: list[Any]) -> None:
        self.words = words
        self.opening = bytearray((pickle.NEXT_BUFFER + pickle.MEMOIZE) * len(words))
        holder = pickle.Pickler(io.BytesIO())
        holder.memo = {id(word): (place, word) for place, word in enumerate(words)}
        self.memo = holder.memo  # In this form it is copied at the speed of C.


def learn(encoder: Encoder, sample: object) -> Glossary:
    """A glossary for objects like this one."""
    try:
        reached = list(encoder.visit(sample))
        code = [each for each in reached if _is_word(each)]
        own_names = set(map(id, encoder.visit(code)))
    except Exception:
        return Glossary([])
    names = [each for each in reached if type(each) is str and id(each) not in own_names]
    return Glossary([*code, *filter(str.isidentifier, names)][:_MAX_WORDS])


def _is_word(obj: object) -> bool:
    """A closure is not, nor a function with defaults: either may hold the data of one item."""
    if type(obj) is types.FunctionType:
        return not (
            is_definition(obj) and (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__)
        )
    return isinstance(obj, type)


class Words:
    """The receiver's side. A word that can't be loaded fails only the pickles that use it."""

    def __init__(self, wires: Iterable[Any] = (), load: Callable[[Any], Any] = id) -> None:
        self._words: list[Any] = []
        self._broken: dict[object, BaseException] = {}
        for place, wire in enumerate(wires):
            try:
                self._words.append(wire if type(wire) is str else load(wire))
            except BaseException as error:
                self._words.append(None)
                self._broken[place] = error
        code = [word for word in self._words if type(word) is not str]
        self._inert = bool(code) and all(map(is_rebuilder, code))

    def is_inert(self, data: bytearray) -> bool:
        """Whether unpacking surely runs no code but mpnb's own, as for tensors and arrays."""
        return self._inert and pickle.STACK_GLOBAL not in data

    def unpack(self, data: bytes | bytearray, arrivals: Sequence[Arrival] = ()) -> Any:
        if type(data) is not bytearray:  # It was packed without the glossary.
            return pickle.loads(data, buffers=arrivals)
        if self._broken:
            for operation, place, _ in pickletools.genops(data):
                if operation.name == "BINGET" and place in self._broken:
                    raise self._broken[place].with_traceback(None)
        return pickle.loads(data, buffers=[*self._words, *arrivals] if arrivals else self._words)
