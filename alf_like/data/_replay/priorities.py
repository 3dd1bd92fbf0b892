"""The chances of a replay buffer's windows (Schaul et al., 2016)."""

from typing import Any

import torch
from torch import Tensor

from alf_like.data._replay.sum_tree import SumTree


class Priorities:
    """A weight for each window, named by the position of its first trained step.

    Positions count steps from the start of the run, and a slot is a position modulo `capacity`,
    as in the buffer. A new window gets the highest weight so far, so that it is soon drawn. `draw`
    and `update` compile along with an update, after `prepare`.
    """

    def __init__(self, capacity: int, batch_size: int) -> None:
        self._capacity = capacity
        self._tree = SumTree(capacity + 1, batch_size)  # The last slot takes unwanted updates.
        self._first = self._end = 0
        self._highest = torch.ones(())
        self.prepare = self._tree.prepare

    def follow(self, first: int, end: int) -> None:
        """The windows are now those from `first` to `end - 1`."""
        end = max(first, end)
        if first < self._first or end < self._end:  # A checkpoint takes the buffer back.
            self._fill(self._first, self._end, 0.0)
            self._first = self._end = 0
        self._fill(self._first, min(first, self._end), 0.0)
        self._fill(max(first, self._end), end, self._highest.item())
        self._first, self._end = first, end

    def _fill(self, first: int, end: int, weight: float | Tensor) -> None:
        if first >= end:
            return
        start, count = first % self._capacity, end - first
        room = self._capacity - start
        if count <= room:
            self._tree.fill(start, start + count, weight)
        else:
            weights = torch.as_tensor(weight).expand(count)
            self._tree.fill(start, self._capacity, weights[:room])
            self._tree.fill(0, count - room, weights[room:])

    def draw(self, shares: Tensor) -> Tensor:
        """The slots at these shares, from 0 to 1, of the total weight."""
        return self._tree.draw(shares)

    def importance(self, slots: Tensor, beta: Tensor, is_used: Tensor) -> Tensor:
        """Factors that undo the chances of the slots that are used. The largest is 1."""
        weights = self._tree.weights[slots].float()
        factors = (torch.where(is_used, weights, torch.inf).amin() / weights) ** beta
        return torch.where(is_used, factors, 1)

    def update(self, slots: Tensor, weights: Tensor, is_used: Tensor) -> None:
        weights = torch.where(is_used, weights, 0)
        self._tree.set(torch.where(is_used, slots, self._capacity), weights)
        self._highest.copy_(torch.maximum(self._highest, weights.amax()))

    def state_dict(self) -> dict[str, Any]:
        slots = torch.arange(self._first, self._end) % self._capacity
        weights = self._tree.weights[slots].float()  # They came as float32, so nothing is lost.
        return {"first": self._first, "highest": self._highest.item(), "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call `follow` first. With another window or length, the saved windows may be others."""
        weights, start = state["weights"], state["first"]
        first, end = max(self._first, start), min(self._end, start + len(weights))
        self._highest.fill_(state["highest"])
        self._fill(self._first, self._end, state["highest"])
        self._fill(first, end, weights[first - start : end - start])
