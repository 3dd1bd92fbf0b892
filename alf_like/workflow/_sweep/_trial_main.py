"""The process of a trial, which is an ordinary run."""

import os
import sys
from pathlib import Path
from typing import Any

from alf_like.core import _gin_session
from alf_like.core._imports import loading_for_good
from alf_like.environments._child import train_as_child


def _train(job: Any) -> None:
    configuration, root, folder, variables = job
    os.environ.update(variables)
    os.chdir(folder)
    Path(root).mkdir(parents=True, exist_ok=True)
    with Path(root, "output.txt").open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    with loading_for_good():
        from alf_like.workflow.training import _trainer

    with _gin_session.activated(configuration):
        _trainer(Path(root)).train()


if __name__ == "__main__":
    train_as_child(_train)
