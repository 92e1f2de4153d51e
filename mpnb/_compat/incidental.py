"""Addresses and counters that libraries keep on objects, and that differ between equal ones."""

from typing import Any

_ADDRESSES = frozenset({"_stop_words_id", "_torchdynamo_wrapper_id"})  # scikit-learn's; torch's.


def without_incidentals(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """The same dict, if it has none."""
    if not _ADDRESSES.isdisjoint(attributes):
        attributes = {name: value for name, value in attributes.items() if name not in _ADDRESSES}
    if "_forward_hooks" not in attributes:
        return attributes
    # A torch module's hooks have numbers, which count all that the process has registered.
    tables = {
        name: table
        for name, table in attributes.items()
        if name.startswith("_") and "_hooks" in name and isinstance(table, dict) and table
    }
    numbers = list(dict.fromkeys(number for table in tables.values() for number in table))
    return attributes | {
        name: {numbers.index(number): hook for number, hook in table.items()}
        for name, table in tables.items()
    }
