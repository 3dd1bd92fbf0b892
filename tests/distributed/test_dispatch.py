"""Which actors' steps make a delivery, whatever the order in which they answer."""

import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from alf_like._distributed.actors.dispatch import FirstCome, InStep
from alf_like._distributed.actors.messages import Delivery, Order, Plan


def simulate(kind, num_environments, answering, queue_size):
    """The learner orders again at once. Returns its deliveries, and all the columns collected."""
    plan = Plan(b"", {}, num_environments, 3, 0, None, None, 1, kind is FirstCome)
    dispatch, num_open, deliveries, columns = kind(plan), collections.Counter(), [], []

    def pass_on(orders):
        num_open.update(number for number, _ in orders)
        while delivery := dispatch.delivery():
            deliveries.append(delivery)
            num_open.update(number for number, _ in dispatch.order(Order(1, 0)))

    for _ in range(queue_size):
        pass_on(dispatch.order(Order(1, 0)))
    for number in answering:
        if num_open[number]:
            num_open[number] -= 1
            columns += (ids := list(plan.ids(number)))
            part = Delivery(np.reshape(ids, (1, 1, -1, 1)), [len(ids)], [[]], 0)
            pass_on(dispatch.take(number, part))
    return deliveries, columns


@given(st.integers(3, 10), st.lists(st.integers(0, 2), max_size=40), st.integers(1, 3))
def test_columns_come_once_in_their_order_and_no_actor_is_waited_for(size, answering, queue_size):
    deliveries, columns = simulate(FirstCome, size, answering, queue_size)
    assert len(columns) == sum(size * (n + 1) // 3 - size * n // 3 for n in answering)
    assert [d.rows.size for d in deliveries] == [size] * (len(columns) // size)
    delivered = [column for d in deliveries for column in d.rows.ravel()]
    assert delivered == columns[: len(delivered)]
    assert 0 <= sum(d.num_steps[0] for d in deliveries) - len(delivered) <= size // 3


@given(st.integers(3, 10), st.lists(st.integers(0, 2), max_size=40))
def test_in_step_each_column_stays_one_environments(size, answering):
    deliveries, _ = simulate(InStep, size, [*answering, 0, 1, 2], 2)
    assert deliveries and all(d.rows.ravel().tolist() == list(range(size)) for d in deliveries)


def test_actors_rest_while_the_learner_has_enough():
    dispatch = FirstCome(Plan(b"", {}, 2, 2, 0, None, None, 1, True))
    part = Delivery(np.zeros((1, 1, 1, 1)), [1], [[]], 0)
    assert [number for number, _ in dispatch.order(Order(1, 0))] == [0, 0, 1, 1]
    assert [len(dispatch.take(0, part)) for _ in range(3)] == [1, 0, 0]
    assert dispatch.delivery() and not dispatch.delivery()
