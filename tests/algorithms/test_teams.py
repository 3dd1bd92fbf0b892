"""Whole runs with several agents."""

import functools

import numpy as np
import pytest
import runs
import team_envs
import torch
from PIL import Image
from suite import ALGORITHMS, assert_equal_trees, assert_paths_agree, assert_resumes_exactly

import alf_like
from alf_like.algorithms import MappoAlgorithm, PPOAlgorithm
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.optimizers import Adam
from alf_like.workflow._export.export import export
from alf_like.workflow._play.play import play


def on(name, task="Visit", **arguments):
    arguments |= {"continuous": True} if ALGORITHMS[name].continuous else {}
    return f"""{ALGORITHMS[name].small}
        create_environment.backend = '{"tensor" if "Tensor" in task else "pettingzoo"}'
        create_environment.env_name = 'team_envs:{task}'
        create_environment.env_kwargs = {arguments}
    """


def with_all_parts(name, task="Visit"):
    return f"""{on(name, task)}
        TrainerConfig.data_transformer_ctor = [@FrameStacker, @ObservationNormalizer]
        host/FrameStacker.stack_size = 2
        {ALGORITHMS[name].attention(3)}
        TrainerConfig.replay_buffer_length = 25
        TrainerConfig.mini_batch_length = 3
    """


def some(*quick):
    return runs.slow_unless(ALGORITHMS, quick.__contains__)


@pytest.mark.parametrize("name", some("ppo"))
def test_an_agent_that_leaves_earns_and_learns_nothing_afterwards(name):
    """Its value has neither the 100 that is offered later, nor anything from before it joins."""
    entry = ALGORITHMS[name]
    runs.train("run", f"{on(name)}{entry.gamma} = 0.5", num_iterations=entry.iterations_to_learn)
    policy, guest = alf_like.load_policy("run"), np.eye(5, dtype="f4")
    hosts = ("host_0", "host_1")
    for time, agents, wanted in ((1, ["guest"], 3), (2, ["guest"], 2), (2, hosts, 2 * 1.5)):
        everyone = dict.fromkeys(hosts, time) | {"guest": guest[time]}
        seen = {agent: everyone[agent] for agent in agents} | {"global_state": everyone}
        assert policy.value(seen) == pytest.approx(wanted, abs=0.3)


def test_steps_after_an_agent_has_left_move_no_weight():
    """The tensor environment shows the guest other observations while it is absent."""
    for task in ("Visit", "TensorVisit"):
        runs.train(task, on("dqn", task), num_iterations=10)
    assert_equal_trees(*(runs.saved(task)["weights"] for task in ("Visit", "TensorVisit")))


