"""The chances of a replay buffer's windows (Schaul et al., 2016)."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from alf_like.data._sum_tree import SumTree

_Array = np.ndarray[Any, Any]


class Priorities:
    """A weight for each window, named by the position of its first trained step.

    Positions count steps from the start of the run. At most `capacity` consecutive ones are
    windows at a time, and a new one gets the highest weight so far, so it is soon drawn.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tree = SumTree(capacity)
        self._first = self._end = 0
        self._highest = 1.0

    @property
    def is_empty(self) -> bool:
        return self._tree.total == 0

    def follow(self, first: int, end: int) -> None:
        """The windows are now those from `first` to `end - 1`."""
        end = max(first, end)
        if first < self._first or end < self._end:  # A checkpoint takes the buffer back.
            self._tree, self._first, self._end = SumTree(self._capacity), 0, 0
        if (gone := min(first, self._end)) > self._first:
            self._tree.set(self._slots(self._first, gone), 0.0)
        if (new := max(first, self._end)) < end:
            self._tree.set(self._slots(new, end), self._highest)
        self._first, self._end = first, end

    def _slots(self, first: int, end: int) -> _Array:
        return np.arange(first, end) % self._capacity

    def draw(self, uniform: _Array, beta: float) -> tuple[_Array, _Array]:
        """A window for each of the `uniform` numbers, from as many equal parts of the total.

        Returns their positions, and importance weights whose largest is 1.
        """
        slots = self._tree.find((np.arange(len(uniform)) + uniform) / len(uniform))
        weights = self._tree.weights[slots]
        positions = (slots - self._first) % self._capacity + self._first
        return positions, (np.minimum.reduce(weights) / weights) ** beta

    def update(self, positions: _Array, weights: _Array) -> None:
        self._tree.set(positions % self._capacity, weights)
        self._highest = max(self._highest, float(np.maximum.reduce(weights)))

    def state_dict(self) -> dict[str, Any]:
        weights = self._tree.weights[self._slots(self._first, self._end)]
        # `update` is given float32, so nothing is lost.
        saved = torch.from_numpy(weights.astype(np.float32))
        return {"first": self._first, "highest": self._highest, "weights": saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call `follow` first. With another window or length, the saved windows may be others."""
        self._highest, weights, start = state["highest"], state["weights"].numpy(), state["first"]
        first, end = max(self._first, start), min(self._end, start + len(weights))
        self._tree.set(self._slots(self._first, self._end), self._highest)
        if first < end:
            self._tree.set(self._slots(first, end), weights[first - start : end - start])
