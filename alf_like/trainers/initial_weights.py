"""Starting a run from the weights of another."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like._runtime.agent import Agent, saved_interface
from alf_like._storage.checkpoints import CheckpointStore
from alf_like.core._configurable import configurable
from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.nest import flatten
from alf_like.networks import TargetNetwork

_log = logging.getLogger(__name__)


def _under(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    """The weights of a submodule, or one weight, by what follows its name."""
    return {
        name.removeprefix(module) if module else f".{name}": value
        for name, value in weights.items()
        if not module or name == module or name.startswith(f"{module}.")
    }


def _modules(weights: Mapping[str, Any]) -> set[str]:
    paths = (name.split(".") for name in weights)
    return {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}


def _with_byte_scales(weights: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """With the `largest_byte` buffers that `like` has. A network without one divides by 255."""
    scales = {name for name in (*weights, *like) if name.endswith(".largest_byte")}
    usual = {name: torch.full_like(like[name], 255) for name in scales & like.keys()}
    return usual | {name: weights[name] for name in weights.keys() - (scales - like.keys())}


def _pairs(target: TargetNetwork) -> list[tuple[Tensor, Tensor]]:
    """What a target network has, and where it comes from."""
    return target._parameter_pairs + [
        (mine.get_buffer(name), theirs.get_buffer(name))
        for mine, theirs, name in target._buffer_owners
    ]


def _warn_of_other_bounds(ours: Any, theirs: Any, root: Path) -> None:
    """A run without an environment has only the bounds of its data."""
    here, there = (getattr(interface, "action_space", None) for interface in (ours, theirs))
    for pair in zip(flatten(here), flatten(there)):
        if pair[0].kind == pair[1].kind == "Box":
            _compare_bounds(root, *pair)


def _compare_bounds(root: Path, here: Any, there: Any) -> None:
    new, old = (np.stack([space.low, space.high]) for space in (here, there))
    if new.shape == old.shape and not np.allclose(new, old, rtol=1e-3):
        _log.warning(
            "The action space is %s here and %s in %s. A policy's actions are scaled to the "
            "bounds, so the same weights will act differently.",
            *(here, there, root),
        )


@configurable
class InitialWeights:
    """Weights for `TrainerConfig.initial_weights`. They are read when a run first starts.

    Args:
        root_dir: The run to take them from.
        checkpoint: `'latest'`, `'best'` or an iteration.
        modules: Submodules of the algorithm, such as `['actor.encoder']`, or a dictionary from
            their names here to their names there. Unset, the whole algorithm.
        freeze: Whether what is taken stays as it is, running statistics included.
        transformers: Whether the data transformers' statistics come along.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        checkpoint: str | int = "latest",
        modules: Sequence[str] | Mapping[str, str] | None = None,
        freeze: bool = False,
        transformers: bool = True,
    ) -> None:
        self._root = Path(root_dir).expanduser()
        self._checkpoint = checkpoint
        names = [""] if modules is None else modules
        self._modules = dict(names) if isinstance(names, Mapping) else {n: n for n in names}
        self._freeze = freeze
        self._takes_transformers = transformers

    def _apply(self, agent: Agent, is_new_run: bool) -> None:
        ours = agent.algorithm.state_dict()
        for module in self._modules:
            self._check_exists(module, ours, type(agent.algorithm).__name__)
        if is_new_run:
            self._load(agent, ours)
        if self._freeze:
            for module in self._modules:
                agent.freeze(module)
            if self._takes_transformers:
                agent.transformers.has_statistics = False

    @staticmethod
    def _check_exists(module: str, weights: Mapping[str, Any], owner: str) -> None:
        if not _under(weights, module):
            top = ", ".join(sorted(name for name in _modules(weights) if "." not in name))
            raise ConfigError(
                f"{owner} has no weights under '{module}'."
                + (_suggest(module, _modules(weights)) or f" It has: {top}."),
                "InitialWeights.modules",
            )

    def _load(self, agent: Agent, ours: dict[str, Tensor]) -> None:
        try:
            checkpoint, state = CheckpointStore(self._root).read_policy(self._checkpoint)
        except ConfigError as error:
            raise ConfigError(error.message, "InitialWeights.root_dir") from None
        _warn_of_other_bounds(agent.interface, saved_interface(state), self._root)
        loaded: list[Tensor] = []
        for module, source in self._modules.items():
            self._check_exists(source, state["weights"], str(checkpoint.folder))
            here, there = _under(ours, module), _under(state["weights"], source)
            loaded += self._copy(here, _with_byte_scales(there, like=here), module)
        if self._takes_transformers:
            statistics = _under(agent.transformers.state_dict(), "")
            self._copy(statistics, _under(state["transformers"], ""), "transformers")
        addresses = {tensor.data_ptr() for tensor in loaded}
        for target in agent.algorithm.modules():
            # A target network starts as a copy, unless it was loaded itself.
            for mine, theirs in _pairs(target) if isinstance(target, TargetNetwork) else ():
                if theirs.data_ptr() in addresses and mine.data_ptr() not in addresses:
                    mine.copy_(theirs.detach())
        _log.info("Took %d weight tensors from %s.", len(loaded), checkpoint.folder)

    def _copy(self, ours: dict[str, Tensor], theirs: dict[str, Tensor], name: str) -> list[Tensor]:
        for key in sorted(ours.keys() | theirs.keys()):
            here, there = (
                tuple(side[key].shape) if key in side else "absent" for side in (ours, theirs)
            )
            if here != there:
                remedy = "Choose the InitialWeights.modules that are alike in both"
                if name == "transformers":
                    remedy = (
                        "Use the same data transformers, or InitialWeights.transformers = False"
                    )
                raise ConfigError(
                    f"'{(name + key).lstrip('.')}' is {here} here and {there} in {self._root}. "
                    f"{remedy}.",
                    "InitialWeights.root_dir",
                )
        return [tensor.copy_(theirs[key]) for key, tensor in ours.items()]
