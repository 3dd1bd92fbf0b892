"""Networks scale uint8 observations by the bounds of their space."""

import numpy as np
import pytest
import runs
import torch

import alf_like
from alf_like import TensorSpec
from alf_like.core import _rules
from alf_like.data.transformers import FrameStacker
from alf_like.networks import EncodingNetwork
from alf_like.workflow._export.export import export

CELLS = np.eye(16, dtype=np.uint8).reshape(16, 4, 4)
LIT_CELL = "create_environment.env_name = 'odd_envs:LitCell-v0'\n"
DQN = f"""{LIT_CELL}
    TrainerConfig.algorithm_ctor = @DqnAlgorithm
    TrainerConfig.replay_buffer_length = 100
    TrainerConfig.initial_collect_steps = 10
"""


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("shape", [(3,), (8, 8, 3)])
@pytest.mark.parametrize("largest", [1, 10, 255, [1, 4, 255]])
def test_bytes_are_read_as_shares_of_their_upper_bound(largest, shape, is_stacked):
    bound = np.broadcast_to(np.uint8(largest), shape)
    spec = TensorSpec(shape, "uint8", 0, bound)
    spec = FrameStacker(spec).transformed_observation_spec if is_stacked else spec
    values = np.random.default_rng(0).integers(0, bound, (5, *spec.shape), np.uint8, endpoint=True)
    outputs = []
    for own, inputs in ((spec, values), (TensorSpec(spec.shape), values / np.float32(bound))):
        torch.manual_seed(0)
        outputs.append(EncodingNetwork(own)(torch.from_numpy(inputs))[0])
    torch.testing.assert_close(*outputs)


@pytest.mark.slow
def test_ppo_names_the_row_of_a_lit_cell_and_so_does_its_export():
    text = f"{LIT_CELL}TrainerConfig.algorithm_ctor = @PPOAlgorithm\nAdam.lr = 3e-3"
    runs.train("run", text, num_env_steps=1500, unroll_length=32)
    policy, rows = alf_like.load_policy("run"), [cell // 4 for cell in range(16)]
    assert [policy.act(cell) for cell in CELLS] == rows
    export("run", None, "policy.pt2")
    assert torch.export.load("policy.pt2").module()(torch.from_numpy(CELLS))[0].tolist() == rows


def values(root):
    policy = alf_like.load_policy(root)
    return [policy.value(cell) for cell in CELLS]


def test_weights_from_before_that_rule_keep_their_scale_wherever_they_go():
    with _rules.following(1):
        runs.train("old", DQN, num_iterations=1)
    runs.train("wide", DQN + "create_environment.env_kwargs = {'largest': 255}", num_iterations=1)
    assert values("old") == values("wide")
    taking = f"""{DQN}
        TrainerConfig.initial_weights = @InitialWeights()
        InitialWeights.root_dir = 'old'
        InitialWeights.modules = ['q_network']
        Adam.lr = 0
    """
    runs.train("new", taking, num_iterations=1)
    assert values("new") == values("old")
    scales = [v for name, v in runs.saved("new")["weights"].items() if "largest_byte" in name]
    assert scales == [255, 255]
