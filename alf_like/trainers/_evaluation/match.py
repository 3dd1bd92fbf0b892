"""Seats a policy and an opponent at the games of an evaluation."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from alf_like.core._streams import derive_seed
from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.specs import action_mask, is_game
from alf_like.environments._spaces import Interface
from alf_like.environments.batched import BatchedEnvironment
from alf_like.environments.opponents import Opponent, RandomOpponent

SIDES = ("first", "second")
_RESULTS = ("WinRate", "DrawRate", "LossRate")
GAME_TAGS = [f"Metrics/{r}{side}" for r in _RESULTS for side in ("", *(f"_{s}" for s in SIDES))]


def game_tags(interface: Interface) -> list[str]:
    return GAME_TAGS if is_game(interface.observation_spec) else []


def match_for(
    interface: Interface, opponent: Opponent | None, sides: Sequence[int] = (0, 1)
) -> Match | None:
    """None, unless the environment is a game."""
    if is_game(interface.observation_spec):
        return Match(opponent or RandomOpponent(), sides)
    if opponent is not None:
        raise ConfigError(
            "an opponent needs a two-player game, and the observation has no 'to_play'. Unset it.",
            "TrainerConfig.opponent",
        )
    return None


class Match:
    """The policy sees every position, as in self-play, and its opponent's moves replace its own.

    Args:
        sides: The values of `to_play` that the policy takes, episode by episode in turn.
    """

    def __init__(self, opponent: Any, sides: Sequence[int]) -> None:
        self._opponent: Opponent = opponent() if isinstance(opponent, type) else opponent
        self._turns = sides

    def begin(self, environment: BatchedEnvironment, first: int, seeds: Sequence[int]) -> None:
        """The episodes from number `first` on have just been reset."""
        self._environment = environment
        self._sides = np.take(self._turns, first + np.arange(len(seeds)), mode="wrap")
        self._generators = [np.random.default_rng(derive_seed(s, "opponent")) for s in seeds]

    def answer(self, actions: np.ndarray[Any, Any], rows: Collection[int]) -> np.ndarray[Any, Any]:
        """Put the opponent's moves into `rows`. Returns the sign of each reward for the policy."""
        is_own = self._environment._table.arrays.observation["to_play"] == self._sides
        for row in rows:
            if not is_own[row]:
                actions[row] = self.opponents_move(row)
        return np.where(is_own, 1, -1)

    def opponents_move(self, row: int) -> int:
        environment = self._environment
        observation = map_structure(lambda x: x[row].copy(), environment._table.arrays.observation)
        action = self._opponent(environment._unwrapped(row), observation, self._generators[row])
        mask = action_mask(observation)
        count = environment.action_spec().num_categories[0]
        legal = [a for a in range(count) if mask is None or mask[a]]
        if not isinstance(action, numbers.Integral) or action not in legal:
            raise ConfigError(
                f"the opponent chose {action!r}. It must return one of the legal actions {legal}.",
                "TrainerConfig.opponent",
            )
        return int(action)

    def results(self, row: int, total_reward: float) -> dict[str, float]:
        """What an episode with this return for the policy adds to the metrics."""
        flags = (total_reward > 0, total_reward == 0, total_reward < 0)
        suffixes = ("", f"_{SIDES[self._sides[row]]}")
        return {name + end: float(flag) for name, flag in zip(_RESULTS, flags) for end in suffixes}
