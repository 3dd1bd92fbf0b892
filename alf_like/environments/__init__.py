"""Batches of environments. Importing it does not load torch, so workers start quickly."""

from alf_like.environments import _tasks  # noqa: F401  (registers the built-in ids)
from alf_like.environments.batched import BatchedEnvironment
from alf_like.environments.create import create_environment
from alf_like.environments.game import Game
from alf_like.environments.tensor import TensorEnvironment

__all__ = ["BatchedEnvironment", "Game", "TensorEnvironment", "create_environment"]
