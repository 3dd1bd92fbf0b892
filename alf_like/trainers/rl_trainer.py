"""`RLTrainer`: the loop with environments, a collector and a replay buffer."""

from collections.abc import Callable, Sequence
from typing import Any

from alf_like._config import gin_names, gin_session
from alf_like._config.settings import names_of
from alf_like._distributed.actors.rollouts import ActorSettings, QueueSettings, is_remote
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.replay_settings import ReplaySettings
from alf_like._runtime.rollout import RolloutSettings
from alf_like._runtime.team.algorithm import Team
from alf_like.algorithms.base import Algorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten
from alf_like.data._loading.settings import DataSettings
from alf_like.data.sampler import Sampler
from alf_like.data.samples import DataFormat
from alf_like.environments import BatchedEnvironment, create_environment
from alf_like.trainers._from_python import environment_values
from alf_like.trainers._parts import Parts
from alf_like.trainers._session import Session
from alf_like.trainers._stages.dataset import Dataset
from alf_like.trainers._stages.offline import OfflineStage, only_stage
from alf_like.trainers._stages.playing import Playing
from alf_like.trainers._stages.rl import RLStage
from alf_like.trainers._stages.stage import Hooks, Stage
from alf_like.trainers._stages.supervised import SupervisedStage
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.phase import Phase
from alf_like.trainers.trainer import Trainer

_ONLY_ONLINE = {
    *names_of(RolloutSettings),
    *names_of(ActorSettings),
    *("num_env_steps", "num_episodes", "env_attributes", "initial_collect_steps"),
    *("replay_buffer_length", "clear_replay_buffer", "whole_replay_buffer_training"),
}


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

    def _from_python(self) -> dict[str, Any]:
        ctor, key = self._environment_ctor, "create_environment.env_name"
        if getattr(ctor, "func", ctor) is create_environment:
            return environment_values(ctor)
        is_bound = any(b.key == key for b in gin_session.current_configuration().bindings)
        return {} if is_bound else {key: ctor}

    def _build(self, session: Session, hooks: Hooks) -> Parts:
        return _RLParts(session, self._environment_ctor, hooks)


