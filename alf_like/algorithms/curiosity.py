"""Intrinsic rewards for what a model cannot predict yet: RND and ICM."""

import torch
from torch import Tensor, nn

from alf_like import configurable, ops
from alf_like.algorithms.intrinsic_reward import IntrinsicReward
from alf_like.core.checks import Fraction, PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import ScheduledWeight
from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience
from alf_like.data import ObservationNormalizer
from alf_like.networks.encoder import EncoderCtor, EncodingNetwork, FcLayers, build_encoder
from alf_like.networks.inputs import FlatInput
from alf_like.networks.layers import linear_head, mlp_head
from alf_like.optimizers import Optimizer


class PredictionError(IntrinsicReward):
    """Pays a model's `error`, over the root of its mean square so far.

    So `weight` is the size of an early bonus on any task, and bonuses fade as the model learns.
    """

    count: Tensor
    mean_square: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        weight: ScheduledWeight,
        optimizer: Optimizer | None,
    ) -> None:
        super().__init__(observation_spec, action_spec, weight, optimizer)
        self.normalizer = ObservationNormalizer(observation_spec, clipping=5.0)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean_square", torch.ones((), dtype=torch.float64))

    def embedding(self, layers: FcLayers, size: int, encoder_ctor: EncoderCtor) -> nn.Module:
        """A network from normalised observations to `size` numbers."""
        spec = self.normalizer.transformed_observation_spec
        settings = {"fc_layer_params": layers, "encoder_ctor": encoder_ctor}
        return _Embedding(build_encoder(spec, settings | {"orthogonal_init": True}), size)

    def seen(self, steps: Experience) -> Nest:
        return self.normalizer(steps.time_step).observation

    def error(self, now: Experience, after: Experience) -> Tensor:
        raise NotImplementedError

    def observe(self, now: Experience, after: Experience) -> None:
        self.normalizer.observe(after.time_step)
        self.normalizer.refresh()
        count = now.valid.sum()
        share = count / self.count.add_(count).clamp(min=1)
        square = ops.masked_mean(self.error(now, after).square(), now.valid)
        self.mean_square.lerp_(square.double(), share)

    def reward(self, now: Experience, after: Experience) -> Tensor:
        return self.error(now, after) * (self.mean_square + 1e-16).rsqrt().float()


class _Embedding(nn.Module):
    def __init__(self, encoder: EncodingNetwork, size: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, linear_head(encoder.output_size, size, 1.0)

    def forward(self, observation: Nest) -> Tensor:
        return self.head(self.encoder(observation)[0])


@configurable(denylist=["observation_spec", "action_spec"])
class RND(PredictionError):
    """Random network distillation (Burda et al., 2019, arXiv:1810.12894).

    A predictor learns the outputs of a fixed, random network. It errs where it has seldom been.

    Args:
        embedding_size: How many outputs they have.
        fc_layer_params: Of both networks. Images go through convolutions first.
        centered: Whether each batch's bonuses have their mean taken off. An ending then costs the
            agent no future bonus, which the paper achieves with a second value function.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        weight: ScheduledWeight = 0.1,
        optimizer: Optimizer | None = None,
        embedding_size: PositiveCount = 32,
        fc_layer_params: FcLayers = (64, 64),
        encoder_ctor: EncoderCtor = EncodingNetwork,
        centered: bool = False,
    ) -> None:
        super().__init__(observation_spec, action_spec, weight, optimizer)
        self._is_centered = centered
        self.predictor = self.embedding(fc_layer_params, embedding_size, encoder_ctor)
        self.target = self.embedding(fc_layer_params, embedding_size, encoder_ctor)
        self.target.requires_grad_(False).eval()

    def error(self, now: Experience, after: Experience) -> Tensor:
        observation = self.seen(after)
        return (self.predictor(observation) - self.target(observation)).square().mean(-1)

    def reward(self, now: Experience, after: Experience) -> Tensor:
        bonus = super().reward(now, after)
        return bonus - ops.masked_mean(bonus, now.valid) if self._is_centered else bonus

    def loss(self, now: Experience, after: Experience) -> Tensor:
        return self.error(now, after)


@configurable(denylist=["observation_spec", "action_spec"])
class ICM(PredictionError):
    """The intrinsic curiosity module (Pathak et al., 2017, arXiv:1705.05363).

    A forward model predicts the next observation's features. Those are learned only by an inverse
    model, which tells the action from them, so they leave out what the agent cannot affect.

    Args:
        embedding_size: How many features there are.
        fc_layer_params: Of the network that gives them, and of each model.
        forward_loss_share: The paper's beta. The inverse model's loss has the rest.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        weight: ScheduledWeight = 0.1,
        optimizer: Optimizer | None = None,
        embedding_size: PositiveCount = 32,
        fc_layer_params: FcLayers = (64, 64),
        encoder_ctor: EncoderCtor = EncodingNetwork,
        forward_loss_share: Fraction = 0.2,
    ) -> None:
        super().__init__(observation_spec, action_spec, weight, optimizer)
        if not isinstance(action_spec, TensorSpec):
            raise ConfigError("ICM cannot predict Dict or Tuple actions. Use RND.")
        self.features = self.embedding(fc_layer_params, embedding_size, encoder_ctor)
        self.action_input = FlatInput(action_spec)
        size, actions, hidden = embedding_size, self.action_input.size, fc_layer_params or ()
        self.forward_model = mlp_head([size + actions, *hidden, size], torch.relu)
        self.inverse_model = mlp_head([2 * size, *hidden, actions], torch.relu)
        self._choices = list(action_spec.num_categories) if action_spec.is_discrete else None
        self._forward_share = forward_loss_share

    def _forward_error(self, before: Tensor, action: Tensor, later: Tensor) -> Tensor:
        predicted = self.forward_model(torch.cat([before.detach(), action], -1))
        return (predicted - later.detach()).square().mean(-1)

    def _inverse_error(self, before: Tensor, action: Tensor, later: Tensor) -> Tensor:
        guess = self.inverse_model(torch.cat([before, later], -1))
        if self._choices is None:
            return (guess - action).square().mean(-1)
        parts = guess.split(self._choices, -1), action.split(self._choices, -1)
        return torch.stack(list(map(ops.cross_entropy, *parts))).mean(0)

    def _transition(self, now: Experience, after: Experience) -> tuple[Tensor, Tensor, Tensor]:
        before, later = (self.features(self.seen(steps)) for steps in (now, after))
        return before, self.action_input(now.action), later

    def error(self, now: Experience, after: Experience) -> Tensor:
        return self._forward_error(*self._transition(now, after))

    def loss(self, now: Experience, after: Experience) -> Tensor:
        transition = self._transition(now, after)
        errors = self._inverse_error(*transition), self._forward_error(*transition)
        return torch.lerp(*errors, self._forward_share)
