"""Callbacks that copy a run's scalars and configuration to an experiment tracker."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from alf_like.core._configurable import configurable
from alf_like.core.checks import Positive
from alf_like.trainers._reporting.tracker_link import TrackerLink
from alf_like.trainers.callbacks import Callback, _built


class _Tracker(Callback):
    """It holds only its arguments between runs, so it can be pickled and used again."""

    _link: TrackerLink | None = None

    def __init__(self, library: str, timeout: float, **arguments: Any) -> None:
        self._library, self._timeout, self._arguments = library, timeout, arguments

    def on_start(self, trainer: Any) -> None:
        if trainer.rank == 0:
            session, name = trainer._session, type(self).__name__
            self._link = TrackerLink(session, name, self._library, self._arguments, self._timeout)
            session.callback(setattr, self, "_link", None)

    def on_scalars(self, trainer: Any, scalars: dict[str, float], step: int) -> None:
        if self._link is not None:  # A run can be stopped before it has started.
            self._link.note_written()


@configurable
class WandbLogger(_Tracker):
    """Logs to Weights & Biases. What is left unset follows the `WANDB_*` environment variables.

    Args:
        name: By default that of the run's folder.
        mode: An offline run is written to `wandb/` in the run's folder.
        timeout: How many seconds W&B may take to answer.
    """

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        mode: Literal["online", "offline"] | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] | None = None,
        timeout: Positive = 30.0,
    ) -> None:
        names = {"project": project, "name": name, "entity": entity, "group": group}
        super().__init__("wandb", timeout, mode=mode, tags=tags, **names)


@configurable
class MlflowLogger(_Tracker):
    """Logs to MLflow.

    Args:
        experiment: By default `MLFLOW_EXPERIMENT_NAME`, or else `Default`.
        name: By default that of the run's folder.
        tracking_uri: By default `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`.
        timeout: How many seconds MLflow may take to answer.
    """

    def __init__(
        self,
        experiment: str | None = None,
        name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
        timeout: Positive = 30.0,
    ) -> None:
        names = {"experiment": experiment, "name": name, "tracking_uri": tracking_uri}
        super().__init__("mlflow", timeout, tags=dict(tags or {}), **names)


def _catch_up(trainer: Any) -> None:
    """For a run that had finished before this command: its trackers may have missed the end."""
    for item in trainer.config.callbacks:
        if issubclass(item if inspect.isclass(item) else type(item), _Tracker):
            _built(item).on_start(trainer)
