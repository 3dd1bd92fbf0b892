"""The base class of games for two players who take turns."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from alf_like.core.errors import TrainingError

Board = np.ndarray[Any, Any]


class Game(gymnasium.Env[Any, Any]):
    """An environment made from a game's rules, in which `step` plays either side in turn.

    A subclass sets `num_actions` and writes `initial_board`, `legal_actions` and `move`. A board
    is a float32 array that shows a whole position as the player to move sees it. The rules change
    no board in place, so that opponents can look ahead with them.

    Attributes:
        board: The position now.
        to_play: 0 for the player who moved first, and 1 for the other.
    """

    metadata = {"render_modes": ["ansi", "human"], "render_fps": 1}
    num_actions: int
    board_bounds = (-np.inf, np.inf)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.board, self.to_play = np.asarray(self.initial_board(), np.float32), 0
        self._mask = np.zeros(self.num_actions, np.int8)
        shape = np.shape(self.observed(self.board))
        self.action_space = spaces.Discrete(self.num_actions)
        self.observation_space = spaces.Dict(
            {
                "board": spaces.Box(*self.board_bounds, shape, np.float32),
                "action_mask": spaces.Box(0, 1, (self.num_actions,), np.int8),
                "to_play": spaces.Discrete(2),
            }
        )

    # The rules.

    def initial_board(self) -> Board:
        """It may draw from `self.np_random`."""
        raise NotImplementedError(f"{type(self).__name__} must define initial_board")

    def legal_actions(self, board: Board) -> Any:
        """A flag for each action. Give a player who cannot move an action that passes."""
        raise NotImplementedError(f"{type(self).__name__} must define legal_actions")

    def move(self, board: Board, action: int) -> tuple[Board, float | None]:
        """The board as the next player sees it, and the mover's outcome if the game is over.

        The outcome is 1 for a win, 0 for a draw and -1 for a loss; None while the game goes on.
        """
        raise NotImplementedError(f"{type(self).__name__} must define move")

    def passed(self, board: Board) -> Board:
        """The board as the other player would see it if the mover passed."""
        return -board

    def observed(self, board: Board) -> Board:
        """The observation's `board`, where a network learns better from another form."""
        return board

    def describe(self) -> str:
        """The position now, as text for a person."""
        return str(self.board)

    # The environment.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.to_play = 0
        return self._observe(self.initial_board(), is_over=False), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not (0 <= action < self.num_actions and self._mask[action]):
            raise ValueError(
                f"action {action} is illegal in {type(self).__name__}. The observation's "
                f"action_mask allows {np.flatnonzero(self._mask).tolist()}."
            )
        board, outcome = self.move(self.board, int(action))
        self.to_play = 1 - self.to_play
        is_over = outcome is not None
        return self._observe(board, is_over), float(outcome or 0), is_over, False, {}

    def _observe(self, board: Board, is_over: bool) -> dict[str, Any]:
        self.board = np.asarray(board, np.float32)
        legal = np.zeros_like(self._mask) if is_over else self.legal_actions(self.board)
        self._mask = np.asarray(legal, np.int8)
        if not (is_over or 1 in self._mask.tobytes()):
            raise TrainingError(
                f"{type(self).__name__} has no legal action, but its last move gave no outcome. "
                f"End the game there, or add an action that passes.\n{self.describe()}"
            )
        if self.render_mode == "human":
            print(self.describe(), end="\n\n")
        board, mask = np.array(self.observed(self.board), np.float32), self._mask.copy()
        return {"board": board, "action_mask": mask, "to_play": self.to_play}

    def render(self) -> Any:
        return self.describe() if self.render_mode == "ansi" else None
