"""Batches of Gymnasium environments. Nothing here loads torch, so workers start quickly."""

from alf_like.environments import _tasks  # noqa: F401  (registers the built-in ids)
from alf_like.environments.batched import BatchedEnvironment
from alf_like.environments.create import create_environment
from alf_like.environments.game import Game

__all__ = ["BatchedEnvironment", "Game", "create_environment"]
