"""Attention as a memory."""

import re

import numpy as np
import pytest
import runs
import torch
from hypothesis import given
from hypothesis import strategies as st
from suite import ALGORITHMS, assert_paths_agree, assert_resumes_exactly, on_classic_control

import alf_like
from alf_like.algorithms import DqnAlgorithm, PPOAlgorithm
from alf_like.core.errors import ConfigError
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import SlidingState, StepType
from alf_like.networks import AttentionMemory, Network, ValueNetwork
from alf_like.workflow._export.export import export


def seeded_memory(length, num_layers=2):
    torch.manual_seed(0)
    memory = AttentionMemory(3, length, size=8, num_heads=2, num_layers=num_layers)
    for layer in memory.layers:
        torch.nn.init.normal_(layer.distance_bias, std=0.1)
    return memory


def with_torchs_layers(memory, episode, length):
    """One whole episode `[T, 3]` through `nn.TransformerEncoderLayer`."""
    steps = memory.embedding(episode)
    distances = torch.arange(len(steps))[:, None] - torch.arange(len(steps))
    for ours in memory.layers:
        theirs = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, norm_first=True)
        theirs.norm1, (theirs.norm2, theirs.linear1, _, theirs.linear2) = (
            ours.norm,
            ours.feed_forward,
        )
        attention = theirs.self_attn
        attention.out_proj = ours.output
        attention.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_and_value.weight])
        attention.in_proj_bias.data = torch.cat([ours.query.bias, torch.zeros(16)])
        bias = 16 * ours.distance_bias[:, distances.clamp(0, length)]
        steps = theirs(steps, bias.masked_fill((distances < 0) | (distances > length), -torch.inf))
    return memory.norm(steps)


@given(st.integers(1, 6), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 20))
def test_any_windows_give_what_torch_gives_for_each_episode_alone(length, episodes, window):
    memory, features = seeded_memory(length), torch.randn(sum(episodes), 2, 3)
    step_type = torch.full((len(features), 2), StepType.MID)
    step_type[np.cumsum([0, *episodes[:-1]]), 0] = step_type[0] = StepType.FIRST
    state, outputs = memory.initial_state(2), []
    for steps, types in zip(features.split(window), step_type.split(window)):
        inputs = (steps[0], types[0]) if window == 1 else (steps, types)
        output, state = memory(inputs[0], state, inputs[1])
        outputs.append(output.reshape(-1, 2, 8))
    for column, sizes in enumerate((episodes, len(features))):
        wanted = [with_torchs_layers(memory, e, length) for e in features[:, column].split(sizes)]
        found = torch.cat(outputs)[:, column]
        torch.testing.assert_close(found, torch.cat(wanted), atol=1e-5, rtol=0)


def test_work_grows_with_the_window_and_not_with_its_square():
    memory = seeded_memory(4, num_layers=1)
    with torch.no_grad():  # All scores at once would take 80 GB.
        output, _ = memory(torch.zeros(100_000, 1, 3), memory.initial_state(1))
    assert output.shape == (100_000, 1, 8)


class Comparing:
    """It notes the network's output when acting, and keeps the largest difference in training."""

    def output(self, observation, state, step_type=None):
        if isinstance(self, DqnAlgorithm):
            return self.q_network(observation, state, step_type)[0]
        return self.actor(observation, state[0], step_type)[0].logits

    def compare(self, batch, acted):
        difference = (self.output(*batch.network_inputs()) - acted).abs().amax(-1).detach()
        self.worst.copy_(torch.maximum(self.worst, torch.where(batch.valid, difference, 0).max()))
        self.compared.add_(batch.valid.sum())

    def add_buffers(self):
        self.register_buffer("worst", torch.zeros(()))
        self.register_buffer("compared", torch.zeros(()))


@alf_like.configurable
class ComparingDqn(Comparing, DqnAlgorithm):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.add_buffers()

    def rollout_step(self, time_step, state):
        acted = self.output(time_step.observation, state)
        return super().rollout_step(time_step, state)._replace(info=acted)

    def train_step(self, batch):
        self.compare(batch, batch.rollout_info)
        return super().train_step(batch)


@alf_like.configurable
class ComparingPpo(Comparing, PPOAlgorithm):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.add_buffers()
        self.actor.projection.logits.reset_parameters()  # Its logits would be tiny.

    def rollout_step(self, time_step, state):
        step = super().rollout_step(time_step, state)
        return step._replace(info=(step.info, self.output(time_step.observation, state)))

    def preprocess_experience(self, experience):
        info, acted = experience.rollout_info
        self.compare(experience, acted)
        info = super().preprocess_experience(experience._replace(rollout_info=info)).rollout_info
        return experience._replace(rollout_info=(info, acted))

    def train_step(self, batch):
        info, acted = batch.rollout_info
        self.compare(batch, acted)
        return super().train_step(batch._replace(rollout_info=info))


