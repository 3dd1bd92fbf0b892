"""Gives each parameter to an optimizer, and lays an optimizer's parameters out in flat tensors."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.ops import _torch_private
from alf_like.optimizers._groups import ParameterGroup, Segment
from alf_like.optimizers._torch_segment import TorchSegment
from alf_like.optimizers.optimizer import Optimizer
from alf_like.optimizers.split import SplitOptimizer, _Share
from alf_like.optimizers.torch_optimizer import TorchOptimizer


@dataclasses.dataclass(frozen=True)
class Declaration:
    """An optimizer's job. Without `members` or `losses`, it takes those that no other has."""

    name: str
    optimizer: Optimizer
    owner: nn.Module
    members: Sequence[nn.Module | nn.Parameter] | None
    losses: tuple[str, ...] | None
    period: int


def assign_parameters(root: nn.Module, declarations: Sequence[Declaration]) -> list[ParameterGroup]:
    """Give every trainable parameter of `root` to exactly one optimizer."""
    kind = type(root).__name__
    names = {id(p): name for name, p in root.named_parameters() if p.requires_grad}
    owners: dict[int, Declaration] = {}
    for declaration in (d for d in declarations if d.members is not None):
        for member in declaration.members or ():
            for parameter in member.parameters() if isinstance(member, nn.Module) else [member]:
                if not parameter.requires_grad:
                    continue
                if id(parameter) not in names:
                    raise ConfigError(
                        f"{kind}: optimizer '{declaration.name}' has a parameter that is not part "
                        "of the algorithm. Keep its module as an attribute."
                    )
                other = owners.setdefault(id(parameter), declaration)
                if other is not declaration:
                    raise ConfigError(
                        f"{kind}: '{names[id(parameter)]}' belongs to two optimizers, "
                        f"'{other.name}' and '{declaration.name}'. Give it to one, which can "
                        "take several losses."
                    )
    # Children come after their parents, and have the first claim on what is theirs.
    for declaration in (d for d in reversed(declarations) if d.members is None):
        for parameter in declaration.owner.parameters():
            owners.setdefault(id(parameter), declaration)
    if orphans := [name for key, name in names.items() if key not in owners]:
        raise ConfigError(
            f"{kind}: no optimizer moves '{orphans[0]}'. Call add_optimizer for it, or freeze it "
            "with requires_grad_(False)."
        )
    groups, pinned = [], _sharing_memory(root)
    for job in declarations:
        owned = {n: p for n, p in root.named_parameters() if owners.get(id(p)) is job}
        if any(parameter.requires_grad for parameter in owned.values()):
            groups.append(_group(job, owned, pinned))
    return groups


def _group(
    job: Declaration, owned: dict[str, nn.Parameter], pinned: Collection[int]
) -> ParameterGroup:
    """A part's conditions may name frozen parameters too, as a later phase may train them."""
    optimizer = job.optimizer
    segments: dict[str, Segment | TorchSegment] = {}
    parts: dict[str, dict[str, nn.Parameter]] = {}
    shares = [_Share("", "", optimizer, owned)]
    if isinstance(optimizer, SplitOptimizer):
        shares = optimizer._shares(owned, job.owner, job.name)
    for title, start, rule, parameters in shares:
        if trainable := {name: p for name, p in parameters.items() if p.requires_grad}:
            segments |= {start + k: s for k, s in _segments(rule, trainable, pinned).items()}
            parts |= {title: trainable} if title else {}
    return ParameterGroup(job.name, optimizer, job.losses, job.period, segments, parts)


def _segments(
    rule: Optimizer, parameters: dict[str, nn.Parameter], pinned: Collection[int]
) -> dict[str, Segment | TorchSegment]:
    """One for each type, or two if some are spared weight decay, by the prefix of their state."""
    if isinstance(rule, TorchOptimizer):
        return {"": TorchSegment(rule, parameters)}
    rule.to(next(iter(parameters.values())).device)
    segments: dict[str, Segment | TorchSegment] = {}
    for number, alike in enumerate(_by_type(parameters)):
        spared = {n: p for n, p in alike.items() if p.ndim < 2 and not rule.decay_biases_and_norms}
        decayed = {n: p for n, p in alike.items() if n not in spared}
        flat = torch.cat([p.detach().reshape(-1) for p in (decayed | spared).values()])
        border = sum(p.numel() for p in decayed.values())
        prefix = f"{flat.dtype}/" if number else ""
        if decayed:
            segments[prefix] = Segment(rule, decayed, flat[:border], pinned)
        if spared:
            undecayed = _without_decay(rule)
            segments[f"{prefix}undecayed/"] = Segment(undecayed, spared, flat[border:], pinned)
    return segments


def _without_decay(rule: Optimizer) -> Optimizer:
    """The same rule, with whatever else is set on it now or later."""

    class Undecayed(type(rule)):  # type: ignore[misc]
        weight_decay = property(lambda self: 0.0)

    twin = object.__new__(Undecayed)
    object.__setattr__(twin, "__dict__", vars(rule))
    return twin


def _by_type(parameters: dict[str, nn.Parameter]) -> list[dict[str, nn.Parameter]]:
    """Under the first rules, they were all given the widest of their types."""
    if _rules.version() < 2:
        widest = functools.reduce(torch.promote_types, (p.dtype for p in parameters.values()))
        for parameter in parameters.values():
            parameter.data = parameter.data.to(widest)
    kinds = dict.fromkeys(parameter.dtype for parameter in parameters.values())
    return [{n: p for n, p in parameters.items() if p.dtype == kind} for kind in kinds]


def _sharing_memory(root: nn.Module) -> set[int]:
    """The `id` of each tensor of the modules that overlaps with another, and so must stay put."""
    if _rules.version() < 2:
        return set()
    held = (v for m in root.modules() for v in vars(m).values() if isinstance(v, Tensor))
    tensors = {id(t): t for t in (*root.parameters(), *root.buffers(), *held)}
    spans = sorted(
        (t.data_ptr(), _bytes_spanned(t), key)
        for key, t in tensors.items()
        if _torch_private.has_storage(t) and t.numel() and t.grad_fn is None
    )
    found: set[int] = set()
    end, last = 0, 0
    for start, size, key in spans:
        if start < end:
            found |= {key, last}
        if start + size > end:
            end, last = start + size, key
    return found


def _bytes_spanned(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.element_size() * (last + 1)
