"""Dict and Tuple actions."""

from pathlib import Path

import numpy as np
import pytest
import runs
import team_envs
import torch
from gymnasium.spaces import Box, Dict, Discrete
from suite import ALGORITHMS, assert_paths_agree, assert_resumes_exactly

from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten
from alf_like.core.specs import TensorSpec
from alf_like.data import Episode, load_demonstrations, save_demonstrations
from alf_like.environments import create_environment
from alf_like.networks import ActorDistributionNetwork
from alf_like.workflow._export.export import export
from alf_like.workflow._play.play import play

BEST = {0: (3, 4), 1: (2, -2)}
CLONING = """TrainerConfig.algorithm_ctor = @BcAlgorithm
    ActorDistributionNetwork.fc_layer_params = (16,)
    TrainerConfig.mini_batch_size = 16
    TrainerConfig.offline_data = 'a.npz'
    Adam.lr = 1e-2
"""


def hybrid(**arguments):
    return f"""create_environment.env_name = @team_envs.Hybrid
        create_environment.env_kwargs = {arguments}
    """


def assert_chooses_best(policy, env, tolerance):
    for side, best in BEST.items():
        assert env.parts(policy.act(env.seen(side))) == pytest.approx(best, abs=tolerance)


def test_the_parts_are_independent_as_in_torchs_distributions():
    spec = {"b": TensorSpec.discrete(3), "a": (TensorSpec((2,)), TensorSpec.discrete(2))}
    observation = {"action_mask": torch.tensor([[1, 1, 1, 0, 1]] * 50)}
    policy, _ = ActorDistributionNetwork({"action_mask": TensorSpec((5,))}, spec)(observation)
    (normal, flag), choice = policy.parts["a"], policy.parts["b"]
    theirs = [
        torch.distributions.Independent(torch.distributions.Normal(normal.mean, normal.std), 1),
        *(torch.distributions.Categorical(logits=part.logits) for part in (flag, choice)),
    ]
    action, log_prob = policy.sample_with_log_prob()
    assert set(action["b"].tolist()) == {0, 2} and set(action["a"][1].tolist()) == {0, 1}
    wanted = sum(each.log_prob(part) for each, part in zip(theirs, flatten(action)))
    torch.testing.assert_close(log_prob, wanted)
    torch.testing.assert_close(policy.entropy(), sum(each.entropy() for each in theirs))


@pytest.mark.parametrize(
    ("name", "kind"), [("ppo", "dict"), pytest.param("impala", "tuple", marks=pytest.mark.slow)]
)
def test_the_best_legal_choice_is_learned_exported_and_cloned(name, kind):
    entry, env = ALGORITHMS[name], team_envs.Hybrid(kind)
    text = f"{entry.small}{hybrid(kind=kind)}{entry.gamma} = 0"
    policy = runs.train("run", text, num_iterations=2 * entry.iterations_to_learn).policy()
    assert_chooses_best(policy, env, 0.9)
    listing = export("run", None, "policy.pt2")
    assert ("action.force" if kind == "dict" else "action.0") in listing
    inputs = (torch.tensor(np.array([leaf])) for leaf in flatten(env.seen(1)))
    force, tool = torch.export.load("policy.pt2").module()(*inputs)
    assert (tool.item(), force.item()) == pytest.approx(env.parts(policy.act(env.seen(1))))
    play("run", "latest", num_episodes=6, seed=0, save_demonstrations="a.npz")
    clone = runs.train("clone", CLONING + hybrid(kind=kind), num_iterations=150).policy()
    assert_chooses_best(clone, env, 0.99)


@pytest.mark.parametrize("num_workers", runs.slow_unless([0, 1], lambda count: not count))
def test_an_environment_that_is_replayed_resumes_exactly(num_workers):
    workers = f"create_environment.num_workers = {num_workers}\nTrainerConfig.unroll_length = 5"
    assert_resumes_exactly(ALGORITHMS["ppo"].small + hybrid(is_opaque=True) + workers)


def test_a_compiled_tensor_environment_matches_eager_code():
    assert_paths_agree(
        f"{ALGORITHMS['a2c'].small}create_environment.env_name = @team_envs.TensorHybrid"
    )


