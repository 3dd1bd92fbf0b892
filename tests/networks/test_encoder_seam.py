"""`encoder_ctor`, and the norm, dropout and residual blocks of the default encoder."""

import random
from functools import partial

import numpy as np
import pytest
import runs
import torch
from suite import assert_paths_agree, assert_resumes_exactly, on_classic_control, train_with_hook
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import alf_like
from alf_like import ConfigError, TensorSpec, nest
from alf_like.core.time_step import StepType
from alf_like.networks import (
    ActorDistributionNetwork,
    ActorNetwork,
    CriticNetwork,
    EncodingNetwork,
    MlpModel,
    OutputSizes,
    QNetwork,
    ValueNetwork,
)
from alf_like.networks.encoder import build_encoder

VECTOR, ACTION = TensorSpec((3,)), TensorSpec((2,), minimum=-1, maximum=1)
NETWORKS = {
    "ActorDistributionNetwork": partial(ActorDistributionNetwork, VECTOR, ACTION),
    "ActorNetwork": partial(ActorNetwork, VECTOR, ACTION),
    "ValueNetwork": partial(ValueNetwork, VECTOR),
    "CriticNetwork": partial(CriticNetwork, VECTOR, ACTION),
    "QNetwork": partial(QNetwork, VECTOR, TensorSpec.discrete(2)),
    "MlpModel": partial(MlpModel, VECTOR, OutputSizes(2, 1, 1), 4, (8,), (8,), ()),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def count(module, kind):
    return sum(isinstance(part, kind) for part in module.modules())


@pytest.mark.parametrize(
    ("norm", "flat", "spatial"),
    [
        ("layer", partial(nn.LayerNorm, 5), partial(nn.LayerNorm, (4, 3, 3))),
        ("batch", partial(nn.BatchNorm1d, 5), partial(nn.BatchNorm2d, 4)),
    ],
)
def test_norm_and_dropout_are_those_of_a_plain_stack(norm, flat, spatial):
    encoder = EncodingNetwork(TensorSpec((2, 5, 5)), (5,), [(4, 3, 1)], norm=norm, dropout=0.3)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(2, 4, 3), spatial(), nn.ReLU(), nn.Flatten())
    plain.extend([nn.Linear(36, 5), nn.Dropout(0.3), flat(), nn.ReLU()])
    images = torch.randn(4, 3, 2, 5, 5)
    for mode in (True, False):
        torch.manual_seed(1)
        expected = plain.train(mode)(images.flatten(0, 1))
        torch.manual_seed(1)
        assert_close(encoder.train(mode)(images)[0].flatten(0, 1), expected)


def test_residual_blocks_follow_a_plain_layer_for_each_width():
    encoder, inputs = EncodingNetwork(VECTOR, (3, 3, 4), residual=True), torch.randn(5, 3)
    layers, x = iter(m for m in encoder.modules() if isinstance(m, nn.Linear)), inputs
    for is_block in (False, True, True, False, True):
        hidden = next(layers)(x).relu()
        x = x + next(layers)(hidden) if is_block else hidden
    assert_close(encoder(inputs)[0], x)
    assert not list(layers)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_takes_a_norm_or_a_trunk(name):
    normalized = NETWORKS[name](encoder_ctor=partial(EncodingNetwork, norm="layer"))
    assert count(normalized, nn.LayerNorm) == 2
    plain = NETWORKS[name]().state_dict().keys()
    assert {key for key in normalized.state_dict() if ".norm." not in key} == plain
    own = NETWORKS[name](encoder_ctor=lambda spec: nn.Sequential(nn.Linear(3, 7), nn.Mish()))
    assert count(own, nn.Mish) == 1
    with pytest.raises(ConfigError, match=rf"^{name}\.encoder_ctor .* a built Linear.*lambda spec"):
        NETWORKS[name](encoder_ctor=nn.Linear(3, 7))


