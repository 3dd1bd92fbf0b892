"""Update rules, and which parameters each one moves."""

from alf_like.optimizers.optimizer import Optimizer
from alf_like.optimizers.rules import SGD, Adam, AdamW, RAdam
from alf_like.optimizers.split import Part, SplitOptimizer
from alf_like.optimizers.torch_optimizer import TorchOptimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "Part", "RAdam", "SplitOptimizer", "TorchOptimizer"]
