"""Runs a policy for whole episodes, without changing anything about it."""

import copy
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._capture.step import Captured, CaptureMode
from alf_like._config import gin_session
from alf_like._runtime.actor import Actor, Decide
from alf_like._runtime.agent import Agent
from alf_like._runtime.collector import episode_metrics
from alf_like.core import summary
from alf_like.core._configurable import using_defaults
from alf_like.core._streams import derive_seed
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten_with_names, map_structure
from alf_like.core.specs import is_game
from alf_like.core.time_step import AlgStep, TimeStep
from alf_like.environments._spaces import Interface
from alf_like.environments.batched import BatchedEnvironment, _Episode
from alf_like.ops.masking import _where_rows
from alf_like.trainers._evaluation.match import Match

DEFAULT_EPISODE_CAP = 10_000
_EVAL_BATCH_SIZE = 10

_Played = tuple[_Episode, float | None]


def evaluation_policy(agent: Agent, epsilon_greedy: float) -> Decide:
    """Greedy, but with chance `epsilon_greedy` each action is sampled as in training."""
    algorithm = agent.algorithm

    def decide(time_step: TimeStep, state: Nest) -> AlgStep:
        step = algorithm.predict_step(time_step, state)
        samples = torch.rand(len(time_step.discount), device=agent.device) < epsilon_greedy
        sampled = algorithm.rollout_step(time_step, state).output
        chosen = map_structure(functools.partial(_where_rows, samples), sampled, step.output)
        return step._replace(output=chosen)

    return decide if epsilon_greedy else algorithm.predict_step


class Evaluator:
    """Plays episodes in rounds, one on each environment, so short ones are not favoured.

    Args:
        max_episode_steps: Where to cut an episode off. Unset, that is `DEFAULT_EPISODE_CAP` for an
            environment without a time limit.
        after_step: Called after each step. It may raise to give up.
        on_time_step: Called with an environment's row for each time step of an episode that counts.
        mode: Whether acting is compiled.
        match: In a game, who plays the other side. Returns are then the policy's own.

    Attributes:
        pictures: The first image of each name that the environments have given to `summary`.
    """

    def __init__(
        self,
        agent: Agent,
        environment: BatchedEnvironment,
        epsilon_greedy: float,
        max_episode_steps: int | None,
        mode: CaptureMode,
        after_step: Callable[[], None] = lambda: None,
        on_time_step: Callable[[int], None] | None = None,
        match: Match | None = None,
    ) -> None:
        self._match = match
        self._agent = agent
        self._environment = environment
        self.epsilon_greedy = epsilon_greedy
        has_limit = environment._interface.max_episode_steps is not None
        self._cap = max_episode_steps or (None if has_limit else DEFAULT_EPISODE_CAP)
        self._after_step = after_step
        self._on_time_step = on_time_step
        self.num_cut_off = 0
        self.pictures: dict[str, Any] = {}
        with leaving_no_trace(agent):
            self._actor = actor = Actor(agent, environment.batch_size)

        def act(epsilon: float, _: None) -> None:
            actor.act(evaluation_policy(agent, epsilon))

        self.acting = Captured("evaluation", act, agent, None, mode)

    def episodes(self, count: int, seed: int, start: int = 0) -> Iterator[_Played]:
        """Episodes `start` to `count - 1`, each with the value of its first state.

        Each has a seed of its own.
        """
        size = self._environment.batch_size
        self.num_cut_off, self.pictures = 0, {}
        with leaving_no_trace(self._agent, seed + start), summary._recording_to(None):
            for first in range(start, count, size):
                seeds = [derive_seed(seed, "episode", first + row) for row in range(size)]
                self._environment._reset(seeds)
                if self._match is not None:
                    self._match.begin(self._environment, first, seeds)
                yield from self._play_round(min(size, count - first))

    def _play_round(self, count: int) -> Iterator[_Played]:
        environment, match = self._environment, self._match
        actor = self._actor
        actor.start_afresh()
        environment._finished.clear()
        actor.observe(environment._table)
        with torch.no_grad():
            value = self._agent.algorithm.predict_value(*actor.inputs())
        values = [None] * count if value is None else value.tolist()
        totals = np.zeros(environment.batch_size)
        done: dict[int, _Episode] = {}
        length = 0
        self._show(count, done)
        while len(done) < count and length != self._cap:
            self.acting(self.epsilon_greedy)
            playing = [row for row in range(count) if row not in done]
            signs = np.ones(len(totals)) if match is None else match.answer(actor.action, playing)
            with summary._recording_to(self._keep_picture):
                environment._step(actor.action)
            actor.observe(environment._table)
            self._show(count, done)
            length += 1
            rewards = environment._table.arrays.reward.reshape(len(totals), -1).sum(1)
            totals[playing] += (signs * rewards)[playing]
            for episode in environment._finished:
                if episode.env_id < count:
                    done.setdefault(episode.env_id, episode)
            environment._finished.clear()
            self._after_step()
        self.num_cut_off += count - len(done)
        has_success = any("SuccessRate" in episode.extras for episode in done.values())
        extras = {"SuccessRate": 0.0} if has_success else {}
        for row in range(count):
            total = float(totals[row])
            episode = done.get(row) or _Episode(row, total, length, extras)
            if match is not None:
                results = episode.extras | match.results(row, total)
                episode = episode._replace(total_reward=total, extras=results)
            yield episode, values[row]

    def _keep_picture(self, item: summary._Item) -> None:
        if item.kind == "image" and item.name not in self.pictures:
            self.pictures[item.name] = copy.deepcopy(item.value)

    def _show(self, count: int, done: dict[int, _Episode]) -> None:
        if self._on_time_step is not None:
            for row in range(count):
                if row not in done:
                    self._on_time_step(row)


def evaluation_metrics(played: Iterable[_Played]) -> dict[str, float]:
    episodes, values = zip(*played)
    has_values = values[0] is not None
    initial_value = {"Metrics/InitialValue": statistics.fmean(values)} if has_values else {}
    return episode_metrics(episodes) | initial_value


def evaluation_environment(
    ctor: Callable[..., BatchedEnvironment],
    trained_on: Interface,
    seed: int,
    max_batch_size: int,
    **arguments: Any,
) -> BatchedEnvironment:
    """The environment of the scope `eval/`, which must look to the policy like the training one."""
    defaults = {"create_environment.num_parallel_environments": _EVAL_BATCH_SIZE}
    if is_game(trained_on.observation_spec):  # An opponent looks at the environments themselves.
        arguments["num_workers"] = 0
    with gin_session.scoped("eval"), using_defaults(defaults):
        environment = ctor(
            seed=derive_seed(seed, "evaluation"), max_batch_size=max_batch_size, **arguments
        )
    theirs, ours = _spaces(environment._interface), _spaces(trained_on)
    same_spaces = theirs.replace("unbounded ", "") == ours.replace("unbounded ", "")
    if not same_spaces or environment._interface.info_keys != trained_on.info_keys:
        environment.close()
        raise ConfigError(
            "the evaluation environment must have the spaces and info_keys of the training one. "
            f"There, {theirs}; in training, {ours}.",
            "eval/create_environment.env_name",
        )
    return environment


def _spaces(interface: Interface) -> str:
    specs = {
        name: getattr(interface, f"{name}_spec") for name in ("observation", "action", "reward")
    }
    parts = [f"{name} is {spec}" for name, spec in flatten_with_names(specs)]
    return ", ".join([*parts, *(f"group {g} is {names}" for g, names in interface.groups.items())])