@pytest.mark.slow
def test_a_policy_with_a_memory_and_a_bonus_is_exported():
    entry = ALGORITHMS["ppo"]
    text = f"{entry.small}{entry.memory(4)}{hybrid()}PPOAlgorithm.intrinsic_reward_ctor = @RND"
    runs.train("run", text, num_iterations=1)
    assert "next_state" in export("run", None, "policy.pt2")


def test_a_tuple_of_steps_stays_that_where_the_action_has_no_parts():
    steps = (np.float32([0, 1]), np.float32([-1, 0]))
    save_demonstrations("a.npz", [Episode([0, 1, 2], steps, [0, 0], True)])
    text = f"{CLONING}create_environment.env_name = @team_envs.Pairs\n"
    text += "create_environment.env_kwargs = {'is_box': True}"
    policy = runs.train("run", text, num_iterations=60).policy()
    assert policy.act(0) == pytest.approx(steps[0], abs=0.3)


def test_each_part_reaches_the_environment_on_its_own_scale():
    action = {"gears": [[1, 2]], "more": ([[-0.5, 3.0]],)}
    with create_environment(team_envs.TensorHybrid) as env:
        assert env.step(action).observation.tolist() == [[2, 2, 1, 4]]
    with create_environment(team_envs.Hybrid, 2, num_workers=2) as env:
        step = env.step({"tool": [0, 1], "force": [[0.5], [-0.5]]})
        assert step.reward.tolist() == pytest.approx([-2 - 0.3, 1 - 0.1])


@pytest.mark.parametrize("name", ["dqn", "sac", "td3", "pqn", "muzero"])
def test_other_algorithms_refuse_and_name_one_that_can(name):
    with pytest.raises(ConfigError, match=r"cannot take Dict or Tuple actions. Use PPOAlgorithm"):
        runs.train("run", ALGORITHMS[name].small + hybrid(), num_iterations=1)


@pytest.mark.parametrize(
    "mask", [Box(0, 1, (4,)), Dict(force=Box(0, 1, (1,))), Dict(tools=Box(0, 1, (3,))), Discrete(2)]
)
def test_a_mask_that_does_not_fit_is_refused(mask):
    def make():
        env = team_envs.Hybrid()
        env.observation_space = Dict(action_mask=mask)
        return env

    with pytest.raises(ConfigError, match=r"'action_mask' does not fit the action.* 3 in all"):
        create_environment(make)


@pytest.mark.parametrize("actions", [[(0, 1), (2, 3)], (np.array([0, 2]), np.array([1, 3]))])
def test_a_list_has_steps_and_a_tuple_has_parts(actions):
    """Two steps with two parts would fit the other way round too."""
    save_demonstrations("a.npz", [Episode([0, 1, 2], actions, [0, 0], True)])
    text = f"{CLONING}create_environment.env_name = @team_envs.Pairs"
    policy = runs.train("run", text, num_iterations=30).policy()
    assert [policy.act(0), policy.act(1)] == [(0, 1), (2, 3)]


def test_a_stored_file_of_version_2_opens_and_trains_without_an_environment():
    stored = Path(__file__).parents[1] / "stored_demonstrations" / "v2" / "episodes.npz"
    (episode,) = load_demonstrations(stored)
    assert episode.actions["tool"].tolist() == [3, 2] and episode.actions["force"].shape == (2, 1)
    save_demonstrations("a.npz", [episode])
    policy = runs.train("run", CLONING, num_iterations=60).policy()
    assert [policy.act(side)["tool"] for side in BEST] == [3, 2]


def test_a_recorded_part_that_its_mask_forbids_is_named():
    env = team_envs.Hybrid()
    actions = [{"tool": 3, "force": [0.0]}] * 2
    save_demonstrations("a.npz", [Episode(list(map(env.seen, (0, 1, 0))), actions, [0, 0], True)])
    with pytest.raises(ConfigError, match=r"episode 0: 'actions/tool' has 3 at step 1.* forbids"):
        runs.train("run", CLONING + hybrid(), num_iterations=1)
