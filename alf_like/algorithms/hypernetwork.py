"""A generator of a network's weights, trained to sample their Bayesian posterior.

The generator's draws are particles, and it learns to move them as particle variational inference
would (Wang and Liu, 2016), in the space of weights or of functions (Wang et al., 2019).
"""

import itertools
import math
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from alf_like import configurable, ops
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core.batch import Batch, Prediction
from alf_like.core.checks import BadValue, Positive, PositiveCount, Range, checked
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import LossInfo
from alf_like.networks.encoder import ConvLayers, FcLayers, LayerSize
from alf_like.networks.layers import Activation, linear_head
from alf_like.networks.particle_network import ParticleNetwork
from alf_like.optimizers import Adam, Optimizer

_Several = Annotated[int, Range(2)]


def _generator(sizes: list[int], num_weights: int, use_fc_bn: bool) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(sizes):
        norm = [nn.BatchNorm1d(after)] if use_fc_bn else []
        layers += [nn.Linear(before, after, bias=not use_fc_bn), *norm, nn.ReLU()]
    last = linear_head(sizes[-1], num_weights)
    nn.init.uniform_(last.bias, -1, 1)  # Times `scale`, this is a plain network's initialisation.
    return nn.Sequential(*layers, last)


@configurable(denylist=["input_spec", "target_spec", "num_samples"])
class HyperNetwork(SupervisedAlgorithm):
    """Classifies or regresses with an ensemble of networks that it draws from noise.

    Args:
        fc_layer_params: The widths of the target network's hidden layers.
        conv_layer_params: `(filters, kernel_size, stride[, padding])` of its convolutions.
        hidden_layers: The widths of the generator's hidden layers. Without any, it is Gaussian.
        use_fc_bn: Whether those layers have batch norm.
        function_vi: Whether particles are compared by their outputs on the batch, not by weights.
        prior_std: Of the Gaussian prior on every weight and bias.
        noise_std: Of the Gaussian noise on regression targets.
        entropy_weight: The temperature T: the target is the posterior to the power 1 / T.
        voting: 'soft' picks the highest mean probability, and 'hard' what most particles pick.
    """

    def __init__(
        self,
        input_spec: Nest,
        target_spec: TensorSpec,
        num_samples: int,
        fc_layer_params: FcLayers = (64,),
        conv_layer_params: ConvLayers = None,
        activation: Activation = torch.relu,
        noise_dim: LayerSize = 32,
        hidden_layers: FcLayers = (64,),
        use_fc_bn: bool = False,
        num_particles: _Several = 16,
        par_vi: Literal["svgd", "gfsf"] = "svgd",
        function_vi: bool = False,
        prior_std: Positive = 1.0,
        noise_std: Positive = 1.0,
        entropy_weight: ScheduledWeight = 1.0,
        voting: Literal["soft", "hard"] = "soft",
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(input_spec, target_spec)
        if input_spec is None:
            raise ConfigError(
                "HyperNetwork needs numbers or images, but the data is text. Use Classifier.",
                "TrainerConfig.algorithm_ctor",
            )
        if use_fc_bn and not hidden_layers:
            raise ConfigError(
                "use_fc_bn is set, but the generator has no hidden_layers. Add one, or unset it.",
                "HyperNetwork.use_fc_bn",
            )
        size = target_spec.num_categories[0] if target_spec.is_discrete else target_spec.numel
        self.network = ParticleNetwork(
            input_spec, size, fc_layer_params, conv_layer_params, activation
        )
        sizes = [noise_dim, *(hidden_layers or ())]
        self.generator = _generator(sizes, self.network.num_weights, use_fc_bn)
        self.entropy_weight = Hyperparameter(entropy_weight)
        self._flow = ops.svgd_flow if par_vi == "svgd" else ops.gfsf_flow
        self._function_vi, self._voting = function_vi, voting
        self._num_samples, self._num_particles = num_samples, num_particles
        self._noise_dim, self._prior_std, self._noise_std = noise_dim, prior_std, noise_std
        self.add_optimizer(optimizer or Adam())

    def sample_weights(self, num_particles: int | None = None) -> Tensor:
        """Fresh draws, `[P, network.num_weights]`. `network(weights, inputs)` runs them."""
        count = self._num_particles if num_particles is None else num_particles
        try:
            count = checked(count, _Several if self.training else PositiveCount)
        except BadValue as error:
            raise ConfigError(f"num_particles {error}") from None
        scale = self.network.scale
        return scale * self.generator(torch.randn(count, self._noise_dim, device=scale.device))

    def _negative_log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[P, B]`."""
        if self.target_spec.is_discrete:
            return -ops.select(outputs.log_softmax(-1), targets.expand(outputs.shape[:2]))
        errors = (outputs - targets.reshape(outputs.shape[1:])) / self._noise_std
        return (errors.square() / 2 + math.log(self._noise_std * math.sqrt(math.tau))).sum(-1)

    def train_step(self, batch: Batch, num_particles: int | None = None) -> LossInfo:  # type: ignore[override]
        weights = self.sample_weights(num_particles)
        outputs = self.network(weights, batch.inputs)
        extra = {}
        if self.target_spec.is_discrete:
            outputs = outputs - outputs.mean(-1, keepdim=True)  # A shift is no other function.
            extra["accuracy"] = self._vote(outputs.detach()).classes() == batch.targets
        nll = self._negative_log_likelihood(outputs, batch.targets)

        # Scores are those of the log posterior over num_samples, so a batch's mean stands for all.
        particles = outputs if self._function_vi else weights
        (score,) = torch.autograd.grad(-nll.mean(1).sum(), particles, retain_graph=True)
        with torch.no_grad(), torch.autocast(weights.device.type, enabled=False):
            flow = self._flow(particles.flatten(1))
            direction = flow(score.flatten(1), self.entropy_weight.value / self._num_samples)
            # The prior has a density only in weight space, so it always acts there.
            shrinkage = flow.smoothing @ weights / (self._prior_std**2 * self._num_samples)
        surrogate = (weights * shrinkage).sum(1) - (particles.flatten(1) * direction).sum(1)
        # The value is the negative log-likelihood, and the gradient is the surrogate's.
        loss = nll.detach().mean() + (surrogate - surrogate.detach()).mean()
        return LossInfo({"neg_log_likelihood": loss}, extra=extra)

    def _vote(self, logits: Tensor) -> Prediction:
        log_mean = logits.log_softmax(-1).logsumexp(0) - math.log(len(logits))
        mean, choice = log_mean.exp(), None
        if self._voting == "hard":
            votes = functional.one_hot(logits.argmax(-1), logits.shape[-1]).sum(0)
            choice = (votes + mean / 2).argmax(-1)  # The soft vote breaks ties.
        return Prediction(log_mean, -(mean * log_mean).sum(-1), choice)

    def predict(self, inputs: Nest, num_particles: int | None = None) -> Prediction:
        """The uncertainty is the predictive entropy, or for regression the standard deviation."""
        outputs = self.network(self.sample_weights(num_particles), inputs)
        if self.target_spec.is_discrete:
            return self._vote(outputs)
        variance = outputs.var(0, correction=0).mean(-1) + self._noise_std**2
        return Prediction(outputs.mean(0).reshape(-1, *self.target_spec.shape), variance.sqrt())
