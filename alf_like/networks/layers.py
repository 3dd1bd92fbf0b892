"""The layers that networks are made of, and the switch for the noise that some of them draw."""

import contextlib
import contextvars
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.checks import Count, Fraction, PositiveCount
from alf_like.core.errors import ConfigError

Activation = Callable[[Tensor], Tensor]
Norm = Literal["layer", "batch", "renorm"] | None

_is_noisy = contextvars.ContextVar("is_noisy", default=False)


@contextlib.contextmanager
def with_noise() -> Iterator[None]:
    """Inside the block noisy layers, implicit quantiles and variational latents are drawn.

    Outside it they take their means, so a greedy policy is repeatable. Unlike `train()`, this also
    reaches acting and target networks.
    """
    token = _is_noisy.set(True)
    try:
        yield
    finally:
        _is_noisy.reset(token)


def draws_noise() -> bool:
    """Whether this is inside `with_noise`."""
    return _is_noisy.get()


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Within an update, `module` drops nothing, and its norms use their running statistics."""
    parts = [part for part in module.modules() if part.training]
    for part in parts:
        part.training = False
    try:
        yield
    finally:
        for part in parts:
            part.training = True


def _in_float32(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Also under `enable_amp`. bfloat16 would round a value of 300 to the nearest 2."""
    if not torch.is_autocast_enabled(input.device.type):
        return nn.functional.linear(input, weight, bias)
    with torch.autocast(input.device.type, enabled=False):
        return nn.functional.linear(input.float(), weight, bias)


class _Head(nn.Linear):
    is_output_layer = True  # So its weight is no hidden matrix to an optimizer's `Part`.

    def forward(self, input: Tensor) -> Tensor:
        return _in_float32(input, self.weight, self.bias)

    def _get_name(self) -> str:
        return "Linear"


def linear(in_size: int, out_size: int, gain: float | None = None) -> nn.Linear:
    """A linear layer: orthogonal with this gain and a zero bias, or with torch's default."""
    return _initialized(nn.Linear(in_size, out_size), gain)


def linear_head(in_size: int, out_size: int, gain: float | None = None) -> nn.Linear:
    """A `linear` layer for a network's output, which stays in float32."""
    return _initialized(_Head(in_size, out_size), gain)


def _initialized(layer: nn.Linear, gain: float | None) -> nn.Linear:
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer


@configurable(denylist=["num_features"])
class BatchRenorm(nn.BatchNorm1d):
    """Batch norm that is corrected towards its running statistics (Ioffe, 2017), for `[N, C, ...]`.

    Args:
        momentum: How far the running statistics move with each batch.
        warm_up_batches: For so many, it is plain batch norm.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self, num_features: int, momentum: Fraction = 0.01, warm_up_batches: Count = 100_000
    ) -> None:
        super().__init__(num_features, eps=1e-3, momentum=momentum)
        self._rate, self._warm_up_batches = momentum, warm_up_batches

    def forward(self, input: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.training:
            if input.numel() == self.num_features:
                raise ConfigError("BatchRenorm needs more than one sample. Raise mini_batch_size.")
            values, axes = input.detach().float(), [0, *range(2, input.ndim)]
            mean = values.mean(axes, keepdim=True)
            deviation = ((values - mean).square().mean(axes) + self.eps).sqrt()
            running = (self.running_var + self.eps).sqrt()
            is_warm = self.num_batches_tracked.add_(1) > self._warm_up_batches
            shift = ((mean.flatten() - self.running_mean) / running).clamp(-5, 5)
            bias = bias + weight * torch.where(is_warm, shift, 0)
            weight = weight * torch.where(is_warm, (deviation / running).clamp(1 / 3, 3), 1)
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(
            input, *statistics, weight, bias, self.training, self._rate, self.eps
        )


def normalization(norm: Literal["layer", "batch", "renorm"], shape: Sequence[int]) -> nn.Module:
    """For a batch of vectors `(F,)` or images `(C, H, W)`. Layer norm spans a whole sample."""
    if norm == "renorm":
        return BatchRenorm(shape[0])
    if norm == "batch":
        return nn.BatchNorm1d(shape[0]) if len(shape) == 1 else nn.BatchNorm2d(shape[0])
    return nn.LayerNorm(list(shape))


class _Regularized(nn.Linear):
    """Its weights have the names of a plain layer's."""

    dropout: nn.Module | None
    norm: nn.Module | None

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        output = output if self.dropout is None else self.dropout(output)
        return output if self.norm is None else self.norm(output)

    def _get_name(self) -> str:
        return "Linear"


def hidden_layer(
    in_size: int, out_size: int, gain: float | None = None, norm: Norm = None, dropout: float = 0.0
) -> nn.Linear:
    """A `linear` layer for `[N, in_size]`, then dropout, then a norm (Hiraoka et al., 2022)."""
    if not (norm or dropout):
        return linear(in_size, out_size, gain)
    layer = _Regularized(in_size, out_size, bias=norm != "renorm")  # Which would cancel it.
    layer.dropout = nn.Dropout(dropout) if dropout else None
    layer.norm = normalization(norm, (out_size,)) if norm else None
    return _initialized(layer, gain)


