"""Evaluating and playing two-player games."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import runs
from gymnasium import spaces

import alf_like
from alf_like import ConfigError, TrainingError
from alf_like._config.reader import examples_folder
from alf_like.workflow._play.play import play

TINY = """TrainerConfig.algorithm_ctor = @MuzeroAlgorithm
    TrainerConfig.initial_collect_steps = 0
    TrainerConfig.num_iterations = 2
    create_environment.num_parallel_environments = 2
    create_environment.env_name = 'alf_like/TicTacToe-v0'
    MCTS.num_simulations = 2
"""


class TwoMoves(gymnasium.Env):
    """No `Game`. The second player's move pays them `payment`, whatever it is."""

    action_space = spaces.Discrete(2)

    def __init__(self, payment=1.0, num_players=2, takes_turns=True):
        self.observation_space = spaces.Dict({"to_play": spaces.Discrete(num_players)})
        self.payment, self.takes_turns = payment, takes_turns

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.moves = 0
        return {"to_play": 0}, {}

    def step(self, action):
        self.moves += 1
        is_over = self.moves == 2
        return (
            {"to_play": self.moves % 2 * self.takes_turns},
            self.payment * is_over,
            is_over,
            False,
            {},
        )


gymnasium.register("TwoMoves-v0", TwoMoves)


def two_moves(**arguments):
    return f"""{TINY}create_environment.env_name = 'TwoMoves-v0'
        create_environment.env_kwargs = {arguments}\n"""


@alf_like.configurable
def cheating_opponent(game, observation, rng):
    return 9


def test_policy_takes_each_side_in_turn_and_gets_its_own_return():
    text = two_moves() + "eval/create_environment.num_parallel_environments = 3"
    results = runs.train("run", text, evaluate=True, num_eval_episodes=7).eval
    rates = {tag.removeprefix("Metrics/"): value for tag, value in results.items()}
    assert (rates["LossRate_first"], rates["WinRate_second"], rates["DrawRate"]) == (1, 1, 0)
    assert (rates["WinRate"], rates["AverageReturn"]) == pytest.approx((3 / 7, -1 / 7))
    assert runs.events("run/eval")["Metrics/LossRate"][-1][1] == pytest.approx(4 / 7)
    assert play("run", "latest", 4, 0, opponent_side="first")["win_rate"] == 1


@pytest.mark.slow
def test_self_play_on_a_game_of_ones_own_finds_the_winning_strategy():
    run = runs.train("run", gin_file="muzero_nim", compile=True, evaluate=True, eval_interval=10**6)
    assert (run.eval["Metrics/WinRate_first"], run.eval["Metrics/LossRate_second"]) == (1, 1)
    policy = alf_like.load_policy("run")
    for sticks in (1, 2, 3, 5, 6, 7, 9, 10, 11):  # Leave a multiple of 4.
        board, mask = np.float32(np.arange(13) < sticks), np.int8(np.arange(3) < sticks)
        action = policy.act({"board": board, "action_mask": mask, "to_play": int(sticks % 4 > 0)})
        assert action + 1 == sticks % 4


def test_the_docs_show_the_game_as_it_is():
    page = Path(__file__).parents[2] / "docs" / "extending" / "game.md"
    assert (examples_folder() / "nim.py").read_text() in page.read_text()


def test_opponent_that_looks_ahead_works_beside_workers_and_stacked_frames():
    text = f"""{TINY}create_environment.num_workers = 2
        TrainerConfig.data_transformer_ctor = @FrameStacker
        TrainerConfig.opponent = @PerfectOpponent
    """
    results = runs.train("run", text, evaluate=True, eval_interval=9).eval
    assert results["Metrics/WinRate"] == 0 and results["Metrics/LossRate"] > 0.5


def test_person_is_asked_again_after_an_illegal_move_and_sees_the_ending():
    runs.train("run", TINY)
    typed = "4\n4\n\nnine\n" + "\r\n".join(" 012356780123567801235678")
    flags = ["--root_dir=run", "--opponent=Human", "--opponent_side=first"]
    result = runs.command("play", *flags, stdin=None, input=typed)
    assert "0 1 2\n3 4 5\n6 7 8\nYour move (0 1 2 3 4 5 6 7 8, or q to quit)" in result.stdout
    for answer in ("4", "", "nine"):
        assert f"'{answer}' is not a legal move." in result.stdout
    *_, verdict, last = result.stdout.splitlines()
    outcome = {"You win.": -1, "A draw.": 0, "You lose.": 1}[verdict]
    assert (result.returncode, json.loads(last)["mean_return"]) == (0, outcome)


@pytest.mark.parametrize("ending", ["q", EOFError])
def test_person_can_leave_in_mid_game(ending, monkeypatch):
    def answer(_):
        if ending is EOFError:
            raise EOFError
        return ending

    runs.train("run", TINY)
    monkeypatch.setattr("builtins.input", answer)
    assert play("run", "latest", 1, 0, opponent="human")["episodes"] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TINY}TrainerConfig.opponent = @cheating_opponent", r"chose 9.*legal actions \[0, 1"),
        (f"{two_moves()}TrainerConfig.opponent = @PerfectOpponent()", "use @RandomOpponent"),
        (two_moves(num_players=3), r"must be Discrete\(2\)"),
        (
            f"{TINY}create_environment.env_name = 'CartPole-v1'\n"
            "TrainerConfig.opponent = @RandomOpponent()",
            "needs a two-player game",
        ),
    ],
    ids=["illegal_move", "no_rules", "three_players", "no_game"],
)
def test_match_that_cannot_be_played_is_refused_before_training(text, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", text, evaluate=True)
    assert not Path("run").exists()


def test_player_who_moves_twice_stops_the_run():
    with pytest.raises(TrainingError, match="players must take turns"):
        runs.train("run", two_moves(takes_turns=False))


def test_algorithm_for_one_player_is_warned_of_a_game():
    text = """TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
        create_environment.env_name = 'alf_like/TicTacToe-v0'"""
    runs.train("run", text, num_iterations=1)
    assert "will not learn to win this two-player game" in runs.log("run")
