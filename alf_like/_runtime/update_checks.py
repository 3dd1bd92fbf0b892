"""Finds what is wrong between an algorithm's losses and its optimizers, and says it."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.algorithms.base import Algorithm
from alf_like.core import _ranks
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest, flatten_with_names
from alf_like.core.schedulers import Progress
from alf_like.core.time_step import LossInfo
from alf_like.optimizers._groups import Gradients, ParameterGroup

_log = logging.getLogger(__name__)


class NonFiniteUpdate(TrainingError):
    """An update was skipped because of a NaN or an infinity. `batch` is what it was given."""

    def __init__(self, message: str, batch: dict[str, Tensor]) -> None:
        super().__init__(message)
        self.batch = batch


class FiniteCheck:
    """Keeps an update from being applied if it is not finite, or if the algorithm stops at it.

    Args:
        runs_ahead: Whether a GPU is given the next update before it is asked about the last.

    Attributes:
        passed: Whether the last update was applied. Running ahead, only a stop makes it false.
        has_passed: The same as a tensor.
    """

    def __init__(self, progress: Progress, device: torch.device, runs_ahead: bool) -> None:
        self._progress, self._runs_ahead = progress, runs_ahead
        self.has_passed = torch.ones((), dtype=torch.bool)
        self.passed = self.has_passed.numpy()
        self._has_stopped = torch.zeros((), dtype=torch.bool)
        self._stopped = self._has_stopped.numpy()
        self._num_skipped = torch.zeros((), dtype=torch.int64, device=device)

    def gate(self, value: Tensor, stops: Tensor | None, is_compiled: bool) -> Tensor | None:
        """Whether to apply an update, for a graph. Eager code gets None, and looks at `passed`."""
        gate = self._is_finite(value, is_compiled)
        if stops is None:
            return gate
        self._has_stopped.copy_(self.has_passed & stops.cpu())
        self.has_passed.copy_(self.has_passed & ~self._has_stopped)
        return None if gate is None else gate & ~stops

    def take_stop(self) -> bool:
        """Whether the algorithm has stopped at the last update, which then counts as no fault."""
        if has_stopped := bool(self._stopped):
            self._stopped[...], self.passed[...] = False, True
        return has_stopped

    def _is_finite(self, value: Tensor, is_compiled: bool) -> Tensor | None:
        if not is_compiled:
            self.passed[...] = math.isfinite(value.item())
            return None
        if not self._runs_ahead:
            self.has_passed.copy_(gate := value.isfinite())
            return gate
        gate = value.isfinite() & (self._num_skipped == 0)
        self._num_skipped.add_(~gate)
        return gate

    def catch_up(self) -> None:
        """Stop the run if one of the updates that it has not waited for was not finite."""
        if self._runs_ahead and (count := int(self._num_skipped)):
            first = self._progress.updates - count + 1
            raise TrainingError(
                f"a loss or a gradient is not finite, at update {first}. No update has been "
                "applied since. With TrainerConfig.compile = False, the run names it and saves its "
                "batch."
            )


def non_finite(
    losses: dict[str, Tensor], gradients: Gradients, batch: Nest, progress: Progress
) -> NonFiniteUpdate:
    culprits = [f"the loss '{n}' is {v.item()}" for n, v in losses.items() if not v.isfinite()]
    culprits = culprits or [
        f"the gradient of '{name}' is not finite"
        for group, gradient in gradients
        for name, part in group.split(gradient.flat).items()
        if not part.square().sum().isfinite()
    ]
    cause = culprits[0] if culprits else "a loss or a gradient is not finite"
    return NonFiniteUpdate(
        f"{cause}, at update {progress.updates} in iteration {progress.iteration + 1}. The update "
        "was not applied.",
        {name: leaf.detach().cpu() for name, leaf in flatten_with_names(batch)},
    )


class GradientCheck:
    """Looks for parameters that no gradient reaches, within one phase."""

    def __init__(self, algorithm: Algorithm, groups: Sequence[ParameterGroup]) -> None:
        self._algorithm, self._groups = algorithm, groups
        self._has_further_losses = algorithm._overrides("after_train_iter")
        self.has_finished_an_iteration = False
        # For each optimizer: has it had a turn without a gradient, and has it had one with?
        self._turns = {group: tuple(torch.zeros(2, dtype=torch.bool)) for group in groups}
        self._warned: set[str] = set()

    def check_losses(self, followed: list[list[str]], losses: dict[str, Tensor]) -> None:
        """`followed` has, for each optimizer, the names of those `losses` that it follows."""
        if not self._has_further_losses:
            for group, names in zip(self._groups, followed):
                _check_followed(group, names, losses)

    def note_turns(self, due: Iterable[ParameterGroup], gradients: Gradients) -> None:
        for group in due:
            self._turns[group][any(group is reached for reached, _ in gradients)].fill_(True)

    def warn_of_unmoved_parameters(self) -> None:
        """Name, once, each optimizer that no loss has reached and each parameter without one."""
        check_parameters(self._algorithm)
        for problem in self._problems() if self.has_finished_an_iteration else ():
            if problem not in self._warned:
                self._warned.add(problem)
                _log.warning("%s", problem)

    def _problems(self) -> Iterable[str]:
        for group, (has_idled, has_moved) in self._turns.items():
            is_trainable = any(p.requires_grad for p in group.parameters.values())
            if has_idled and not has_moved and is_trainable:
                yield (
                    f"No loss has reached the parameters of optimizer '{group.name}' so far. It "
                    f"follows {list(group.losses or ['the remaining losses'])}."
                )
        owned = {id(p) for group in self._groups for p in group.parameters.values()}
        for name, parameter in self._algorithm.named_parameters():
            if parameter.requires_grad and id(parameter) not in owned:
                yield (
                    f"'{name}' was frozen or absent at the start, so no optimizer moves it. Leave "
                    "it trainable in the constructor, and freeze it in a callback's on_start."
                )


def _check_followed(group: ParameterGroup, names: list[str], losses: dict[str, Tensor]) -> None:
    missing = [name for name in group.losses or () if name not in names]
    if missing or not names:
        raise ConfigError(
            f"optimizer '{group.name}' follows {missing or 'the remaining losses'}, but "
            f"train_step returns only {list(losses)}."
        )
    is_trainable = any(p.requires_grad for p in group.parameters.values())
    if is_trainable and not any(losses[name].requires_grad for name in names):
        raise ConfigError(
            f"optimizer '{group.name}' follows {names}, which has no gradient. Batches "
            "carry none: run the networks again in train_step."
        )


def stop_of(algorithm: Algorithm, batch: Any, info: LossInfo) -> Tensor | None:
    """What the algorithm's `should_stop_updates` says, on any rank."""
    with torch.no_grad():
        stops = algorithm.should_stop_updates(batch, info)
    if stops is None:
        return None
    if not isinstance(stops, Tensor) or stops.dtype != torch.bool or stops.ndim:
        raise ConfigError(
            f"{type(algorithm).__name__}.should_stop_updates must return None or one bool as a "
            "tensor, such as `ops.masked_mean(error, batch.valid) > limit`."
        )
    return _ranks.summed(stops.float()) > 0 if _ranks.is_pooling() else stops


def check_parameters(root: nn.Module) -> None:
    """Refuses what the platform's way of taking gradients would pass over."""
    for name, parameter in root.named_parameters():
        if parameter.requires_grad and parameter.is_complex():
            raise ConfigError(
                f"'{name}' is complex, and the optimizers take real numbers. Keep "
                "torch.view_as_real of it, and use torch.view_as_complex in `forward`."
            )
        if parameter._post_accumulate_grad_hooks:
            raise ConfigError(
                f"'{name}' has a post-accumulate-grad hook, which would never run, since `.grad` "
                "is never set. Use register_hook, which gets the gradient."
            )


def check_checkpointing(losses: Iterable[Tensor]) -> None:
    """The weights within a reentrant checkpoint are no part of the loss's graph."""
    seen: set[Any] = {None}
    pending: list[Any] = [loss.grad_fn for loss in losses]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if type(node).__name__ == "CheckpointFunctionBackward":
                raise ConfigError(
                    "train_step uses torch.utils.checkpoint in its reentrant form, whose weights "
                    "would get no gradient here. Pass it use_reentrant=False."
                )
            pending += (parent for parent, _ in node.next_functions)