class _RLParts(Parts):
    def __init__(
        self, session: Session, ctor: Callable[..., BatchedEnvironment], hooks: Hooks
    ) -> None:
        config, playing = session.config, Playing(session, ctor)
        earlier, last = _split_phases(config)
        main: RLStage | OfflineStage
        self.per_rank_state = {}
        if config._sources("offline_data") and not any(phase.num_updates for phase in earlier):
            main = only_stage(playing, last, hooks)
        else:
            main = RLStage(playing, last, hooks)
            self.buffer = main.replay.buffer if main.replay else None
            self.per_rank_state["collector"] = main.collector
        self.steps_per_iteration, self.metric_tags = main.steps_per_iteration, main.tags()
        self.environment_selectors = playing.selectors
        self._has_environment = session.status.fields.get("env_name") is not None
        if any(phase.algorithm for phase in earlier):
            self.per_rank_state["dataset"] = self.dataset = Dataset(session)
        stages = [self._earlier_stage(phase, main, hooks) for phase in earlier]
        super().__init__(session, playing.agent, [*stages, main], main.mode)

    def _earlier_stage(self, phase: Phase, main: RLStage | OfflineStage, hooks: Hooks) -> Stage:
        playing, dataset = main.playing, self.dataset
        if phase.algorithm and dataset is not None:
            child = _child(main.algorithm, phase, dataset.format)
            session, agent = playing.session, playing.agent
            return SupervisedStage(session, phase, agent, child, dataset, main.mode, hooks)
        if (recording := playing.recording("offline_data")) is None:
            key = "TrainerConfig.offline_data"
            raise ConfigError(f"phase '{phase.name}' has num_updates, so it needs {key}.", key)
        assert isinstance(main, RLStage)
        if (sampler := main.sampler) is not None and type(sampler).start is not Sampler.start:
            raise ConfigError(
                f"{type(sampler).__name__}.start fits it to one buffer, and an offline phase has "
                "another. Make two runs, and start the second from TrainerConfig.initial_weights.",
                "TrainerConfig.sampler_ctor",
            )
        return OfflineStage(playing, phase, recording, sampler, main.mode, hooks)

    def shrink(self, config: TrainerConfig) -> None:
        super().shrink(config)
        buffer, layout = self.buffer, self.agent.algorithm.episode_layout
        needed = 0 if buffer is None else buffer.window.length + buffer.window.look_ahead
        needed += layout.max_length if layout else 0
        config.unroll_length = config.replay_buffer_length = max(4, needed)
        config.mini_batch_size = min(config.mini_batch_size, 16)
        config.initial_collect_steps, config.num_updates_per_train_iter = 0, 1

    def _why_setting_is_unused(self, name: str) -> str | None:
        config, has_samples = self._config, self.dataset is not None
        if name in ("eval_interval", "num_eval_episodes", "opponent") and not config.evaluate:
            return "evaluation is off"
        if self.is_offline and name in _ONLY_ONLINE:
            return "the run is offline"
        if name in names_of(QueueSettings) and not is_remote(config):
            return "collection is not asynchronous"
        if name in names_of(DataSettings) and not has_samples:
            return "no phase is supervised"
        is_for_replay = name in names_of(ReplaySettings) or (
            name == "mini_batch_size" and not has_samples
        )
        if is_for_replay and self.buffer is None and not self.is_offline:
            return "an on-policy algorithm has no replay buffer"
        if name in names_of(PrioritySettings) and not config._scheduled_settings:
            return "priority_replay is off"
        if name == "demonstration_ratio" and not config.demonstrations:
            return "there are no demonstrations"
        if name == "demonstration_ratio" and config.replay_buffer_length == 0:
            return "there is no replay buffer, so every window is a demonstration"
        return None

    def why_unused(self, key: str) -> str | None:
        if key.startswith("eval/") and not self._config.evaluate and not self.is_offline:
            return "evaluation is off"
        name, parameter = key.rpartition("/")[2].rpartition(".")[::2]
        if name == "TrainerConfig":
            return self._why_setting_is_unused(parameter)
        if name == "ReplayBuffer" and self.buffer is None:
            kind = "offline run" if self.is_offline else "on-policy algorithm"
            return f"an {kind} has no replay buffer"
        if name == "create_environment" and not self._has_environment:
            return "there is no create_environment.env_name"
        ask = getattr(gin_names.lookup(name).wrapped, "why_unused", None)
        algorithm = self.agent.algorithm
        members = algorithm.groups.values() if isinstance(algorithm, Team) else [algorithm]
        reasons = [ask and ask(parameter, member) for member in members]
        return reasons[0] if all(reasons) else None


def _split_phases(config: TrainerConfig) -> tuple[Sequence[Phase], Phase]:
    """The supervised and offline phases, and the one that lasts to the end."""
    phases = list(config.phases)
    has_last = phases and not (phases[-1].algorithm or phases[-1].num_updates)
    last = phases.pop() if has_last else Phase(name="rl")
    are_known = all(phase.algorithm or phase.num_updates for phase in phases)
    if last.num_epochs or last.mini_batch_size or not are_known:
        raise ConfigError(
            "in an RL run each phase needs a Phase.algorithm to train by epochs, or "
            "Phase.num_updates to train offline. Only the last may be online, with the budget and "
            "the batch size of TrainerConfig.",
            "TrainerConfig.phases",
        )
    return phases, last


def _child(algorithm: Algorithm, phase: Phase, data: DataFormat) -> SupervisedAlgorithm:
    modules = algorithm.named_modules()
    found = {name: module for name, module in modules if isinstance(module, SupervisedAlgorithm)}
    if phase.algorithm not in found:
        raise ConfigError(
            f"{type(algorithm).__name__} has no SupervisedAlgorithm '{phase.algorithm}'. It "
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
