import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from alf_like import optimizers
from alf_like.core.errors import ConfigError
from alf_like.core.schedulers import LinearScheduler, Progress
from alf_like.optimizers._assignment import Declaration, assign_parameters


def assert_same_path(*arguments):
    # Eager code gives no gate, and may then use a fused kernel. Compiled code runs the rule itself.
    for gate in (None, torch.tensor(True)):
        assert_same_path_with(gate, *arguments)


def assert_same_path_with(gate, rule, make_torch_optimizer, before_torch_step=lambda *_: None):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    (group,) = assign_parameters(ours, [Declaration("main", rule, ours, None, None, 1)])
    optimizer = make_torch_optimizer(theirs.parameters())
    for step, inputs in enumerate(torch.randn(60, 8, 3)):
        target = inputs.sum(1, keepdim=True)
        rule.lr.follow(Progress(iteration=step))
        group.apply(group.gradient((ours(inputs) - target).square().mean(), False), gate)
        optimizer.zero_grad()
        (theirs(inputs) - target).square().mean().backward()
        before_torch_step(optimizer.param_groups[0], step)
        optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(
            (name, settings)
            for name in ("Adam", "AdamW", "RAdam")
            for settings in (
                {},
                {"weight_decay": 0.3, "betas": (0.5, 0.9), "eps": 1e-2},
                {"betas": (0.0, 0.6)},
            )
        ),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ],
    ids=str,
)
def test_rule_takes_the_steps_of_its_torch_namesake(name, settings):
    assert_same_path(
        getattr(optimizers, name)(lr=0.02, **settings),
        lambda parameters: getattr(torch.optim, name)(parameters, lr=0.02, **settings),
    )


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize("is_global", [False, True])
def test_clipping_matches_torch_and_comes_before_weight_decay(name, is_global):
    def clip(group, _):
        for tensors in [group["params"]] if is_global else group["params"]:
            nn.utils.clip_grad_norm_(tensors, 1.0)

    settings = {"lr": 0.03, "weight_decay": 0.1}
    assert_same_path(
        getattr(optimizers, name)(gradient_clipping=1, clip_by_global_norm=is_global, **settings),
        lambda parameters: getattr(torch.optim, name)(parameters, **settings),
        clip,
    )


def test_a_scheduled_rate_reaches_the_step_and_the_decay():
    rule = optimizers.AdamW(LinearScheduler("iterations", [(0, 0.06), (60, 0.0)]))
    assert_same_path(
        rule, torch.optim.AdamW, lambda group, step: group.update(lr=0.06 - 0.001 * step)
    )


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RAdam", "SGD"])
def test_a_step_changes_no_argument(name):
    rule = getattr(optimizers, name)(weight_decay=0.1)
    arguments = (torch.ones(3), torch.full((3,), 2.0), rule.initial_state(torch.ones(3)))
    before = copy.deepcopy(arguments)
    rule.step(*arguments)
    assert_close(arguments, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [{"lr": -1}, {"betas": (0.9, 1)}, {"betas": (0.9,)}, {"eps": 0}, {"gradient_clipping": 0}],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ConfigError, match=f"Adam.{next(iter(settings))} must"):
        optimizers.Adam(**settings)


def test_repr_shows_the_settings():
    assert repr(optimizers.SGD(0.5, momentum=0.9)) == (
        "SGD(lr=0.5, weight_decay=0.0, gradient_clipping=None, clip_by_global_norm=False, "
        "decay_biases_and_norms=True, "
        "momentum=0.9, nesterov=False)"
    )


def test_subclass_of_adam_takes_its_own_step():
    class Halving(optimizers.Adam):
        def step(self, parameters, gradient, state):
            return parameters / 2, state

    layer = nn.Linear(1, 1)
    before = layer.weight.item()
    (group,) = assign_parameters(layer, [Declaration("main", Halving(), layer, None, None, 1)])
    group.apply(group.gradient(layer.weight.sum(), False), None)
    assert layer.weight.item() == before / 2
