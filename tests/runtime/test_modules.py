"""What users' modules do in a run, beyond what the conformance suite compares."""

import math

import pytest
import runs
import torch
from suite import (
    assert_equal_trees,
    assert_resumes_exactly,
    on_classic_control,
    terminate,
    train_with_hook,
)
from torch import nn
from toy_supervised import NUMBERED

import alf_like
from alf_like import ConfigError
from alf_like.core import _rules
from alf_like.networks import QNetwork

DQN = on_classic_control("dqn")
CLASSIFIER = f"""{NUMBERED}TrainerConfig.algorithm_ctor = @Classifier
    TrainerConfig.data_ctor = @Jittered
"""


@alf_like.configurable
class WeightNormed(QNetwork):
    def __init__(self, observation_spec, action_spec):
        super().__init__(observation_spec, action_spec)
        nn.utils.weight_norm(self.encoder.layers[0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_network_with_weight_norm_gets_a_target_that_follows_it_and_resumes():
    assert_resumes_exactly(f"{DQN}DqnAlgorithm.q_network_cls = @WeightNormed")
    assert "WARNING" not in runs.log("broken")
    algorithm = alf_like.load_policy("broken").algorithm  # Its last update made a copy.
    observation = torch.randn(3, 4)
    assert torch.allclose(algorithm.target(observation)[0], algorithm.q_network(observation)[0])


@alf_like.configurable
def pretrained(num_classes, trains=False):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    return model.train(trains)


@pytest.mark.parametrize("trains", [False, True])
def test_model_that_comes_in_evaluation_mode_draws_a_warning(trains):
    text = f"{CLASSIFIER}Classifier.model_ctor = @pretrained\npretrained.trains = {trains}"
    runs.train("run", text, num_iterations=1)
    warning = "(Classifier.model.1, Classifier.model.2). If that is not meant, call .train()"
    assert (warning in runs.log("run")) != trains


def test_hooks_run_on_every_part_of_a_built_in_network():
    called, hooked = set(), set()

    def add_hooks(trainer):
        for name, module in trainer.algorithm.critics.named_modules():
            if not isinstance(module, nn.ModuleList):
                hooked.add(name)
                module.register_forward_hook(lambda *_, name=name: called.add(name))

    train_with_hook("run", on_classic_control("sac"), {"start": add_hooks}, num_iterations=1)
    assert called == hooked and len(hooked) > 10


def shrink(trainer):
    for parameter in trainer.algorithm.q_network.parameters():
        parameter.data = parameter.data * 0.5


def freeze(is_frozen):
    return lambda trainer: trainer.algorithm.q_network.head.requires_grad_(not is_frozen)


@pytest.mark.parametrize("compiles", runs.slow_unless([False, True], lambda compiles: not compiles))
def test_run_resumes_exactly_after_weights_were_rebound_and_missed_some_steps(compiles):
    actions, settings = {2: freeze(True), 4: freeze(False), 5: shrink}, {"compile": compiles}
    train_with_hook("unbroken", DQN, actions, num_iterations=12, **settings)
    with pytest.raises(SystemExit):
        train_with_hook("broken", DQN, actions | {8: terminate}, num_iterations=12, **settings)
    train_with_hook("broken", DQN, actions, num_iterations=12, **settings)
    for part in ("policy", "training"):
        assert_equal_trees(runs.saved("broken", part), runs.saved("unbroken", part))
    (history,) = runs.saved("broken", "training")["shared"]["learner"]["history"]["q"]
    assert history["missed"].tolist() == [0, 0, 2, 2] and len(history["strays"]) == 4


def test_parameter_that_changes_its_type_in_mid_run_is_named():
    actions = {1: lambda trainer: trainer.algorithm.model.scale.double()}
    with pytest.raises(ConfigError, match=r"'model.scale.value' had 1 numbers of torch.float32"):
        train_with_hook("run", f"{CLASSIFIER}Classifier.model_ctor = @Scales", actions)


@alf_like.configurable
class Scales(nn.Module):
    def __init__(self, dtype="float32"):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        value = torch.tensor(math.log(0.5), dtype=getattr(torch, dtype))
        self.scale = nn.ParameterDict({"value": nn.Parameter(value)})

    def forward(self, inputs):
        return inputs[:, :2] * self.weight * self.scale["value"].exp()


def test_run_of_the_first_rules_keeps_its_widened_parameters():
    text = f"{CLASSIFIER}Classifier.model_ctor = @Scales\nScales.dtype = 'float64'"
    with _rules.following(1):
        runs.train("old", text, num_iterations=1)
    for root, dtype in (("old", torch.float64), ("new", torch.float32)):
        runs.train(root, text, num_iterations=2)
        assert runs.saved(root)["weights"]["model.weight"].dtype == dtype
