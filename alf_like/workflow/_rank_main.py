"""A further rank of `train --nproc`. Rank 0 tells the user how the run has ended."""

from typing import Any

from alf_like.core._imports import loading_for_good
from alf_like.environments._child import train_as_child


def _train(job: Any) -> None:
    parcel, *place = job
    with loading_for_good():
        from alf_like.runtime import _group
        from alf_like.workflow.training import _trainer

    _group.seat.set(_group.Seat(*place))
    with parcel.activated():
        _trainer(parcel.content()).train()


if __name__ == "__main__":
    train_as_child(_train)
