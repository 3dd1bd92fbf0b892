"""The process of `async_unroll`, which is a single actor."""

import collections
import contextlib
import os
from typing import Any

from alf_like._distributed.actors.messages import COLLECT, DELIVERY, Order, WeightStore
from alf_like._process.channel import Channel
from alf_like._process.child import connect, report
from alf_like._process.startup import permanent_imports


def _serve(channel: Channel) -> None:
    with permanent_imports():
        from alf_like._distributed.actors.worker import RolloutWorker

    plan = channel.receive()[1]
    store, orders = WeightStore(), collections.deque[Order]()
    with contextlib.closing(RolloutWorker(plan, 0, 0, plan.rows)) as worker:
        while True:
            while not orders or channel.wait(0):
                code, content = channel.receive()
                (orders.append if code == COLLECT else store.publish)(content)
            newest: Any = store.newest()
            if newest.version != worker.version:
                worker.load(newest)
            channel.send(DELIVERY, worker.collect(orders.popleft()))


def _main() -> None:
    channel, _ = connect()
    try:
        _serve(channel)
    except Exception as error:
        report(channel, error)
    os._exit(0)  # Unloading torch takes a while, and the trainer waits.


if __name__ == "__main__":
    _main()
