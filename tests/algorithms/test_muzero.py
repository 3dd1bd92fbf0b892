"""MuZero's targets, loss weights and models. The shared suites cover the rest."""

import functools

import gymnasium
import numpy as np
import pytest
import runs
import torch
from hypothesis import given
from hypothesis import strategies as st
from suite import assert_paths_agree, on_classic_control

import alf_like
from alf_like import ConfigError, Experience, TensorSpec, TimeStep, ops
from alf_like.algorithms import MCTS, GumbelMCTS, MuzeroAlgorithm
from alf_like.algorithms.muzero import SearchResult
from alf_like.networks import (
    CategoricalSupport,
    Inference,
    OutputSizes,
    ResidualModel,
    ScalarSupport,
)

ALONE = {"x": TensorSpec((1,))}
GAME = ALONE | {"to_play": TensorSpec.discrete(2)}


def window(muzero, endings, rewards, values=None, size=1):
    """Each step is `.`, `T` for a true ending, or `L` for a time limit. Every action is 1."""

    def column(numbers):
        return torch.tensor(numbers).unsqueeze(1).expand(-1, size)

    length = len(endings)
    assert length >= muzero.window.num_steps
    steps = column(range(length))
    observation = {"x": steps.unsqueeze(-1).float(), "to_play": steps % 2}
    time_step = TimeStep(
        column([1 + (mark != ".") for mark in endings]),
        column(rewards).float(),
        column([float(mark != "T") for mark in endings]),
        {key: observation[key] for key in muzero.observation_spec},
        None,
        None,
        {},
    )
    policy = torch.tensor([0.25, 0.75]).expand(length, size, 2)
    found = SearchResult(policy, column(values or [100.0] * length))
    return Experience(time_step, torch.ones_like(steps), (), found, steps == 0)


def muzero_for(spec, unroll, td_steps, **more):
    return MuzeroAlgorithm(
        spec, TensorSpec.discrete(2), num_unroll_steps=unroll, td_steps=td_steps, **more
    )


def test_first_player_winning_on_move_three_gives_alternating_targets():
    muzero = muzero_for(GAME, 4, 3)
    targets = muzero.targets(window(muzero, "...T....", [0, 0, 0, 1, 0, 7, 7, 7]))
    assert targets.value.flatten().tolist() == [1, -1, 1, 0, 0]
    assert targets.reward.flatten().tolist()[1:] == [0, 0, 1, 0]


def test_steps_past_an_ending_absorb_under_any_action_and_have_no_policy():
    torch.manual_seed(0)
    muzero = muzero_for(ALONE, 3, 1, discount=0.5)
    targets = muzero.targets(window(muzero, ".T.L.", [0, 3, 0, 7, 7], size=200))
    assert targets.known.all() and not targets.value[1:].any() and not targets.reward[2:].any()
    assert targets.policy.sum(-1)[:, 0, 0].tolist() == [1, 0, 0, 0]
    assert targets.action.float().mean((1, 2)).tolist() == pytest.approx([1] + [0.5] * 3, abs=0.1)


def test_time_limit_bootstraps_and_nothing_past_it_is_learned():
    muzero = muzero_for(ALONE, 3, 3, discount=0.5)
    batch = window(muzero, "..L.T..", [0, 1, 1, 0, 7, 7, 7], [9, 9, 20.0, 9, 9, 9, 9])
    targets = muzero.targets(batch)
    assert targets.value.flatten().tolist()[:3] == [1 + 0.5 + 0.25 * 20, 1 + 0.5 * 20, 20]
    assert targets.known.flatten().tolist() == [True, True, True, False]
    assert not targets.policy[2:].any()


