import pytest
import torch
from torch import nn
from torch.testing import assert_close

from alf_like._runtime.modes import TrainingMode
from alf_like.networks import TargetNetwork


def test_hard_update_copies_batch_norm_statistics_too():
    torch.manual_seed(0)
    online = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    target, optimizer = TargetNetwork(online, period=2), torch.optim.SGD(online.parameters(), 0.1)
    inputs = torch.randn(16, 3) + 5
    for _ in range(3):
        online(inputs).square().mean().backward()
        optimizer.step()
    target.update()
    assert not target.network[1].running_mean.any()
    target.update()
    assert_close(target.network.state_dict(), online.state_dict(), rtol=0, atol=0)
    assert torch.equal(target(inputs), online.eval()(inputs))


def test_period_counts_updates_also_across_a_save():
    online, copies = nn.Linear(1, 1), []
    target = TargetNetwork(online, period=10)
    for iteration in range(10):
        state, target = target.state_dict(), TargetNetwork(online, period=10)
        target.load_state_dict(state)
        for update in range(7 * iteration + 1, 7 * iteration + 8):
            nn.init.constant_(online.weight, update)
            target.update()
            if target.network.weight == update:
                copies.append(update)
    assert copies == [10, 20, 30, 40, 50, 60, 70]


def test_soft_updates_close_the_gap_geometrically():
    online = nn.Linear(1, 1)
    nn.init.zeros_(online.weight)
    target = TargetNetwork(online, tau=0.1, period=2)
    nn.init.ones_(online.weight)
    for _ in range(11):
        target.update()
    assert target.network.weight.item() == pytest.approx(1 - 0.9**5)


def test_target_stays_frozen_and_in_evaluation_mode_inside_a_training_module():
    target = TargetNetwork(nn.Sequential(nn.Linear(2, 50), nn.Dropout(0.5)))
    nn.ModuleList([target]).train()
    assert torch.equal(target(torch.ones(2)), target(torch.ones(2)))
    assert [parameter.requires_grad for parameter in target.parameters()] == [False, False]


def test_a_target_that_trains_follows_its_parents_mode():
    online = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.5))
    parent, inputs = nn.ModuleList([TargetNetwork(online, training=True)]), torch.randn(50, 2) + 5
    for mode in (True, False):
        parent.train(mode)
        torch.manual_seed(0)
        expected = online.train(mode)(inputs)
        torch.manual_seed(0)
        assert torch.equal(parent[0](inputs), expected)
        assert (expected == 0).any() == mode
    assert not any(parameter.requires_grad for parameter in parent.parameters())


def test_the_copy_of_a_frozen_module_rests_with_it():
    online = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    target = TargetNetwork(online, training=True)
    with TrainingMode(nn.ModuleList([online, target]), resting=[online[0]]):
        target(torch.randn(4, 2))
    assert [norm.num_batches_tracked for norm in target.network] == [0, 1]
