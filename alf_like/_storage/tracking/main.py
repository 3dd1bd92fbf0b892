"""A tracker's process. Each request says up to which step it may send, and if the run is over."""

import contextlib
import os
import sys
import traceback

from alf_like._process.channel import Channel, HungUp
from alf_like._process.child import connect, report
from alf_like._storage.scalars import ScalarFollower
from alf_like._storage.tracking.job import LOG_NAME, Destination, Job
from alf_like._storage.tracking.to_mlflow import MlflowRun
from alf_like._storage.tracking.to_wandb import WandbRun
from alf_like.core.errors import ConfigError, _cause, _missing_extra

_DESTINATIONS: dict[str, type[WandbRun | MlflowRun]] = {"wandb": WandbRun, "mlflow": MlflowRun}
_BATCH = 1000  # The most that MLflow takes at once.


def _serve(channel: Channel, job: Job) -> None:
    with (job.root / LOG_NAME).open("ab") as log:  # The trainer's terminal is not for the tracker.
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        destination: Destination = _DESTINATIONS[job.library](job)
    except ModuleNotFoundError as error:
        raise _missing_extra(f"without {error.name}, it", job.library) from error
    follower = ScalarFollower(job.root)
    while True:
        last_step, state = channel.receive()[1]
        if points := follower.take(last_step, _BATCH):
            destination.log(points)
        elif state is not None:
            destination.finish(state)
        channel.send(len(points))


def main() -> None:
    channel, _ = connect()
    try:
        with contextlib.suppress(HungUp):
            _serve(channel, channel.receive()[1])
    except Exception as error:
        traceback.print_exc()
        report(channel, ConfigError(_cause(error)))  # This kind arrives without its traceback.


if __name__ == "__main__":
    main()