def test_only_a_critic_with_the_global_state_can_value_a_hidden_coin():
    seen = {0: np.float32([0]), 1: np.float32([0])}
    for name in ("ppo", "mappo"):
        runs.train(name, on(name, "HiddenCoin"), num_iterations=60)
    assert abs(alf_like.load_policy("ppo").value(seen)) < 0.8
    policy = alf_like.load_policy("mappo")
    for coin in (-1, 1):
        value = policy.value(seen | {"global_state": np.float32([coin])})
        assert value == pytest.approx(2 * coin, abs=0.1)
    assert policy.act(seen).keys() == {0, 1}
    with pytest.raises(ValueError, match="this critic sees the global state"):
        policy.value(seen)
    export("mappo", None, "policy.pt2")
    assert torch.export.load("policy.pt2").module()(torch.zeros(1, 1)) == (policy.act(seen)[0],)


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("mappo", "attention"),
        pytest.param("dqn", "memory", marks=pytest.mark.slow),
        pytest.param("mappo", "memory", marks=pytest.mark.slow),
        pytest.param("dqn", "attention", marks=pytest.mark.slow),
    ],
)
def test_masks_a_memory_and_several_agents_work_together(name, memory):
    entry = ALGORITHMS[name]
    text = f"""{on(name, "Recall")}{getattr(entry, memory)(8)}
        TrainerConfig.mini_batch_length = 4
        TrainerConfig.mini_batch_size = 8"""
    runs.train("run", text, num_iterations=entry.iterations_to_learn // 2)
    assert play("run", "latest", num_episodes=20, seed=0)["mean_return"] == 2


@pytest.mark.parametrize("name", some("r2d2"))
def test_a_team_resumes_exactly(name):
    assert_resumes_exactly(
        with_all_parts(name), evaluate=True, num_eval_episodes=2, eval_interval=8
    )


@pytest.mark.parametrize("num_workers", runs.slow_unless([0, 2], lambda count: not count))
def test_agents_of_mpe_resume_exactly(num_workers):
    text = f"""{ALGORITHMS["mappo"].small}
        create_environment.backend = 'pettingzoo'
        create_environment.env_name = 'mpe2.simple_speaker_listener_v4'
        create_environment.num_parallel_environments = 2
        create_environment.num_workers = {num_workers}
        TrainerConfig.unroll_length = 4"""
    assert_resumes_exactly(text)


@pytest.mark.parametrize("name", some("mappo"))
def test_a_compiled_team_matches_eager_code(name):
    task = "Visit" if ALGORITHMS[name].continuous else "TensorVisit"
    assert_paths_agree(with_all_parts(name, task), tolerance=2e-4)


def test_each_group_has_its_own_settings_bonus_and_tags():
    text = f"""{on("ppo")}
        guest/ActorDistributionNetwork.fc_layer_params = (7,)
        PPOAlgorithm.intrinsic_reward_ctor = @RND"""
    settings = {"evaluate": True, "num_eval_episodes": 2, "summary_interval": 1}
    run = runs.train("run", text, num_iterations=2, **settings)
    groups = run.policy().algorithm.groups
    assert [groups[name].actor.encoder.output_size for name in ("host", "guest")] == [16, 7]
    assert all(member.intrinsic_reward.count > 0 for member in groups.values())
    returns = {tag: run.eval[f"Metrics/AverageReturn{tag}"] for tag in ("", "_host", "_guest")}
    assert returns == {"": 12, "_host": 8, "_guest": 4}
    tags = {"Metrics/AverageReturn_guest", "values/entropy_host", "values/intrinsic_reward_guest"}
    assert tags | {"loss/intrinsic_reward"} <= runs.events("run/train").keys()


def test_a_team_trains_from_python_is_filmed_exported_and_cloned():
    algorithm = functools.partial(MappoAlgorithm, optimizer=Adam(lr=1e-2))
    settings = {"unroll_length": 8, "compile": False, "env_attributes": {"pay": 3.0}}
    run = alf_like.train(algorithm=algorithm, env=team_envs.Visit, num_iterations=3, **settings)
    assert runs.events(f"{run.root_dir}/train")["Metrics/AverageReturn_host"][-1][1] == 24
    results = play(run.root_dir, "latest", 1, 0, save_demonstrations="a.npz", record_file="a.gif")
    assert results["mean_return_guest"] == 4 and Image.open("a.gif").n_frames == 5
    with pytest.raises(ConfigError, match="Choose one of host, guest"):
        export(run.root_dir, None, "host.pt2")
    export(run.root_dir, None, "host.pt2", "host")
    text = """TrainerConfig.algorithm_ctor = @BcAlgorithm
        TrainerConfig.offline_data = 'a.npz'
        TrainerConfig.mini_batch_size = 16
        create_environment.env_name = @team_envs.Visit"""
    clone = runs.train("clone", text, num_iterations=40).policy()
    env, policy, exported = team_envs.Visit(), run.policy(), torch.export.load("host.pt2").module()
    observations, _ = env.reset()
    while env.agents:
        observations = {agent: observations[agent] for agent in env.agents}
        actions = policy.act(observations)
        assert clone.act(observations) == actions
        assert exported(torch.tensor([observations["host_1"]])) == (actions["host_1"],)
        observations = env.step(actions)[0]
    with pytest.raises(ValueError, match="The agents are"):
        policy.act({"host_2": 0})


def test_muzero_plays_a_turn_based_game_and_resumes_exactly():
    text = f"""{ALGORITHMS["gumbel_muzero"].small}
        create_environment.backend = 'pettingzoo'
        create_environment.env_name = 'pettingzoo.classic.tictactoe.tictactoe'"""
    assert_resumes_exactly(text)
    assert "win_rate" in play("broken", "latest", num_episodes=2, seed=0)


@alf_like.configurable
class WithOwnIteration(PPOAlgorithm):
    def train_iter(self):
        return 0


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("TrainerConfig.algorithm_ctor = @WithOwnIteration", "has a train_iter of its own"),
        ("create_environment.global_state = True", "would act on the global state"),
        ("guest/ValueNetwork.lstm_hidden_size = 4", "all groups train on the same steps"),
        ("gust/ValueNetwork.lstm_hidden_size = 4", "gust"),
    ],
)
def test_what_a_team_cannot_do_is_refused(binding, words):
    with pytest.raises(ConfigError, match=words):
        runs.train("run", on("ppo") + binding, num_iterations=1)


def test_masks_in_info_hold_for_any_action_and_for_an_agent_that_joins():
    text = on("ppo", "MaskedInInfo") + "create_environment.info_keys = ['time']"
    policy = runs.train("run", text, num_iterations=2).policy()
    assert policy.act({"host_0": {"observation": 0, "action_mask": [1, 0]}}) == {"host_0": 0}
    with pytest.raises(ValueError, match="If the environment has it in `info`"):
        policy.act({"host_0": 0})
    with pytest.raises(TrainingError, match="no agent had one after `reset`"):
        runs.train("late", on("ppo", "MaskedInInfo", is_late=True), num_iterations=1)


def test_normalizers_leave_an_absent_agent_out():
    text = f"""{on("ppo")}
        TrainerConfig.data_transformer_ctor = [@ObservationNormalizer, @RewardNormalizer]
        RewardNormalizer.gamma = 0.5
        TrainerConfig.unroll_length = 10"""
    runs.train("run", text, num_iterations=2)
    saved = runs.saved("run")["transformers"]
    assert saved["links.1.links.0.moments.0.mean"].tolist() == pytest.approx([0, *[1 / 3] * 3, 0])
    # Its running returns are 2 and 3.
    assert saved["links.1.links.1.moments.variance"].item() == pytest.approx(0.25)


def test_a_resumed_run_keeps_its_groups():
    runs.train("run", on("ppo", "Recall"), num_iterations=1)
    swapped = "create_environment.agent_groups = {'agent': ['agent_1', 'agent_0']}"
    with pytest.raises(ConfigError, match="cannot take these changes"):
        runs.train("run", on("ppo", "Recall") + swapped, num_iterations=2)


def test_mappo_takes_an_environment_whose_state_is_no_method():
    text = on("mappo") + "create_environment.env_name = 'classic/rps-v2'"
    assert runs.train("run", text, num_iterations=1).updates > 0
