"""The targets of REDQ, TQC, CrossQ and PQN, and their layers, worked out by hand."""

import functools
import itertools

import numpy as np
import pytest
import torch
from suite import assert_paths_agree, on_classic_control
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from alf_like import ConfigError, Experience, TensorSpec, TimeStep
from alf_like.algorithms import CrossQAlgorithm, PqnAlgorithm, SacAlgorithm, TqcAlgorithm
from alf_like.networks import BatchRenorm, CriticNetwork, EncodingNetwork, Ensemble, SimbaLayers

SPECS = TensorSpec((1,)), TensorSpec((1,), "float32", -1, 1)


def steps(observation, action, reward, state, step_type=None, discount=None, info=()):
    ones = torch.ones(reward.shape)
    step_type = ones.long() if step_type is None else step_type
    discount = ones if discount is None else discount
    time_step = TimeStep(step_type, reward, discount, observation, action, 0 * ones, {})
    valid = (step_type != 2) & (torch.arange(len(reward)) < len(reward) - 1)[:, None]
    return Experience(time_step, action, state, info, valid)


def transition(algorithm, reward):
    zeros = torch.zeros(2, 1, 1)
    return steps(zeros, zeros, torch.tensor([[0.0], [reward]]), algorithm.initial_state(1))


@torch.no_grad()
def set_outputs(networks, outputs):
    for network, values in zip(networks, outputs, strict=True):
        network.head.weight.zero_()
        network.head.bias.copy_(torch.tensor(values))


def test_many_critics_give_their_minimum():
    sac = SacAlgorithm(*SPECS, initial_log_alpha=-50, num_critics=3)
    set_outputs([*sac.critics, *sac.target.network], [3.0, 2.0, 1.0, 7.0, 6.0, 5.0])
    losses = sac.train_step(transition(sac, 0.0)).loss
    assert losses["critic"].item() == pytest.approx(sum((4.95 - q) ** 2 for q in (1, 2, 3)))
    assert losses["actor"].item() == pytest.approx(-1)


def test_redq_draws_each_pair_alike_and_its_actor_follows_the_mean():
    torch.manual_seed(0)
    redq = SacAlgorithm(*SPECS, initial_log_alpha=-50, num_critics=4, num_sampled_critics=2)
    values = list(torch.arange(4.0))
    drawn = np.bincount([int(redq.value_for_target(values)) for _ in range(3000)], minlength=4)
    pairs = np.bincount(list(map(min, itertools.combinations(range(4), 2))), minlength=4)
    assert drawn / 3000 == pytest.approx(pairs / 6, abs=0.03)
    set_outputs(redq.critics, [1.0, 2.0, 3.0, 10.0])
    assert redq.train_step(transition(redq, 0.0)).loss["actor"].item() == pytest.approx(-4)


def test_tqc_drops_the_highest_of_the_pool_and_regresses_on_the_rest():
    tqc = TqcAlgorithm(
        *SPECS, initial_log_alpha=-50, num_quantiles=2, top_quantiles_to_drop_per_net=1
    )
    online, target = [[0.0, 4.0], [1.0, 7.0]], [[3.0, 1.0], [8.0, 9.0]]
    set_outputs([*tqc.critics, *tqc.target.network], online + target)
    losses, expected = tqc.train_step(transition(tqc, 2.0)).loss, 0
    for quantiles, kept in itertools.product(online, (1, 3)):  # Both are the first critic's.
        for level, quantile in zip((0.25, 0.75), quantiles):
            error = 2 + 0.99 * kept - quantile
            huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
            expected += abs(level - (error < 0)) * huber / 2
    assert losses["critic"].item() == pytest.approx(expected)
    assert losses["actor"].item() == pytest.approx(-3)


def test_crossq_normalises_both_ends_together_and_has_no_target():
    torch.manual_seed(0)
    crossq = CrossQAlgorithm(*SPECS, initial_log_alpha=-50, num_critics=1).train()
    (critic,), seen = crossq.critics, []
    critic.register_forward_hook(lambda m, given, out: seen.append((m.training, given[0], out[0])))
    observation = torch.randn(2, 8, 1) + torch.tensor([0.0, 5.0]).view(2, 1, 1)
    action, reward = torch.rand(2, 8, 1), torch.rand(2, 8)
    state = crossq.initial_state(8)
    losses = crossq.train_step(steps(observation, action, reward, state)).loss
    (is_training, (both, _), q), (is_training_for_actor, *_) = seen
    assert is_training and not is_training_for_actor and both.equal(observation)
    expected = (reward[1] + 0.99 * q[1].detach() - q[0]).square()
    torch.testing.assert_close(losses["critic"][0], expected)
    gradients = (
        torch.autograd.grad(loss.sum(), critic.head.weight, retain_graph=True)
        for loss in (losses["critic"], expected)
    )
    torch.testing.assert_close(*gradients)
    norms = [part for part in crossq.modules() if isinstance(part, BatchRenorm)]
    assert [int(norm.num_batches_tracked) for norm in norms] == [1] * 4
    assert all(part.training for part in crossq.modules())
    assert not any("target" in name for name in crossq.state_dict())


