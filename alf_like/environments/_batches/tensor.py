"""A batch that a `TensorEnvironment` steps. It works on fixed tensors, so that it compiles."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like.core._streams import Stream, derive_seed
from alf_like.core.errors import ConfigError, TrainingError, _suggest
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.time_step import StepType
from alf_like.environments._agents.tensor import TensorTeam
from alf_like.environments._batches.in_process import LARGEST_REWARD, InProcessEnvironment
from alf_like.environments._batches.tensor_values import TensorValues
from alf_like.environments._saving.attributes import copy_layers
from alf_like.environments._saving.resumable import restore_saved, why_lost
from alf_like.environments._spaces import Interface, groups_of
from alf_like.environments._twins import Twin
from alf_like.environments.batched import _Episode
from alf_like.environments.tensor import TensorEnvironment
from alf_like.ops.masking import _where_rows

_UNREPORTED = -np.inf


class TensorBatch(InProcessEnvironment):
    """`advance` takes a step without reading any value, and `settle` follows up on a run of them.

    Attributes:
        is_sound: Whether the last step's values fit the spaces. If not, take no further step.
        num_steps: How many steps it has taken since `settle`.
        num_ended: How many episodes have ended in those.
    """

    def __init__(
        self,
        make: Callable[[], TensorEnvironment],
        size: int,
        seed: int,
        info_keys: tuple[str, ...],
    ) -> None:
        self._make, self._stream = make, Stream(derive_seed(seed, "environment"))
        self._device: torch.device | None = None
        with self._stream:
            self._env = env = make()
        shape = () if env.reward_space is None else env.reward_space.shape or ()
        spaces = env.observation_space, env.action_space
        limit, name = env.max_episode_steps, type(self._own).__name__
        interface = Interface.of_spaces(*spaces, shape, info_keys, limit, groups_of(env))
        super().__init__(interface, range(size), name)
        self._values = TensorValues(interface, size, name)
        self._now = self._table.tensors
        self._totals = list(map(torch.from_numpy, (self._has_ended, self._returns, self._lengths)))
        names = ["SuccessRate", *(name for key in info_keys for name in (key, f"{key}_sum"))]
        names += interface.group_returns
        self._reported = {
            name: torch.full((size,), _UNREPORTED, dtype=torch.float64) for name in names
        }
        self._counts = np.zeros(3, np.int64)
        self.num_steps, self._num_fillers, self.num_ended = torch.from_numpy(self._counts)
        self.is_sound = torch.ones((), dtype=torch.bool)
        self._is_sound = self.is_sound.numpy()
        self._state: Nest = None
        self.prepare(1, torch.device("cpu"))
        self._reset([None] * size)

    @property
    def _own(self) -> Any:
        """The user's, which holds all attributes."""
        return self._env.inner if isinstance(self._env, TensorTeam) else self._env

    def _single(self) -> Any:
        return self._own

    def prepare(self, most_steps: int, device: torch.device) -> None:
        """For up to `most_steps` calls of `advance` in a row, with the state on `device`."""
        columns = len(self._totals) + len(self._reported)
        self._log = torch.zeros(most_steps, columns, self.batch_size, dtype=torch.float64)
        self._logged = self._log.numpy()
        if device.type != "cpu":
            self._device = device
            with self._stream, device:
                self._env = self._make()
            self._state = map_structure(lambda leaf: leaf.to(device), self._state)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Tensors that the environment makes are on the device of its state."""
        return self._device or contextlib.nullcontext()

    def _fresh(self, size: int, stream: Stream | None = None) -> Nest:
        with stream or contextlib.nullcontext(), self._on_device():
            return self._values.first_state(self._env.reset(size), size)

    @torch.no_grad()
    def _reset(self, seeds: Sequence[int | None]) -> None:
        given = [seed for seed in seeds if seed is not None]
        if given:  # An episode's start does not depend on the size of the batch.
            self._stream = Stream(derive_seed(*given))
            starts = [self._fresh(1, Stream(seed)) for seed in given]
            state = map_structure(lambda *rows: torch.cat(rows), *starts)
        else:
            state = self._fresh(self.batch_size, self._stream)
        if self._state is None:
            self._state = map_structure(
                lambda leaf: leaf.clone(memory_format=torch.contiguous_format), state
            )
        map_structure(Tensor.copy_, self._state, state)
        for row in self._ids:
            self._start_episode(row)
        for key in self._interface.info_keys:
            self._arrays.env_info[key][:] = 0
        for total in self._reported.values():
            total.fill_(_UNREPORTED)
        self._observe_in_python()

    def _observe_in_python(self) -> None:
        """With the checks and the errors of any other environment."""
        with self._stream, self._on_device():
            self._write_observation(..., self._env.observe(self._state))
        self._check_observations()

    @torch.no_grad()
    def advance(self, action: Nest) -> None:
        """Write the next time steps into the table. An episode that has ended starts anew."""
        values, is_new = self._values, self._totals[0].clone()
        attributes = dict(vars(self._own))
        fresh, restarts = self._fresh(self.batch_size), is_new.to(self._device)
        values.check_reset_keeps_nothing(attributes, vars(self._own))

        def unless_new(state: Nest) -> Nest:
            return map_structure(lambda a, b: _where_rows(restarts, a, b), fresh, state)

        given = map_structure(lambda part: part.to(self._device), values.action(action))
        with self._on_device():
            # So it never steps a state that has ended. What such rows give is dropped.
            stepped = self._env.step(unless_new(self._state), given)
            state, reward, terminated, info = values.stepped(stepped, fresh)
            state = unless_new(state)
            observation = self._env.observe(state)
        map_structure(Tensor.copy_, self._state, state)
        fits = values.store_observation(observation, self._now.observation)
        if fits is None:  # Such as a NumPy array. If it does not fit at all, this says why.
            self._write_observation(..., observation)
            self._check_observations()
        reward = _where_rows(is_new, reward.new_zeros(()), reward)
        is_finite = (reward.abs() < LARGEST_REWARD).all()
        self.is_sound.copy_(is_finite if fits is None else is_finite & fits)
        self._now.reward.copy_(reward)
        for slot, part in zip(flatten(self._now.prev_action), flatten(action)):
            slot.copy_(_where_rows(is_new, part.new_zeros(()), part))
        self._note_infos(is_new, info)
        self._count(is_new, reward, terminated & ~is_new)

    def _note_infos(self, is_new: Tensor, info: dict[str, Tensor]) -> None:
        if "is_success" in info:
            self._reported["SuccessRate"].copy_(info["is_success"] != 0)
        for name in self._group_returns:
            self._reported[name].copy_(info[name])
        for key in (key for key in self._interface.info_keys if key in info):
            value, total = torch.where(is_new, 0, info[key]), self._reported[f"{key}_sum"]
            self._now.env_info[key].copy_(value)
            self._reported[key].copy_(value)
            total.copy_(torch.where(is_new | (total == _UNREPORTED), 0, total) + value)

    def _count(self, is_new: Tensor, reward: Tensor, terminated: Tensor) -> None:
        (has_ended, returns, lengths), limit = self._totals, self._interface.max_episode_steps
        gain = reward.double().reshape(self.batch_size, -1).sum(1)
        returns.copy_(torch.where(is_new, 0, returns + gain))
        lengths.copy_(torch.where(is_new, 0, lengths + 1))
        has_ended.copy_(terminated if limit is None else terminated | (lengths >= limit))
        later = torch.where(has_ended, int(StepType.LAST), int(StepType.MID))
        self._now.step_type.copy_(torch.where(is_new, int(StepType.FIRST), later))
        self._now.discount.copy_(~terminated)
        totals = torch.stack([each.double() for each in (*self._totals, *self._reported.values())])
        self._log.index_copy_(0, self.num_steps.view(1), totals.unsqueeze(0))
        self.num_steps.add_(1)
        self._num_fillers.add_(is_new.long().sum())
        self.num_ended.add_(has_ended.long().sum())

    def settle(self) -> int:
        """Note the episodes that have ended. Returns how many of the steps were not fillers."""
        num_steps, num_fillers, num_ended = self._counts.tolist()
        self._counts.fill(0)
        if not self._is_sound:
            self._refuse()
        if num_ended:
            steps, rows = self._logged[:num_steps, 0].nonzero()
            for row, totals in zip(rows.tolist(), self._logged[steps, 1:, rows].tolist()):
                extras = {
                    n: value for n, value in zip(self._reported, totals[2:]) if value != _UNREPORTED
                }
                self._finished.append(_Episode(row, totals[0], int(totals[1]), extras))
        return num_steps * self.batch_size - num_fillers

    def _refuse(self) -> None:
        for row, reward in enumerate(self._arrays.reward):
            if not np.abs(reward).max() < LARGEST_REWARD:
                raise self._non_finite_reward(row, reward)
        self._check_observations()
        self._observe_in_python()  # The table's types may not have held the value.
        raise TrainingError(
            f"{type(self._own).__name__}.observe gave a value that is no whole number within its "
            "observation_space. Correct the value, or declare a space that holds it."
        )

    def _step(self, actions: Nest) -> int:
        like = self._now.prev_action
        with self._stream:
            self.advance(map_structure(lambda x, y: torch.tensor(y, dtype=x.dtype), like, actions))
        return self.settle()

    @property
    def num_about_to_restart(self) -> int:
        return int(np.count_nonzero(self._has_ended))

    def end_episodes(self) -> None:
        """The next step starts new ones, and these do not count."""
        self._has_ended[:] = True

    def _save(self) -> list[dict[str, Any]]:
        opaque: list[str] = []
        tensors = [leaf.clone() for leaf in flatten((self._state, self._reported))]
        whole = {"layers": copy_layers(self._own, opaque), "opaque": opaque, "tensors": tensors}
        states = [self._save_row(row) for row in self._ids]
        states[0]["tensor"] = whole | {"stream": self._stream.state_dict()}
        return states

    def _restore(self, states: Sequence[dict[str, Any]]) -> list[str]:
        for row, state in enumerate(states):
            self._restore_row(row, state)
        whole = states[0].get("tensor", {"problem": "they were saved by another backend"})
        try:
            restore_saved(self._own, whole)
            own = flatten((self._state, self._reported))
            if [leaf.shape for leaf in own] != [leaf.shape for leaf in whole["tensors"]]:
                raise ValueError("the state has other shapes now")
        except Exception as error:
            for row in self._ids:
                self._cut_off(row)
            return [f"all environments start new episodes: {why_lost(error)}"]
        map_structure(Tensor.copy_, own, whole["tensors"])
        self._stream.load_state_dict(whole["stream"])
        return [f"{name} is not plain data, so it was not saved" for name in whole["opaque"]]

    def _set_attributes(self, values: Mapping[str, float]) -> None:
        """Each becomes a tensor, so that compiled code follows it."""
        for name, value in values.items():
            if not hasattr(self._own, name):
                raise ConfigError(
                    f"TrainerConfig.env_attributes has '{name}', which is no attribute of the "
                    "environment."
                    + (_suggest(name, dir(self._own)) or " Set it in the constructor."),
                    "TrainerConfig.env_attributes",
                )
            old = getattr(self._own, name)
            if isinstance(old, Tensor) and old.is_floating_point() and name in vars(self._own):
                old.fill_(value)
            else:
                setattr(self._own, name, torch.tensor(value, device=self._device))

    def _render_modes(self) -> list[str]:
        """A twin is shown by its original."""
        return list(self._env.metadata["render_modes"]) if isinstance(self._env, Twin) else []

    def close(self) -> None:
        pass
