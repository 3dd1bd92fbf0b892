import functools

import pytest
import torch
from torch.testing import assert_close

from alf_like import ConfigError, TensorSpec, nest
from alf_like.algorithms import SacAlgorithm
from alf_like.networks import (
    CategoricalQHead,
    ImplicitQuantileQHead,
    NoisyLinear,
    QNetwork,
    QuantileQHead,
    TargetNetwork,
    VariationalLatent,
    with_noise,
)

HEADS = [None, CategoricalQHead, QuantileQHead, ImplicitQuantileQHead]
network = functools.partial(QNetwork, TensorSpec((4,)), TensorSpec.discrete(3), (8,))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("head_ctor", HEADS)
def test_dueling_values_average_to_the_value_stream_whatever_the_advantages(head_ctor):
    q_network = network(dueling=True, head_ctor=head_ctor)
    streams = q_network.head if head_ctor is None else q_network.head.layers
    streams.value.weight.detach().zero_()
    streams.value.bias.detach().fill_(7)
    q = nest.flatten(q_network(torch.randn(2, 5, 4))[0])[0]
    assert q.shape[:3] == (2, 5, 3) and q.std(2).min() > 0
    assert_close(q.mean(2), torch.full_like(q[:, :, 0], 7))


@pytest.mark.parametrize(
    "part",
    [{"noisy_std": 0.5}, {"head_ctor": ImplicitQuantileQHead}, {"latent_ctor": VariationalLatent}],
)
def test_noise_is_drawn_only_on_request_and_reaches_a_target_network(part):
    online, observation = network(**part), torch.randn(5, 4)
    for module in (online.train(), TargetNetwork(online)):

        def output(module=module):
            return nest.flatten(module(observation)[0])[0]

        with with_noise():
            assert not torch.equal(output(), output())
        assert torch.equal(output(), output())


def test_noisy_layer_has_the_mean_and_the_variance_of_factorised_noise():
    layer, x = NoisyLinear(4, 2, initial_std=0.5), torch.tensor([1.0, -2.0, 0.0, 2.0])
    with torch.no_grad(), with_noise():
        outputs = torch.stack([layer(x) for _ in range(5000)])
    size = (2 / torch.pi) ** 0.5  # The mean of |normal|, which is each factor's variance.
    variance = (0.5 / 2) ** 2 * size * (size * 9 + 1)
    assert_close(outputs.mean(0), layer(x), rtol=0, atol=0.03)
    assert outputs.var(0).tolist() == pytest.approx([variance] * 2, rel=0.1)


def test_variational_losses_have_their_closed_forms():
    latent = VariationalLatent(3, TensorSpec((2,), "uint8"), 4, (), kl_weight=0.5)
    for layer, bias in ((latent.mean, 2.0), (latent.log_std, 0.0), (latent.decoder, 0.0)):
        layer.weight.detach().zero_()
        layer.bias.detach().fill_(bias)
    _, losses = latent.with_losses(torch.ones(1, 3), torch.tensor([[255, 51]], dtype=torch.uint8))
    expected = {"reconstruction": torch.tensor([1.04]), "kl": torch.tensor([0.5 * 4 * 2.0])}
    assert_close(losses, expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: network(lstm_hidden_size=2, gru_hidden_size=2), "both set"),
        (
            lambda: CategoricalQHead(2, torch.nn.Identity, min_value=1, max_value=1),
            "above min_value",
        ),
        (
            lambda: SacAlgorithm(
                TensorSpec((4,)),
                TensorSpec.discrete(3),
                q_network_cls=functools.partial(QNetwork, head_ctor=QuantileQHead),
            ),
            "plain values",
        ),
    ],
)
def test_parts_that_cannot_work_are_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
