"""The stage of reinforcement learning: environments, a collector, replay and a learner."""

import functools
import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from alf_like._capture.step import Captured, CaptureMode
from alf_like._config import gin_session
from alf_like._config.settings import part_of
from alf_like._distributed.actors.rollouts import ActorSettings, RemoteRollouts, is_remote
from alf_like._distributed.actors.worker import Recipe
from alf_like._runtime.agent import Agent
from alf_like._runtime.batches import BatchSource
from alf_like._runtime.batches.replay import ReplayBatches
from alf_like._runtime.batches.unroll import UnrollBatches, observing_step
from alf_like._runtime.collector import Collector, Source, episode_tags
from alf_like._runtime.demonstration_steps import demonstration_steps
from alf_like._runtime.loops.iterations import iteration_loop
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.replay import Replay, attach_sampler
from alf_like._runtime.replay_settings import ReplaySettings, replay_length, replay_window
from alf_like._runtime.rollout import Rollout, RolloutSettings
from alf_like._storage.saver import Saver
from alf_like.algorithms._protocols import Attachments
from alf_like.algorithms.base import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import summary
from alf_like.core._streams import Stream, derive_seed, isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.core.time_step import Window
from alf_like.data.unroll import Unroll
from alf_like.environments import BatchedEnvironment
from alf_like.trainers._evaluation.episodes import (
    Evaluator,
    evaluation_environment,
    evaluation_metrics,
)
from alf_like.trainers._evaluation.match import game_tags, match_for
from alf_like.trainers._session import Session
from alf_like.trainers._stages.games import turns_check
from alf_like.trainers._stages.stage import Hooks, Stage, build_agent, build_learner, capture_mode
from alf_like.trainers.phase import Phase

_log = logging.getLogger(__name__)

_STEPS_PER_EPISODE = 100  # What `_planned_work` assumes where there is no time limit.
_USUAL_ITERATIONS = (OnPolicyAlgorithm.train_iter, OffPolicyAlgorithm.train_iter)

EnvironmentCtor = Callable[..., BatchedEnvironment]


