"""Heads that turn features into an action distribution."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.specs import TensorSpec, masks_by_part
from alf_like.networks.distributions import Categorical, Joint, Normal, SquashedNormal
from alf_like.networks.encoder import Network
from alf_like.networks.layers import linear_head
from alf_like.ops.masking import ILLEGAL_SCORE, mask_illegal

# A small last layer makes the first policy nearly the same in every state.
_HEAD_GAIN = 0.01
_T = TypeVar("_T")


def _for_continuous_actions(target: _T) -> _T:
    """Gives a class or a function its `why_unused`."""

    def why_unused(parameter: str, algorithm: Any) -> str | None:
        are_discrete = all(spec.is_discrete for spec in flatten(algorithm.action_spec))
        return "the actions are discrete" if are_discrete else None

    target.why_unused = staticmethod(why_unused)  # type: ignore[attr-defined]
    return target


@configurable(denylist=["value"])
@_for_continuous_actions
def clipped_exp(value: Tensor, clip_value_min: float = -20, clip_value_max: float = 2) -> Tensor:
    """The exponential of `value`, clipped first."""
    return value.clamp(clip_value_min, clip_value_max).exp()


def _default_std_transform(value: Tensor) -> Tensor:
    return value.clamp(-20, 2).exp()


class CategoricalProjectionNetwork(nn.Module):
    """Logits for a discrete action, or for each element of an array of them.

    An action mask has one entry per logit: for an array, the elements' masks end to end.
    """

    def __init__(self, input_size: int, action_spec: TensorSpec) -> None:
        super().__init__()
        self._shape = action_spec.shape
        self._counts = action_spec.num_categories
        self.logits = linear_head(input_size, sum(self._counts), _HEAD_GAIN)

    def forward(self, features: Tensor, action_mask: Tensor | None = None) -> Categorical:
        logits = self.logits(features)
        if not self._shape:
            return Categorical(mask_illegal(logits, action_mask))
        counts = list(self._counts)
        parts = logits.split(counts, -1)
        if action_mask is not None:
            parts = tuple(map(mask_illegal, parts, action_mask.split(counts, -1)))
        padded = [
            nn.functional.pad(part, (0, max(counts) - count), value=ILLEGAL_SCORE)
            for part, count in zip(parts, counts)
        ]
        return Categorical(torch.stack(padded, -2).unflatten(-2, self._shape), len(self._shape))


@configurable(denylist=["input_size", "action_spec"])
@_for_continuous_actions
class NormalProjectionNetwork(Network):
    """A normal distribution over continuous actions.

    Args:
        state_dependent_std: Whether the deviation is computed from the features or is a parameter.
        scale_distribution: Whether tanh squashes samples into the bounds. If not, the environment
            clips them.
        std_transform: Makes the deviation positive. Unset, it is the exponential of a value
            clipped to [-20, 2].
        std_bias_initializer_value: What `std_transform` is given at the start.
    """

    def __init__(
        self,
        input_size: int,
        action_spec: TensorSpec,
        state_dependent_std: bool = False,
        scale_distribution: bool = False,
        std_transform: Callable[[Tensor], Tensor] | None = None,
        std_bias_initializer_value: float = 0.0,
    ) -> None:
        super().__init__()
        self._shape = action_spec.shape
        self._family = SquashedNormal if scale_distribution else Normal
        self._std_transform = std_transform or _default_std_transform
        self.mean = linear_head(input_size, action_spec.numel, _HEAD_GAIN)
        self.std: nn.Linear | nn.Parameter
        if state_dependent_std:
            self.std = linear_head(input_size, action_spec.numel, _HEAD_GAIN)
            nn.init.constant_(self.std.bias, std_bias_initializer_value)
        else:
            self.std = nn.Parameter(
                torch.full((action_spec.numel,), 1.0 * std_bias_initializer_value)
            )

    def forward(self, features: Tensor) -> Normal:
        mean = self.mean(features)
        std = self._std_transform(self.std if isinstance(self.std, Tensor) else self.std(features))
        if len(self._shape) != 1:
            mean, std = (part.reshape(part.shape[:-1] + self._shape) for part in (mean, std))
        return self._family(mean, std, len(self._shape))


class JointProjectionNetwork(nn.Module):
    """A head for each part of a Dict or Tuple action."""

    def __init__(
        self,
        input_size: int,
        action_spec: Nest,
        continuous: Callable[..., nn.Module] = NormalProjectionNetwork,
    ) -> None:
        super().__init__()
        self._spec = action_spec
        self.parts = nn.ModuleList(
            build_projection(input_size, spec, continuous) for spec in flatten(action_spec)
        )

    def forward(self, features: Tensor, action_mask: Nest = None) -> Joint:
        parts = (
            head(features) if mask is None else head(features, mask)
            for head, mask in zip(self.parts, masks_by_part(self._spec, action_mask))
        )
        return Joint(map_structure(lambda _: next(parts), self._spec))


def build_projection(
    input_size: int, action_spec: Nest, continuous: Callable[..., nn.Module]
) -> nn.Module:
    """The head for any action. `continuous` builds that of a Box."""
    if not isinstance(action_spec, TensorSpec):
        return JointProjectionNetwork(input_size, action_spec, continuous)
    ctor = CategoricalProjectionNetwork if action_spec.is_discrete else continuous
    return ctor(input_size, action_spec)
