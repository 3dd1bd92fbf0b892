"""Finds what is wrong between an algorithm's losses and its optimizers, and says it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest, flatten_with_names
from alf_like.core.schedulers import Progress
from alf_like.optimizers._groups import Gradient, ParameterGroup

Gradients = list[tuple[ParameterGroup, Gradient]]


class NonFiniteUpdate(TrainingError):
    """An update was skipped because of a NaN or an infinity. `batch` is what it was given."""

    def __init__(self, message: str, batch: dict[str, Tensor]) -> None:
        super().__init__(message)
        self.batch = batch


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


def check_followed(group: ParameterGroup, names: list[str], losses: dict[str, Tensor]) -> None:
    """`names` are those of `losses` that the group follows."""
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


def unmoved_parameters(root: nn.Module, groups: Sequence[ParameterGroup]) -> list[str]:
    """Names each optimizer that no loss has reached, and each parameter without an optimizer."""
    owned = {id(p) for group in groups for p in group.parameters.values()}
    return [
        f"No loss has reached the parameters of optimizer '{group.name}' so far. It follows "
        f"{list(group.losses or ['the remaining losses'])}."
        for group in groups
        if group.has_only_idled and any(p.requires_grad for p in group.parameters.values())
    ] + [
        f"'{name}' was frozen or absent at the start, so no optimizer moves it. Leave it "
        "trainable in the constructor, and freeze it in a callback's on_start."
        for name, p in root.named_parameters()
        if p.requires_grad and id(p) not in owned
    ]