class ResidualLayers(nn.Module):
    """Two layers with an activation between them, and a shortcut around both."""

    def __init__(self, first: nn.Module, second: nn.Module, activation: Activation) -> None:
        super().__init__()
        self.first, self.second, self._activation = first, second, activation

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self._activation(self.first(features)))


@configurable(denylist=["input_size", "widths", "activation"])
class SimbaLayers(nn.Module):
    """SimBa (Lee et al., 2025, arXiv:2410.09754), for `EncodingNetwork.layers_ctor`.

    A linear layer is followed by one block `x + down(activation(up(layer_norm(x))))` for each of
    `widths`, and by a last layer norm. Give it inputs from an `ObservationNormalizer`.

    Args:
        expansion: How many times wider a block is within.
    """

    def __init__(
        self,
        input_size: int,
        widths: Sequence[int],
        activation: Activation,
        expansion: PositiveCount = 4,
    ) -> None:
        super().__init__()
        if len(set(widths)) > 1:
            raise ConfigError(f"SimbaLayers needs layers of one width, not {tuple(widths)}.")
        width, inner = widths[0], expansion * widths[0]
        self.embedding = linear(input_size, width, 1.0)
        self.blocks = nn.ModuleList(
            ResidualLayers(
                nn.Sequential(nn.LayerNorm(width), _he_linear(width, inner)),
                _he_linear(inner, width),
                activation,
            )
            for _ in widths
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        features = self.embedding(features)
        for block in self.blocks:
            features = block(features)
        return self.norm(features)


def _he_linear(in_size: int, out_size: int) -> nn.Linear:
    layer = nn.Linear(in_size, out_size)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.bias)
    return layer


def copy_of(module: nn.Module, shared: Iterable[nn.Module] = ()) -> Any:
    """A deep copy, which has the `shared` submodules in common with `module`."""
    memo: Any = {id(part): part for part in shared}
    # A hook such as weight_norm's leaves a computed tensor, which torch refuses to copy.
    held = (value for part in module.modules() for value in vars(part).values())
    memo |= {id(t): t.detach() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, memo)


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (Fortunato et al., 2018), new on every call."""

    def __init__(self, in_size: int, out_size: int, initial_std: float = 0.5) -> None:
        super().__init__(in_size, out_size)
        std = initial_std / math.sqrt(in_size)
        self.weight_std = nn.Parameter(torch.full((out_size, in_size), std))
        self.bias_std = nn.Parameter(torch.full((out_size,), std))

    def forward(self, input: Tensor) -> Tensor:
        if not draws_noise():
            return _in_float32(input, self.weight, self.bias)
        normal = torch.randn(self.in_features + self.out_features, device=input.device)
        ins, outs = (normal.sign() * normal.abs().sqrt()).split(
            [self.in_features, self.out_features]
        )
        weight = self.weight + self.weight_std * (outs.unsqueeze(1) * ins)
        return _in_float32(input, weight, self.bias + self.bias_std * outs)


class _Stack(nn.ModuleList):
    def __init__(self, layers: Sequence[nn.Module], activation: Activation) -> None:
        super().__init__(layers)
        self._activation = activation

    def forward(self, features: Tensor) -> Tensor:
        *hidden, last = self
        for layer in hidden:
            features = self._activation(layer(features))
        return last(features)


def mlp_head(
    sizes: Sequence[int], activation: Activation, noisy_std: float | None = None
) -> nn.Module:
    """Layers from `sizes[0]` to `sizes[-1]` numbers, of which the last is a `linear_head`.

    With `noisy_std`, all are `NoisyLinear`.
    """
    *hidden, last = pairs = list(itertools.pairwise(sizes))
    if noisy_std is None:
        layers = [*(linear(*pair) for pair in hidden), linear_head(*last)]
    else:
        layers = [NoisyLinear(*pair, noisy_std) for pair in pairs]
        layers[-1].is_output_layer = True  # type: ignore[assignment]
    return _Stack(layers, activation) if hidden else layers[0]


def normalized_convolution(in_size: int, out_size: int, kernel: int, stride: int) -> nn.Module:
    """A convolution that keeps the sides at stride 1, and then batch norm."""
    convolution = nn.Conv2d(in_size, out_size, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_size))


class ResidualBlock(nn.Module):
    """Two normalised 3 x 3 convolutions and a shortcut (He et al., 2016)."""

    def __init__(self, in_size: int, out_size: int, stride: int) -> None:
        super().__init__()
        self.first = normalized_convolution(in_size, out_size, 3, stride)
        self.second = normalized_convolution(out_size, out_size, 3, 1)
        keeps_shape = in_size == out_size and stride == 1
        self.shortcut = (
            nn.Identity() if keeps_shape else normalized_convolution(in_size, out_size, 1, stride)
        )

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(images))) + self.shortcut(images))
