"""Draws slots in proportion to their weights, a whole batch at a time."""

from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

# NumPy's cost is per call, so the tree is wide and low: a million slots take three levels.
_BITS = 5
_WIDTH = 1 << _BITS
_MOST_AT_TOP = 1024


class SumTree:
    """Each node is summed afresh from its children, so rounding errors never build up."""

    def __init__(self, size: int) -> None:
        self._levels: list[_Array] = []  # The slots come first.
        while size > _MOST_AT_TOP:
            size = -(-size // _WIDTH)
            self._levels.append(np.zeros(size * _WIDTH))
        self._levels.append(np.zeros(size))
        self._children = [level.reshape(-1, _WIDTH) for level in self._levels[:-1]]
        self.weights = self._levels[0]
        self._changed: list[_Array] = []

    def set(self, slots: _Array, weights: _Array | float) -> None:
        self.weights[slots] = weights
        self._changed.append(slots)
        if len(self._changed) > _MOST_AT_TOP:
            self._sum_up()

    def _sum_up(self) -> None:
        if self._changed:
            nodes = np.concatenate(self._changed)
            self._changed.clear()
            for children, parents in zip(self._children, self._levels[1:]):
                nodes >>= _BITS
                if len(nodes) > _MOST_AT_TOP:
                    nodes = np.unique(nodes)
                parents[nodes] = np.add.reduce(children.take(nodes, 0), 1)

    @property
    def total(self) -> float:
        self._sum_up()
        return float(np.add.reduce(self._levels[-1]))

    def find(self, shares: _Array) -> _Array:
        """The slots at these shares, from 0 to 1, of the total. None has the weight 0."""
        self._sum_up()
        sums = np.zeros(len(self._levels[-1]) + 1)
        np.add.accumulate(self._levels[-1], out=sums[1:])
        # Each bound keeps rounding from going past the last child that has any weight.
        rest = np.minimum(shares * sums[-1], np.nextafter(sums[-1], 0))
        nodes = sums.searchsorted(rest, "right") - 1
        rest -= sums[nodes]
        rows = np.arange(len(nodes))
        for children in reversed(self._children):
            sums = np.zeros((len(nodes), _WIDTH + 1))
            np.add.accumulate(children.take(nodes, 0), 1, out=sums[:, 1:])
            rest = np.minimum(rest, np.nextafter(sums[:, -1], 0))
            child = (sums > rest[:, None]).argmax(1) - 1
            rest -= sums[rows, child]
            nodes = (nodes << _BITS) + child
        return nodes
