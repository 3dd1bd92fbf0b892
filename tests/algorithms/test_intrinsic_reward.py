"""What an intrinsic reward adds to the rewards of each model-free algorithm."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import runs
import torch
from pretend_gpu import pretend_gpu
from ranks import on_ranks
from suite import (
    ALGORITHMS,
    assert_equal_trees,
    assert_paths_agree,
    assert_resumes_exactly,
    on_toy,
    with_memory_and_transformers,
)
from torch import nn

import alf_like
from alf_like import AlgStep, ConfigError, LossInfo, Window, ops
from alf_like.algorithms import IntrinsicReward
from alf_like.optimizers import SGD

CLASSES = {"a2c": "ActorCriticAlgorithm", "ppo": "PPOAlgorithm", "td3": "Td3Algorithm"}
CLASSES |= {"ddpg": "DdpgAlgorithm", "sac": "SacAlgorithm", "discrete_sac": "SacAlgorithm"}
CLASSES |= dict.fromkeys(("dqn", "r2d2"), "DqnAlgorithm")


def bonus(name, module):
    return f"\n{CLASSES[name]}.intrinsic_reward_ctor = @{module}\n"


def last(tag):
    return float(runs.events("run/train")[tag][-1][1])


@alf_like.configurable
class One(IntrinsicReward):
    def reward(self, now, after):
        return torch.ones_like(after.reward)


@pytest.mark.parametrize("name", runs.slow_unless(CLASSES, {"ppo"}.__contains__))
def test_a_constant_bonus_raises_the_values_and_not_the_returns(name):
    entry = ALGORITHMS[name]
    text = f"{on_toy(name, 'Constant')}{entry.gamma} = 0.9{bonus(name, 'One')}One.weight = 0.5"
    runs.train("run", text, num_iterations=entry.iterations_to_learn)
    value = alf_like.load_policy("run").value(np.ones(1, np.float32))
    assert value == pytest.approx((1 + 0.5) / (1 - 0.9), abs=0.45)
    assert (last("Metrics/AverageReturn"), last("values/intrinsic_reward")) == (5, 0.5)


@alf_like.configurable
class Clock(IntrinsicReward):
    """On the task `Cue`, pays 10 times the step before a transition and 100 times that after."""

    def reward(self, now, after):
        return 10 * now.observation[..., 1] + 100 * after.observation[..., 1]


@alf_like.configurable
class Recorder(alf_like.OffPolicyAlgorithm):
    """A user's algorithm, with windows that look ahead."""

    window = Window(look_ahead=2)
    batches = []

    def __init__(self, observation_spec, action_spec, intrinsic_reward_ctor=None):
        super().__init__(observation_spec, action_spec)
        self.mean = nn.Parameter(torch.zeros(()))
        self.add_optimizer(SGD(0.1))
        self.use_intrinsic_reward(intrinsic_reward_ctor)

    def rollout_step(self, time_step, state):
        return AlgStep((time_step.observation[:, 0] > 0).long())

    def train_step(self, batch):
        Recorder.batches.append(batch)
        return LossInfo((batch.reward[1:2] - self.mean).square())


def recording(module):
    return f"""TrainerConfig.algorithm_ctor = @Recorder
        Recorder.intrinsic_reward_ctor = @{module}
        create_environment.env_name = 'toy_envs:Cue-v0'
        create_environment.env_kwargs = {{'delay': 1}}
        TrainerConfig.unroll_length = 9
    """


def test_each_transition_of_a_window_has_its_own_bonus_after_scaling_and_a_reset_has_none():
    text = f"""{recording("Clock")}TrainerConfig.data_transformer_ctor = @RewardScaling
        RewardScaling.scale = 3"""
    runs.train("run", text, num_iterations=1)
    batch = Recorder.batches.pop()
    found = zip(batch.observation[1:, :, 1].flatten().tolist(), batch.reward[1:].flatten().tolist())
    assert set(found) == {(0, 0), (1, 100), (2, 3 + 210)}


@alf_like.configurable
class Tally(IntrinsicReward):
    """Counts the transitions, and fits one number to the step that they end with."""

    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec, weight=0.0, optimizer=SGD(0.05))
        self.register_buffer("count", torch.zeros(()))
        self.step = nn.Parameter(torch.zeros(()))

    def observe(self, now, after):
        self.count += now.valid.sum()

    def reward(self, now, after):
        return self.count.expand_as(after.reward)

    def loss(self, now, after):
        return (after.observation[..., 1] - self.step).square()


@pytest.mark.parametrize("name", ["a2c", "ppo", "r2d2"])
def test_it_sees_each_step_once_and_trains_on_real_transitions_apart_from_the_algorithm(name):
    text = on_toy(name, "Cue", delay=1) + "TrainerConfig.priority_replay = False" * (name == "r2d2")
    settings = {"num_iterations": 10 if name == "ppo" else 50}
    runs.train("plain", text, **settings)
    run = runs.train("run", text + bonus(name, "Tally"), **settings)
    weights = runs.saved("run")["weights"]
    assert weights.pop("intrinsic_reward.count") == run.env_steps
    assert weights.pop("intrinsic_reward.step").item() == pytest.approx((1 + 2) / 2, abs=0.08)
    assert_equal_trees(weights, runs.saved("plain")["weights"])


