import math

import numpy as np
import pytest
import runs
import torch
from suite import assert_paths_agree

import alf_like
from alf_like.algorithms.hypernetwork import HyperNetwork
from alf_like.core.batch import Batch
from alf_like.core.errors import ConfigError
from alf_like.core.specs import TensorSpec
from alf_like.data.sources.arrays import arrays

VECTOR, NUMBER, CLASSES = TensorSpec((2,)), TensorSpec(()), TensorSpec.discrete(3)
IMAGES = """
    TrainerConfig.algorithm_ctor = @HyperNetwork
    TrainerConfig.data_ctor = @random_images
    HyperNetwork.fc_layer_params = ()
    HyperNetwork.noise_dim = 4
    HyperNetwork.hidden_layers = (8,)
    HyperNetwork.num_particles = 6
    Adam.eps = 1e-3
"""


@alf_like.configurable
def random_images():
    return arrays(
        np.random.default_rng(0).integers(256, size=(20, 1, 4, 4), dtype=np.uint8),
        np.arange(20) % 3,
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def answering(outputs, target_spec, **settings):
    """An ensemble of which each particle gives its row of `outputs` for any input."""
    algorithm = HyperNetwork(VECTOR, target_spec, 10, fc_layer_params=(), **settings)
    weights = torch.nn.functional.pad(outputs, (2 * outputs.shape[1], 0)).requires_grad_()
    algorithm.sample_weights = lambda num_particles: weights
    return algorithm


@pytest.mark.parametrize("function_vi", [False, True])
@pytest.mark.parametrize("par_vi", ["svgd", "gfsf"])
def test_regression_reaches_the_tempered_posterior(par_vi, function_vi):
    """The prior matters here, and each batch stands for twice its samples."""
    inputs = torch.randn(8, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    batch = Batch(inputs, inputs @ torch.tensor([3.0, -1.0]) + 2)
    design = torch.nn.functional.pad(inputs, (0, 1), value=1.0)
    covariance = (2 * design.T @ design / 2.0**2 + torch.eye(3) / 0.7**2).inverse()
    mean = covariance @ (2 * design.T @ batch.targets / 2.0**2)
    settings = {"prior_std": 0.7, "noise_std": 2.0, "entropy_weight": 0.5, "num_particles": 64}
    settings |= {"fc_layer_params": (), "hidden_layers": (), "noise_dim": 4}
    algorithm = HyperNetwork(VECTOR, NUMBER, 16, par_vi=par_vi, function_vi=function_vi, **settings)
    optimizer = torch.optim.Adam(algorithm.parameters(), betas=(0.9, 0.9))
    for lr in np.linspace(0.08, 0, 250):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        sum(algorithm.train_step(batch).loss.values()).backward()
        optimizer.step()
    draws = algorithm.sample_weights(20_000).detach()
    assert (draws.mean(0) - mean).norm() < 0.04 * mean.norm()
    assert (draws.T.cov() - 0.5 * covariance).norm() < 0.2 * (0.5 * covariance).norm()


def test_function_space_spreads_no_weight_that_changes_no_output():
    def gradient_of_unused_weights(function_vi):
        algorithm = HyperNetwork(VECTOR, NUMBER, 1, (), function_vi=function_vi, prior_std=1e9)
        info = algorithm.train_step(Batch(torch.zeros(4, 2), torch.ones(4)))
        sum(info.loss.values()).backward()
        return algorithm.generator[-1].weight.grad[:2].norm()

    assert gradient_of_unused_weights(True) < 1e-9 < 0.01 < gradient_of_unused_weights(False)


def test_the_loss_reads_as_the_negative_log_likelihood():
    outputs, inputs = torch.randn(4, 3), torch.randn(2, 2)
    targets = torch.randn(2, 3)
    info = answering(outputs, TensorSpec((3,)), noise_std=0.5).train_step(Batch(inputs, targets))
    expected = -torch.distributions.Normal(outputs[:, None], 0.5).log_prob(targets).sum(-1).mean()
    torch.testing.assert_close(info.loss, {"neg_log_likelihood": expected})

    best, worst = outputs.softmax(-1).mean(0).argsort()[[2, 0]]
    info = answering(outputs, CLASSES).train_step(Batch(inputs, torch.stack([best, worst])))
    expected = -outputs.log_softmax(-1)[:, [best, worst]].mean()
    torch.testing.assert_close(info.loss, {"neg_log_likelihood": expected})
    assert info.extra["accuracy"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("voting", "voters", "winner"),
    [("soft", [0, 0, 1], 2), ("hard", [0, 0, 1], 0), ("hard", [0, 1], 2)],
)
def test_votes_and_their_entropy(voting, voters, winner):
    chances = torch.tensor([[0.4, 0.3, 0.3], [0.05, 0.05, 0.9]])[voters]
    answer = answering(chances.log(), CLASSES, voting=voting).predict(torch.zeros(1, 2))
    mean = torch.distributions.Categorical(chances.mean(0, keepdim=True))
    assert answer.classes().tolist() == [winner]
    torch.testing.assert_close((answer.output, answer.uncertainty), (mean.logits, mean.entropy()))


def test_regression_uncertainty_adds_the_noise_to_the_spread():
    algorithm = answering(torch.tensor([[1.0], [7.0]]), NUMBER, noise_std=4.0)
    answer = algorithm.predict(torch.zeros(1, 2))
    assert (answer.output.tolist(), answer.uncertainty.tolist()) == ([4.0], [5.0])


@alf_like.configurable
class CountingHyperNetwork(HyperNetwork):
    counts = []

    def train_iter(self):
        return super().train_iter(num_particles=3)

    def evaluate(self):
        return super().evaluate(num_particles=1)

    def sample_weights(self, num_particles=None):
        weights = super().sample_weights(num_particles)
        CountingHyperNetwork.counts.append((self.training, len(weights)))
        return weights


def test_train_iter_and_evaluate_take_a_number_of_particles():
    text = f"{IMAGES}HyperNetwork.use_fc_bn = True"
    run = runs.train(
        "run", text, algorithm_ctor="@CountingHyperNetwork", num_iterations=1, evaluate=True
    )
    assert set(CountingHyperNetwork.counts) == {(True, 3), (False, 1)}
    assert 0 < run.eval["eval/test_uncertainty"] < math.log(3)


@pytest.mark.parametrize(
    "bindings",
    [
        ["use_fc_bn = True", "conv_layer_params = [(2, 2, 1), (2, 2, 1)]", "voting = 'hard'"],
        ["par_vi = 'gfsf'", "function_vi = True"],
    ],
    ids=["svgd", "gfsf"],
)
def test_compiled_graph_matches_eager_code(bindings):
    assert_paths_agree(IMAGES + "".join(f"HyperNetwork.{line}\n" for line in bindings))


@pytest.mark.parametrize("par_vi", ["svgd", "gfsf"])
def test_mixed_precision_gives_nearly_the_same_gradient(par_vi):
    algorithm = HyperNetwork(VECTOR, CLASSES, 8, par_vi=par_vi)
    batch, gradients = Batch(torch.randn(8, 2), torch.arange(8) % 3), []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=enabled):
            (loss,) = algorithm.train_step(batch).loss.values()
        gradients += torch.autograd.grad(loss, algorithm.generator[-1].weight)
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[0].norm()


def test_bad_input_is_refused():
    with pytest.raises(ConfigError, match="the data is text"):
        HyperNetwork(None, CLASSES, 8)
    with pytest.raises(ConfigError, match="no hidden_layers"):
        HyperNetwork(VECTOR, CLASSES, 8, hidden_layers=(), use_fc_bn=True)
    batch = Batch(torch.zeros(1, 2), torch.zeros(1))
    with pytest.raises(ConfigError, match="num_particles must be at least 2"):
        HyperNetwork(VECTOR, NUMBER, 8).train_step(batch, num_particles=1)
