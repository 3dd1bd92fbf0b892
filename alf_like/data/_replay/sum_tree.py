"""Draws slots in proportion to their weights, a whole batch at a time."""

import torch
from torch import Tensor

_WIDTH = 32  # A wide tree takes few operations: a million slots are four levels.
_FILLED_ROWS = 8  # What `fill` may change between two draws without an eager sum.


class SumTree:
    """`draw` and `set` are tensor maths on fixed tensors, so they compile along with an update.

    Each draw follows a `prepare`, and at most one `set` follows it. A node is always summed afresh
    from its children, in order, so rounding errors never build up and are the same on every path.
    """

    def __init__(self, size: int, batch_size: int) -> None:
        self._levels: list[Tensor] = []  # Rows of children, the slots first.
        while not self._levels or size > 1:
            size = -(-size // _WIDTH)
            self._levels.append(torch.zeros(size, _WIDTH, dtype=torch.float64))
        self.weights = self._levels[0].view(-1)
        self._weights_array = self.weights.numpy()
        self._changed_rows = torch.zeros(batch_size + _FILLED_ROWS, dtype=torch.int64)
        self._filled_array = self._changed_rows[batch_size:].numpy()
        self._filled: set[int] = set()

    def fill(self, first: int, end: int, weight: float | Tensor) -> None:
        """Set the slots from `first` to `end - 1`, outside a graph."""
        self._weights_array[first:end] = weight
        self._filled.update(range(first // _WIDTH, -(-end // _WIDTH)))

    def prepare(self) -> None:
        if len(self._filled) > _FILLED_ROWS:
            self._sum_up(torch.tensor(list(self._filled)))
        else:
            for place, row in enumerate(self._filled):
                self._filled_array[place] = row
        self._filled.clear()

    def set(self, slots: Tensor, weights: Tensor) -> None:
        self.weights[slots] = weights.double()
        self._changed_rows[: len(slots)] = slots // _WIDTH

    def _sum_up(self, rows: Tensor) -> None:
        for children, parents in zip(self._levels, self._levels[1:]):
            parents.view(-1)[rows] = children[rows].cumsum(1)[:, -1]
            rows = rows // _WIDTH

    def draw(self, shares: Tensor) -> Tensor:
        """The slots at these shares, from 0 to 1, of the total weight. None has the weight 0."""
        self._sum_up(self._changed_rows)
        sums = self._levels[-1].cumsum(1)
        nodes, rest = torch.zeros_like(shares, dtype=torch.int64), shares * sums[0, -1]
        for level in reversed(self._levels):
            if level is not self._levels[-1]:
                sums = level[nodes].cumsum(1)
            # The second test keeps rounding from going past the last child that has any weight.
            is_passed = (sums <= rest.unsqueeze(1)) & (sums < sums[:, -1:])
            nodes, rest = nodes * _WIDTH + is_passed.sum(1), rest - (sums * is_passed).amax(1)
        return nodes
