"""Nim: a game of one's own. Players take 1 to 3 of 13 sticks, and the last stick wins."""

import gymnasium
import numpy as np

from alf_like.environments import Game


class Nim(Game):
    num_actions = 3

    def initial_board(self):
        return np.ones(13)

    def legal_actions(self, board):
        return np.arange(3) < board.sum()

    def move(self, board, action):
        left = board.sum() - (action + 1)
        return np.arange(13) < left, None if left else 1.0

    def passed(self, board):
        return board  # Both players see the same sticks.

    def describe(self):
        return "|" * int(self.board.sum()) + "  (action n takes n + 1)"


gymnasium.register("Nim-v0", Nim)
