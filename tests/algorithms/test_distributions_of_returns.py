"""One step whose reward has two peaks. Each head has to learn its true distribution."""

import statistics

import numpy as np
import pytest
import runs
import torch

import alf_like

GRID = np.linspace(-5, 6, 2201)
CDF = np.array(
    [
        0.3 * statistics.NormalDist(-2, 0.5).cdf(x) + 0.7 * statistics.NormalDist(3, 0.5).cdf(x)
        for x in GRID
    ]
)


def learned(head):
    """What the head gives for both actions, and the levels or the support."""
    text = f"""TrainerConfig.algorithm_ctor = @DqnAlgorithm
        create_environment.env_name = 'toy_envs:TwoPeaks-v0'
        create_environment.num_parallel_environments = 8
        TrainerConfig.unroll_length = 2
        TrainerConfig.mini_batch_size = 256
        DqnAlgorithm.rollout_epsilon_greedy = 1.0
        QNetwork.fc_layer_params = (32,)
        QNetwork.head_fc_layer_params = (32,)
        Adam.lr = @LinearScheduler()
        LinearScheduler.progress_type = 'percent'
        LinearScheduler.schedule = [(0, 1e-2), (1, 0)]
        {head}"""
    runs.train("run", text, num_iterations=1500, compile=True)
    policy = alf_like.load_policy("run")
    assert policy.act(np.ones(1, np.float32)) == 1
    assert policy.value(np.ones(1, np.float32)) == pytest.approx(1.5, abs=0.15)
    with torch.no_grad():
        return (part[0].numpy() for part in policy.algorithm.q_network(torch.ones(1, 1))[0])


@pytest.mark.parametrize(
    "head",
    [
        "QNetwork.head_ctor = @QuantileQHead\nQuantileQHead.num_quantiles = 10",
        "QNetwork.head_ctor = @ImplicitQuantileQHead\nImplicitQuantileQHead.num_greedy_levels = 10",
    ],
    ids=["qr_dqn", "iqn"],
)
@pytest.mark.quick_cases(1)
def test_learned_quantiles_are_the_true_ones(head):
    (certain, risky), levels = learned(f"{head}\nOneStepTDLoss.huber_kappa = 0")
    assert risky == pytest.approx(np.interp(levels, CDF, GRID), abs=0.1)
    assert certain == pytest.approx(np.zeros(10), abs=0.05)


def test_learned_histogram_is_the_true_one():
    logits, support = learned("QNetwork.head_ctor = @CategoricalQHead")
    cumulative = torch.tensor(logits[1]).softmax(-1).cumsum(-1).numpy()
    between_atoms = support + (support[1] - support[0]) / 2
    assert cumulative == pytest.approx(np.interp(between_atoms, GRID, CDF), abs=0.03)
