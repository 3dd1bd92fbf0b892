"""A further rank of `train --nproc`. Rank 0 tells the user how the run has ended."""

import contextlib
import traceback

from alf_like.core._signals import handling_signals
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.environments._channel import Channel
from alf_like.environments._child import connect, report


def _train(channel: Channel) -> None:
    parcel, *place = channel.receive()[1]
    from alf_like.runtime import _group
    from alf_like.workflow.training import _trainer

    _group.seat.set(_group.Seat(*place))
    with parcel.activated(), contextlib.suppress(KeyboardInterrupt):
        _trainer(parcel.content()).train()


def _main() -> None:
    with handling_signals():
        channel, _ = connect(takes_signals=True)
        try:
            _train(channel)
        except Exception as error:
            if not isinstance(error, ConfigError | TrainingError):
                traceback.print_exc()
            report(channel, error)


if __name__ == "__main__":
    _main()
