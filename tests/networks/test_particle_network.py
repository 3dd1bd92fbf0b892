import pytest
import torch
from torch import nn

from alf_like.core.errors import ConfigError
from alf_like.core.specs import TensorSpec
from alf_like.networks.particle_network import ParticleNetwork


def assert_runs_like(plain, network, inputs, plain_inputs):
    particles = network.scale * torch.randn(3, network.num_weights)
    assert network.num_weights == sum(p.numel() for p in plain.parameters())
    for particle, output in zip(particles, network(particles, inputs), strict=True):
        nn.utils.vector_to_parameters(particle, plain.parameters())
        torch.testing.assert_close(output, plain(plain_inputs))


def test_each_particle_is_an_mlp_over_all_leaves():
    spec = {"a": TensorSpec((2, 2)), "b": TensorSpec(())}
    inputs = {"a": torch.randn(5, 2, 2), "b": torch.randn(5)}
    plain = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))
    flat = torch.cat([inputs["a"].flatten(1), inputs["b"].unsqueeze(1)], 1)
    assert_runs_like(plain, ParticleNetwork(spec, 2, (6, 4), activation=torch.tanh), inputs, flat)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last", "plane"])
def test_each_particle_is_a_convnet_over_scaled_bytes(layout):
    channels = 1 if layout == "plane" else 3
    images = torch.randint(256, (5, channels, 8, 7), dtype=torch.uint8)
    given = {"channels_last": images.movedim(1, -1), "plane": images[:, 0]}.get(layout, images)
    network = ParticleNetwork(TensorSpec.from_tensor(given, 1), 2, (6,), [(4, 3, 2, 1), (2, 2, 1)])
    convolutions = [nn.Conv2d(channels, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 2, 2), nn.ReLU()]
    plain = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(18, 6), nn.ReLU(), nn.Linear(6, 2))
    assert_runs_like(plain, network, given, images / 255)


@pytest.mark.parametrize(("shape", "message"), [((9,), "one image"), ((1, 2, 2), "to nothing")])
def test_convolutions_that_do_not_fit_are_refused(shape, message):
    with pytest.raises(ConfigError, match=message):
        ParticleNetwork(TensorSpec(shape), 2, conv_layer_params=[(4, 3, 1)])
