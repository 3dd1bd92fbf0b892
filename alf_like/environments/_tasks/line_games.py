"""Games that are won by a line of one's own stones: 1 on the board, and the opponent's are -1."""

import functools
import itertools
from typing import Any

import numpy as np

from alf_like.environments.game import Board, Game


@functools.cache
def _lines_through(rows: int, columns: int, length: int) -> list[list[tuple[int, ...]]]:
    """For each cell, numbered row by row, the lines that it is part of."""
    lines: list[list[tuple[int, ...]]] = [[] for _ in range(rows * columns)]
    directions = [(0, 1), (1, 0), (1, 1), (1, -1)]
    for row, column, (down, right) in itertools.product(range(rows), range(columns), directions):
        if row + down * (length - 1) < rows and 0 <= column + right * (length - 1) < columns:
            line = tuple((row + down * n) * columns + column + right * n for n in range(length))
            for cell in line:
                lines[cell].append(line)
    return lines


class _LineGame(Game):
    board_bounds = (-1, 1)
    _shape: tuple[int, int]
    _length: int

    def initial_board(self) -> Board:
        return np.zeros(self._shape, np.float32)

    def _cell(self, cells: list[float], action: int) -> int:
        return action

    def move(self, board: Board, action: int) -> tuple[Board, float | None]:
        board = self.passed(board)
        cells = board.ravel().tolist()
        cell = self._cell(cells, action)
        board.flat[cell] = cells[cell] = -1
        for line in _lines_through(*self._shape, self._length)[cell]:
            if cells[line[0]] == cells[line[-1]] == -1 and all(cells[n] == -1 for n in line):
                return board, 1.0
        return board, None if 0 in cells else 0.0

    def passed(self, board: Board) -> Board:
        return 0 - board  # Unlike -board, this has no negative zeros.

    def _rows(self, empty: Any) -> list[str]:
        """X is the player who moved first."""
        signed = self.board * (1 - 2 * self.to_play)
        cells = np.where(signed > 0, "X", np.where(signed < 0, "O", empty))
        return [" ".join(row) for row in cells]


class TicTacToe(_LineGame):
    """An action is `3 * row + column`."""

    num_actions, _shape, _length = 9, (3, 3), 3

    def legal_actions(self, board: Board) -> Any:
        return board.ravel() == 0

    def describe(self) -> str:
        return "\n".join(self._rows(np.arange(9).reshape(3, 3).astype(str)))


class ConnectFour(_LineGame):
    """An action is a column, whose lowest empty cell gets the stone. Row 0 is the top."""

    num_actions, _shape, _length = 7, (6, 7), 4
    board_bounds = (0, 1)
    _stones = np.array([1, -1, 0], np.float32).reshape(3, 1, 1)

    def observed(self, board: Board) -> Board:
        """Planes of the mover's stones, the opponent's and the empty cells."""
        return board == self._stones

    def legal_actions(self, board: Board) -> Any:
        return board[0] == 0

    def _cell(self, cells: list[float], action: int) -> int:
        return 7 * (cells[action::7].count(0) - 1) + action

    def describe(self) -> str:
        return "\n".join([*self._rows("."), " ".join(map(str, range(7)))])
