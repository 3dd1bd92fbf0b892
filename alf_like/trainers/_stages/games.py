"""What training on a game for two players asks of the algorithm and of the environment."""

import logging
from collections.abc import Callable

from alf_like._runtime.agent import Agent
from alf_like.core.errors import TrainingError
from alf_like.core.specs import is_game
from alf_like.core.time_step import StepType, TimeStep

_log = logging.getLogger(__name__)


def turns_check(agent: Agent) -> Callable[[TimeStep, int], None] | None:
    """The check of each unroll, where both the environment and the algorithm declare a game."""
    if not is_game(agent.interface.observation_spec):
        return None
    if agent.algorithm.plays_games:
        return _check_turns
    _log.warning(
        "%s takes both players' rewards for its own, so it will not learn to win this "
        "two-player game. MuzeroAlgorithm does.",
        type(agent.algorithm).__name__,
    )
    return None


def _check_turns(steps: TimeStep, first: int) -> None:
    to_play = steps.observation["to_play"][first:]
    if ((to_play[1:] == to_play[:-1]) & (steps.step_type[first + 1 :] == StepType.MID)).any():
        raise TrainingError(
            "the observation's 'to_play' stayed the same after a move, but players must take "
            "turns. Where one moves twice, give the other an action that passes."
        )
