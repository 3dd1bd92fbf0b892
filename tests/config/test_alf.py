"""Gin files in ALF's manner."""

import re
from pathlib import Path

import gymnasium
import pytest
import runs

import alf_like
from alf_like import ConfigError
from alf_like._config import alf

SAC = """include 'sac.gin'
import alf.utils.math_ops
WHERE = "Pendulum-v0"
create_environment.env_name = %WHERE
create_environment.num_parallel_environments = 1
actor/ActorDistributionNetwork.input_tensor_spec = %observation_spec
actor/ActorDistributionNetwork.fc_layer_params = (7,)
both = (%observation_spec, %action_spec)
critic/CriticNetwork.input_tensor_spec = %both
critic/CriticNetwork.joint_fc_layer_params = (9,)
SacAlgorithm.actor_network_cls = @actor/ActorDistributionNetwork
SacAlgorithm.critic_network = @critic/CriticNetwork()
SacAlgorithm.critic_optimizer = @critic/AdamTF()
critic/AdamTF.lr = 0.25
Agent.optimizer = @rest/alf.optimizers.Adam()
rest/Adam.lr = 0.125
OneStepTDLoss.td_error_loss_fn = @losses.element_wise_huber_loss
TrainerConfig.initial_collect_steps = 8
TrainerConfig.debug_summaries = 1
ReplayBuffer.max_length = 50
"""
PPO = """include 'ppo.gin'
create_environment.env_name = "CartPole-v1"
ActorCriticAlgorithm.loss_class = @PPOLoss
ActorCriticAlgorithm.value_network_ctor = @value/ValueNetwork
value/ValueNetwork.fc_layer_params = (9,)
PPOLoss.gamma = 0.5
Agent.optimizer = @Adam()
Adam.lr = 0.125
TrainerConfig.unroll_length = 4
"""


def train(text, root="run", **settings):
    Path("old.gin").write_text(text)
    return runs.train(root, gin_file="old.gin", **{"num_iterations": 2} | settings)


def last_values(root="run"):
    return {tag: points[-1][1] for tag, points in runs.events(f"{root}/train").items()}


def test_a_sac_file_trains_as_it_says_and_its_run_stands_alone():
    run = train(SAC)
    weights, values = runs.saved("run")["weights"], last_values()
    assert {tuple(w.shape) for w in weights.values()} >= {(7, 3), (9, 4)}
    assert [values[f"lr/{name}"] for name in ("critic", "actor", "alpha")] == [0.25, 0.125, 0.125]
    assert "batch/reward" in values
    log, stored = runs.log("run"), Path("run/configured.gin").read_text()
    assert "old.gin:3: Gymnasium has Pendulum-v1 for Pendulum-v0" in log
    assert "Adam stands in for AdamTF" in log
    assert "TrainerConfig.replay_buffer_length = 50" in stored
    assert not re.search("Agent|import alf|_spec", stored)
    assert alf_like.train("run/configured.gin", (), "again").weights_sha256 == run.weights_sha256
    assert train(SAC, num_iterations=3).iteration == 3
    assert alf_like.load_policy("run").act([1.0, 0.0, 0.0]).shape == (1,)


def test_ppo_takes_the_bindings_of_its_base_class_in_alf():
    train(PPO)
    assert type(alf_like.load_policy("run").algorithm).__name__ == "PPOAlgorithm"
    assert (last_values()["lr/main"], last_values()["values/gamma"]) == (0.125, 0.5)
    assert (9, 4) in {tuple(w.shape) for w in runs.saved("run")["weights"].values()}


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("include 'ddpg.gin'", "DdpgAlgorithm"),
        ("include '/gone/alf/examples/sac.gin'", "SacAlgorithm"),
        ("include 'sac.gin'\nTrainerConfig.algorithm_ctor = @Td3Algorithm", "Td3Algorithm"),
        ("TrainerConfig.algorithm_ctor = @Agent", "ActorCriticAlgorithm"),
        (
            "TrainerConfig.algorithm_ctor = @PPOAlgorithm\n"
            "ActorCriticAlgorithm.loss_class = @PPOLoss",
            "PPOAlgorithm",
        ),
    ],
)
def test_the_algorithm_is_the_one_that_alf_would_take(text, kind):
    Path("old.gin").write_text(f"{text}\ncreate_environment.env_name = 'Pendulum-v0'")
    small = {} if "Critic" in kind else {"initial_collect_steps": 4, "mini_batch_size": 4}
    runs.train("run", gin_file="old.gin", num_iterations=1, unroll_length=2, **small)
    assert f"Training {kind}" in runs.log("run")