def with_attention(name, length=5):
    return f"""{on_classic_control(name)}{ALGORITHMS[name].attention(length)}
        TrainerConfig.data_transformer_ctor = @FrameStacker
        TrainerConfig.replay_buffer_length = 25
        TrainerConfig.mini_batch_length = 7
    """


@pytest.mark.parametrize("compiles", runs.slow_unless([False, True], lambda compiles: not compiles))
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_training_sees_what_acting_saw(name, compiles):
    """With frozen weights, across unrolls, episodes, and the end of the buffer's ring."""
    text = f"""{with_attention(name, 9)}
        TrainerConfig.algorithm_ctor = @Comparing{name.title()}
        AttentionMemory.num_layers = 2
        Adam.lr = 0"""
    runs.train("run", text, num_iterations=40, compile=compiles, unused_bindings="'warn'")
    weights = runs.saved("run")["weights"]
    print("largest difference:", weights["worst"].item())
    assert weights["compared"] > 1000 and weights["worst"] < 1e-5


@alf_like.configurable
class LastThree(Network):
    """It keeps no count, and relies on the zeros that an episode starts with."""

    def __init__(self, input_size):
        super().__init__()
        self.size, self.output_size = input_size, 3 * input_size

    def initial_state(self, batch_size):
        return SlidingState(torch.zeros(batch_size, 3, self.size))

    def forward(self, features, state, step_type=None):
        if features.ndim == 2:
            entries = torch.cat([state.entries[:, 1:], features[:, None]], 1)
            return entries.flatten(1), SlidingState(entries)
        outputs = []
        for step, kind in zip(features, step_type):
            kept = state.entries * (kind != StepType.FIRST)[:, None, None]
            output, state = self(step, SlidingState(kept))
            outputs.append(output)
        return torch.stack(outputs), state


@pytest.mark.parametrize("env_name", ["'CartPole-v1'", "@team_envs.Visit"])
def test_a_sliding_state_of_ones_own_has_nothing_of_an_earlier_episode(env_name):
    text = f"""{on_classic_control("dqn")}
        create_environment.env_name = {env_name}
        TrainerConfig.algorithm_ctor = @ComparingDqn
        TrainerConfig.mini_batch_length = 3
        QNetwork.memory_ctor = @LastThree
        Adam.lr = 0"""
    runs.train("run", text, num_iterations=15, unused_bindings="'warn'")
    weights = runs.saved("run")["weights"]
    assert max(weights[name] for name in weights if name.endswith("worst")) < 1e-5


def test_replay_does_not_grow_with_the_memorys_length():
    def step_bytes(length):
        listing = runs.check(
            [], runs.bindings(with_attention("dqn", length), num_iterations=1), "run"
        )
        return listing.rpartition(" environments x ")[2]

    assert step_bytes(2) == step_bytes(200)


WITH_A_MEMORY = [name for name, entry in ALGORITHMS.items() if entry.network]


@pytest.mark.parametrize("name", runs.slow_unless(WITH_A_MEMORY, {"a2c", "ppo"}.__contains__))
def test_it_resumes_exactly(name):
    assert_resumes_exactly(with_attention(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_A_MEMORY)
def test_compiled_code_matches_eager_code(name):
    assert_paths_agree(with_attention(name), tolerance=5e-5)


@pytest.mark.slow
def test_an_exported_policy_carries_the_cache():
    policy = runs.train("run", with_attention("td3"), num_iterations=3).policy()
    export("run", None, "policy.onnx")  # It compares the file with the policy.
    listing = export("run", None, "policy.pt2")
    exported = torch.export.load("policy.pt2").module()
    state = torch.zeros(1, int(re.search(r"state +float32 +\[batch, (\d+)", listing)[1]))
    for observation in torch.randn(12, 1, 3):
        action, state = exported(observation, state)
        assert action.item() == pytest.approx(policy.act(observation[0].numpy()).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"memory_ctor": AttentionMemory, "lstm_hidden_size": 4}, "are both set"),
        ({"memory_ctor": AttentionMemory(3)}, "without parentheses"),
        ({"memory_ctor": lambda size: AttentionMemory(size, num_heads=5)}, "a multiple of"),
    ],
)
def test_a_wrong_memory_is_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        ValueNetwork(TensorSpec((3,)), **settings)
