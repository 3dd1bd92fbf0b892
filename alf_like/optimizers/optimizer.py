"""The base class of update rules."""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.core.checks import BadValue, checked
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter, ScheduledWeight
from alf_like.core.schedulers import Scheduler


class Optimizer(nn.Module):
    """A pure update rule over one flat vector of parameters. It holds settings and no state.

    A subclass writes `initial_state` and `step`, in tensor operations that change no argument.

    Args:
        lr: The learning rate. Assigning a number or a scheduler to the attribute changes it.
        weight_decay: How much of the parameters to add to the gradient.
        gradient_clipping: The largest norm that a gradient may have.
        clip_by_global_norm: Whether that is the norm of the whole gradient, or of each tensor's.
        decay_biases_and_norms: Whether weight decay reaches parameters of fewer than two axes.
        name: What summaries and `train --check` call it, in place of the algorithm's name for it.
    """

    _takes_many_counts = False  # Whether the state's `count` may be one for each number.
    _fixed: Collection[str] = ()  # Settings that assigning to would not change.
    _defaulted: frozenset[str] = frozenset()  # Settings that only an algorithm's defaults gave.

    def __init__(
        self,
        lr: float | Scheduler | None,
        weight_decay: float = 0.0,
        gradient_clipping: float | None = None,
        clip_by_global_norm: bool = False,
        decay_biases_and_norms: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._fixed = ()  # An optimizer from Python is built again, in place, for each run.
        self.name = name
        self.lr = Hyperparameter(lr)
        self.weight_decay = weight_decay
        self.gradient_clipping = gradient_clipping
        self.clip_by_global_norm = clip_by_global_norm
        self.decay_biases_and_norms = decay_biases_and_norms

    def initial_state(self, parameters: Tensor) -> dict[str, Tensor]:
        return {}

    def step(
        self, parameters: Tensor, gradient: Tensor, state: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The new parameters and the new state."""
        raise NotImplementedError

    def _step_in_place(
        self, parameters: Tensor, gradient: Tensor, state: dict[str, Tensor]
    ) -> bool:
        """Take the same step with one of torch's fused kernels, if there is one for this rule."""
        return False

    def decayed(self, gradient: Tensor, parameters: Tensor) -> Tensor:
        """The gradient with L2 weight decay added."""
        return gradient.add(parameters, alpha=self.weight_decay) if self.weight_decay else gradient

    def __setattr__(self, key: str, value: Any) -> None:
        if key in self._fixed:
            raise ConfigError(
                f"{type(self).__name__}.{key} cannot be assigned to. Pass {key}={value!r} to the "
                "constructor of the optimizer that is to use it."
            )
        if key == "gradient_clipping" and key in self._defaulted:
            self._defaulted -= {key}
        rate = vars(self).get("_modules", {}).get("lr") if key == "lr" else None
        if rate is None or isinstance(value, nn.Module):
            return super().__setattr__(key, value)
        try:
            rate.source = checked(value, ScheduledWeight)
        except BadValue as problem:
            raise ConfigError(f"{type(self).__name__}.lr {problem}") from None

    @property
    def _has_own_clipping(self) -> bool:
        return self.gradient_clipping is not None and "gradient_clipping" not in self._defaulted

    @property
    def _kind(self) -> str:
        return type(self).__name__

    def _hyperparameters(self, owner: str) -> dict[str, Hyperparameter]:
        """By their TensorBoard tags."""
        modules = self.named_modules()
        return {f"{name}/{owner}": m for name, m in modules if isinstance(m, Hyperparameter)}

    def _settings(self) -> dict[str, Any]:
        settings = {"lr": self.lr.source} | {k: v for k, v in vars(self).items() if k[0] != "_"}
        return {k: v for k, v in settings.items() if k != "training" and (k != "name" or v)}

    def __repr__(self) -> str:
        shown = (
            f"{key}={value.__name__ if inspect.isclass(value) else repr(value)}"
            for key, value in self._settings().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    @staticmethod
    def _why_not(value: Any) -> str | None:
        """The end of the message for a value that is given in place of an `Optimizer`."""
        items = value if isinstance(value, list | tuple) else [value]
        held = [getattr(item, "optimizer", item) for item in items]  # A `Part` holds one.
        if any(isinstance(each, Optimizer) and each is not value for each in held):
            return (
                "takes one optimizer. To divide its parameters, write "
                "SplitOptimizer([Part(optimizer, names=...)], rest=...)."
            )
        if (form := _torch_form(value)) is None:
            return None
        return (
            f"cannot be one of torch's optimizers itself. Write alf_like.optimizers.{form}, which "
            f"builds it once the parameters exist. In gin: @{form.replace('(', '(cls=@', 1)}"
        )


def _torch_form(value: Any) -> str | None:
    """How to write a torch optimizer, its class or a partial of that as a `TorchOptimizer`."""
    kind, arguments = value, {}
    if isinstance(value, functools.partial):
        kind, arguments = value.func, value.keywords
    elif isinstance(value, torch.optim.Optimizer):
        kind, named = type(value), inspect.signature(type(value)).parameters
        given = getattr(value, "defaults", {}).items()
        arguments = {k: v for k, v in given if k in named and repr(v) != repr(named[k].default)}
    if not (inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)):
        return None
    name = "torch.optim." * kind.__module__.startswith("torch.optim") + kind.__name__
    return f"TorchOptimizer({', '.join([name, *(f'{k}={v!r}' for k, v in arguments.items())])})"
