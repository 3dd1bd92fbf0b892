"""The process of a trial, which is an ordinary run."""

import os
import sys
from pathlib import Path

from alf_like.core import _gin_session
from alf_like.core._signals import handling_signals
from alf_like.environments._channel import Channel
from alf_like.environments._child import connect, report


def _train(channel: Channel) -> None:
    configuration, root, folder, variables = channel.receive()[1]
    os.environ.update(variables)
    os.chdir(folder)
    Path(root).mkdir(parents=True, exist_ok=True)
    with Path(root, "output.txt").open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    from alf_like.workflow.training import _trainer

    with _gin_session.activated(configuration):
        _trainer(Path(root)).train()


def _main() -> None:
    with handling_signals():
        channel, _ = connect(takes_signals=True)
        try:
            _train(channel)
        except Exception as error:
            report(channel, error)
            sys.exit(1)


if __name__ == "__main__":
    _main()
