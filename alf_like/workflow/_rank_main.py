"""A further rank of `train --nproc`. Rank 0 tells the user how the run has ended."""

from typing import Any

from alf_like._process.child import train_as_child
from alf_like._process.startup import permanent_imports


def _train(job: Any) -> None:
    pickled, *place = job
    with permanent_imports():
        from alf_like._distributed import group
        from alf_like.workflow.training import _trainer

    group.seat.set(group.Seat(*place))
    with pickled.activated():
        _trainer(pickled.content()).train()


if __name__ == "__main__":
    train_as_child(_train)