def test_an_older_sac_file_gives_its_q_network_as_the_critic():
    text = """include 'sac.gin'
create_environment.env_name = 'CartPole-v1'
critic/QNetwork.fc_layer_params = (9,)
SacAlgorithm.critic_network = @critic/QNetwork()
"""
    train(text, initial_collect_steps=8)
    assert (9, 4) in {tuple(w.shape) for w in runs.saved("run")["weights"].values()}


@pytest.mark.parametrize(
    ("line", "tau"),
    [
        ("", 0.005),
        ("SacAlgorithm.target_update_period = 5", 0.05),
        ("SacAlgorithm.target_update_period = 5\nSacAlgorithm.target_update_tau = 0.5", 0.5),
    ],
)
def test_a_period_of_target_updates_goes_with_alfs_tau(line, tau):
    train(SAC + line)
    assert f"SacAlgorithm.target_update_tau = {tau}\n" in Path("run/configured.gin").read_text()
    assert ("to suit the period" in runs.log("run")) == (tau == 0.05)


def test_a_users_own_base_file_wins():
    Path("sac.gin").write_text("TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm")
    train("include 'sac.gin'\ncreate_environment.env_name = 'CartPole-v1'")
    assert "Training ActorCritic" in runs.log("run") and "ALF" not in runs.log("run")


def test_all_that_is_unsupported_is_named_at_once():
    lines = [
        "Agent.intrinsic_reward_module = @ICMAlgorithm()",
        "suite_gym.load.discount = 0.5",
        "PPOLoss.check_numerics = True",
        "TrainerConfig.data_transformer_ctor = @ImageScaleTransformer",
        "PPOLoss.gamma = %action_spec",
    ]
    with pytest.raises(ConfigError) as refusal:
        train(PPO + "\n".join(lines))
    found = dict(re.findall(r"old.gin:(\d+): (.*) is unsupported", str(refusal.value)))
    assert found == {
        "10": "Agent.intrinsic_reward_module",
        "11": "suite_gym.load",
        "12": "PPOLoss.check_numerics",
        "13": "@ImageScaleTransformer",
        "14": "a spec in PPOLoss.gamma",
    }
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "TrainerConfig.algorithm_ctor = @PPOAlgorithm\nAgent.rl_algorithm_cls = @Sac",
            "no effect",
        ),
        ("AdamTF.lr = 1", "AdamTF beside Adam"),
    ],
)
def test_what_would_be_misread_is_refused(lines, message):
    with pytest.raises(ConfigError, match=message):
        train(PPO + lines)


def test_arguments_after_a_name_and_settings_without_a_place_here():
    lines = """Agent.optimizer = @AdamTF(lr=0.5, betas=(0.5, 0.75), name='both')
ActorCriticAlgorithm.value_network = @ValueNetwork(%observation_spec, fc_layer_params=(9,))
create_environment.env_load_fn = @suite_gym.load
create_environment.nonparallel = True
suite_gym.load.max_episode_steps = 2
PPOLoss.debug_summaries = True
TrainerConfig.summaries_flush_secs = 10
"""
    text = re.sub(r"(?m)^(Adam|Agent|value/|.*value_network).*\n", "", PPO) + lines
    assert train(text).episodes >= 16
    assert last_values()["lr/both"] == 0.5
    assert runs.saved("run")["weights"]["critic.head.weight"].shape == (1, 9)
    assert runs.log("run").count("has no effect here") == 4


def test_every_old_id_is_gone_from_gymnasium_and_its_stand_in_is_there():
    for old, new in alf._OLD_IDS.items():
        assert alf._is_removed(old) and isinstance(gymnasium.spec(new).entry_point, str)


def test_min_prob_alone_sets_the_target_entropy_as_in_alf():
    train(f"{SAC}calc_default_target_entropy.min_prob = 0.184")
    assert last_values()["values/target_entropy"] == pytest.approx(-1, abs=1e-3)


def test_ddpg_takes_alfs_noise_with_a_notice_of_its_scale():
    text = """include 'ddpg.gin'
create_environment.env_name = 'Pendulum-v1'
DdpgAlgorithm.ou_stddev = 0.25
DdpgAlgorithm.ou_damping = 0.5
"""
    train(text, initial_collect_steps=8)
    assert [last_values()[f"values/{n}"] for n in ("exploration_std", "ou_damping")] == [0.25, 0.5]
    assert "ou_stddev is for actions scaled" in runs.log("run")
