"""Adam, AdamW, RAdam and SGD. Each takes the steps of its namesake in `torch.optim`."""

import math
from typing import Any

import torch
from torch import Tensor

from alf_like.core._configurable import configurable
from alf_like.core._tracing import is_traced
from alf_like.core.checks import Fraction, NonNegative, Positive
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import ScheduledWeight
from alf_like.ops import _torch_private
from alf_like.optimizers.optimizer import Optimizer

_State = dict[str, Tensor]


class _Adaptive(Optimizer):
    """Keeps running means of the gradient and of its square."""

    _takes_many_counts = True

    def __init__(
        self,
        lr: ScheduledWeight = 1e-3,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
        gradient_clipping: Positive | None = None,
        clip_by_global_norm: bool = False,
        decay_biases_and_norms: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(
            lr, weight_decay, gradient_clipping, clip_by_global_norm, decay_biases_and_norms, name
        )
        if max(betas) == 1:
            key = f"{type(self).__name__}.betas"
            raise ConfigError(f"{key} must both be below 1, not {betas}.", key)
        self.betas = betas
        self.eps = eps

    def initial_state(self, parameters: Tensor) -> _State:
        return {
            "count": parameters.new_zeros((), dtype=torch.int64),
            "mean": torch.zeros_like(parameters),
            "square": torch.zeros_like(parameters),
        }

    def _moments(self, gradient: Tensor, state: _State) -> tuple[_State, Tensor, Tensor]:
        """The new state, and the two bias corrections `1 - beta ** count`."""
        count = state["count"] + 1
        first, second = (
            -torch.expm1(count * math.log(beta)) if beta else torch.ones_like(self.lr.value)
            for beta in self.betas
        )
        mean = state["mean"].lerp(gradient, 1 - self.betas[0])
        square = state["square"].lerp(gradient * gradient, 1 - self.betas[1])
        if is_traced() and mean.dtype == torch.float32:
            # Without a gradient they decay to denormal numbers, on which processors are slow.
            tiny = torch.finfo(mean.dtype).tiny
            mean, square = (x.masked_fill(x.abs() < tiny, 0) for x in (mean, square))
        return {"count": count, "mean": mean, "square": square}, first, second

    def _adam(self, parameters: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        state, first, second = self._moments(gradient, state)
        deviation = (state["square"] / second).sqrt() + self.eps
        return parameters - state["mean"] / deviation * (self.lr.value / first), state

    def _step_in_place(self, parameters: Tensor, gradient: Tensor, state: _State) -> bool:
        # A subclass with maths of its own has none.
        kernel = _FUSED.get(type(self).step) if type(self).decayed is Optimizer.decayed else None
        if kernel is None or not parameters.is_cpu or parameters.dtype != torch.float32:
            return False
        kernel(
            [parameters],
            [gradient],
            [state["mean"]],
            [state["square"]],
            [],
            [state["count"].add_(1).float()],
            lr=self.lr.value.item(),
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
        )
        return True


@configurable
class Adam(_Adaptive):
    """Kingma and Ba, 2015. `weight_decay` is added to the gradient."""

    def step(self, parameters: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        return self._adam(parameters, self.decayed(gradient, parameters), state)


@configurable
class AdamW(_Adaptive):
    """Adam with `weight_decay` applied to the parameters (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        lr: ScheduledWeight = 1e-3,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.01,
        gradient_clipping: Positive | None = None,
        clip_by_global_norm: bool = False,
        decay_biases_and_norms: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(
            lr,
            betas,
            eps,
            weight_decay,
            gradient_clipping,
            clip_by_global_norm,
            decay_biases_and_norms,
            name,
        )

    def step(self, parameters: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        return self._adam(parameters * (1 - self.lr.value * self.weight_decay), gradient, state)


_FUSED: dict[Any, Any] = {
    Adam.step: _torch_private.fused_adam,
    AdamW.step: _torch_private.fused_adamw,
}


@configurable
class RAdam(_Adaptive):
    """Adam with its early variance rectified (Liu et al., 2020)."""

    def step(self, parameters: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        state, first, second = self._moments(self.decayed(gradient, parameters), state)
        # rho is a small difference of large numbers in the first steps.
        count, beta = state["count"].double(), self.betas[1]
        rho_limit = 2 / (1 - beta) - 1
        rho = rho_limit - 2 * count * beta**count / (1 - beta**count)
        ratio = (rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)
        rectified = (ratio.clamp(min=0) * second).sqrt() / (state["square"].sqrt() + self.eps)
        scale = torch.where(rho > 5, rectified, 1.0)
        return parameters - state["mean"] * scale * (self.lr.value / first), state


@configurable
class SGD(Optimizer):
    """Gradient descent, with optional heavy-ball or Nesterov momentum."""

    def __init__(
        self,
        lr: ScheduledWeight = 1e-2,
        momentum: Fraction = 0.0,
        nesterov: bool = False,
        weight_decay: NonNegative = 0.0,
        gradient_clipping: Positive | None = None,
        clip_by_global_norm: bool = False,
        decay_biases_and_norms: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(
            lr, weight_decay, gradient_clipping, clip_by_global_norm, decay_biases_and_norms, name
        )
        self.momentum = momentum
        self.nesterov = nesterov

    def initial_state(self, parameters: Tensor) -> _State:
        return {"velocity": torch.zeros_like(parameters)}

    def step(self, parameters: Tensor, gradient: Tensor, state: _State) -> tuple[Tensor, _State]:
        gradient = self.decayed(gradient, parameters)
        velocity = gradient.add(state["velocity"], alpha=self.momentum)
        direction = gradient.add(velocity, alpha=self.momentum) if self.nesterov else velocity
        return parameters - self.lr.value * direction, {"velocity": velocity}
