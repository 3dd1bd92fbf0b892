"""Update rules, and which parameters each one moves."""

from alf_like.optimizers.optimizer import Optimizer
from alf_like.optimizers.rules import SGD, Adam, AdamW, RAdam

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RAdam"]
