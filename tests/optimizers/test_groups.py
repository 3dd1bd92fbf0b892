import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from alf_like.core.errors import ConfigError
from alf_like.optimizers import SGD, AdamW
from alf_like.optimizers._assignment import Declaration, assign_parameters


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.ModuleDict({"actor": nn.Linear(2, 1), "critic": nn.Linear(2, 1)})


def declared(name, owner, members=None, optimizer=None):
    return Declaration(name, optimizer or AdamW(0.1), owner, members, None, 1)


def owned(model, *declarations):
    return {group.name: list(group.parameters) for group in assign_parameters(model, declarations)}


def take_step(group, module, gate=None, scale=1.0):
    group.apply(group.gradient(module(torch.ones(2)).square().sum() * scale, False), gate)


def test_a_parameter_with_two_owners_is_refused(model):
    with pytest.raises(ConfigError, match=r"'actor\.bias' belongs to two optimizers, 'a' and 'b'"):
        owned(model, declared("a", model, [model]), declared("b", model, [model.actor.bias]))


def test_a_parameter_without_an_owner_is_refused_unless_frozen(model):
    declaration = declared("a", model, [model.actor])
    with pytest.raises(ConfigError, match=r"no optimizer moves 'critic\.weight'"):
        owned(model, declaration)
    model.critic.requires_grad_(False)
    assert owned(model, declaration) == {"a": ["actor.weight", "actor.bias"]}


def test_a_parameter_outside_the_algorithm_is_refused(model):
    with pytest.raises(ConfigError, match="'a' has a parameter that is not part of the algorithm"):
        owned(model, declared("a", model, [model, nn.Linear(1, 1)]))


def test_named_members_come_first_then_children_then_the_parent(model):
    named = declared("named", model, [model.critic.bias])
    assert owned(model, declared("parent", model), named, declared("child", model.critic)) == {
        "parent": ["actor.weight", "actor.bias"],
        "named": ["critic.bias"],
        "child": ["critic.weight"],
    }


def test_a_closed_gate_leaves_weights_moments_and_count_untouched(model):
    (group,) = assign_parameters(model, [declared("a", model)])
    take_step(group, model.actor, torch.tensor(True))
    before = copy.deepcopy((model.state_dict(), group.state_dict()))
    take_step(group, model.actor, torch.tensor(False), scale=math.nan)
    assert group.state_dict()["count"] == 1
    assert_close((model.state_dict(), group.state_dict()), before, rtol=0, atol=0)


def test_parameters_that_the_loss_does_not_reach_do_not_decay(model):
    (group,) = assign_parameters(model, [declared("a", model)])
    before = copy.deepcopy(model)
    take_step(group, model.actor)
    assert torch.equal(model.critic.weight, before.critic.weight)
    assert not torch.equal(model.actor.weight, before.actor.weight)


def test_a_restored_group_takes_the_same_next_step(model):
    twin = copy.deepcopy(model)
    (group,), (restored,) = (assign_parameters(m, [declared("a", m)]) for m in (model, twin))
    take_step(group, model.actor, scale=50.0)
    twin.load_state_dict(model.state_dict())
    restored.load_state_dict(group.state_dict())
    take_step(group, model.actor)
    take_step(restored, twin.actor)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_parameter_whose_data_was_replaced_moves_from_its_new_value(model):
    (group,) = assign_parameters(model, [declared("a", model, optimizer=SGD(0.5))])
    model.actor.bias.data = torch.tensor([7.0])
    group.apply(group.gradient(model.actor.bias.sum(), False), None)
    assert model.actor.bias.item() == 6.5
