"""`TrainerConfig`, the one training loop, and what it takes to run RL in it."""

from alf_like.trainers.callbacks import Callback
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.initial_weights import InitialWeights
from alf_like.trainers.rl_trainer import RLTrainer
from alf_like.trainers.trainer import Run, Trainer

__all__ = ["Callback", "InitialWeights", "RLTrainer", "Run", "Trainer", "TrainerConfig"]
