"""Players to evaluate against.

An opponent is any callable `(game, observation, rng) -> action`. It gets the unwrapped environment,
which it must not change, the observation, and a NumPy generator that is seeded for the episode.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError
from alf_like.environments.game import Board, Game

Opponent = Callable[[Any, dict[str, Any], np.random.Generator], int]

_MOST_POSITIONS = 100_000
_MOST_MOVES = 200


def _legal(game: Game, board: Board) -> list[int]:
    return np.flatnonzero(game.legal_actions(board)).tolist()


def _with_rules(game: Any, opponent: object) -> Game:
    if not isinstance(game, Game):
        raise ConfigError(
            f"{type(opponent).__name__} looks ahead with the rules of an alf_like.environments."
            "Game, and the environment is none. Derive it from that, or use @RandomOpponent().",
            "TrainerConfig.opponent",
        )
    return game


@configurable
class RandomOpponent:
    """Takes any legal action."""

    def __init__(self) -> None:
        pass

    def __call__(self, game: Any, observation: dict[str, Any], rng: np.random.Generator) -> int:
        if "action_mask" not in observation:
            return int(rng.integers(game.action_space.n))
        return int(rng.choice(np.flatnonzero(observation["action_mask"])))


@configurable
class WinOrBlockOpponent:
    """Wins if one move does it. Otherwise it takes the other's winning move away, or any."""

    def __init__(self) -> None:
        pass

    def __call__(self, game: Any, observation: dict[str, Any], rng: np.random.Generator) -> int:
        rules = _with_rules(game, self)
        legal = _legal(rules, rules.board)
        for board in (rules.board, rules.passed(rules.board)):
            possible = set(_legal(rules, board))
            if wins := [a for a in legal if a in possible and (rules.move(board, a)[1] or 0) > 0]:
                return int(rng.choice(wins))
        return int(rng.choice(legal))


@configurable
class PerfectOpponent:
    """Takes any of the moves that minimax finds best, in a game of up to 100,000 positions."""

    def __init__(self) -> None:
        self._values: dict[bytes, float] = {}

    def __call__(self, game: Any, observation: dict[str, Any], rng: np.random.Generator) -> int:
        values = self._action_values(_with_rules(game, self), game.board, 0)
        best = max(values.values())
        return int(rng.choice([action for action, value in values.items() if value == best]))

    def _action_values(self, game: Game, board: Board, depth: int) -> dict[int, float]:
        if len(self._values) > _MOST_POSITIONS or depth > _MOST_MOVES:
            raise ConfigError(
                f"{type(game).__name__} has over {_MOST_POSITIONS:,} positions, or games of over "
                f"{_MOST_MOVES} moves, so PerfectOpponent cannot solve it. Use WinOrBlockOpponent.",
                "TrainerConfig.opponent",
            )
        values = {}
        for action in _legal(game, board):
            after, outcome = game.move(board, action)
            if outcome is None:
                after = np.asarray(after, np.float32)
                if (key := after.tobytes()) not in self._values:
                    self._values[key] = max(self._action_values(game, after, depth + 1).values())
                outcome = -self._values[key]
            values[action] = outcome
        return values
