"""A gin-configured PyTorch platform for research in reinforcement and supervised learning.

Importing it is quick: each name below loads its module, and so torch, on first use.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from alf_like.core import _moved

if TYPE_CHECKING:
    from alf_like.algorithms.base import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm
    from alf_like.algorithms.supervised import SupervisedAlgorithm
    from alf_like.core import nest, summary
    from alf_like.core._configurable import configurable
    from alf_like.core.batch import Batch, Prediction
    from alf_like.core.errors import ConfigError, TrainingError
    from alf_like.core.followers import Follower, FollowLeaderScheduler, RunningAverageScheduler
    from alf_like.core.hyperparameter import Hyperparameter
    from alf_like.core.schedulers import (
        ConstantScheduler,
        ExponentialScheduler,
        GaussianDecayScheduler,
        LinearScheduler,
        Scheduler,
        StepDecayScheduler,
        StepScheduler,
    )
    from alf_like.core.specs import TensorSpec
    from alf_like.core.time_step import (
        AlgStep,
        EpisodeLayout,
        Experience,
        LossInfo,
        StepType,
        TimeStep,
        Window,
    )
    from alf_like.core.timing import record_time
    from alf_like.environments import TensorEnvironment, create_environment
    from alf_like.trainers import Callback, Phase, RLTrainer, Run, SLTrainer, Trainer, TrainerConfig
    from alf_like.trainers.trackers import MlflowLogger, WandbLogger
    from alf_like.workflow import probes
    from alf_like.workflow._export.export import export_run
    from alf_like.workflow.model import Model, load_model
    from alf_like.workflow.policy import Policy, load_policy
    from alf_like.workflow.training import train

sys.meta_path.append(_moved.Importer())

_NAMES_BY_MODULE = {
    "algorithms.base": "Algorithm OffPolicyAlgorithm OnPolicyAlgorithm",
    "algorithms.supervised": "SupervisedAlgorithm",
    "core.batch": "Batch Prediction",
    "core._configurable": "configurable",
    "core.errors": "ConfigError TrainingError",
    "core.hyperparameter": "Hyperparameter",
    "core.followers": "Follower FollowLeaderScheduler RunningAverageScheduler",
    "core.schedulers": (
        "ConstantScheduler ExponentialScheduler GaussianDecayScheduler LinearScheduler Scheduler "
        "StepDecayScheduler StepScheduler"
    ),
    "core.specs": "TensorSpec",
    "core.time_step": "AlgStep EpisodeLayout Experience LossInfo StepType TimeStep Window",
    "core.timing": "record_time",
    "environments": "TensorEnvironment create_environment",
    "trainers": "Callback Phase RLTrainer Run SLTrainer Trainer TrainerConfig",
    "trainers.trackers": "MlflowLogger WandbLogger",
    "workflow._export.export": "export_run",
    "workflow.model": "Model load_model",
    "workflow.policy": "Policy load_policy",
    "workflow.training": "train",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_SUBMODULES = {"nest": "core.nest", "summary": "core.summary", "probes": "workflow.probes"} | {
    name: name for name in ("algorithms", "data", "environments", "networks", "ops", "optimizers")
}

__all__ = [
    "AlgStep",
    "Algorithm",
    "Batch",
    "Callback",
    "ConfigError",
    "ConstantScheduler",
    "EpisodeLayout",
    "Experience",
    "ExponentialScheduler",
    "FollowLeaderScheduler",
    "Follower",
    "GaussianDecayScheduler",
    "Hyperparameter",
    "LinearScheduler",
    "LossInfo",
    "MlflowLogger",
    "Model",
    "OffPolicyAlgorithm",
    "OnPolicyAlgorithm",
    "Phase",
    "Policy",
    "Prediction",
    "RLTrainer",
    "Run",
    "RunningAverageScheduler",
    "SLTrainer",
    "Scheduler",
    "StepDecayScheduler",
    "StepScheduler",
    "StepType",
    "SupervisedAlgorithm",
    "TensorEnvironment",
    "TensorSpec",
    "TimeStep",
    "Trainer",
    "TrainerConfig",
    "TrainingError",
    "WandbLogger",
    "Window",
    "configurable",
    "create_environment",
    "export_run",
    "load_model",
    "load_policy",
    "nest",
    "probes",
    "record_time",
    "summary",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        value: Any = importlib.import_module(f"alf_like.{_SUBMODULES[name]}")
    elif name in _MODULES:
        value = getattr(importlib.import_module(f"alf_like.{_MODULES[name]}"), name)
    else:
        raise AttributeError(f"module 'alf_like' has no attribute '{name}'")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})
