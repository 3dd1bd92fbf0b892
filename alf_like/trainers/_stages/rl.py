"""The stage of reinforcement learning: environments, a collector, replay and a learner."""

import functools
import math
from typing import Any

import torch

from alf_like._capture.step import Captured
from alf_like._config.settings import part_of
from alf_like._distributed.actors.rollouts import ActorSettings, RemoteRollouts, is_remote
from alf_like._distributed.actors.worker import Recipe
from alf_like._runtime.agent import Agent
from alf_like._runtime.batches import BatchSource
from alf_like._runtime.batches.replay import ReplayBatches
from alf_like._runtime.batches.unroll import UnrollBatches, observing_step
from alf_like._runtime.collector import Collector, Source, episode_tags
from alf_like._runtime.loops.iterations import iteration_loop
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.replay import Replay
from alf_like._runtime.replay_settings import ReplaySettings, replay_length, replay_window
from alf_like._runtime.rollout import Rollout, RolloutSettings
from alf_like._storage.saver import Saver
from alf_like.algorithms._protocols import Attachments
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.core._streams import Stream, derive_seed
from alf_like.core.errors import ConfigError
from alf_like.core.time_step import Window
from alf_like.data.sampler import Sampler
from alf_like.data.unroll import Unroll
from alf_like.environments import BatchedEnvironment
from alf_like.trainers._stages.games import turns_check
from alf_like.trainers._stages.playing import USUAL_ITERATIONS, Playing, PolicyStage
from alf_like.trainers._stages.stage import Hooks, build_learner, capture_mode
from alf_like.trainers.phase import Phase

_STEPS_PER_EPISODE = 100  # What `_planned_work` assumes where there is no time limit.


class RLStage(PolicyStage):
    def __init__(self, playing: Playing, phase: Phase, hooks: Hooks) -> None:
        session = self._session = playing.session
        self.playing, self.phase, self._config = playing, phase, session.config
        self._progress, self._ranks = session.progress, session.ranks
        seed = self._ranks.own_seed(session.start.seed)
        sample = {"max_batch_size": 1} if is_remote(self._config) else {}  # Of the actors'.
        environment = playing.environment(seed=derive_seed(seed, "training"), **sample)
        self.agent = agent = playing.build_agent(environment._interface)
        self.algorithm = algorithm = agent.algorithm
        if algorithm.only_imitates and not self._config._sources("demonstrations"):
            raise ConfigError(
                f"{type(algorithm).__name__} ignores rewards, so online it would imitate itself. "
                "Train it on TrainerConfig.offline_data alone, as in offline_data = 'expert.npz'.",
                "TrainerConfig.offline_data",
            )
        check = turns_check(agent)
        config, algorithm.num_environments = self._config, environment._whole_size
        self.steps_per_iteration = config.unroll_length * environment._whole_size * self._ranks.size
        window, length = None, 0
        if isinstance(algorithm, OffPolicyAlgorithm):
            window = replay_window(config, algorithm)
            length = replay_length(config, algorithm, window, config.unroll_length)
        self.mode = capture_mode(session, self._planned_work(window, length))
        source = self._source(environment, derive_seed(seed, "acting"), hooks)
        initial = config.initial_collect_steps if length else 0
        self.collector = Collector(
            agent, source, initial, self._progress, hooks.after_episodes, check
        )
        stream = Stream(derive_seed(seed, "learning"))
        self.sampler: Sampler | None = None
        self.replay = None if window is None else self._replay(window, length, stream)
        if isinstance(source, RemoteRollouts):
            source.mixes_actors = self.replay is None or self.replay.forgets_each_unroll
        self._observing = observing_step(agent, self.collector.latest, stream, self.mode)
        self._attach_learner(stream, hooks)
        playing.build_evaluator(self.mode.enabled)

    # Building.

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
        offline = sum(phase.num_updates or 0 for phase in config.phases)
        return offline + iterations * (updates + config.unroll_length / 10)

    def _source(self, environment: BatchedEnvironment, seed: int, hooks: Hooks) -> Source:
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
        recipe = Recipe(agent_ctor, self.playing.ctor, defaults, settings, self.mode.enabled)
        remote = RemoteRollouts(
            agent, environment, recipe, actors, self._progress, seed, hooks.safe_point
        )
        self._session.callback(remote.close)
        return remote

    def _replay(self, window: Window, length: int, stream: Stream) -> Replay:
        config, shown = self._config, self.playing.recording("demonstrations")
        settings, priority = part_of(config, ReplaySettings), part_of(config, PrioritySettings)
        unroll, size, mode = self.collector.latest, config.mini_batch_size, self.mode
        self.sampler = own = self.playing.sampler()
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
        self._attachments = attached = Attachments(
            unroll=self._unroll,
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

    # Running.

    def begin(self) -> None:
        self.algorithm._attachments = self._attachments

    def _unroll(self) -> Unroll:
        unroll = self.collector.unroll()
        self.playing.pass_attributes_to_sampler()
        if self._observing is not None:
            self._observing()
        return unroll

    def _optional_parts(self) -> dict[str, Any]:
        parts = self.replay.optional_parts() if self.replay else {}
        return parts | ({"observing": self._observing} if self._observing else {})

    @property
    def captured(self) -> list[Captured]:
        between = [part for part in self._optional_parts().values() if isinstance(part, Captured)]
        return [*self.collector.source.captured, *between, self.learner.update]

    @property
    def moment(self) -> str:
        return f"at {self._progress.env_steps:,} steps"

    def trace(self) -> None:
        is_given = isinstance(self.batches, ReplayBatches) and self.batches.draws_ahead
        if type(self.algorithm).train_iter in USUAL_ITERATIONS and not is_given:
            self.learner.trace(self.batches)
        for step in self.captured[:-1]:
            step.trace()

    def tags(self) -> list[str]:
        """All that `stop_metric` may name."""
        averages = episode_tags(self.agent.interface)
        return self._evaluation_tags() + [f"train/{tag}" for tag in (*averages, *self._counts())]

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
        return dict.fromkeys(episode_tags(self.agent.interface), math.nan) | self._counts()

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
