"""Every algorithm reaches the same weights and logs the same losses, compiled or not."""

import contextlib
import itertools
import types

import pytest
import runs
import torch
from suite import (
    ALGORITHMS,
    ONE_OF_EACH_FAMILY,
    assert_paths_agree,
    on_classic_control,
    on_twin,
    with_memory_and_transformers,
)

import alf_like
from alf_like._capture import cuda
from alf_like._runtime import replay
from alf_like.networks import QNetwork


@pytest.mark.parametrize(
    "name", ["impala", "limited_ppo", "pqn", "dqn", "redq_with_simba", "tqc", "crossq"]
)
def test_compiled_graph_matches_eager_code(name):
    assert_paths_agree(on_classic_control(name))


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
@pytest.mark.quick_cases(2)
def test_compiled_graph_with_memory_and_transformers_matches_eager_code(name):
    assert_paths_agree(with_memory_and_transformers(name))


@pytest.mark.parametrize("name", runs.slow_unless(ALGORITHMS, {"ppo"}.__contains__))
def test_compiled_unroll_of_a_tensor_environment_matches_eager_code(name):
    assert_paths_agree(on_twin(name))


@alf_like.configurable
class NoisyQNetwork(QNetwork):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.norm = torch.nn.BatchNorm1d(self.encoder.output_size)
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, observation, state=(), step_type=None):
        features, _ = self.encoder(observation)
        features = self.norm(features.flatten(0, -2)).view_as(features)
        return self.head(self.dropout(features)), state


# Batch norm cancels a bias before it, and Adam would blow up the rounding noise that is left.
NOISY_DQN = f"""{on_classic_control("dqn")}
    DqnAlgorithm.q_network_cls = @NoisyQNetwork
    Adam.eps = 1e-2
"""


def test_compiled_dropout_and_batch_norm_match_eager_code():
    assert_paths_agree(NOISY_DQN, tolerance=2e-4)


def test_dropout_and_batch_norm_rest_while_the_policy_predicts():
    runs.train("run", NOISY_DQN, num_iterations=12)
    policy = alf_like.load_policy("run")
    norm = policy.algorithm.q_network.norm
    assert norm.num_batches_tracked == 2 * 12  # Double Q calls it twice in each update.
    before = norm.running_mean.clone()
    observation = torch.tensor([0.1, 0.2, 0.0, -0.1]).numpy()
    assert len({(policy.act(observation), policy.value(observation)) for _ in range(100)}) == 1
    assert torch.equal(norm.running_mean, before)


@pytest.mark.parametrize("name", runs.slow_unless(ALGORITHMS, {"ppo", "rainbow"}.__contains__))
def test_trace_in_stretches_matches_eager_code(name, monkeypatch):
    """What a GPU runs, with plain functions in the place of CUDA graphs."""
    turns = itertools.cycle([True] * 7 + [False] * 2)
    monkeypatch.setattr(cuda, "_is_on_gpu", lambda call: next(turns))
    stand_in = types.SimpleNamespace(on_stream=contextlib.nullcontext, as_graph=lambda step: step)
    monkeypatch.setattr(cuda, "_capturer", lambda device: stand_in)
    monkeypatch.setattr(cuda, "gpu_of", lambda trace: torch.device("cpu"))
    assert_paths_agree(on_classic_control(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("replay_share", [0.5, 0], ids=["replay_on_gpu", "replay_on_host"])
def test_cuda_graphs_match_eager_code(name, replay_share, monkeypatch):
    monkeypatch.setattr(replay, "_SHARE_OF_GPU", replay_share)
    assert_paths_agree(f"{on_classic_control(name)}TrainerConfig.device = 'cuda'", tolerance=2e-4)


@pytest.mark.parametrize("name", ["ppo", pytest.param("sac", marks=pytest.mark.slow)])
def test_more_summaries_in_a_graph_change_no_bit_of_training(name):
    plain, watched = (
        runs.train(
            f"run_{more}",
            on_classic_control(name),
            num_iterations=8,
            compile=True,
            summary_interval=1 if more else 100,
            debug_summaries=more,
            summarize_grads_and_vars=more,
        )
        for more in (False, True)
    )
    assert plain.weights_sha256 == watched.weights_sha256
