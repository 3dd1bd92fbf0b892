"""A variational bottleneck (Kingma and Welling, 2014) between a network's encoder and its head."""

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.core.hyperparameter import Hyperparameter, ScheduledWeight
from alf_like.core.nest import Nest, flatten
from alf_like.networks.encoder import FcLayers, LayerSize
from alf_like.networks.inputs import FlatInput
from alf_like.networks.layers import Activation, draws_noise, linear_head, mlp_head


@configurable(denylist=["input_size", "observation_spec"])
class VariationalLatent(nn.Module):
    """A normal latent that must rebuild the observation and stay near the standard normal.

    Args:
        decoder_fc_layer_params: The hidden layers from the latent to the flattened observation.
        reconstruction_weight: The weight of the squared error, summed over the observation.
        kl_weight: The weight of the KL divergence, summed over the latent.
    """

    def __init__(
        self,
        input_size: int,
        observation_spec: Nest,
        latent_size: LayerSize = 16,
        decoder_fc_layer_params: FcLayers = (64,),
        activation: Activation = torch.relu,
        reconstruction_weight: ScheduledWeight = 1.0,
        kl_weight: ScheduledWeight = 1e-3,
    ) -> None:
        super().__init__()
        self.output_size = latent_size
        self.mean = linear_head(input_size, latent_size)
        self.log_std = linear_head(input_size, latent_size)
        targets = list(map(FlatInput, flatten(observation_spec)))
        self.targets = nn.ModuleList(targets)
        sizes = [latent_size, *(decoder_fc_layer_params or ()), sum(t.size for t in targets)]
        self.decoder = mlp_head(sizes, activation)
        self.reconstruction_weight = Hyperparameter(reconstruction_weight)
        self.kl_weight = Hyperparameter(kl_weight)

    def _posterior(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_std = self.mean(features), self.log_std(features).clamp(-20, 2)
        if not draws_noise():
            return mean, mean, log_std
        return mean + log_std.exp() * torch.randn(mean.shape, device=mean.device), mean, log_std

    def forward(self, features: Tensor) -> Tensor:
        return self._posterior(features)[0]

    def with_losses(self, features: Tensor, observation: Nest) -> tuple[Tensor, dict[str, Tensor]]:
        latent, mean, log_std = self._posterior(features)
        target = torch.cat([f(leaf) for f, leaf in zip(self.targets, flatten(observation))], -1)
        error = (self.decoder(latent) - target).square().sum(-1)
        return latent, {
            "reconstruction": self.reconstruction_weight.value * error,
            "kl": self.kl_weight.value * ops.standard_normal_divergence(mean, log_std).sum(-1),
        }
