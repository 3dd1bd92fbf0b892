"""What every batch of environments offers, wherever it runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from alf_like.core._table import Table
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import TimeStep
from alf_like.environments._spaces import Interface


class _Episode(NamedTuple):
    """A finished episode. `extras` has `SuccessRate` and the `info_keys`, where reported."""

    env_id: int
    total_reward: float
    length: int
    extras: dict[str, float]


class BatchedEnvironment:
    """Environments that step together. Each resets itself on the step after its episode ends."""

    def __init__(self, interface: Interface, batch_size: int, table: Table | None = None) -> None:
        self.batch_size = batch_size
        self._name: str | None = None
        self._whole_size = batch_size  # Before `max_batch_size` has limited it.
        self._modules: Sequence[str] = ()  # Another process imports these to make such a batch.
        self._interface = interface
        self._table = table or Table(interface.time_step_spec, (batch_size,))
        self._finished: list[_Episode] = []  # Whoever steps the batch empties this.

    def observation_spec(self) -> Nest:
        return self._interface.observation_spec

    def action_spec(self) -> Nest:
        return self._interface.action_spec

    def reward_spec(self) -> TensorSpec:
        return self._interface.reward_spec

    def reset(self, seeds: Sequence[int] | None = None) -> TimeStep:
        """Start a new episode everywhere, with a seed for each environment if given."""
        if seeds is not None and len(seeds) != self.batch_size:
            raise ValueError(f"give {self.batch_size} seeds, one for each environment")
        self._reset([None] * self.batch_size if seeds is None else [int(seed) for seed in seeds])
        return self.current_time_step()

    def step(self, action: Any) -> TimeStep:
        def checked(spec: TensorSpec, given: Any) -> np.ndarray:
            array, shape = np.asarray(given), (self.batch_size, *spec.shape)
            if array.shape != shape:
                raise ValueError(f"the actions must have the shape {shape}, not {array.shape}")
            return array

        actions = map_structure(checked, self.action_spec(), action)
        self._finished.clear()
        self._step(actions)
        return self.current_time_step()

    def current_time_step(self) -> TimeStep:
        return map_structure(lambda leaf: leaf.clone(), self._table.tensors)

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reset(self, seeds: Sequence[int | None]) -> None:
        raise NotImplementedError

    def _step(self, actions: Nest) -> int:
        """Write the next time steps into the table. Returns how many were not fillers."""
        raise NotImplementedError

    def _save(self) -> list[dict[str, Any]]:
        """The state of each environment, as plain data."""
        raise NotImplementedError

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        """Go back to `states`, and say why for each environment that could not.

        Such an environment ends its episode as if at a time limit, so no transition is false.
        """
        raise NotImplementedError

    def _set_attributes(self, values: Mapping[str, float]) -> None:
        """Set them in each environment, or in the wrapper that has them."""
        raise ConfigError(
            "TrainerConfig.env_attributes needs single environments. Use "
            "create_environment.backend = 'gymnasium'.",
            "TrainerConfig.env_attributes",
        )

    def _single(self) -> Any:
        """The first environment with its wrappers, if it is an object in this process."""
        return None

    def _unwrapped(self, row: int) -> Any:
        """One environment without its wrappers, if it is an object in this process."""
        return None

    def _render_modes(self) -> list[str]:
        return []

    def _render(self) -> Any:
        """What the first environment's `render` returns."""
        raise NotImplementedError
