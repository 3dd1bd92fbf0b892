"""`Phase`: one stretch of a run, with its own budget, frozen modules and optimizer."""

from collections.abc import Sequence
from typing import Annotated

from alf_like._config import gin_session
from alf_like.core._configurable import configurable
from alf_like.core.checks import PositiveCount, Range
from alf_like.core.errors import ConfigError
from alf_like.optimizers import Optimizer


@configurable
class Phase:
    """An item of `TrainerConfig.phases`. Its optimizers start afresh, and so do all schedules.

    Args:
        num_epochs: Its length. The last phase goes on to the end of the run's budget, which is by
            default the sum of them all.
        frozen: Submodules or parameters of the algorithm that stay as they are, running statistics
            included, such as `['model.encoder']`.
        optimizer: The rule to use in place of each of the algorithm's own.
        mini_batch_size: For a supervised phase, in place of `TrainerConfig`'s.
        algorithm: In an RL run, makes the phase supervised. It names the attribute of the
            algorithm that holds the `SupervisedAlgorithm` to train.
        name: For the logs. By default its gin scope.
        num_updates: In an RL run, makes the phase offline: so many updates on
            `TrainerConfig.offline_data`.
    """

    def __init__(
        self,
        num_epochs: PositiveCount | None = None,
        frozen: Sequence[str] = (),
        optimizer: Optimizer | None = None,
        mini_batch_size: Annotated[int, Range(1, 10_000_000)] | None = None,
        algorithm: str | None = None,
        name: str | None = None,
        num_updates: PositiveCount | None = None,
    ) -> None:
        if num_updates and (num_epochs or algorithm):
            raise ConfigError(
                "Phase.num_updates is for an offline phase, and num_epochs and algorithm are for a "
                "supervised one. Unset the one or the others.",
                "Phase.num_updates",
            )
        self.num_updates = num_updates
        self.num_epochs = num_epochs
        self.frozen = frozen
        self.optimizer = optimizer
        self.mini_batch_size = mini_batch_size
        self.algorithm = algorithm
        self.name = name or "/".join(gin_session.scope())

    @property
    def _length(self) -> int:
        """In iterations. 0 for one that lasts to the end of the run."""
        return self.num_epochs or self.num_updates or 0