class Spy(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec, self.calls = spec, []

    def forward(self, observation):
        self.calls.append(observation)
        return torch.cat([leaf.view(len(leaf), -1) for leaf in nest.flatten(observation)], 1)


def test_a_trunk_gets_one_batch_axis_floats_and_channels_first():
    spec = {
        "frames": TensorSpec((2, 5, 4, 3), "uint8", 0, 255),
        "cell": TensorSpec.discrete(6),
        "flags": TensorSpec((2,), "bool"),
    }
    observation = {
        "frames": torch.randint(256, (7, 2, 2, 5, 4, 3), dtype=torch.uint8),
        "cell": torch.randint(6, (7, 2)),
        "flags": torch.rand(7, 2, 2) > 0.5,
    }
    encoder = EncodingNetwork(spec, trunk_ctor=Spy)
    assert encoder(observation)[0].shape == (7, 2, encoder.output_size) == (7, 2, 123)
    spy = encoder.trunk.module
    expected = {
        "frames": observation["frames"].permute(0, 1, 2, 5, 3, 4).reshape(14, 6, 5, 4) / 255,
        "cell": observation["cell"].reshape(14),
        "flags": observation["flags"].reshape(14, 2).float(),
    }
    assert_close(spy.calls, [expected])
    assert spy.spec["frames"].shape == (6, 5, 4) and spy.spec["cell"].num_categories == (6,)


def test_layers_and_the_action_follow_the_trunk():
    ctor = partial(EncodingNetwork, trunk_ctor=lambda: nn.Linear(3, 7), norm="layer")
    critic = CriticNetwork(VECTOR, ACTION, (5,), encoder_ctor=ctor)
    trunk, joint, head = (m for m in critic.modules() if isinstance(m, nn.Linear))
    observation, action = torch.randn(4, 3), torch.randn(4, 2)
    hidden = torch.cat([trunk(observation), action], 1) @ joint.weight.T + joint.bias
    expected = head(functional.layer_norm(hidden, (5,)).relu())[:, 0]
    assert_close(critic((observation, action))[0], expected)


def test_what_a_partial_sets_wins_over_the_networks_argument():
    network = ValueNetwork(VECTOR, encoder_ctor=partial(EncodingNetwork, fc_layer_params=(9,)))
    assert [layer.out_features for layer in network.encoder.layers] == [9]


def test_a_networks_own_dropout_is_not_its_encoders():
    assert not count(build_encoder(VECTOR, {"fc_layer_params": (4,), "dropout": 0.5}), nn.Dropout)


def test_a_trunk_with_a_state_runs_before_the_lstm():
    recurrent = partial(EncodingNetwork, gru_hidden_size=4)
    encoder = EncodingNetwork(VECTOR, (5,), lstm_hidden_size=2, trunk_ctor=recurrent)
    inputs, step_type = torch.randn(6, 2, 3), torch.full((6, 2), StepType.MID)
    step_type[3, 0] = StepType.FIRST
    state, stepped = encoder.initial_state(2), []
    for step_inputs, step_types in zip(inputs, step_type):
        output, state = encoder(step_inputs, state, step_types)
        stepped.append(output)
    assert [leaf.shape[1] for leaf in nest.flatten(state)] == [4, 2, 2]
    assert_close(
        encoder(inputs, encoder.initial_state(2), step_type), (torch.stack(stepped), state)
    )
    assert_close(
        torch.stack(stepped)[3:, 0], encoder(inputs[3:], encoder.initial_state(2))[0][:, 0]
    )
    with pytest.raises(ConfigError, match="recurrent state"):
        NETWORKS["MlpModel"](encoder_ctor=recurrent)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(3), 0

    def forward(self, inputs):
        self.calls += 1
        self.norm.running_mean += random.random() + np.random.rand()
        return self.norm(inputs + torch.randn(3))


def test_measuring_a_trunk_changes_no_state_and_no_random_stream():
    def streams():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    before, torchs = streams(), torch.get_rng_state()
    module = EncodingNetwork(VECTOR, trunk_ctor=Restless).trunk.module
    assert streams() == before and torch.equal(torch.get_rng_state(), torchs)
    assert module.training and module.calls == 0 and not module.norm.running_mean.any()


def test_a_setting_that_reaches_no_layer_of_a_network_is_warned_of(caplog):
    encoder = partial(EncodingNetwork, norm="layer", dropout=0.1)
    NETWORKS["CriticNetwork"](encoder_ctor=encoder)
    assert not caplog.messages
    NETWORKS["CriticNetwork"]((), encoder_ctor=encoder)
    NETWORKS["QNetwork"]((), head_fc_layer_params=(4,), encoder_ctor=encoder)
    ValueNetwork(TensorSpec((8, 8, 3), "uint8"), fc_layer_params=(), encoder_ctor=encoder)
    assert [message.partition(" to act")[0] for message in caplog.messages] == [
        "CriticNetwork has no layer for EncodingNetwork.norm or dropout",
        "QNetwork has no layer for EncodingNetwork.norm or dropout",
        "ValueNetwork has no layer for EncodingNetwork.dropout",
    ]


def test_lazy_layers_start_as_in_a_plain_module():
    def trunk():
        return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout())

    encoder = EncodingNetwork(VECTOR, (4,), trunk_ctor=trunk)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    assert_close(list(encoder.state_dict().values()), list(plain.state_dict().values()))
    assert all(module.training for module in encoder.modules())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder_ctor": lambda: nn.Conv2d(3, 2, 3)}, r"\[3, 2, 6, 6\].*nn\.Flatten"),
        ({"encoder_ctor": lambda: nn.Flatten(0)}, r"must return floats \[3, features\]"),
        (
            {"encoder_ctor": lambda: nn.Conv2d(8, 2, 3)},
            r"fails on its input, float32 \[N, 3, 8, 8\]",
        ),
        ({"encoder_ctor": lambda: nn.Sequential(nn.Flatten(), nn.GRU(192, 2))}, "returns a tuple"),
        ({"encoder_ctor": lambda spec: torch.relu}, "must build an nn.Module"),
        ({"encoder_ctor": nn.Linear}, "must take the input's spec, or nothing"),
        ({"encoder_ctor": nn.Flatten, "conv_layer_params": [(2, 3, 1)]}, "Unset conv_layer_params"),
        ({"encoder_ctor": lambda s: EncodingNetwork(s, None, (), norm="layer")}, "partial"),
    ],
)
def test_an_unusable_trunk_is_refused_by_the_arguments_name(settings, message):
    with pytest.raises(ConfigError, match=rf"^ValueNetwork\.encoder_ctor .*{message}") as caught:
        ValueNetwork(TensorSpec((8, 8, 3), "uint8"), **settings)
    assert caught.value.parameter == "ValueNetwork.encoder_ctor"


