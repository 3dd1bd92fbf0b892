"""`alf_like.load_policy`."""

import os
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch

from alf_like._capture.step import Captured, mode_for_loaded
from alf_like._config import gin_session
from alf_like._runtime.actor import Actor
from alf_like.core import summary
from alf_like.core._table import Table, copy_into
from alf_like.core.errors import TrainingError
from alf_like.core.specs import action_mask
from alf_like.core.time_step import StepType
from alf_like.environments._actions import converter
from alf_like.environments._observations import Observations
from alf_like.environments._spaces import blank
from alf_like.workflow._arguments import from_arguments
from alf_like.workflow._loading import Loaded, loaded_run


class Policy:
    """A trained agent for one environment, from raw observations to the environment's actions.

    Attributes:
        algorithm: The algorithm, with its weights.
        iteration: The iteration of the checkpoint.
    """

    def __init__(self, loaded: Loaded) -> None:
        agent = self._agent = loaded.agent
        self.algorithm = agent.algorithm
        self.iteration = loaded.iteration
        self._bindings = gin_session.keeping_bindings()
        self._table = Table(agent.interface.time_step_spec, (1,))
        self._observations = Observations(
            agent.interface, self._table.arrays.observation, self._place
        )
        self._convert_actions = converter(agent.interface.action_space)
        self._actor = Actor(agent, 1)
        mode = mode_for_loaded(loaded.config.compile is not False)
        self._acting = Captured("the policy", self._decide, agent, None, mode)
        self.reset()

    def reset(self) -> None:
        """Start a new episode: forget the recurrent state and the stacked frames."""
        self._table.bytes[...] = 0
        self._table.arrays.step_type[0] = StepType.FIRST
        self._table.arrays.discount[0] = 1
        self._num_steps = 0

    def _decide(self, *_: object) -> None:
        self._actor.act(self.algorithm.predict_step)

    def _act(self) -> None:
        if self._actor.bytes.is_inference():  # Loaded in inference mode, it cannot leave that.
            return self._decide()
        try:
            with torch.inference_mode(False):  # So one graph serves callers in every mode.
                self._acting()
        except TrainingError as error:
            error.add_note("For a loaded policy, pass compile=False to load_policy.")
            raise

    def _place(self, row: int) -> str:
        return f"the caller, at step {self._num_steps} of the episode,"

    def _observe(self, observation: Any, reward: Any) -> None:
        try:
            self._observations.write(0, observation)
            self._observations.check()
        except TrainingError as error:
            raise ValueError(f"{error} Pass one observation, as the environment gave it.") from None
        self._table.arrays.reward[0] = reward
        self._actor.observe(self._table)

    def act(self, observation: Any, reward: Any = 0.0) -> Any:
        """The greedy action, for `env.step`. `reward` is for algorithms that look at it."""
        self._observe(observation, reward)
        with self._bindings(), summary._recording_to(None):
            self._act()
        self._table.arrays.step_type[0] = StepType.MID
        self._num_steps += 1
        copy_into(self._table.arrays.prev_action, self._actor.action)
        return self._convert_actions(self._actor.action)[0]

    def value(self, observation: Any, reward: Any = 0.0) -> float:
        """V(s), or Q(s, greedy action), for the observation that `act` would be given next."""
        history = self._actor.table.bytes.copy()
        self._observe(observation, reward)
        with self._bindings(), summary._recording_to(None), torch.no_grad():
            value = self.algorithm.predict_value(*self._actor.inputs())
            number = None if value is None else float(value[0])
        self._actor.table.bytes[...] = history
        if number is None:
            raise NotImplementedError(f"{type(self.algorithm).__name__} has no predict_value")
        return number


class _TeamPolicy(Policy):
    """Takes and gives dictionaries by agent. An agent that is left out has left the episode."""

    def reset(self) -> None:
        super().reset()
        self._shown = blank(self._agent.interface.observation_space)
        self._present: Set[str] = set()

    def _whole(self, observation: Any, reward: Any) -> tuple[Any, Any]:
        """The observation and the rewards of the whole environment."""
        names = self._agent.interface.agents
        given = (
            {str(k): v for k, v in observation.items()} if isinstance(observation, Mapping) else {}
        )
        state = {"global_state": given.pop("global_state")} if "global_state" in given else {}
        if not isinstance(observation, Mapping) or given.keys() - set(names):
            raise ValueError(f"pass a dictionary of observations by agent. The agents are {names}.")
        for name, own in given.items():
            has_mask = action_mask(self._shown["agents"][name]) is not None
            if has_mask and action_mask(own) is None:
                raise ValueError(
                    f"the observation of {name!r} needs an 'action_mask'. If the environment has "
                    "it in `info`, pass {'observation': ..., 'action_mask': ...}."
                )
        acting = {name: StepType.MID if name in self._present else StepType.FIRST for name in given}
        step_types = [acting.get(name, StepType.LAST) for name in names]
        whole = self._shown | state | {"agents": self._shown["agents"] | given}
        whole |= {"step_types": step_types, "discounts": [name in given for name in names]}
        if isinstance(reward, Mapping):
            rewards = {str(agent): value for agent, value in reward.items()}
            reward = [rewards.get(name, 0.0) for name in names]
        return whole, reward

    def act(self, observation: Any, reward: Any = 0.0) -> Any:
        whole, rewards = self._whole(observation, reward)
        actions = super().act(whole, rewards)
        self._shown, self._present = whole, set(map(str, observation))
        return {agent: actions[str(agent)] for agent in observation if str(agent) in actions}

    def value(self, observation: Any, reward: Any = 0.0) -> float:
        """The sum over these agents."""
        whole, rewards = self._whole(observation, reward)
        if "global_state" in whole and "global_state" not in observation:
            raise ValueError(
                "this critic sees the global state. Pass `observations | {'global_state': "
                "env.state()}`, or the observations again there if the environment has no state."
            )
        return super().value(whole, rewards)


def _policy_of(loaded: Loaded) -> Policy:
    return (_TeamPolicy if loaded.agent.interface.groups else Policy)(loaded)


def load_policy(
    root_dir: str | os.PathLike[str],
    checkpoint: str | int = "latest",
    *,
    algorithm: Callable[..., Any] | None = None,
    **settings: Any,
) -> Policy:
    """The policy of a run, at its `"latest"` or `"best"` checkpoint, or at an iteration.

    Of the folder of `train --seeds`, it is the best seed's.
    After its first 50 actions it is compiled, unless the run or `settings` have `compile=False`.
    If the run has parts that cannot be imported, pass them as you did to `train`: the `algorithm`,
    or the `data_transformer_ctor` among the `settings`.
    """
    given = from_arguments(algorithm, None, None, settings)
    with loaded_run(root_dir, checkpoint, given=given) as loaded:
        return _policy_of(loaded)
