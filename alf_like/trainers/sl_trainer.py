"""`SLTrainer`: the loop with a set of samples, where an iteration is an epoch."""

import math

from alf_like._config.settings import names_of
from alf_like._runtime.agent import Agent
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.trainers._parts import Parts
from alf_like.trainers._session import Session
from alf_like.trainers._stages.dataset import Dataset
from alf_like.trainers._stages.stage import Hooks, build_agent, capture_mode
from alf_like.trainers._stages.supervised import SupervisedStage
from alf_like.trainers.config import _RLSettings
from alf_like.trainers.phase import Phase
from alf_like.trainers.trainer import Trainer

_REFUSED = {
    "num_env_steps": "Count epochs with TrainerConfig.num_iterations.",
    "num_episodes": "Count epochs with TrainerConfig.num_iterations.",
    "data_transformer_ctor": "Transform samples in the model or in a Dataset.",
}


class SLTrainer(Trainer):
    """Trains a `SupervisedAlgorithm` on `TrainerConfig.data_ctor`."""

    def _build(self, session: Session, hooks: Hooks) -> Parts:
        return _SLParts(session, hooks)


class _SLParts(Parts):
    def __init__(self, session: Session, hooks: Hooks) -> None:
        config = session.config
        for name, remedy in _REFUSED.items():
            if getattr(config, name):
                key = f"TrainerConfig.{name}"
                raise ConfigError(f"{key} is for reinforcement learning. {remedy}", key)
        self.dataset = dataset = Dataset(session)
        data, agent = dataset.data, build_agent(session, dataset.format)
        self._algorithm = algorithm = _supervised_algorithm(agent)
        if data.unlabeled and not algorithm.uses_unlabeled:
            dataset.description += " The algorithm does not use the unlabelled ones."
        batches = len(data.train) / config.mini_batch_size
        obstacle = "texts differ in length" if data.format.kind == "text" else None
        work = 0 if obstacle else (config.num_iterations or math.inf) * batches
        mode = capture_mode(session, work, obstacle)
        phases = config.phases or [Phase(name="main")]
        for name in ("algorithm", "num_updates"):
            if any(getattr(phase, name) for phase in phases):
                raise ConfigError(f"Phase.{name} is for RL runs. Unset it.", f"Phase.{name}")
        stages = [
            SupervisedStage(session, p, agent, algorithm, dataset, mode, hooks) for p in phases
        ]
        self.steps_per_iteration, self.metric_tags = len(data.train), stages[0].tags()
        self.per_rank_state = {"dataset": dataset}
        super().__init__(session, agent, stages, mode)

    def _why_setting_is_unused(self, name: str) -> str | None:
        if name in names_of(_RLSettings):
            return "it is for reinforcement learning"
        if name == "eval_interval" and not self._config.evaluate:
            return "evaluation is off"
        if name == "unlabeled_batch_size" and not self._algorithm.uses_unlabeled:
            return "the algorithm uses no unlabelled samples"
        if name == "mini_batch_size" and all(s.phase.mini_batch_size for s in self.phases.stages):
            return "every phase has a batch size of its own"
        return None

    def why_unused(self, key: str) -> str | None:
        name, setting = key.rpartition("/")[2].rpartition(".")[::2]
        if all(optimizers := [stage.phase.optimizer for stage in self.phases.stages]):
            own = {type(declared.optimizer).__name__ for declared in self._algorithm._declarations}
            replaced = own - {type(optimizer).__name__ for optimizer in optimizers}
            if name in replaced or (name != "Phase" and setting.endswith("optimizer")):
                return "every phase has an optimizer of its own"
        return self._why_setting_is_unused(setting) if name == "TrainerConfig" else None


def _supervised_algorithm(agent: Agent) -> SupervisedAlgorithm:
    if not isinstance(agent.algorithm, SupervisedAlgorithm):
        raise ConfigError(
            "the algorithm is not supervised. Set TrainerConfig.ml_type = 'rl'.",
            "TrainerConfig.ml_type",
        )
    for tag, value in agent.hyperparameters().items():
        if getattr(value.source, "progress_type", None) == "env_steps":
            raise ConfigError(
                f"the schedule of {tag} follows 'env_steps', and there is no environment. Use "
                "'percent', 'updates' or 'iterations'.",
                f"{type(value.source).__name__}.progress_type",
            )
    return agent.algorithm
