"""`SLTrainer`: the loop with a set of samples, where an iteration is an epoch."""

from __future__ import annotations

from typing import Any

from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.trainers import _settings
from alf_like.trainers._parts import Parts
from alf_like.trainers._phases import Phases
from alf_like.trainers._start import Start
from alf_like.trainers.phase import Phase
from alf_like.trainers.trainer import Trainer

_REFUSED = {
    "num_env_steps": "Count epochs with TrainerConfig.num_iterations.",
    "num_episodes": "Count epochs with TrainerConfig.num_iterations.",
    "data_transformer_ctor": "Transform samples in the model or in a Dataset.",
}


class SLTrainer(Trainer):
    """Trains a `SupervisedAlgorithm` on `TrainerConfig.data_ctor`."""

    def _build(self, start: Start) -> Parts:
        config: Any = self.config
        for name, remedy in _REFUSED.items():
            if getattr(config, name):
                key = f"TrainerConfig.{name}"
                raise ConfigError(f"{key} is for reinforcement learning. {remedy}", key)
        dataset = self._open_dataset(start)
        data = dataset.data
        agent = _settings.build_agent(config, dataset.format, start, self._device)
        algorithm = agent.algorithm
        if not isinstance(algorithm, SupervisedAlgorithm):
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
        if data.unlabeled and not algorithm.uses_unlabeled:
            dataset.description += " The algorithm does not use the unlabelled ones."
        batches = len(data.train) / config.mini_batch_size
        obstacle = "texts differ in length" if data.format.kind == "text" else None
        work = (config.num_iterations or float("inf")) * batches * (obstacle is None)
        mode = _settings.capture_mode(config, agent.device, start, work, obstacle)
        phases = config.phases or [Phase(name="main")]
        if any(phase.algorithm for phase in phases):
            raise ConfigError("Phase.algorithm is for RL runs. Unset it.", "Phase.algorithm")
        stages = [self._supervised_stage(agent, algorithm, dataset, p, mode) for p in phases]
        supervision = stages[0].supervision
        assert supervision is not None
        return Parts(
            agent,
            Phases(agent, stages, self.progress),
            {"dataset": dataset},
            mode.enabled,
            len(data.train),
            supervision.tags(config.evaluate),
            self._metrics,
            dataset=dataset,
        )

    def _switched_off(self, key: str) -> str | None:
        name, setting = key.rpartition("/")[2].rpartition(".")[::2]
        if name == "TrainerConfig" and setting in _settings.FOR_RL:
            return "it is for reinforcement learning"
        if key == "TrainerConfig.eval_interval" and not self.config.evaluate:
            return "evaluation is off"
        algorithm: Any = self.algorithm
        if key == "TrainerConfig.unlabeled_batch_size" and not algorithm.uses_unlabeled:
            return "the algorithm uses no unlabelled samples"
        phases: Any = self.config.phases or [None]
        if key == "TrainerConfig.mini_batch_size" and all(p and p.mini_batch_size for p in phases):
            return "every phase has a batch size of its own"
        if all(phase and phase.optimizer for phase in phases):
            in_use = {type(phase.optimizer).__name__ for phase in self.config.phases}
            replaced = {type(d.optimizer).__name__ for d in algorithm._declarations} - in_use
            if name in replaced or (name != "Phase" and setting.endswith("optimizer")):
                return "every phase has an optimizer of its own"
        return None
