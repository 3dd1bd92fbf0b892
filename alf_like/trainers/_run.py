"""`Run`: what `train` returns."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import alf_like
from alf_like._config import gin_names


@dataclasses.dataclass(frozen=True)
class Run:
    """How a call to `train` ended: `finished`, or `interrupted` by `max_wall_time`.

    The other fields are as in `status.json`.
    """

    root_dir: Path
    state: str
    iteration: int
    env_steps: int
    updates: int
    compiled: bool
    weights_sha256: str | None
    eval: dict[str, float]
    episodes: int
    stop_reason: str | None

    _objects: ClassVar[dict[str, Any]] = {}  # Those of the script, which an instance hides.

    @classmethod
    def _of(cls, root: Path, status: dict[str, Any], objects: dict[str, Any]) -> Run:
        run = cls(root, *(status[field.name] for field in dataclasses.fields(cls)[1:]))
        vars(run)["_objects"] = objects
        return run

    def __getstate__(self) -> dict[str, Any]:
        """A pool of processes sends a run back, and could not send a lambda with it."""
        return {name: value for name, value in vars(self).items() if name != "_objects"}

    def policy(self, checkpoint: str | int = "latest") -> alf_like.Policy:
        """As `load_policy`, also if the algorithm has parts that cannot be imported."""
        with gin_names.knowing(self._objects):
            return alf_like.load_policy(self.root_dir, checkpoint)

    def model(self, checkpoint: str | int | None = None) -> Any:
        """As `load_model`, also if the algorithm has parts that cannot be imported."""
        with gin_names.knowing(self._objects):
            return alf_like.load_model(self.root_dir, checkpoint)

    def export(self, output: str | Path, checkpoint: str | int | None = None) -> str:
        """As `export_run`, also if the algorithm has parts that cannot be imported."""
        with gin_names.knowing(self._objects):
            return alf_like.export_run(self.root_dir, output, checkpoint)
