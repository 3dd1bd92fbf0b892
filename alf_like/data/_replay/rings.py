"""A replay buffer's rows: places among them, their memory to save, and their copy on a GPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_like.core._table import Table
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, map_structure


def place_among(count: Tensor, shares: Tensor) -> Tensor:
    """Which of `count` equal parts each share lies in. Rounding can give 1, which is the last."""
    if not isinstance(shares, Tensor):
        raise ConfigError(
            "buffer.starts_at takes a tensor of shares, such as torch.rand(batch_size), not "
            f"{type(shares).__name__}. With compiles = False, write torch.from_numpy(array)."
        )
    shares = shares.double()
    return (shares * count).floor().long() - (shares == 1).long()


class Ring(NamedTuple):
    """Rows that never change once they are `in_use`. Row r lies at r modulo their number."""

    rows: np.ndarray[Any, Any]
    in_use: range

    def memory(self, start: int, stop: int) -> list[memoryview]:
        """The storage of rows `start` to `stop - 1`: two pieces if they wrap around."""
        first = start % len(self.rows)
        last = first + stop - start
        pieces = [self.rows[first:last], self.rows[: max(0, last - len(self.rows))]]
        return [piece.reshape(-1).data for piece in pieces if len(piece)]


class RingCopy:
    """Follows a ring of rows in the host's memory, which stays the one that checkpoints hold."""

    def __init__(self, table: Table, device: torch.device) -> None:
        self._source = torch.from_numpy(table.bytes)
        self._bytes = torch.zeros(table.bytes.shape, dtype=torch.uint8, device=device)
        self._newest: int | None = None

        def view(array: np.ndarray[Any, Any], like: Tensor) -> Tensor:
            offset = (array.ctypes.data - table.bytes.ctypes.data) // array.itemsize
            return self._bytes.view(like.dtype).as_strided(like.shape, like.stride(), offset)

        self.tensors: Nest = map_structure(view, table.arrays, table.tensors)

    def catch_up(self, newest: int) -> None:
        """Copy the rows from the one that was the newest last time up to `newest`."""
        capacity, first = len(self._bytes), self._newest
        parts = [slice(None)]
        if first is not None and newest - first < capacity:
            start, stop = first % capacity, newest % capacity + 1
            parts = [slice(start, stop)] if start < stop else [slice(start, None), slice(stop)]
        for part in parts:
            self._bytes[part] = self._source[part]
        self._newest = newest

    def invalidate(self) -> None:
        self._newest = None