@alf_like.configurable
class Distillation(IntrinsicReward):
    """The error in predicting a random network, over the running mean of that error."""

    def __init__(self, observation_spec, action_spec, weight=1.0):
        super().__init__(observation_spec, action_spec, weight)
        self.target = nn.Linear(observation_spec.numel, 8).requires_grad_(False)
        self.predictor = nn.Linear(observation_spec.numel, 8)
        self.register_buffer("scale", torch.ones(()))

    def loss(self, now, after):
        observation = after.observation.flatten(2)
        return (self.predictor(observation) - self.target(observation)).square().mean(-1)

    def observe(self, now, after):
        self.scale.lerp_(ops.masked_mean(self.loss(now, after), now.valid), 0.01)

    def reward(self, now, after):
        return self.loss(now, after) / (self.scale + 1e-3)


def curious(name):
    text = with_memory_and_transformers(name)
    if name == "a2c":
        text = text.partition("TrainerConfig.replay_buffer_length")[0]
    return text + bonus(name, "Distillation")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a2c", "ppo", "r2d2", "sac"])
def test_compiled_matches_eager_and_resumes_exactly(name):
    assert_paths_agree(curious(name), tolerance=1e-4)
    assert_resumes_exactly(curious(name), compile=True)


def test_it_resumes_exactly_when_eager():
    assert_resumes_exactly(on_toy("dqn", "Cue") + bonus("dqn", "Distillation"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_ranks_agree_on_its_weights_and_on_statistics_from_masked_means(name):
    text = on_toy(name, "Cue") + bonus(name, "Distillation")
    on_ranks(2, lambda _: runs.train("run", text, num_iterations=6, compile=name == "sac"))
    second = runs.saved("run", "training")["ranks"][1]["differences"]["policy"]["weights"]
    scale = runs.saved("run")["weights"]["intrinsic_reward.scale"]
    assert second["intrinsic_reward.scale"] == scale != 1
    assert "WARNING" not in runs.log("run")


@pytest.mark.slow
def test_it_runs_on_the_device_of_the_algorithm():
    text = f"{curious('td3')}Td3Algorithm.ou_damping = 0.2"
    with pretend_gpu():
        assert runs.train("run", text, num_iterations=3, device="'cuda'").updates == 3


@pytest.mark.slow
def test_the_script_of_the_docs_compiles_and_its_model_learns():
    page = Path(__file__).parents[2] / "docs" / "extending" / "intrinsic_reward.md"
    (script,) = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())
    settings = "compile=True, summary_interval=10, random_seed=0, root_dir"
    Path("script.py").write_text(script.replace("root_dir", settings))
    result = runs.python("script.py")
    assert result.returncode == 0, result.stderr
    losses = [loss for _, loss in runs.events("a/train")["loss/intrinsic_reward"]]
    assert losses[-1] < losses[0]


class Corridor(gymnasium.Env):
    """One action of two leads on in each of 16 rooms, and the other back to the first."""

    observation_space, action_space = gymnasium.spaces.Discrete(17), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return 0, {}

    def step(self, action):
        self.room = self.room + 1 if action == self.room.bit_count() % 2 else 0
        return self.room, 100.0 * (self.room == 16), self.room == 16, False, {}


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=20)


@alf_like.configurable
class Counts(IntrinsicReward):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.register_buffer("counts", torch.ones(observation_spec.num_categories))

    def observe(self, now, after):
        self.counts.index_add_(0, after.observation.flatten(), now.valid.flatten().float())

    def reward(self, now, after):
        return self.counts[after.observation].rsqrt()


@pytest.mark.slow
def test_counts_find_a_reward_that_the_plain_method_misses():
    text = """create_environment.env_name = 'Corridor-v0'
        TrainerConfig.algorithm_ctor = @DqnAlgorithm
        DqnAlgorithm.rollout_epsilon_greedy = 0.1
        OneStepTDLoss.gamma = 0.9"""
    settings = {"num_env_steps": 20_000, "compile": True, "evaluate": True, "eval_interval": 10**6}
    plain = runs.train("plain", text, **settings)
    counting = runs.train("counting", text + bonus("dqn", "Counts"), **settings)
    assert [run.eval["Metrics/AverageReturn"] for run in (plain, counting)] == [0, 100]


@alf_like.configurable
class Empty(IntrinsicReward):
    pass


@alf_like.configurable
class Counted(Tally):
    def observe(self, now, after):
        pass

    def reward(self, now, after):
        return self.count.add_(1).expand_as(after.reward)


def test_ppo_asks_for_the_bonus_once_for_each_unroll():
    runs.train("run", on_toy("ppo", "Cue", delay=1) + bonus("ppo", "Counted"), num_iterations=2)
    assert runs.saved("run")["weights"]["intrinsic_reward.count"] == 2


@alf_like.configurable
class Specless(One):
    def __init__(self):
        super().__init__()


@alf_like.configurable
class Wide(IntrinsicReward):
    def reward(self, now, after):
        return after.observation


@alf_like.configurable
class Untrained(One):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.layer = nn.Linear(1, 1)


@alf_like.configurable
class Averaged(Tally):
    def loss(self, now, after):
        return super().loss(now, after).mean()


@alf_like.configurable
class Weightless(One):
    def loss(self, now, after):
        return after.reward


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("Empty", "Empty must define reward"),
        ("Wide", r"Wide.reward must .* shape \(3, 64\) for time and batch, not shape \(3, 64, 2\)"),
        ("Untrained", "Untrained has parameters, so it must define loss"),
        ("Averaged", r"Averaged.loss must .* not shape \(\)"),
        ("Weightless", "no parameter to train"),
        ("Specless", "intrinsic_reward_ctor is called with two specs"),
        ("QNetwork", "intrinsic_reward_ctor built a QNetwork"),
    ],
)
def test_a_module_of_the_wrong_form_is_named(module, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", recording(module), num_iterations=1)