@alf_like.configurable
def small_trunk(spec):
    return nn.Sequential(nn.Linear(spec.numel, 6), nn.Tanh())


DROQ = f"""{on_classic_control("sac")}
    SacAlgorithm.critic_network_cls = @critic/CriticNetwork
    critic/EncodingNetwork.norm = 'layer'
    critic/EncodingNetwork.dropout = 0.1
    TargetNetwork.training = True
"""
SET_UPS = {
    "droq": DROQ,
    "batch norm and residual": f"""{on_classic_control("dqn")}
        EncodingNetwork.norm = 'batch'
        EncodingNetwork.residual = True
        Adam.eps = 1e-2""",
    "trunk and lstm": f"""{on_classic_control("ppo")}
        ActorDistributionNetwork.encoder_ctor = @small_trunk
        ActorDistributionNetwork.lstm_hidden_size = 4""",
}


@pytest.mark.parametrize("is_on", [True, False])
def test_a_scope_reaches_the_critics_and_their_target_drops_only_in_updates(is_on):
    modes = set()

    def watch(trainer):
        sac = trainer.algorithm
        assert [count(part, nn.LayerNorm) for part in (sac.actor, sac.critics)] == [0, 4]
        dropout = next(m for m in sac.target.modules() if isinstance(m, nn.Dropout))
        dropout.register_forward_pre_hook(lambda module, _: modes.add(module.training))

    def check(trainer):
        assert not any(module.training for module in trainer.algorithm.modules())

    text = f"{DROQ}TargetNetwork.training = {is_on}"
    train_with_hook("run", text, {"start": watch, "every": check}, num_iterations=2)
    assert modes == {is_on}


@pytest.mark.slow
@pytest.mark.parametrize("name", SET_UPS)
def test_it_compiles_resumes_and_exports(name):
    assert_paths_agree(SET_UPS[name], iterations=6, tolerance=1e-4)
    assert_resumes_exactly(SET_UPS[name], compile=True)
    assert "[batch" in runs.call("export", "--root_dir=broken", "--output=policy.pt2")
