"""`RLTrainer`: the loop with environments, a collector and a replay buffer."""

from collections.abc import Callable, Sequence
from typing import Any

from alf_like._config import gin_names, gin_session
from alf_like._config.settings import names_of
from alf_like._distributed.actors.rollouts import QueueSettings, is_remote
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.replay_settings import ReplaySettings
from alf_like.algorithms.base import Algorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten
from alf_like.data._loading.settings import DataSettings
from alf_like.data.samples import DataFormat
from alf_like.environments import BatchedEnvironment, create_environment
from alf_like.trainers._from_python import environment_values
from alf_like.trainers._parts import Parts
from alf_like.trainers._session import Session
from alf_like.trainers._stages.dataset import Dataset
from alf_like.trainers._stages.rl import RLStage
from alf_like.trainers._stages.stage import Hooks, Stage
from alf_like.trainers._stages.supervised import SupervisedStage
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.phase import Phase
from alf_like.trainers.trainer import Trainer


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
        earlier, last = _split_phases(session.config)
        rl = RLStage(session, last, ctor, hooks)
        self.steps_per_iteration, self.metric_tags = rl.steps_per_iteration, rl.tags()
        self.environment_selectors = rl.environment_selectors
        self.buffer = rl.replay.buffer if rl.replay else None
        self.per_rank_state = {"collector": rl.collector}
        stages: list[Stage] = []
        if earlier:
            self.per_rank_state["dataset"] = self.dataset = dataset = Dataset(session)
            for phase in earlier:
                child = _child(rl.algorithm, phase, dataset.format)
                stages.append(
                    SupervisedStage(session, phase, rl.agent, child, dataset, rl.mode, hooks)
                )
        super().__init__(session, rl.agent, [*stages, rl], rl.mode)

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
        if name in names_of(QueueSettings) and not is_remote(config):
            return "collection is not asynchronous"
        if name in names_of(DataSettings) and not has_samples:
            return "no phase is supervised"
        is_for_replay = name in names_of(ReplaySettings) or (
            name == "mini_batch_size" and not has_samples
        )
        if is_for_replay and self.buffer is None:
            return "an on-policy algorithm has no replay buffer"
        if name in names_of(PrioritySettings) and not config._scheduled_settings:
            return "priority_replay is off"
        if name == "demonstration_ratio" and not config.demonstrations:
            return "there are no demonstrations"
        if name == "demonstration_ratio" and config.replay_buffer_length == 0:
            return "there is no replay buffer, so every window is a demonstration"
        return None

    def why_unused(self, key: str) -> str | None:
        if key.startswith("eval/") and not self._config.evaluate:
            return "evaluation is off"
        name, parameter = key.rpartition("/")[2].rpartition(".")[::2]
        if name == "TrainerConfig":
            return self._why_setting_is_unused(parameter)
        if name == "ReplayBuffer" and self.buffer is None:
            return "an on-policy algorithm has no replay buffer"
        ask = getattr(gin_names.lookup(name).wrapped, "why_unused", None)
        return ask and ask(parameter, self.agent.algorithm)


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
