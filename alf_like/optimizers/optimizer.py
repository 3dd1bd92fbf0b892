"""The base class of update rules."""

from torch import Tensor, nn

from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.schedulers import Scheduler


class Optimizer(nn.Module):
    """A pure update rule over one flat vector of parameters. It holds settings and no state.

    A subclass writes `initial_state` and `step`, in tensor operations that change no argument.

    Args:
        lr: The learning rate.
        weight_decay: How much of the parameters to add to the gradient.
        gradient_clipping: The largest norm that a gradient may have.
        clip_by_global_norm: Whether that is the norm of the whole gradient, or of each tensor's.
        decay_biases_and_norms: Whether weight decay reaches parameters of fewer than two axes.
    """

    _takes_many_counts = False  # Whether the state's `count` may be one for each number.

    def __init__(
        self,
        lr: float | Scheduler,
        weight_decay: float = 0.0,
        gradient_clipping: float | None = None,
        clip_by_global_norm: bool = False,
        decay_biases_and_norms: bool = True,
    ) -> None:
        super().__init__()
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

    def __repr__(self) -> str:
        settings = {"lr": self.lr.source} | {
            name: value for name, value in vars(self).items() if name[0] != "_"
        }
        del settings["training"]
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"
