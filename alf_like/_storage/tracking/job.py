"""What the trainer and a tracker's process agree on."""

import dataclasses
from pathlib import Path
from typing import Any, Protocol

from alf_like._storage.scalars import Point

LOG_NAME = "trackers.log"


@dataclasses.dataclass(frozen=True)
class Job:
    """
    Attributes:
        library: The tracker's package, which is also the name of its extra.
        arguments: Those of its callback.
        run_id: The same at every start of the run.
        config: Gin's keys, with numbers and texts.
        gin_text: The contents of `configured.gin`.
    """

    library: str
    arguments: dict[str, Any]
    root: Path
    run_id: str
    config: dict[str, Any]
    gin_text: str


class Destination(Protocol):
    """Is built from a `Job`, and is then given all the run's points, from its first step on."""

    def log(self, points: list[Point]) -> None:
        """Add those that the tracker does not have yet."""

    def finish(self, state: str) -> None:
        """With the `state` of `status.json`."""
