"""Gives parts of an optimizer's parameters to other optimizers."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from alf_like.core._configurable import configurable
from alf_like.core.checks import Count
from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.optimizers.optimizer import Optimizer
from alf_like.optimizers.rules import Adam

_Parameters = dict[str, nn.Parameter]
_MOST_NAMED = 12


class _Share(NamedTuple):
    title: str
    prefix: str  # Of its state in a checkpoint.
    rule: Optimizer
    parameters: _Parameters


@configurable
class Part:
    """An optimizer for the parameters that meet all of the conditions that are given.

    Args:
        names: Parameters or modules, as `train --check` names them. `*` stands for any text.
        exclude: Such names to leave out.
        ndim: The number of axes, or several numbers.
        hidden_matrices: Only weights of two axes, without those of embeddings, of each network's
            first layer and of its output layers.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        names: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        ndim: Count | Sequence[Count] | None = None,
        hidden_matrices: bool = False,
    ) -> None:
        self.optimizer, self.hidden_matrices = (
            _unsplit(optimizer, "Part.optimizer"),
            hidden_matrices,
        )
        self.names, self.exclude = ([x] if isinstance(x, str) else [*x] for x in (names, exclude))
        self.ndim = [ndim] if isinstance(ndim, int) else [*(ndim or ())]
        if not self._conditions():
            raise ConfigError(
                "a Part must say which parameters it takes, as in Part(optimizer, names='critic'). "
                "Give it names, exclude, ndim or hidden_matrices.",
                "Part.names",
            )

    def _conditions(self) -> str:
        given = {key: value for key, value in vars(self).items() if key != "optimizer" and value}
        return ", ".join(f"{key}={value!r}" for key, value in given.items())

    def _chosen(self, parameters: _Parameters, owner: nn.Module) -> _Parameters:
        hidden = set(map(id, _hidden_matrices(owner))) if self.hidden_matrices else None
        return {
            name: parameter
            for name, parameter in parameters.items()
            if (not self.names or _matches(name, self.names))
            and not _matches(name, self.exclude)
            and (not self.ndim or parameter.ndim in self.ndim)
            and (hidden is None or id(parameter) in hidden)
        }

    def __repr__(self) -> str:
        return f"Part({self.optimizer!r}, {self._conditions()})"


@configurable
class SplitOptimizer(Optimizer):
    """Each parameter goes to the first of `parts` that takes it, and otherwise to `rest`.

    `rest` is `Adam()` by default. Its clipping also holds for each part that was given none,
    whatever the algorithm's default. A global norm is that of the gradient of all parts together.
    """

    def __init__(self, parts: Sequence[Part], rest: Optimizer | None = None) -> None:
        nn.Module.__init__(self)  # It has no settings of its own.
        if not parts:
            raise ConfigError("SplitOptimizer.parts needs a Part.", "SplitOptimizer.parts")
        self.parts, self.rest = list(parts), _unsplit(rest or Adam(), "SplitOptimizer.rest")
        self.name = self.rest.name
        self._optimizers = nn.ModuleList(part.optimizer for part in parts)
        self._fixed = set(self.rest._settings()) - {"name"}

    def _labels(self) -> list[str]:
        """A name of its own for each part."""
        names = [part.optimizer.name or part.optimizer._kind for part in self.parts]
        return [name if names.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(names)]

    def _hyperparameters(self, owner: str) -> dict[str, Hyperparameter]:
        found = self.rest._hyperparameters(owner)
        for label, part in zip(self._labels(), self.parts):
            found |= part.optimizer._hyperparameters(f"{owner}/{label}")
        return found

    def _shares(self, parameters: _Parameters, owner: nn.Module, job: str) -> list[_Share]:
        """That of each part, and then the rest. Refuses a condition that nothing meets."""
        shares, left = [], parameters
        for number, (label, part) in enumerate(zip(self._labels(), self.parts)):
            for key, pattern in ((k, p) for k in ("names", "exclude") for p in getattr(part, k)):
                if not any(_matches(name, [pattern]) for name in parameters):
                    raise ConfigError(
                        f"Part.{key} has '{pattern}', which names nothing that optimizer '{job}' "
                        f"moves.{_suggest(pattern, _with_modules(parameters))} It moves: "
                        f"{_listed(parameters)}.",
                        f"Part.{key}",
                    )
            if not (chosen := part._chosen(left, owner)):
                is_taken = part._chosen(parameters, owner)
                raise ConfigError(
                    f"the Part with {part._conditions()} takes no parameter of optimizer '{job}'"
                    + (
                        ", since earlier parts have them all. Put it before those."
                        if is_taken
                        else f", which moves: {_listed(parameters)}."
                    ),
                    "SplitOptimizer.parts",
                )
            either = self.rest.gradient_clipping or part.optimizer.gradient_clipping
            borrows = either and not part.optimizer._has_own_clipping
            clipping = ", clipped as the rest is" if borrows else ""
            title = f"{label}, for {part._conditions()}{clipping}: {part.optimizer}"
            shares.append(_Share(title, f"part {number}/", part.optimizer, chosen))
            left = {name: p for name, p in left.items() if name not in chosen}
        return [*shares, _Share(f"the rest: {self.rest}", "", self.rest, left)]

    def _settings(self) -> dict[str, Any]:
        return {"parts": self.parts, "rest": self.rest}


def _unsplit(optimizer: Optimizer, key: str) -> Optimizer:
    if isinstance(optimizer, SplitOptimizer):
        raise ConfigError(f"{key} cannot be a SplitOptimizer. Put all parts into one.", key)
    return optimizer


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def _with_modules(parameters: _Parameters) -> set[str]:
    return {name.rsplit(".", n)[0] for name in parameters for n in range(name.count(".") + 1)}


def _listed(parameters: _Parameters) -> str:
    names = [f"{name} {tuple(p.shape)}" for name, p in parameters.items()]
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more


def _networks(holder: nn.Module) -> Iterator[nn.Module]:
    """An algorithm's submodules. The members of an ensemble or a child algorithm count apart."""
    for child in holder.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_ensemble = is_container and all(member._modules for member in child.children())
        yield from _networks(child) if is_ensemble or hasattr(child, "add_optimizer") else [child]


def _hidden_matrices(algorithm: nn.Module) -> Iterator[nn.Parameter]:
    """First and last go by the order in which a network has made its layers."""
    for network in _networks(algorithm):
        layers = [m for m in network.modules() if any(p.ndim > 1 for p in m.parameters(False))]
        for layer in layers[1:-1]:
            is_table = isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            if not is_table and not getattr(layer, "is_output_layer", False):
                yield from (p for p in layer.parameters(False) if p.ndim == 2)
