"""A person at the terminal, as the opponent of `play`."""

from typing import Any

import numpy as np

from alf_like.core.specs import action_mask
from alf_like.environments.batched import BatchedEnvironment
from alf_like.environments.game import Game


class Left(Exception):
    """The person has quit."""


def _picture(game: Any, observation: Any) -> str:
    return game.describe() if isinstance(game, Game) else str(observation)


class Person:
    def __call__(self, game: Any, observation: dict[str, Any], rng: np.random.Generator) -> int:
        mask = action_mask(observation)
        legal = [str(a) for a in range(game.action_space.n) if mask is None or mask[a]]
        print(f"\n{_picture(game, observation)}")
        while True:
            try:
                answer = input(f"Your move ({' '.join(legal)}, or q to quit): ").strip().lower()
            except EOFError:
                print()
                raise Left from None
            if answer in ("q", "quit"):
                raise Left
            if answer in legal:
                return int(answer)
            print(f"{answer!r} is not a legal move.")

    @staticmethod
    def show_ending(environment: BatchedEnvironment, policys_return: float) -> None:
        game, observation = environment._unwrapped(0), environment._table.arrays.observation
        verdict = "You lose." if policys_return > 0 else "You win." if policys_return else "A draw."
        print(f"\n{_picture(game, observation)}\n{verdict}")
