"""Numbered batches. Every process computes the same ones, so a number is all that travels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate


class Batches:
    """`batches[n]` is the n-th batch of training, counting on through the epochs."""

    def __init__(self, data: Any, size: int, seed: int) -> None:
        self._data = _as_dataset(data)
        self._size = size
        self._seed = seed
        self._epoch, self._order = -1, torch.empty(0)
        self.per_epoch = math.ceil(len(self._data) / size)
        if not self.per_epoch:
            raise ValueError("data is empty")

    def __getitem__(self, number: int) -> Sequence[Any]:
        epoch, place = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(self._seed + epoch)
            self._epoch, self._order = epoch, torch.randperm(len(self._data), generator=generator)
        rows = self._order[place * self._size : (place + 1) * self._size]
        if type(self._data) is TensorDataset:  # Far quicker than a row at a time.
            return [tensor.index_select(0, rows) for tensor in self._data.tensors]
        examples = [self._data[row] for row in rows.tolist()]
        if not isinstance(examples[0], tuple | list) or len(examples[0]) < 2:
            raise TypeError("each example of the dataset must be a tuple (*inputs, target)")
        return default_collate(examples)  # type: ignore[no-any-return]


def _as_dataset(data: Any) -> Any:
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, tuple | list) and all(isinstance(part, torch.Tensor) for part in data):
        lengths = [len(part) for part in data]
        if len(lengths) < 2 or len(set(lengths)) > 1:
            raise ValueError(
                f"data needs inputs and a target of one length, but its lengths are {lengths}"
            )
        return TensorDataset(*data)
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return data
    raise TypeError(
        "data must be a tuple of tensors such as (X, y), or a Dataset that can be indexed, "
        f"not a {type(data).__name__} of this kind. For a DataLoader, pass its .dataset"
    )