@given(st.data(), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_targets_match_a_walk_through_the_episode(data, unroll, td_steps, is_game):
    muzero, length = muzero_for(GAME if is_game else ALONE, unroll, td_steps, discount=0.5), 11
    endings = data.draw(st.lists(st.sampled_from("....TL"), min_size=length, max_size=length))
    numbers = st.lists(st.integers(-8, 8).map(float), min_size=length, max_size=length)
    rewards, values, gamma = data.draw(numbers), data.draw(numbers), -0.5 if is_game else 0.5
    targets = muzero.targets(window(muzero, endings, rewards, values))

    def value_of(step, steps_left):
        if endings[step] != "." or not steps_left:
            return values[step] * (endings[step] != "T")
        return rewards[step + 1] + gamma * value_of(step + 1, steps_left - 1)

    assert targets.value.shape == (unroll + 1, length - unroll - td_steps, 1)
    for k, start in np.ndindex(targets.value.shape[:2]):
        ending = "".join(endings[start : start + k]).strip(".")[:1]
        assert targets.known[k, start] == (ending != "L")
        assert targets.value[k, start] == (0 if ending else value_of(start + k, td_steps))
        assert targets.reward[k, start] == (0 if ending else rewards[start + k])


class Carrying(torch.nn.Module):
    """Its state is one weight, which the dynamics pass on and every head shows."""

    def __init__(self, observation_spec, sizes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1, 1))

    def initial_inference(self, observation):
        return self.recurrent_inference(self.weight.expand(len(observation["x"]), 1), None)

    def recurrent_inference(self, state, action):
        return Inference(state, torch.zeros(len(state), 2), state, state)


def test_recurrent_losses_weigh_one_kth_and_each_step_halves_the_gradient():
    muzero = muzero_for(GAME, 4, 1, model_ctor=Carrying, discount=0.0)
    info = muzero.train_step(window(muzero, "......", [0] * 6))
    losses = {name: loss.item() for name, loss in info.loss.items()}
    assert losses == pytest.approx({"policy": 2 * np.log(2), "value": 2, "reward": 1})
    [gradient] = torch.autograd.grad(info.loss["value"].sum(), muzero.model.weight)
    assert gradient.item() == pytest.approx(2 + 2 * (1 + 1 / 2 + 1 / 4 + 1 / 8) / 4)
    assert info.priority.item() == 1


def test_reanalysis_refreshes_its_share_with_the_current_network():
    search = GumbelMCTS(2)
    muzero = muzero_for(GAME, 2, 1, model_ctor=Carrying, search=search, reanalyze_ratio=0.25)
    muzero.model.weight.data.fill_(3.0)
    muzero.after_update()
    targets = muzero.targets(window(muzero, "....", [0] * 4, size=8))
    is_fresh = targets.value[0, 0] == -3
    assert is_fresh.sum() == 2 and (targets.value[:, 0, ~is_fresh] == -100).all()
    assert (targets.policy[:, 0, is_fresh] == 0.5).all()  # The two actions are alike.
    assert (targets.policy[:, 0, ~is_fresh, 1] == 0.75).all()


@pytest.mark.parametrize(
    "support", [ScalarSupport(), ScalarSupport(True), CategoricalSupport(-50, 200, 9)]
)
def test_output_with_the_least_loss_stands_for_the_target(support):
    target = torch.tensor([-31.0, 0.2, 150.0])
    output = torch.zeros(3, support.size, requires_grad=True)
    optimizer = torch.optim.LBFGS([output], max_iter=200, line_search_fn="strong_wolfe")
    optimizer.step(lambda: backward(optimizer, support.loss(output, target).sum()))
    assert support.number(output).tolist() == pytest.approx(target.tolist(), abs=0.1)


