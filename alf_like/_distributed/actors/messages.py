"""What passes between the learner and its actors. Nothing here loads torch."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from alf_like.core._table import Rows
from alf_like.environments.batched import _Episode

START, PUBLISH, COLLECT = range(3)  # From the learner.
DELIVERY, NOTICE = range(2)  # To it.

KEPT_VERSIONS = 5
MOST_LOSSES = 3  # Of one actor, with no delivery between them.


@dataclasses.dataclass(frozen=True)
class Plan:
    """What actors are built from.

    Attributes:
        pickled: The bytes of a `Pickled` recipe. An actor opens it once `sources` can be imported.
        sources: The user's modules, by their paths, for machines that lack them.
        rows: The newest steps of the environments that the actors take over from.
        mixes_actors: Whether a delivery may have any actors' steps, in any order.
    """

    pickled: bytes
    sources: dict[str, bytes]
    num_environments: int
    num_actors: int
    seed: int
    rows: Rows | None
    ray_address: str | None
    timeout: float
    mixes_actors: bool

    def ids(self, number: int) -> range:
        """The environments of an actor."""
        count = max(1, self.num_actors)
        return range(*(self.num_environments * n // count for n in (number, number + 1)))


class Weights(NamedTuple):
    """`data` is all that acting reads, or Ray's reference to it."""

    version: int
    updates: int
    data: Any


class WeightStore:
    def __init__(self) -> None:
        self._kept: collections.deque[Weights] = collections.deque(maxlen=KEPT_VERSIONS)

    def publish(self, weights: Weights) -> None:
        self._kept.append(weights)

    def newest(self) -> Weights | None:
        return self._kept[-1] if self._kept else None


class Order(NamedTuple):
    """For `num_unrolls` unrolls, of which the first `num_random` take random actions."""

    num_unrolls: int
    num_random: int


class Delivery(NamedTuple):
    """The answer to an order.

    Attributes:
        rows: `[unrolls, history + T + 1, B, bytes]`.
        updates: How many updates the weights had had, on average over the environments.
    """

    rows: Rows
    num_steps: list[int]
    episodes: list[list[_Episode]]
    updates: float

    @classmethod
    def side_by_side(cls, parts: Sequence[Delivery]) -> Delivery:
        rows, num_steps, episodes, updates = zip(*parts)
        return cls(
            np.concatenate(rows, 2),
            [sum(counts) for counts in zip(*num_steps)],
            [list(itertools.chain(*lists)) for lists in zip(*episodes)],
            float(np.average(updates, weights=[each.shape[2] for each in rows])),
        )

    @property
    def width(self) -> int:
        return int(self.rows.shape[2])

    def split(self, width: int) -> tuple[Delivery, Delivery]:
        """The first `width` columns, with all the counts and episodes, and the other columns."""
        count = len(self.rows)
        rest = Delivery(self.rows[:, :, width:], [0] * count, [[]] * count, self.updates)
        return self._replace(rows=self.rows[:, :, :width]), rest
