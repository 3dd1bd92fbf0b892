"""Twins of the built-in tasks and games."""

from typing import Any

import torch
from torch import Tensor

from alf_like.environments._tasks.line_games import _lines_through
from alf_like.environments._twins import Twin
from alf_like.ops._torch_private import assert_async

_Position = tuple[Tensor, Tensor, Tensor]  # The cells `[B, N]`, who is to play, and if it is over.


class DeepChain(Twin):
    """The state is the position."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._solution = torch.tensor(original.unwrapped.solution)
        self._length = len(self._solution)
        self.max_episode_steps = min(self.max_episode_steps or self._length, self._length)

    def reset(self, batch_size: int) -> Tensor:
        return torch.zeros(batch_size, dtype=torch.int64)

    def step(self, state: Tensor, action: Tensor) -> tuple[Any, ...]:
        position = (state + 1) * (action == self._solution[state])
        is_open = position == self._length
        return position, is_open.float(), is_open, {"is_success": is_open}

    def observe(self, state: Tensor) -> Tensor:
        return (state.unsqueeze(1) == torch.arange(self._length + 1)).float()


class BitFlipping(Twin):
    """The state is the bits and their goal."""

    constants = "n_bits compute_reward compute_terminated"
    n_bits: int

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.max_episode_steps = min(self.max_episode_steps or self.n_bits, self.n_bits)

    def reset(self, batch_size: int) -> tuple[Tensor, Tensor]:
        bits, goal = torch.rand(2, batch_size, self.n_bits) < 0.5
        return bits, goal != ((bits == goal).all(1, True) & (torch.arange(self.n_bits) == 0))

    def step(self, state: tuple[Tensor, Tensor], action: Tensor) -> tuple[Any, ...]:
        bits, goal = state[0] != (action.unsqueeze(1) == torch.arange(self.n_bits)), state[1]
        is_reached = (bits == goal).all(1)
        return (bits, goal), is_reached.float() - 1, is_reached, {"is_success": is_reached}

    def observe(self, state: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        bits, goal = (part.to(torch.int8) for part in state)
        return {"observation": bits, "achieved_goal": bits, "desired_goal": goal}


class _LineGame(Twin):
    """The mover's stones are 1, and the opponent's are -1."""

    constants = "_shape _length"
    _shape: tuple[int, int]
    _length: int

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        through = _lines_through(*self._shape, self._length)
        lines = sorted({line for some in through for line in some})
        self._in_line = torch.tensor([[float(line in some) for line in lines] for some in through])

    def reset(self, batch_size: int) -> _Position:
        flags = torch.zeros(batch_size, dtype=torch.bool)
        return torch.zeros(batch_size, len(self._in_line)), flags.long(), flags

    def _cell(self, cells: Tensor, action: Tensor) -> Tensor:
        return action

    def step(self, state: _Position, action: Tensor) -> tuple[_Position, Tensor, Tensor]:
        cells, to_play, _ = state
        stone = self._cell(cells, action).unsqueeze(1) == torch.arange(cells.shape[1])
        is_legal = (stone & (cells == 0)).any(1)
        assert_async(
            is_legal.all(), "an action is illegal: the observation's action_mask forbids it"
        )
        cells = 0 - cells - stone.float()  # Unlike -cells, this has no negative zeros.
        has_won = (cells @ self._in_line).amin(1) == -self._length
        is_over = has_won | (cells != 0).all(1)
        return (cells, 1 - to_play, is_over), has_won.float(), is_over

    def _observed(self, state: _Position, board: Tensor, is_free: Tensor) -> dict[str, Tensor]:
        _, to_play, is_over = state
        mask = (is_free & ~is_over.unsqueeze(1)).to(torch.int8)
        return {"board": board, "action_mask": mask, "to_play": to_play}


class TicTacToe(_LineGame):
    def observe(self, state: _Position) -> dict[str, Tensor]:
        return self._observed(state, state[0].view(-1, 3, 3), state[0] == 0)


class ConnectFour(_LineGame):
    def _cell(self, cells: Tensor, action: Tensor) -> Tensor:
        num_empty = (cells.view(-1, 6, 7) == 0).long().sum(1).gather(1, action.unsqueeze(1))
        return 7 * (num_empty.squeeze(1) - 1) + action

    def observe(self, state: _Position) -> dict[str, Tensor]:
        board = state[0].view(-1, 6, 7)
        planes = torch.stack([board == 1, board == -1, board == 0], 1).float()
        return self._observed(state, planes, board[:, 0] == 0)
