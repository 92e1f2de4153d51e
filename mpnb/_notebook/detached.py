"""A module of the user's that is not in `sys.modules`, such as one loaded from a path.

No child could import it, so it travels as a value, with its functions and classes.
"""

import sys
import types
from typing import Any

from mpnb._notebook import origins
from mpnb._notebook.missing import Missing
from mpnb._pickling import definitions, diagnose, encoder, reduce_stdlib
from mpnb._pickling.encoder import Encoder, Travel

_LEFT_OUT = "__builtins__", "__loader__", "__spec__", definitions.SPACE_KEY


def is_detached(module: types.ModuleType) -> bool:
    return sys.modules.get(vars(module).get("__name__", "")) is not module and origins.is_users(
        module
    )


def _reduce(packer: Encoder, module: types.ModuleType) -> Any:
    if not is_detached(module):
        by_name = reduce_stdlib.reducer_for(type(module))
        return by_name(module) if by_name else NotImplemented
    state = {name: value for name, value in vars(module).items() if name not in _LEFT_OUT}
    if packer.travel is not Travel.STARTED:
        return types.ModuleType, (module.__name__,), state
    problems = {}
    for name, value in state.copy().items():
        try:
            Encoder(Travel.RETURNED).visit(value)
        except Exception as error:
            del state[name]
            problems[name] = (
                f"`{module.__name__}.{name}` can't be sent ({diagnose.summarize(error)})"
            )
    home = definitions.space_of_names(vars(module)), module.__name__
    return definitions.module_of, home, (state, problems), None, None, _fill


def _fill(module: types.ModuleType, contents: tuple[dict[str, Any], dict[str, str]]) -> None:
    state, problems = contents
    names = vars(module)
    for name in names.keys() - state.keys() - set(_LEFT_OUT):
        del names[name]
    names.update(state, **{name: Missing(problem) for name, problem in problems.items()})


encoder.register(types.ModuleType, _reduce)
