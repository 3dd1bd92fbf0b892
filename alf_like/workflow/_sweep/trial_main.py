"""The process of a trial, which is an ordinary run."""

import os
import sys
from pathlib import Path
from typing import Any

from alf_like._config import gin_session
from alf_like._process.child import train_as_child
from alf_like._process.startup import permanent_imports


def _train(job: Any) -> None:
    configuration, root, folder, variables = job
    os.environ.update(variables)
    os.chdir(folder)
    Path(root).mkdir(parents=True, exist_ok=True)
    with Path(root, "output.txt").open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    with permanent_imports():
        from alf_like.workflow.training import _trainer

    with gin_session.activated(configuration):
        _trainer(Path(root)).train()


def main() -> None:
    train_as_child(_train)


if __name__ == "__main__":
    main()
