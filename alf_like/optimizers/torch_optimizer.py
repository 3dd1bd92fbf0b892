"""`TorchOptimizer`: any optimizer of `torch.optim`, or one that derives from it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from alf_like.core._configurable import configurable
from alf_like.core.checks import Positive
from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.hyperparameter import Hyperparameter, ScheduledWeight
from alf_like.core.schedulers import Progress, Scheduler
from alf_like.optimizers.optimizer import Optimizer, _torch_form


@configurable
class TorchOptimizer(Optimizer):
    """Steps the parameters, in their own shapes, with `cls(parameters, lr=lr, **arguments)`.

    The step runs in Python, and the rest of the update stays compiled. An algorithm's defaults for
    `Adam` do not reach it, so it clips only if it is told to.

    Args:
        cls: A class such as `torch.optim.RMSprop`.
        lr: By default that of the class.
        arguments: For the class. Any that it keeps in `param_groups` may be a scheduler.
    """

    def __init__(
        self,
        cls: Callable[..., torch.optim.Optimizer],
        lr: ScheduledWeight | None = None,
        gradient_clipping: Positive | None = None,
        clip_by_global_norm: bool = False,
        decay_biases_and_norms: bool = True,
        name: str | None = None,
        **arguments: Any,
    ) -> None:
        accepted = _checked_signature(cls, arguments)
        if lr is None and "lr" in accepted and isinstance(accepted["lr"].default, int | float):
            lr = accepted["lr"].default
        super().__init__(
            lr, 0.0, gradient_clipping, clip_by_global_norm, decay_biases_and_norms, name
        )
        del self.weight_decay  # It is one of the arguments, if the class has it.
        self._class, self._arguments = cls, arguments
        for key, value in arguments.items():
            if isinstance(value, Scheduler):
                self.add_module(key, Hyperparameter(value))
        for hyperparameter in self._followed().values():  # Python's numbers have this precision.
            hyperparameter.double().follow(Progress())
        self._fixed = {*accepted, *arguments} - {"lr", *vars(self)}

    @property
    def _kind(self) -> str:
        return self._class.__name__

    def _followed(self) -> dict[str, Hyperparameter]:
        """The settings of `param_groups` that may change during a run."""
        return {key: h for key, h in self.named_children() if isinstance(h, Hyperparameter)}

    def _first_values(self) -> dict[str, float]:
        sources = {key: hyperparameter.source for key, hyperparameter in self._followed().items()}
        return {key: _first_value(source) for key, source in sources.items() if source is not None}

    def _spares(self, parameter: nn.Parameter) -> bool:
        return parameter.ndim < 2 and not self.decay_biases_and_norms

    def _built(self, parameters: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
        spared = [p for p in parameters if self._spares(p)]
        given: Any = list(parameters)
        if spared:
            decayed = [p for p in parameters if p.ndim >= 2]
            given = [{"params": decayed}] * bool(decayed) + [{"params": spared, "weight_decay": 0}]
        first = self._first_values()
        optimizer = self._class(given, **self._arguments | first)
        if missing := [key for key in first if key not in optimizer.param_groups[0]]:
            raise ValueError(f"its param_groups have no '{missing[0]}' to set")
        return optimizer

    def _settings(self) -> dict[str, Any]:
        return {"cls": self._class} | super()._settings() | self._arguments


def _first_value(source: float | Scheduler) -> float:
    """Many classes refuse a rate of 0, at which a warm-up starts, or divide by it later."""
    if not isinstance(source, Scheduler):
        return source
    return source(Progress()) or max(source.extremes())


def _checked_signature(cls: Any, arguments: dict[str, Any]) -> dict[str, inspect.Parameter]:
    """The arguments that the class names, without its first, which takes the parameters."""
    key = "TorchOptimizer.cls"
    if not (inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)):
        form = _torch_form(cls) or "TorchOptimizer(torch.optim.RMSprop, lr=0.001)"
        raise ConfigError(
            f"{key} must be a class that derives from torch.optim.Optimizer, as in {form}. In "
            "gin, write @torch.optim.RMSprop, without parentheses.",
            key,
        )
    if reason := _obstacle(cls):
        raise ConfigError(f"{key} cannot be {cls.__name__}, which {reason}.", key)
    _, *rest = inspect.signature(cls).parameters.values()
    accepted = {p.name: p for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if "params" in arguments:
        raise ConfigError(
            "TorchOptimizer takes no `params`, since the algorithm gives it its parameters. To "
            "choose some of them, use a SplitOptimizer.",
            "TorchOptimizer.params",
        )
    if not any(p.kind is p.VAR_KEYWORD for p in rest):
        for name in (name for name in arguments if name not in accepted):
            raise ConfigError(
                f"TorchOptimizer.{name} is no argument of {cls.__name__}."
                + (_suggest(name, accepted) or f" It takes: {', '.join(accepted)}."),
                f"TorchOptimizer.{name}",
            )
    return accepted


def _obstacle(cls: type[torch.optim.Optimizer]) -> str | None:
    """What the class itself shows. `TorchSegment` finds the rest by trying it."""
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return "needs a closure to compute the loss again. An update computes it once"
    if issubclass(cls, torch.optim.SparseAdam):
        return "needs sparse gradients. They are dense here, so use torch.optim.Adam"
    if hasattr(cls, "train") and hasattr(cls, "eval"):
        return "swaps the weights in train() and eval(). Acting and updates share one set of them"
    return None
