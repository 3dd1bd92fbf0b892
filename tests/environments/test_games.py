"""The built-in games and opponents, against counts that are published and plain restatements."""

import collections

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.signal import convolve2d

from alf_like import ConfigError, TrainingError
from alf_like.environments import Game
from alf_like.environments.opponents import PerfectOpponent, RandomOpponent, WinOrBlockOpponent


def after(name, *actions):
    env = gymnasium.make(f"alf_like/{name}-v0", render_mode="ansi").unwrapped
    observation, _ = env.reset(seed=0)
    for action in actions:
        observation, *_ = env.step(action)
    return env, observation


def choices(opponent, name, *actions):
    random, position = np.random.default_rng(0), after(name, *actions)
    return {opponent(*position, random) for _ in range(100)}


@pytest.mark.parametrize("name", ["TicTacToe", "ConnectFour"])
def test_game_is_a_gymnasium_environment(name):
    check_env(after(name)[0], skip_render_check=True)


def test_tic_tac_toe_shows_the_movers_side_and_pays_the_mover():
    env, observation = after("TicTacToe", 5)
    assert observation["board"].tolist() == [[0, 0, 0], [0, 0, -1], [0, 0, 0]]
    assert observation["action_mask"].tolist() == [1, 1, 1, 1, 1, 0, 1, 1, 1]
    assert (observation["board"].dtype, observation["action_mask"].dtype) == (np.float32, np.int8)
    assert observation["to_play"] == 1
    steps = [env.step(action)[1:3] for action in (0, 8, 1, 3, 2)]
    assert steps == [(0, False)] * 4 + [(1, True)]
    assert env.render() == "O O O\nX 4 X\n6 7 X"
    with pytest.raises(ValueError, match=r"action 5 is illegal.*allows \[0, 1, 2, 3, 4, 6"):
        after("TicTacToe", 5, 5)


def test_tic_tac_toe_has_its_known_numbers_of_games():
    game, outcomes = after("TicTacToe")[0], collections.Counter()
    level = {game.board.tobytes(): 1}
    for ply in range(9):
        level, earlier = collections.Counter(), level
        for key, count in earlier.items():
            board = np.frombuffer(key, np.float32).reshape(3, 3)
            for action in np.flatnonzero(game.legal_actions(board)):
                moved, outcome = game.move(board, action)
                if outcome is None:
                    level[moved.tobytes()] += count
                else:
                    outcomes["XO"[ply % 2] if outcome else "draw"] += count
    assert outcomes == {"X": 131_184, "O": 77_904, "draw": 46_080}


def test_connect_four_ends_just_when_a_convolution_finds_four():
    kernels = [np.ones((1, 4)), np.ones((4, 1)), np.eye(4), np.eye(4)[::-1]]
    random, found = np.random.default_rng(0), set()
    for _ in range(100):
        (env, observation), is_over, stones = after("ConnectFour"), False, np.zeros((6, 7))
        while not is_over:
            assert observation["action_mask"].tolist() == (stones[0] == 0).tolist()
            column = RandomOpponent()(env, observation, random)
            stones[np.flatnonzero(stones[:, column] == 0)[-1], column] = 1
            lines = {n for n, k in enumerate(kernels) if convolve2d(stones, k, "valid").max() == 4}
            observation, reward, is_over, *_ = env.step(column)
            assert (reward, is_over) == (bool(lines), bool(lines) or stones.all())
            stones, found = -stones, found | lines
            assert np.array_equal(observation["board"], [stones == 1, stones == -1, stones == 0])
    assert found == {0, 1, 2, 3}


def test_perfect_opponent_varies_among_just_the_best_moves():
    perfect = PerfectOpponent()
    assert choices(perfect, "TicTacToe") == set(range(9))
    assert choices(perfect, "TicTacToe", 0) == {4}
    assert choices(perfect, "TicTacToe", 4) == {0, 2, 6, 8}
    assert choices(perfect, "TicTacToe", 0, 4, 8) == {1, 3, 5, 7}


def test_perfect_opponent_refuses_a_game_that_is_too_large():
    with pytest.raises(ConfigError, match=r"100,000 positions.*Use WinOrBlockOpponent"):
        choices(PerfectOpponent(), "ConnectFour")


def test_win_or_block_opponent_wins_before_it_blocks_and_else_moves_anywhere():
    opponent = WinOrBlockOpponent()
    assert choices(opponent, "ConnectFour", 0, 6, 0, 6, 0, 6) == {0}
    assert choices(opponent, "ConnectFour", 0, 6, 0, 6, 1, 6) == {6}
    assert choices(opponent, "ConnectFour", 0, 0, 0, 0, 0, 0) == set(range(1, 7))


def test_game_that_runs_out_of_moves_without_an_outcome_says_so():
    class Stuck(Game):
        num_actions = 1

        def initial_board(self):
            return np.zeros(1)

        def legal_actions(self, board):
            return [False]

    with pytest.raises(TrainingError, match=r"no legal action.*an action that passes"):
        Stuck().reset()
