"""`TrainerConfig`, the one training loop, and what it takes to run RL and supervised learning."""

from alf_like.trainers._run import Run
from alf_like.trainers.callbacks import Callback
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.initial_weights import InitialWeights
from alf_like.trainers.phase import Phase
from alf_like.trainers.rl_trainer import RLTrainer
from alf_like.trainers.sl_trainer import SLTrainer
from alf_like.trainers.trackers import MlflowLogger, WandbLogger
from alf_like.trainers.trainer import Trainer

__all__ = [
    "Callback",
    "InitialWeights",
    "MlflowLogger",
    "Phase",
    "RLTrainer",
    "Run",
    "SLTrainer",
    "Trainer",
    "TrainerConfig",
    "WandbLogger",
]
