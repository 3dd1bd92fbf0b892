import json
from pathlib import Path

import pytest
import torch

from alf_like import ops

REFERENCE = Path(__file__).parents[1] / "reference"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
@pytest.mark.parametrize("epsilon_is_a_tensor", [False, True])
def test_clipped_surrogate_matches_rlax(dtype, tolerance, epsilon_is_a_tensor):
    for case in json.loads((REFERENCE / "ppo_clipped_surrogate.json").read_text())["cases"]:
        x = {key: torch.tensor(value, dtype=dtype) for key, value in case["inputs"].items()}
        epsilon = x["epsilon"] if epsilon_is_a_tensor else case["inputs"]["epsilon"]
        loss = ops.clipped_surrogate_loss(x["ratios"], x["advantages"], epsilon)
        assert loss.mean().item() == pytest.approx(case["expected"], rel=tolerance, abs=tolerance)


def test_clipping_stops_only_the_gradients_that_lead_further_out():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.0], requires_grad=True)
    ops.clipped_surrogate_loss(ratio, torch.tensor([2.0, -2, 2, -2, 2]), 0.2).sum().backward()
    assert ratio.grad.tolist() == [0, 2, -2, 0, -2]


def test_element_wise_losses_follow_their_formulas():
    target, prediction = torch.ones(2, 2), torch.tensor([[1.0, 1.5], [4.0, -1.0]])
    assert ops.element_wise_squared_loss(target, prediction).tolist() == [[0, 0.25], [9, 4]]
    assert ops.element_wise_huber_loss(target, prediction).tolist() == [[0, 0.125], [2.5, 1.5]]
