"""Which actor collects when, and which of their parts make a delivery. Nothing here waits."""

import collections

from alf_like._distributed.actors.messages import Delivery, Order, Plan

_OPEN_FOR_EACH_ACTOR = 2  # So it has its next order at hand.


class InStep:
    """Each delivery has a part from every actor, so each of its columns is one environment's."""

    def __init__(self, plan: Plan) -> None:
        self._parts = [collections.deque[Delivery]() for _ in range(plan.num_actors)]

    def order(self, order: Order) -> list[tuple[int, Order]]:
        """For an order of the learner's: those to give now, each with the number of its actor."""
        return [(number, order) for number in range(len(self._parts))]

    def take(self, number: int, part: Delivery) -> list[tuple[int, Order]]:
        """The same for an actor's answer."""
        self._parts[number].append(part)
        return []

    def delivery(self) -> Delivery | None:
        """The next, if it is complete."""
        if not all(self._parts):
            return None
        return Delivery.side_by_side([parts.popleft() for parts in self._parts])


class FirstCome:
    """Each delivery has the columns that came first. Actors rest while there are enough."""

    def __init__(self, plan: Plan) -> None:
        self._width, self._num_wanted = plan.num_environments, 0
        self._parts = collections.deque[Delivery]()
        self._num_open = [0] * plan.num_actors

    def order(self, order: Order) -> list[tuple[int, Order]]:
        self._order, self._num_wanted = order, self._num_wanted + 1
        return self._more_work()

    def take(self, number: int, part: Delivery) -> list[tuple[int, Order]]:
        self._num_open[number] -= 1
        self._parts.append(part)
        return self._more_work()

    def _more_work(self) -> list[tuple[int, Order]]:
        """Open orders do not count towards what is wanted, since a slow actor may have them."""
        if self._num_columns() >= self._num_wanted * self._width:
            return []
        lacking = [_OPEN_FOR_EACH_ACTOR - count for count in self._num_open]
        self._num_open = [_OPEN_FOR_EACH_ACTOR] * len(lacking)
        return [(number, self._order) for number, count in enumerate(lacking) for _ in range(count)]

    def _num_columns(self) -> int:
        return sum(part.width for part in self._parts)

    def delivery(self) -> Delivery | None:
        if not self._num_wanted or self._num_columns() < self._width:
            return None
        self._num_wanted -= 1
        parts, lacking = [], self._width
        while lacking:
            part, rest = self._parts.popleft().split(lacking)
            parts.append(part)
            lacking -= part.width
            if rest.width:
                self._parts.appendleft(rest)
        return Delivery.side_by_side(parts)