def backward(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    return loss


def test_categorical_support_is_even_after_rescaling():
    bins = CategoricalSupport(-3, 8, 4).bins
    assert ops.unscale_value(bins).tolist() == pytest.approx([-3, 0, 3, 8], abs=0.01)


def test_sgd_with_an_exponential_decay_advances_with_the_updates():
    text = f"""{on_classic_control("muzero")}
        MuzeroAlgorithm.optimizer = @SGD()
        SGD.momentum = 0.9
        SGD.weight_decay = 1e-4
        SGD.lr = @ExponentialScheduler()
        ExponentialScheduler.progress_type = 'updates'
        ExponentialScheduler.initial_value = 0.05
        ExponentialScheduler.decay_rate = 0.1
        ExponentialScheduler.decay_time = 10
    """
    runs.train("run", text, num_iterations=11, summary_interval=1, unused_bindings="'warn'")
    logged = runs.events("run/train")
    rates = [float(rate) for _, rate in logged["lr/main"]]
    assert rates == pytest.approx(0.05 * 0.1 ** (np.arange(11) / 10))
    assert {"loss/policy", "loss/value", "loss/reward"} <= logged.keys()


def test_residual_model_plays_a_game_alike_compiled_or_not():
    text = """create_environment.env_name = 'alf_like/TicTacToe-v0'
        create_environment.num_parallel_environments = 4
        TrainerConfig.algorithm_ctor = @MuzeroAlgorithm
        TrainerConfig.initial_collect_steps = 20
        TrainerConfig.mini_batch_size = 16
        MuzeroAlgorithm.model_ctor = @ResidualModel
        MuzeroAlgorithm.num_unroll_steps = 2
        MuzeroAlgorithm.td_steps = 2
        MCTS.num_simulations = 3
        ResidualModel.channels = 4
        Adam.eps = 1e-3
    """
    assert_paths_agree(text, iterations=6, tolerance=2e-4)
    observation, _ = gymnasium.make("alf_like/TicTacToe-v0").reset()
    observation["action_mask"][:] = np.arange(9) == 7
    assert alf_like.load_policy("compiled").act(observation) == 7


@pytest.mark.parametrize(
    ("spec", "channels", "sides"),
    [
        (TensorSpec((84, 84, 3), "uint8"), 3, (11, 11)),
        (TensorSpec((4, 84, 84), "uint8"), 4, (11, 11)),
        ({"board": TensorSpec.discrete(np.full((6, 7), 3)), "turn": TensorSpec()}, 4, (6, 7)),
    ],
)
def test_residual_model_keeps_each_cell_in_its_place(spec, channels, sides):
    model = ResidualModel(spec, OutputSizes(2, 1, 1), channels=2).eval()
    empty, marked = (alf_like.nest.map_structure(lambda s: s.zeros(1), spec) for _ in range(2))
    board = alf_like.nest.flatten(marked)[0]
    board[(0, 0, 2, 5) if board.shape[1] == 4 else (0, 2, 5)] = 2
    changes = model.representation[0](marked) - model.representation[0](empty)
    assert changes.shape[1] == channels and changes[0].any(0).nonzero().tolist() == [[2, 5]]
    state = model.initial_inference(marked).state
    assert model.recurrent_inference(state, torch.tensor([1])).state.shape == (1, 2, *sides)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MuzeroAlgorithm(ALONE, TensorSpec((1,))), "needs a Discrete.*Use SacAlgorithm"),
        (functools.partial(muzero_for, ALONE, 1, 1, model_ctor=ResidualModel), "Use @MlpModel"),
        (lambda: MCTS(known_value_bounds=(-1, 1)), "needs MCTS.value_normalization = 'tree'"),
        (lambda: MCTS(num_simulations=10**6), "num_simulations .*10,?000"),
        (lambda: CategoricalSupport(3, 3), "above min_value"),
    ],
)
def test_bad_settings_name_their_remedy(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_temperature_follows_its_schedule_without_leaving_the_graph():
    text = f"""{on_classic_control("muzero")}
        MCTS.temperature = @StepScheduler()
        StepScheduler.progress_type = 'iterations'
        StepScheduler.schedule = [(3, 1.0), (6, 0.25)]
    """
    assert runs.train("run", text, num_iterations=6, summary_interval=1, compile=True).compiled
    logged = runs.events("run/train")["values/visit_temperature"]
    assert [float(value) for _, value in logged] == [1, 1, 1, 0.25, 0.25, 0.25]
    assert "eagerly" not in runs.log("run")
