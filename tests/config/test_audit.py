"""A binding without effect stops the run; one that has a reason to be idle does not."""

from pathlib import Path

import pytest
import runs

import alf_like
from alf_like import ConfigError
from alf_like.optimizers import Adam


def train(example, lines, root="run"):
    Path("mine.gin").write_text(f"include '{example}'\n{lines}\n")
    return runs.train(root, gin_file="mine.gin", num_env_steps=16, unroll_length=2)


@alf_like.configurable
class StubbornPPO(alf_like.algorithms.PPOAlgorithm):
    def __init__(self, observation_spec, action_spec, verbosity=0):
        super().__init__(observation_spec, action_spec, optimizer=Adam(lr=0.1, eps=1e-3))

    def after_train_iter(self, experience, rollout_info):
        called_later()


@alf_like.configurable
def called_later(size=1):
    return size


@alf_like.configurable
def never_called(size=1):
    return size


@pytest.mark.parametrize(
    ("example", "lines", "message"),
    [
        ("sac_pendulum", "critc/Adam.lr = 1e-4", "nothing uses the scope 'critc'.*mean 'critic'"),
        ("sac_pendulum", "Adam.lr = 1e-4", "Set those instead: actor/Adam.lr, alpha/Adam.lr"),
        ("sac_pendulum", "actor/QNetwork.fc_layer_params = ()", "QNetwork is never built"),
        ("ppo_cart_pole", "QNetwork.fc_layer_params = ()", "QNetwork is never built.*ValueNetwork"),
        ("ppo_cart_pole", "ActorCriticLoss.gamma = 0.5", "itself. Set PPOLoss.gamma, or pass"),
        ("dqn_cart_pole", "NStepTDLoss.num_steps = 3", "Pass @NStepTDLoss in place of OneStep"),
        ("dqn_cart_pole", "QNetwork.head_ctor = @VariationalLatent", "must be a class of Network"),
        ("ac_cart_pole", "PPOLoss.gamma = 0.5", "never built. Did you mean 'ActorCriticLoss'"),
        ("ppo_cart_pole", "RewardScaling.scale = 2", "Pass @RewardScaling"),
        ("ppo_cart_pole", "lr = 3", "'lr' has no dot.*Did you mean 'Adam.lr'"),
        ("reinforce_cart_pole", "Adam.lr = 1", "passes `lr` itself"),
        ("ppo_cart_pole", "StubbornPPO.verbosity = 1", "StubbornPPO is never built"),
    ],
)
def test_binding_without_effect_is_refused_with_its_line(example, lines, message):
    with pytest.raises(ConfigError, match=f"mine.gin:2: .*{message}"):
        train(example, lines)
    assert not Path("run").exists()


def test_setting_turns_the_error_into_a_warning():
    assert train("ppo_cart_pole", "lr = 3\nTrainerConfig.unused_bindings = 'warn'").updates
    assert "WARNING mine.gin:2: 'lr' has no dot" in runs.log("run")


@pytest.mark.parametrize(
    ("example", "lines", "notice"),
    [
        ("ppo_cart_pole", "PPOLoss.gamma = 0.5\nPPOLoss.gamma = 0.6", None),
        ("ppo_cart_pole", "A = 0.5\nB = %A\nPPOLoss.gamma = %B", None),
        ("sac_pendulum", "Adam.eps = 1e-6", None),
        ("dqn_cart_pole", "OneStepTDLoss.burn_in_steps = 2", "no network has a memory"),
        ("dqn_cart_pole", "DqnAlgorithm.epsilon_spread = 7", "only one environment"),
        ("r2d3_deep_chain", "TrainerConfig.replay_buffer_length = 0", "every window is a demo"),
        ("ppo_cart_pole", "Adam.lr = 1e-4", "what referred to it is not used"),
        (
            "ac_cart_pole",
            "TrainerConfig.algorithm_ctor = @PPOAlgorithm",
            "now that mine.gin:2 sets",
        ),
        ("ppo_pendulum", "TrainerConfig.data_transformer_ctor = []", "RewardScaling.scale has no"),
        ("ppo_cart_pole", "eval/create_environment.max_episode_steps = 5", "evaluation is off"),
        ("ac_cart_pole", "TrainerConfig.mini_batch_size = 5", "no replay buffer"),
        ("ac_cart_pole", "ReplayBuffer.enable_checkpoint = False", "no replay buffer"),
        ("ppo_pendulum", "create_environment.env_name = 'CartPole-v1'", "actions are discrete"),
        (
            "sac_pendulum",
            "NormalProjectionNetwork.std_transform = @clipped_exp\nclipped_exp.clip_value_max = 1",
            None,
        ),
    ],
)
@pytest.mark.quick_cases(5)
def test_no_false_alarm_also_on_resume_and_from_configured_gin(example, lines, notice):
    first = train(example, lines)
    log = runs.log("run")
    assert "WARNING" not in log
    assert notice in log if notice else "no effect" not in log
    again = alf_like.train("run/configured.gin", root_dir="again")
    assert again.weights_sha256 == first.weights_sha256
    assert train(example, lines) == first
    assert alf_like.train(None, "TrainerConfig.num_env_steps = 40", "run").env_steps >= 40


def test_users_function_gets_until_the_end_of_the_run():
    Path("mine.gin").write_text(
        "TrainerConfig.algorithm_ctor = @StubbornPPO\ncreate_environment.env_name = 'CartPole-v1'\n"
        "called_later.size = 2\nnever_called.size = 2"
    )
    runs.train("run", gin_file="mine.gin", num_iterations=1, unroll_length=2)
    assert "called_later" not in runs.log("run")
    assert "WARNING mine.gin:4: never_called.size has no effect" in runs.log("run")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lr/LinearScheduler.schedule = @LinearScheduler()", "LinearScheduler.schedule again"),
        ("Adam.self = 1", "no parameter 'self'"),
    ],
)
def test_binding_that_could_never_be_built_is_refused(line, message):
    with pytest.raises(ConfigError, match=f"mine.gin:2: .*{message}"):
        train("ppo_cart_pole", line)


def test_rebinding_a_function_excuses_no_earlier_mistake():
    lines = (
        "PPOLoss.gamma = 0.5\nQNetwork.activation = @torch.tanh\nQNetwork.activation = @torch.relu"
    )
    with pytest.raises(ConfigError, match="PPOLoss is never built"):
        train("dqn_cart_pole", lines)


def test_syntax_error_in_an_imported_module_is_bad_input():
    Path("broken_module.py").write_text("\ndef f(:\n")
    with pytest.raises(ConfigError, match=r"mine.gin:2: cannot import .*broken_module.py:2"):
        train("dqn_cart_pole", "import broken_module")


@alf_like.configurable
class OwnCritic(alf_like.networks.Network):
    def __init__(self, observation_spec):
        super().__init__()
        self.head = alf_like.networks.layers.linear_head(4, 1)

    def forward(self, observation, state=(), step_type=None):
        return self.head(observation).squeeze(-1), state


def test_an_example_can_be_given_another_network_than_the_default():
    lines = "ValueNetwork.fc_layer_params = (9,)\nPPOAlgorithm.value_network_ctor = @OwnCritic"
    train("ppo_cart_pole", lines)
    assert "ValueNetwork.fc_layer_params has no effect, now that mine.gin:3" in runs.log("run")
