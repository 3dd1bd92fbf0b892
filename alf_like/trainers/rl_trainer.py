"""`RLTrainer`: the loop with environments, a collector and a replay buffer."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from alf_like._capture.step import CaptureMode
from alf_like._config import gin_session
from alf_like._distributed.actors.rollouts import RemoteRollouts
from alf_like._runtime.agent import Agent
from alf_like._runtime.collector import Collector, Source, episode_tags
from alf_like._runtime.demonstration_steps import demonstration_steps
from alf_like._runtime.replay import Replay
from alf_like._runtime.rl_learner import RLLearner
from alf_like._runtime.rollout import Rollout
from alf_like.algorithms._protocols import Attachments
from alf_like.algorithms.base import OffPolicyAlgorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import _ranks, summary
from alf_like.core._configurable import using_defaults
from alf_like.core._streams import Stream, derive_seed, isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten, flatten_with_names
from alf_like.core.specs import is_game
from alf_like.data.samples import DataFormat
from alf_like.environments import BatchedEnvironment, create_environment
from alf_like.environments._spaces import Interface
from alf_like.trainers import _collection, _rl_settings, _settings
from alf_like.trainers._evaluation.episodes import Evaluator, evaluation_metrics
from alf_like.trainers._evaluation.match import GAME_TAGS, match_for
from alf_like.trainers._parts import Parts
from alf_like.trainers._phases import Phases, Stage
from alf_like.trainers._saver import Saver
from alf_like.trainers._start import Start
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.phase import Phase
from alf_like.trainers.trainer import Trainer

_log = logging.getLogger(__name__)

_EVAL_BATCH_SIZE = 10
_EVALUATION_SETTINGS = {"eval_interval", "num_eval_episodes", "opponent"}


class RLTrainer(Trainer):
    """Trains an `OnPolicyAlgorithm` or an `OffPolicyAlgorithm`.

    Args:
        environment_ctor: Without gin, `functools.partial(create_environment, "CartPole-v1")`.
    """

    def __init__(
        self,
        config: TrainerConfig,
        environment_ctor: Callable[..., BatchedEnvironment] = create_environment,
    ) -> None:
        super().__init__(config)
        self._environment_ctor = environment_ctor

    def _build(self, start: Start) -> Parts:
        config: Any = self.config  # Its training settings are no longer None.
        self._seed, self._ranks = start.seed, _ranks.current()
        seed, is_remote = self._ranks.own_seed(start.seed), _collection.is_remote(config)
        earlier_calls = gin_session.calls()
        sample = {"max_batch_size": 1} if is_remote else {}
        environment = self._environment_ctor(seed=derive_seed(seed, "training"), **sample)
        shapes_environment = {s for _, s in gin_session.calls().keys() - earlier_calls.keys()}
        self._cleanup.enter_context(environment)
        self._status.fields["env_name"] = environment._name
        agent = _settings.build_agent(config, environment._interface, start, self._device)
        if isinstance(agent.algorithm, SupervisedAlgorithm):
            raise ConfigError(
                "the algorithm is supervised. Set TrainerConfig.ml_type = 'sl'.",
                "TrainerConfig.ml_type",
            )
        is_played = is_game(agent.interface.observation_spec)
        if is_played and not agent.algorithm.plays_games:
            _log.warning(
                "%s takes both players' rewards for its own, so it will not learn to win this "
                "two-player game. MuzeroAlgorithm does.",
                type(agent.algorithm).__name__,
            )
        is_off_policy = isinstance(agent.algorithm, OffPolicyAlgorithm)
        size = agent.algorithm.num_environments = environment._whole_size
        replay_settings = (
            _rl_settings.replay_settings(config, agent, size) if is_off_policy else None
        )
        work = _rl_settings.planned_work(config, environment, replay_settings)
        mode = _settings.capture_mode(config, agent.device, start, work)
        learning = Stream(derive_seed(seed, "learning"))
        source = self._source(agent, environment, derive_seed(seed, "acting"), mode)
        initial = config.initial_collect_steps if replay_settings and replay_settings.length else 0
        self._collector = collector = Collector(
            agent, source, initial, self.progress, self._summarize_if_last
        )
        replay = None
        if replay_settings is not None:
            shown = _demonstrated(config, agent, start.seed)
            replay = Replay(agent, collector.latest, replay_settings, learning, mode, shown)
        self._demonstrations = replay.demonstrations if replay else None
        learner = RLLearner(
            agent,
            collector.latest,
            replay,
            _settings.for_learner(config),
            self.progress,
            learning,
            mode,
        )
        agent.algorithm._attachments = Attachments(collector, replay, learner, self._safe_point)
        if config.evaluate:
            self._evaluator = self._build_evaluator(agent)
        preprocessing = [replay.preprocessing] if replay and replay.preprocessing else []
        self._buffer = replay.buffer if replay else None
        self._average_tags = averages = episode_tags(agent.interface.info_keys)
        measured = (*averages, "Metrics/InitialValue", *(GAME_TAGS if is_played else ()))
        tags = [f"eval/{tag}" for tag in measured if config.evaluate]
        tags += [f"train/{tag}" for tag in (*averages, *self._counts())]
        earlier, last = _split_phases(config)
        dataset = self._open_dataset(start) if earlier else None
        stages = [
            self._supervised_stage(
                agent, _child(agent, phase, dataset.format), dataset, phase, mode
            )
            for phase in earlier
            if dataset is not None
        ]
        return Parts(
            agent,
            Phases(agent, [*stages, Stage(last, agent.algorithm, learner)], self.progress),
            {"collector": collector, **({"dataset": dataset} if dataset else {})},
            mode.enabled,
            config.unroll_length * size * self._ranks.size,
            tags,
            self._settled_metrics,
            dataset,
            self._buffer,
            [*source.captured, *preprocessing],
            {selector for selector in shapes_environment if not selector.startswith("alf_like.")},
        )

    def _source(
        self, agent: Agent, environment: BatchedEnvironment, seed: int, mode: CaptureMode
    ) -> Source:
        config = self.config
        if not _collection.is_remote(config):
            settings = _collection.rollout_settings(config)
            return Rollout(agent, environment, settings, Stream(seed), mode)
        remote = RemoteRollouts(
            agent,
            environment,
            _collection.recipe(config, agent, self._environment_ctor, mode.enabled),
            _collection.remote_settings(config, agent),
            self.progress,
            seed,
            self._while_waiting,
        )
        self._cleanup.callback(remote.close)
        return remote

    def _build_evaluator(self, agent: Agent) -> Evaluator:
        config = self.config
        match = match_for(agent.interface, config.opponent)
        with isolated_streams():
            environment = _evaluation_environment(
                self._environment_ctor, agent.interface, self._seed, config.num_eval_episodes
            )
        self._cleanup.enter_context(environment)
        if match is not None:  # An opponent that cannot play says so now, and not after training.
            with isolated_streams():
                match.begin(environment, 0, [0])
                match.opponents_move(0)
        epsilon, limit = config.epsilon_greedy, config.max_eval_episode_steps
        return Evaluator(agent, environment, epsilon, limit, self._stops.check, match=match)

    def _shrink_config(self) -> None:
        config: Any = self.config
        buffer = self._parts.buffer
        needed = 0 if buffer is None else buffer.window.length + buffer.window.look_ahead
        layout = self.algorithm.episode_layout
        needed += layout.max_length if layout else 0
        config.unroll_length = config.replay_buffer_length = max(4, needed)
        config.mini_batch_size = min(config.mini_batch_size, 16)
        config.initial_collect_steps, config.num_updates_per_train_iter = 0, 1
        super()._shrink_config()

    def _switched_off(self, key: str) -> str | None:
        name, setting = key.rpartition("/")[2].rpartition(".")[::2]
        setting = setting if name == "TrainerConfig" else ""
        is_for_evaluation = key.startswith("eval/") or setting in _EVALUATION_SETTINGS
        if is_for_evaluation and not self.config.evaluate:
            return "evaluation is off"
        if setting in _settings.FOR_ACTORS and not _collection.is_remote(self.config):
            return "collection is not asynchronous"
        has_samples = self._parts.dataset is not None
        if setting in _settings.FOR_SAMPLES and not has_samples:
            return "no phase is supervised"
        is_for_replay = setting in _settings.FOR_REPLAY or (
            setting == "mini_batch_size" and not has_samples
        )
        if (name == "ReplayBuffer" or is_for_replay) and self._parts.buffer is None:
            return "an on-policy algorithm has no replay buffer"
        if setting.startswith("priority_replay_") and not self.config._scheduled_settings:
            return "priority_replay is off"
        if setting == "demonstration_ratio" and not self.config.demonstrations:
            return "there are no demonstrations"
        if setting == "demonstration_ratio" and self.config.replay_buffer_length == 0:
            return "there is no replay buffer, so every window is a demonstration"
        if key.endswith("TDLoss.burn_in_steps") and not flatten(self.algorithm.initial_state(1)):
            return "no network has a memory"
        if key.endswith("DqnAlgorithm.epsilon_spread") and self.algorithm.num_environments == 1:
            return "there is only one environment"
        is_for_continuous = name in ("NormalProjectionNetwork", "clipped_exp")
        if is_for_continuous and self._parts.agent.interface.action_spec.is_discrete:
            return "the actions are discrete"
        return None

    def _after_restore(self, saver: Saver) -> list[str]:
        reasons = [*self._collector.source.inexact]
        if self._demonstrations is not None:
            reasons += self._demonstrations.inexact
        if saver.lost_replay is not None or saver.saved_ranks < self._ranks.size:
            self._collector.collect_initial_steps_again()
        if saver.lost_replay is not None:
            reasons.append(f"the replay buffer starts empty, as {saver.lost_replay}")
        elif (
            self._buffer is not None and self._buffer.size and saver.saved_ranks > self._ranks.size
        ):
            reasons.append("the replay of the ranks that have left is dropped")
        return reasons

    def _counts(self) -> dict[str, float]:
        counts: dict[str, float] = {
            "Metrics/NumberOfEpisodes": self.progress.episodes,
            "Metrics/EnvironmentSteps": self.progress.env_steps,
        }
        if self._buffer is not None:
            counts["replay/size"] = self._ranks.sums(self._buffer.size)[0]
        return counts

    def _training_metrics(self) -> dict[str, float]:
        return {**self._collector.averages, **self._counts()}

    def _settled_metrics(self) -> dict[str, float]:
        window = self._collector.recent_episodes
        if len(window) == window.maxlen:
            return self._training_metrics()
        return dict.fromkeys(self._average_tags, math.nan) | self._counts()

    def _evaluate(self) -> dict[str, float]:
        seed = derive_seed(self._seed, "evaluation", self.progress.iteration)
        self._evaluator.epsilon_greedy = self.config.epsilon_greedy
        count, rank, size = self.config.num_eval_episodes, self._ranks.rank, self._ranks.size
        start, stop = (-(-count * n // size) for n in (rank, rank + 1))
        shares = self._stops.gather(lambda: list(self._evaluator.episodes(stop, seed, start)))
        results = evaluation_metrics(itertools.chain(*shares))
        with self._launch.reporter.recording_evaluation():
            for name, pixels in self._evaluator.pictures.items():
                summary.image(name, pixels)
        if num_cut_off := self._ranks.sums(self._evaluator.num_cut_off)[0]:
            _log.info(
                "%d evaluation episodes were cut off (TrainerConfig.max_eval_episode_steps).",
                num_cut_off,
            )
        return results


def _split_phases(config: TrainerConfig) -> tuple[Sequence[Phase], Phase]:
    """The supervised phases, and the one of RL."""
    phases = list(config.phases)
    last = phases.pop() if phases and not phases[-1].algorithm else Phase(name="rl")
    if last.num_epochs or last.mini_batch_size or not all(phase.algorithm for phase in phases):
        raise ConfigError(
            "in an RL run each phase needs a Phase.algorithm to train by epochs. Only the last may "
            "be RL, with the budget and the batch size of TrainerConfig.",
            "TrainerConfig.phases",
        )
    return phases, last


def _child(agent: Agent, phase: Phase, data: DataFormat) -> SupervisedAlgorithm:
    modules = agent.algorithm.named_modules()
    found = {name: module for name, module in modules if isinstance(module, SupervisedAlgorithm)}
    if phase.algorithm not in found:
        raise ConfigError(
            f"{type(agent.algorithm).__name__} has no SupervisedAlgorithm '{phase.algorithm}'. It "
            f"has: {', '.join(found) or 'none'}.",
            "Phase.algorithm",
        )
    child = found[phase.algorithm]
    given, taken = (
        [spec.num_categories if spec.is_discrete else spec.shape for spec in flatten(specs)]
        for specs in ((data.input_spec, data.target_spec), (child.input_spec, child.target_spec))
    )
    if given != taken:
        raise ConfigError(
            f"'{phase.algorithm}' was built for inputs and targets of the shapes or numbers of "
            f"classes {taken}, but the data has {given}.",
            "TrainerConfig.data_ctor",
        )
    return child


def _demonstrated(config: TrainerConfig, agent: Agent, seed: int) -> Any:
    if not config._demonstration_sources:
        return None
    folders = gin_session.current_configuration().module_folders
    with isolated_streams(derive_seed(seed, "demonstrations")):
        return demonstration_steps(config._demonstration_sources, agent.interface, folders)


def _evaluation_environment(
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
    theirs, ours = (
        [
            f"{name} is {spec}"
            for name, spec in flatten_with_names(
                {
                    "observation": i.observation_spec,
                    "action": i.action_spec,
                    "reward": i.reward_spec,
                }
            )
        ]
        for i in (environment._interface, trained_on)
    )
    same_keys = environment._interface.info_keys == trained_on.info_keys
    if [t.replace("unbounded ", "") for t in theirs] != [
        t.replace("unbounded ", "") for t in ours
    ] or not same_keys:
        environment.close()
        raise ConfigError(
            "the evaluation environment must have the spaces and info_keys of the training one. "
            f"There, {', '.join(theirs)}; in training, {', '.join(ours)}.",
            "eval/create_environment.env_name",
        )
    return environment
