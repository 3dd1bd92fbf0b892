"""The details of PPO, against values that are worked out by hand."""

import math

import pytest
import runs
import torch
from suite import assert_equal_trees, on_classic_control

import alf_like
from alf_like import ConfigError, ops
from alf_like.algorithms import DqnAlgorithm, PPOLoss
from alf_like.algorithms.actor_critic import ActorCriticInfo


def test_a_value_gains_nothing_beyond_its_clipping_range():
    """Each old value is 1, and each target 3."""
    value = torch.tensor([1.25, 2.0, 0.0, 6.0], requires_grad=True)
    ppo = PPOLoss(value_clipping=0.5)
    info = ppo.info_to_store(ActorCriticInfo((), (), (), torch.full((4,), 3.0)), torch.ones(4))
    loss = ppo.unweighted_value_loss(value, info)
    assert loss.tolist() == [1.75**2, 1.5**2, 9, 9]
    assert torch.autograd.grad(loss.sum(), value)[0].tolist() == [-3.5, 0, -6, 6]


def test_the_approximate_kl_of_two_normals_and_their_clip_fraction():
    torch.manual_seed(0)
    old, new = torch.distributions.Normal(0, 1), torch.distributions.Normal(0.3, 1)
    draw = old.sample((200_000,))
    found = PPOLoss().values_to_log(new.log_prob(draw), ActorCriticInfo(draw, old.log_prob(draw)))
    assert found["approx_kl"].mean().item() == pytest.approx(0.3**2 / 2, rel=0.02)
    low, high = (torch.tensor((math.log(ratio) + 0.045) / 0.3) for ratio in (0.8, 1.2))
    outside = 1 - (old.cdf(high) - old.cdf(low))
    assert found["clip_fraction"].float().mean().item() == pytest.approx(outside.item(), abs=0.005)


def test_explained_variance_leaves_out_masked_steps_and_a_constant_error():
    target, mask = torch.tensor([0.0, 2, 4, 99]), torch.tensor([True, True, True, False])
    found = [
        ops.explained_variance(target, each, mask) for each in (target + 5, target / 2, -target)
    ]
    assert [value.item() for value in found] == pytest.approx([1, 0.75, -3])
    assert ops.explained_variance(torch.ones(4), target, mask) == 0


ONE_BATCH = f"""{on_classic_control("ppo")}
    TrainerConfig.mini_batch_size = 48
    Adam.lr = 0.01
"""


@pytest.mark.parametrize("compiles", [False, True])
def test_updates_past_the_target_kl_move_nothing_and_are_not_counted(compiles):
    """The first update sees the policy that acted. So this target allows it, and no other."""
    texts = {
        "one": "TrainerConfig.num_updates_per_train_iter = 1",
        "limited": "TrainerConfig.num_updates_per_train_iter = 5\nPPOAlgorithm.target_kl = 1e-7",
    }
    for root, text in texts.items():
        run = runs.train(root, ONE_BATCH + text, num_iterations=1, compile=compiles)
        assert (run.updates, run.compiled) == (1, compiles)
    one, limited = (
        (
            runs.saved(root)["weights"],
            runs.saved(root, "training")["shared"]["learner"]["optimizers"],
        )
        for root in texts
    )
    assert_equal_trees(one, limited, rtol=1e-5, atol=1e-8)


def test_each_iteration_starts_afresh_and_logs_its_diagnostics():
    text = f"{ONE_BATCH}PPOAlgorithm.target_kl = 1e-9"
    assert runs.train("run", text, num_iterations=4, summary_interval=1).updates < 8
    assert runs.status("run")["updates"] >= 4
    tags = {f"values/{name}" for name in ("approx_kl", "clip_fraction", "explained_variance")}
    assert {len(runs.events("run/train")[tag]) for tag in tags} == {4}


@alf_like.configurable
class StoppingDqn(DqnAlgorithm):
    """It stops at every third update that it is asked about."""

    answer = None

    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        self.register_buffer("asked", torch.zeros((), dtype=torch.int64))

    def should_stop_updates(self, batch, info):
        return self.answer or self.asked.add_(1) % 3 == 0


def test_an_algorithm_with_replay_can_stop_its_updates_on_a_tensor_environment():
    text = f"""{on_classic_control("dqn")}
        create_environment.backend = 'tensor'
        TrainerConfig.algorithm_ctor = @StoppingDqn
        TrainerConfig.num_updates_per_train_iter = 5
    """
    run = runs.train("run", text, num_iterations=30, compile=True, summary_interval=100)
    assert run.updates == 60 and run.policy().algorithm.asked == 90


def test_a_stop_that_is_no_tensor_is_refused(monkeypatch):
    monkeypatch.setattr(StoppingDqn, "answer", True)
    text = f"{on_classic_control('dqn')}TrainerConfig.algorithm_ctor = @StoppingDqn"
    with pytest.raises(ConfigError, match="one bool as a tensor"):
        runs.train("run", text, num_iterations=1)