@pytest.mark.parametrize("shape", [(64, 3), (16, 3, 2, 2)])
def test_renorm_is_batch_norm_at_first_and_then_gives_what_evaluation_gives(shape):
    torch.manual_seed(0)
    norm, plain = BatchRenorm(3, 0.5, warm_up_batches=2), nn.BatchNorm1d(3, 1e-3, 0.5)
    for _ in range(2):
        batch = 1 + 2 * torch.randn(shape)
        torch.testing.assert_close(
            norm(batch).view(shape[0], 3, -1), plain(batch.view(shape[0], 3, -1))
        )
    batch = (1 + 2 * torch.randn(shape)).requires_grad_()
    expected = norm.eval()(batch).detach()
    output = norm.train()(batch)
    torch.testing.assert_close(output, expected)
    # As in batch norm, moving the whole batch has no gradient.
    assert torch.autograd.grad(output.sum(), batch)[0].abs().max() < 1e-5


def test_renorm_limits_its_correction():
    norm = BatchRenorm(1, warm_up_batches=0)
    assert norm(torch.tensor([[90.0], [110.0]])).flatten().tolist() == pytest.approx([2, 8], 1e-4)


def test_simba_has_the_blocks_of_its_paper():
    layers, inputs = SimbaLayers(3, (8, 8), torch.relu), torch.randn(5, 3)
    first, *blocks = (part for part in layers.modules() if isinstance(part, nn.Linear))
    x = first(inputs)
    for up, down in zip(blocks[::2], blocks[1::2]):
        x = x + down(up(functional.layer_norm(x, [8])).relu())
    assert [layer.out_features for layer in blocks] == [32, 8, 32, 8]
    torch.testing.assert_close(layers(inputs), functional.layer_norm(x, [8]))


def test_pqns_targets_are_pengs_returns_up_to_each_kind_of_ending():
    pqn = PqnAlgorithm(SPECS[0], TensorSpec.discrete(2), gamma=0.5, td_lambda=0.5)
    set_outputs([pqn.q_network], [[1.0, 16.0]])
    columns = {
        # An episode that goes on, one that ends at step 2, and one that is cut off there.
        "step_type": [[1, 1, 1, 1], [1, 1, 2, 0], [1, 1, 2, 0]],
        "discount": [[1.0, 1, 1, 1], [1, 1, 0, 1], [1, 1, 1, 1]],
        "reward": [[0.0, 1, 2, 3], [0, 1, 2, 0], [0, 1, 2, 0]],
        "info": [[2.0, 4, 8, -99]] * 3,  # The last step has not been acted on.
    }
    given = {name: torch.tensor(values).T for name, values in columns.items()}
    batch = steps(torch.zeros(4, 3, 1), torch.zeros(4, 3).long(), state=(), **given)
    targets = pqn.preprocess_experience(batch).rollout_info
    second = [2 + 0.5 * (8 + (3 + 0.5 * 16)) / 2, 2, 2 + 0.5 * 8]
    assert targets[1].tolist() == second
    assert targets[0].tolist() == [1 + 0.5 * (4 + later) / 2 for later in second]


def with_memory(*specs):
    return CriticNetwork(*specs, lstm_hidden_size=4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SacAlgorithm(*SPECS, num_sampled_critics=3), "not be above num_critics"),
        (lambda: TqcAlgorithm(*SPECS, num_quantiles=2), "must be below num_quantiles"),
        (lambda: TqcAlgorithm(*SPECS, critic_network_cls=with_memory), "`num_outputs`"),
        (lambda: TqcAlgorithm(SPECS[0], TensorSpec.discrete(2)), "Use SacAlgorithm"),
        (lambda: CrossQAlgorithm(SPECS[0], TensorSpec.discrete(2)), "Use SacAlgorithm"),
        (lambda: CrossQAlgorithm(*SPECS, critic_network_cls=with_memory), "cannot have a memory"),
        (lambda: PqnAlgorithm(*SPECS), "Use PPOAlgorithm"),
        (lambda: SimbaLayers(3, (8, 4), torch.relu), "layers of one width"),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_batched_ensemble_has_the_values_and_gradients_of_its_members_from_one_product():
    torch.manual_seed(0)
    encoder = functools.partial(EncodingNetwork, norm="layer")
    members = [CriticNetwork(*SPECS, (8, 8), encoder_ctor=encoder) for _ in range(3)]
    inputs, found, counts = (torch.randn(2, 5, 1), torch.randn(2, 5, 1)), [], []
    for batched in (False, True):
        ensemble = Ensemble(members, batched)
        with FlopCounterMode(display=False) as counter:
            values = torch.stack(ensemble(inputs)[0])
        found.append([values, *torch.autograd.grad(values.square().sum(), ensemble.parameters())])
        counts.append(counter.get_flop_counts()["Global"])
    torch.testing.assert_close(*found)
    assert list(counts[1]) == [torch.ops.aten.bmm] != list(counts[0])


def test_a_batched_ensemble_with_dropout_compiles():
    text = f"""{on_classic_control("sac")}
        SacAlgorithm.actor_update_period = 1
        SacAlgorithm.num_critics = 3
        Ensemble.batched = True
        EncodingNetwork.dropout = 0.1"""
    assert_paths_agree(text)


@pytest.mark.parametrize(
    ("other", "message"),
    [({"lstm_hidden_size": 2}, "a memory"), ({"joint_fc_layer_params": (3,)}, "different layers")],
)
def test_members_that_cannot_be_batched_are_refused(other, message):
    with pytest.raises(ConfigError, match=message):
        Ensemble([CriticNetwork(*SPECS), CriticNetwork(*SPECS, **other)], batched=True)
