"""Distributions of actions and of returns, which cost far less than `torch.distributions`."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.ops.masking import select

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution:
    """A batch of distributions over actions that have `action_rank` axes.

    An action is a function of a *draw*, such as tanh of a normal variable. Store the draw to ask
    for its log-probability later: recovering it from a saturated action loses precision.
    """

    def __init__(self, action_rank: int) -> None:
        self._action_axes = tuple(range(-action_rank, 0))

    def draw(self) -> Tensor:
        """A random draw. Gradients flow through a continuous one."""
        raise NotImplementedError

    def draw_log_prob(self, draw: Tensor) -> Tensor:
        """The log-probability of the action that `draw` gives."""
        raise NotImplementedError

    def mode(self) -> Tensor:
        """The greedy action."""
        raise NotImplementedError

    def entropy(self) -> Tensor:
        """The entropy. Where it has no closed form, an estimate from one draw."""
        return -self.draw_log_prob(self.draw())

    def to_action(self, draw: Tensor) -> Tensor:
        return draw

    def sample(self) -> Tensor:
        return self.to_action(self.draw())

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        draw = self.draw()
        return self.to_action(draw), self.draw_log_prob(draw)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.draw_log_prob(action)

    def _total(self, per_element: Tensor) -> Tensor:
        return per_element.sum(self._action_axes) if self._action_axes else per_element


class Categorical(Distribution):
    """Independent choices. `logits` is `[..., *action_shape, num_categories]`."""

    def __init__(self, logits: Tensor, action_rank: int = 0) -> None:
        super().__init__(action_rank)
        self.logits = logits

    def draw(self) -> Tensor:
        uniform = torch.rand(self.logits.shape, device=self.logits.device).clamp(min=1e-20)
        return (self.logits - (-uniform.log()).log()).argmax(-1)  # The Gumbel-max trick.

    def draw_log_prob(self, draw: Tensor) -> Tensor:
        return self._total(select(self.logits.log_softmax(-1), draw))

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def entropy(self) -> Tensor:
        log_probs = self.logits.log_softmax(-1)
        return -self._total((log_probs.exp() * log_probs).sum(-1))


class Normal(Distribution):
    """Independent normal variables. `std` broadcasts against `mean`."""

    def __init__(self, mean: Tensor, std: Tensor, action_rank: int = 1) -> None:
        super().__init__(action_rank)
        self.mean = mean
        self.std = std

    def draw(self) -> Tensor:
        noise = torch.randn(self.mean.shape, dtype=self.mean.dtype, device=self.mean.device)
        return self.mean + self.std * noise

    def draw_log_prob(self, draw: Tensor) -> Tensor:
        distance = (draw - self.mean) / self.std
        return self._total(-0.5 * distance.square() - (self.std.log() + _HALF_LOG_TWO_PI))

    def mode(self) -> Tensor:
        return self.to_action(self.mean)

    def entropy(self) -> Tensor:
        return self._total((self.std.log() + (0.5 + _HALF_LOG_TWO_PI)).expand_as(self.mean))


class SquashedNormal(Normal):
    """tanh of normal variables (Haarnoja et al., 2018, appendix C)."""

    def to_action(self, draw: Tensor) -> Tensor:
        return draw.tanh()

    def draw_log_prob(self, draw: Tensor) -> Tensor:
        # log(1 - tanh(x) ** 2), in a form that stays exact where tanh(x) rounds to 1.
        log_slope = 2 * (math.log(2) - draw - functional.softplus(-2 * draw))
        return super().draw_log_prob(draw) - self._total(log_slope)

    def log_prob(self, action: Tensor) -> Tensor:
        """Many draws give an action within 1e-6 of a bound. It takes that nearest to the mean."""
        draw = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        is_beyond = (action.abs() >= 1 - 1e-6) & ((self.mean - draw) * action > 0)
        return self.draw_log_prob(torch.where(is_beyond, self.mean.detach(), draw))

    def entropy(self) -> Tensor:
        return Distribution.entropy(self)


class Joint(Distribution):
    """Independent distributions for the parts of a Dict or Tuple action. Draws are nests too."""

    def __init__(self, parts: Nest) -> None:
        super().__init__(0)
        self.parts = parts

    def _each(self, method: str, *values: Nest) -> Nest:
        return map_structure(lambda part, *own: getattr(part, method)(*own), self.parts, *values)

    def _sum(self, method: str, *values: Nest) -> Tensor:
        return functools.reduce(torch.add, flatten(self._each(method, *values)))

    def draw(self) -> Nest:
        return self._each("draw")

    def draw_log_prob(self, draw: Nest) -> Tensor:
        return self._sum("draw_log_prob", draw)

    def mode(self) -> Nest:
        return self._each("mode")

    def entropy(self) -> Tensor:
        return self._sum("entropy")

    def to_action(self, draw: Nest) -> Nest:
        return self._each("to_action", draw)

    def log_prob(self, action: Nest) -> Tensor:
        return self._sum("log_prob", action)


class CategoricalReturns(NamedTuple):
    """`logits`, `[..., A, K]`, of the returns in `support`, `[..., K]`."""

    logits: Tensor
    support: Tensor


class QuantileReturns(NamedTuple):
    """`quantiles`, `[..., A, N]`, of the return at the cumulative chances `levels`, `[..., N]`."""

    quantiles: Tensor
    levels: Tensor