class RLStage(Stage):
    """
    Attributes:
        environment_selectors: The user's configurables that the environment is built from.
    """

    def __init__(self, session: Session, phase: Phase, ctor: EnvironmentCtor, hooks: Hooks) -> None:
        self.phase, self._session, self._config = phase, session, session.config
        self._progress, self._ranks = session.progress, session.ranks
        seed = self._ranks.own_seed(session.start.seed)
        environment = self._environment(ctor, derive_seed(seed, "training"))
        self.agent = agent = build_agent(session, environment._interface)
        self.algorithm = algorithm = agent.algorithm
        if isinstance(algorithm, SupervisedAlgorithm):
            raise ConfigError(
                "the algorithm is supervised. Set TrainerConfig.ml_type = 'sl'.",
                "TrainerConfig.ml_type",
            )
        check = turns_check(agent)
        config, algorithm.num_environments = self._config, environment._whole_size
        self.steps_per_iteration = config.unroll_length * environment._whole_size * self._ranks.size
        window, length = None, 0
        if isinstance(algorithm, OffPolicyAlgorithm):
            window = replay_window(config, algorithm)
            length = replay_length(config, algorithm, window, config.unroll_length)
        self.mode = capture_mode(session, self._planned_work(window, length))
        source = self._source(environment, ctor, derive_seed(seed, "acting"), hooks)
        initial = config.initial_collect_steps if length else 0
        self.collector = Collector(
            agent, source, initial, self._progress, hooks.after_episodes, check
        )
        stream = Stream(derive_seed(seed, "learning"))
        self.replay = None if window is None else self._replay(window, length, stream)
        self._observing = observing_step(agent, self.collector.latest, stream, self.mode)
        self._attach_learner(stream, hooks)
        if config.evaluate:
            self.evaluator = self._evaluator(ctor)

    # Building.

    def _environment(self, ctor: EnvironmentCtor, seed: int) -> BatchedEnvironment:
        """With remote actors, it is only a sample of theirs."""
        sample = {"max_batch_size": 1} if is_remote(self._config) else {}
        earlier = gin_session.calls().keys()
        environment = self._session.enter_context(ctor(seed=seed, **sample))
        called = {selector for _, selector in gin_session.calls().keys() - earlier}
        self.environment_selectors = {name for name in called if not name.startswith("alf_like.")}
        self._session.status.fields["env_name"] = environment._name
        self._session.status.fields["render_modes"] = environment._render_modes()
        return environment

    def _planned_work(self, window: Window | None, length: int) -> float:
        """The number of updates, an acting step counting as a tenth of one."""
        config, steps = self._config, self.steps_per_iteration
        episode_length = self.agent.interface.max_episode_steps or _STEPS_PER_EPISODE
        limits = [
            config.num_iterations,
            config.num_env_steps and config.num_env_steps / steps,
            config.num_episodes and config.num_episodes * episode_length / steps,
        ]
        iterations = min(filter(None, limits), default=math.inf)
        updates = 1 if window is None else config.num_updates_per_train_iter
        if window is not None and config.whole_replay_buffer_training:
            windows = length * self.algorithm.num_environments / window.num_trained
            updates *= max(1, round(windows / config.mini_batch_size))
        return iterations * (updates + config.unroll_length / 10)

    def _source(
        self, environment: BatchedEnvironment, ctor: EnvironmentCtor, seed: int, hooks: Hooks
    ) -> Source:
        config, agent = self._config, self.agent
        settings = part_of(config, RolloutSettings)
        if not is_remote(config):
            return Rollout(agent, environment, settings, Stream(seed), self.mode)
        agent_ctor = functools.partial(
            Agent,
            agent.interface,
            config.algorithm_ctor,
            config._transformer_ctors,
            torch.device("cpu"),
            env_attributes=config.env_attributes,
        )
        defaults, actors = dict(config._algorithm_defaults), part_of(config, ActorSettings)
        recipe = Recipe(agent_ctor, ctor, defaults, settings, self.mode.enabled)
        remote = RemoteRollouts(
            agent, environment, recipe, actors, self._progress, seed, hooks.safe_point
        )
        self._session.callback(remote.close)
        return remote

    def _replay(self, window: Window, length: int, stream: Stream) -> Replay:
        config, shown = self._config, None
        if sources := config._demonstration_sources:
            folders = gin_session.current_configuration().module_folders
            with isolated_streams(derive_seed(self._session.start.seed, "demonstrations")):
                shown = demonstration_steps(sources, self.agent.interface, folders)
        settings, priority = part_of(config, ReplaySettings), part_of(config, PrioritySettings)
        unroll, size, mode = self.collector.latest, config.mini_batch_size, self.mode
        with isolated_streams(derive_seed(self._session.start.seed, "sampler")):
            own = attach_sampler(self.agent, config.sampler_ctor)
        return Replay(
            self.agent, unroll, settings, priority, window, length, size, stream, mode, shown, own
        )

    def _attach_learner(self, stream: Stream, hooks: Hooks) -> None:
        config, agent, collector, replay = self._config, self.agent, self.collector, self.replay
        is_many = config.whole_replay_buffer_training or config.num_updates_per_train_iter > 1
        self.learner = learner = build_learner(
            self._session, agent, self.algorithm, stream, self.mode, bool(replay) and is_many
        )
        unrolls = UnrollBatches(agent, collector.latest, learner)
        self.batches: BatchSource = unrolls
        self.algorithm._attachments = attached = Attachments(
            unroll=collector.unroll if self._observing is None else self._observed_unroll,
            train_from_unroll=functools.partial(learner.train, unrolls),
            finish_iteration=unrolls.finish_iteration,
            is_in_initial_collection=collector.is_in_initial_collection,
            safe_point=hooks.safe_point,
        )
        if replay is not None:
            self.batches = batches = ReplayBatches(agent, replay, stream)
            if self._observing is None and not config.profiling:
                parts = collector, replay, batches, learner, self._progress
                self.loop = iteration_loop(self.algorithm, *parts)
            attached.observe_for_replay = replay.add
            attached.train_from_replay_buffer = functools.partial(learner.train, self.batches)

    def _evaluator(self, ctor: EnvironmentCtor) -> Evaluator:
        config, session, interface = self._config, self._session, self.agent.interface
        match = match_for(interface, config.opponent)
        with isolated_streams():
            seed, size = session.start.seed, config.num_eval_episodes
            environment = session.enter_context(evaluation_environment(ctor, interface, seed, size))
        session.status.fields["render_modes"] = environment._render_modes()  # `play` takes this.
        if match is not None:  # An opponent that cannot play says so now, and not after training.
            with isolated_streams():
                match.begin(environment, 0, [0])
                match.opponents_move(0)
        epsilon, limit = config.epsilon_greedy, config.max_eval_episode_steps
        mode, check = CaptureMode(self.mode.enabled), session.interrupts.check
        return Evaluator(self.agent, environment, epsilon, limit, mode, check, match=match)

    # Running.

    def _observed_unroll(self) -> Unroll:
        unroll = self.collector.unroll()
        assert self._observing is not None
        self._observing()
        return unroll

    def _optional_parts(self) -> dict[str, Any]:
        parts = self.replay.optional_parts() if self.replay else {}
        return parts | ({"observing": self._observing} if self._observing else {})

    def _saved_parts(self) -> dict[str, Any]:
        evaluating = {"evaluating": self.evaluator.acting} if self._config.evaluate else {}
        return self._optional_parts() | evaluating

    @property
    def captured(self) -> list[Captured]:
        between = [part for part in self._optional_parts().values() if isinstance(part, Captured)]
        return [*self.collector.source.captured, *between, self.learner.update]

    @property
    def moment(self) -> str:
        return f"at {self._progress.env_steps:,} steps"

    def trace(self) -> None:
        is_given = isinstance(self.batches, ReplayBatches) and self.batches.draws_ahead
        if type(self.algorithm).train_iter in _USUAL_ITERATIONS and not is_given:
            self.learner.trace(self.batches)
        for step in self.captured[:-1]:
            step.trace()

    def tags(self) -> list[str]:
        """All that `stop_metric` may name."""
        averages = episode_tags(self.agent.interface.info_keys)
        measured = (*averages, "Metrics/InitialValue", *game_tags(self.agent.interface))
        evaluated = [f"eval/{tag}" for tag in measured if self._config.evaluate]
        return evaluated + [f"train/{tag}" for tag in (*averages, *self._counts())]

    def _counts(self) -> dict[str, float]:
        counts: dict[str, float] = {
            "Metrics/NumberOfEpisodes": self._progress.episodes,
            "Metrics/EnvironmentSteps": self._progress.env_steps,
        }
        if self.replay is not None:
            counts["replay/size"] = self._ranks.sums(self.replay.buffer.size)[0]
        return counts

    def metrics(self) -> dict[str, float]:
        return {**self.collector.averages, **self._counts()}

    def settled_metrics(self) -> dict[str, float]:
        window = self.collector.recent_episodes
        if len(window) == window.maxlen:
            return self.metrics()
        return (
            dict.fromkeys(episode_tags(self.agent.interface.info_keys), math.nan) | self._counts()
        )

    def evaluate(self) -> tuple[dict[str, float], float]:
        evaluator, session = self.evaluator, self._session
        seed = derive_seed(session.start.seed, "evaluation", self._progress.iteration)
        evaluator.epsilon_greedy = self._config.epsilon_greedy
        count, rank, size = self._config.num_eval_episodes, self._ranks.rank, self._ranks.size
        start, stop = (-(-count * n // size) for n in (rank, rank + 1))
        shares = session.interrupts.gather(lambda: list(evaluator.episodes(stop, seed, start)))
        for name, pixels in evaluator.pictures.items():
            summary.image(name, pixels)
        if num_cut_off := self._ranks.sums(evaluator.num_cut_off)[0]:
            _log.info(
                "%d evaluation episodes were cut off (TrainerConfig.max_eval_episode_steps).",
                num_cut_off,
            )
        results = evaluation_metrics(itertools.chain(*shares))
        return results, results["Metrics/AverageReturn"]

    # Resuming.

    def after_restore(self, saver: Saver) -> list[str]:
        replay, reasons = self.replay, [*self.collector.source.inexact]
        reasons += replay.samplers.inexact if replay else ()
        if replay is not None and replay.demonstrations is not None:
            reasons += replay.demonstrations.inexact
        if saver.lost_replay is not None or saver.saved_ranks < self._ranks.size:
            self.collector.collect_initial_steps_again()
        if saver.lost_replay is not None:
            reasons.append(f"the replay buffer starts empty, as {saver.lost_replay}")
        elif replay is not None and replay.buffer.size and saver.saved_ranks > self._ranks.size:
            reasons.append("the replay of the ranks that have left is dropped")
        return reasons

    def state_dict(self) -> dict[str, Any]:
        parts = self._saved_parts()
        return super().state_dict() | {name: part.state_dict() for name, part in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, part in self._saved_parts().items():
            if name in state:
                part.load_state_dict(state[name])
