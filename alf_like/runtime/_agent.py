"""An algorithm together with its data transformers: all that it takes to act."""

from __future__ import annotations

import collections
import hashlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from alf_like.algorithms.base import Algorithm
from alf_like.core._configurable import using_defaults
from alf_like.core._plain import NotPlain, decode, encode
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.nest import flatten, map_structure
from alf_like.core.schedulers import Progress, Scheduler
from alf_like.core.time_step import Experience
from alf_like.data.transformers import DataTransformer, _Chain
from alf_like.environments._spaces import Interface
from alf_like.optimizers._groups import Declaration
from alf_like.runtime._python_state import Snapshot

_log = logging.getLogger(__name__)


class Agent(nn.Module):
    """The root of the module tree. It rests in evaluation mode, and only updates leave that.

    Args:
        settings: The trainer's own values that may follow a schedule or change while running.
    """

    def __init__(
        self,
        interface: Interface,
        algorithm_ctor: Callable[..., Algorithm],
        transformer_ctors: Sequence[Callable[..., DataTransformer]],
        device: torch.device,
        settings: Mapping[str, float | Scheduler] | None = None,
    ) -> None:
        super().__init__()
        self.interface = interface
        self.device = device
        self.settings = nn.ModuleDict({k: Hyperparameter(v) for k, v in (settings or {}).items()})
        with using_defaults(getattr(algorithm_ctor, "defaults", {})):
            self.transformers = _Chain(interface.observation_spec, transformer_ctors)
            self.algorithm = algorithm_ctor(
                self.transformers.transformed_observation_spec,
                interface.action_spec,
                **_reward_argument(algorithm_ctor, interface),
            )
        if not isinstance(self.algorithm, Algorithm):
            raise ConfigError(
                f"TrainerConfig.algorithm_ctor built a {type(self.algorithm).__name__}. It must "
                "build an OnPolicyAlgorithm or an OffPolicyAlgorithm.",
                "TrainerConfig.algorithm_ctor",
            )
        if unregistered := Snapshot(self.algorithm).unregistered:
            raise ConfigError(
                f"{type(self.algorithm).__name__}.{unregistered[0]} holds trainable weights in a "
                "plain container, where they are neither trained nor saved. Use nn.ModuleList or "
                "nn.ModuleDict, or a TargetNetwork."
            )
        # These stay in evaluation mode in updates too, as the algorithm's own target network does.
        self.resting = [module for module in self.algorithm.modules() if not module.training]
        self.to(device).eval()
        layers = {n for n, p in self.algorithm.named_parameters(remove_duplicate=False) if p.ndim}
        start = {n: v for n, v in self.algorithm.state_dict().items() if n not in layers}
        # Settings that a constructor puts into buffers or scalars would be lost to a checkpoint's.
        self.start_sha256 = weights_sha256({"weights": start})

    def freeze(self, name: str) -> None:
        """Keep a submodule or a parameter of the algorithm as it is, running statistics too."""
        if name in dict(self.algorithm.named_parameters()):
            self.algorithm.get_parameter(name).requires_grad_(False)
        elif name in dict(self.algorithm.named_modules()):
            self.resting += self.algorithm.get_submodule(name).requires_grad_(False).modules()

    def with_state(self, batch: Experience) -> Experience:
        """`batch`, with the initial recurrent state at every step if it stores none."""
        if flatten(batch.state):
            return batch
        steps, size = batch.valid.shape
        initial = self.algorithm.initial_state(size)
        return batch._replace(state=map_structure(lambda x: x.expand(steps, *x.shape), initial))

    def _algorithms(self) -> Iterator[tuple[str, Algorithm]]:
        """The algorithm and its child algorithms, each with the prefix of its names."""
        for name, module in self.algorithm.named_modules():
            if isinstance(module, Algorithm):
                yield f"{name}." if name else "", module

    def declarations(self) -> list[Declaration]:
        """Every optimizer's job, under a name of its own."""
        found: dict[str, Declaration] = {}
        for prefix, algorithm in self._algorithms():
            for declaration in algorithm._declarations:
                name = prefix + declaration.name
                name = f"{name}_{len(found)}" if name in found else name
                found[name] = Declaration(**{**vars(declaration), "name": name})
        return list(found.values())

    def hyperparameters(self) -> dict[str, Hyperparameter]:
        """Every changeable value, by its TensorBoard tag."""
        paths = {
            path.removeprefix("algorithm."): module
            for path, module in self.named_modules()
            if isinstance(module, Hyperparameter)
        }
        short = {path: path.rpartition(".")[2].lstrip("_") for path in paths}
        counts = collections.Counter(short.values())
        found = {f"values/{s if counts[s] == 1 else p}": paths[p] for p, s in short.items()}
        for declaration in self.declarations():
            for name, module in declaration.optimizer.named_modules():
                if isinstance(module, Hyperparameter):
                    found[f"{name}/{declaration.name}"] = module
        return found

    def declared_names(self) -> set[str]:
        """The Python attributes that are saved, as paths from the algorithm."""
        return {
            p + name for p, algorithm in self._algorithms() for name in algorithm._declared_state
        }

    def policy_state(self) -> dict[str, Any]:
        attributes = {}
        for prefix, algorithm in self._algorithms():
            for name in algorithm._declared_state:
                try:
                    attributes[prefix + name] = encode(getattr(algorithm, name))
                except (AttributeError, NotPlain) as problem:
                    raise ConfigError(
                        f"declare_state('{name}') cannot save it: {problem}."
                    ) from None
        return {
            "interface": encode(_fields(self.interface)),
            "weights": dict(self.algorithm.state_dict()),
            "transformers": dict(self.transformers.state_dict()),
            "attributes": attributes,
        }

    def load_policy_state(self, state: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(state["weights"])
        self.transformers.load_state_dict(state["transformers"])
        for prefix, algorithm in self._algorithms():
            for name in algorithm._declared_state:
                if prefix + name in state["attributes"]:
                    setattr(algorithm, name, decode(state["attributes"][prefix + name]))


def _fields(interface: Interface) -> dict[str, Any]:
    return {name: getattr(interface, name) for name in interface.__dataclass_fields__}


def saved_interface(policy_state: dict[str, Any]) -> Interface:
    return Interface(**decode(policy_state["interface"]))


def weights_sha256(policy_state: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(policy_state["weights"].items()):
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _reward_argument(ctor: Callable[..., Algorithm], interface: Interface) -> dict[str, Any]:
    if "reward_spec" in inspect.signature(ctor).parameters:
        return {"reward_spec": interface.reward_spec}
    if interface.reward_shape:
        raise ConfigError(
            f"the reward has shape {interface.reward_shape}, but the algorithm takes no "
            "`reward_spec`, so it needs a number. Combine the parts in a wrapper.",
            "create_environment.env_name",
        )
    return {}


class Schedules:
    """Keeps an agent's scheduled values in step with the run."""

    def __init__(self, agent: Agent, progress: Progress) -> None:
        self.by_tag = agent.hyperparameters()
        self._progress = progress
        self.refresh()

    def refresh(self) -> None:
        """Take note of the values' sources, and write them all."""
        self._scheduled = [h for h in self.by_tag.values() if isinstance(h.source, Scheduler)]
        for tag, hyperparameter in self.by_tag.items():
            source = hyperparameter.source
            is_percent = isinstance(source, Scheduler) and source.progress_type == "percent"
            if is_percent and not self._progress.has_budget:
                raise ConfigError(
                    f"the schedule of {tag} follows 'percent' of the budget, and there is none. "
                    "Set TrainerConfig.num_env_steps, num_episodes or num_iterations, or use "
                    "another progress_type.",
                    f"{type(source).__name__}.progress_type",
                )
            hyperparameter.follow(self._progress)

    def advance(self) -> None:
        for hyperparameter in self._scheduled:
            hyperparameter.follow(self._progress)

    def values(self) -> dict[str, float]:
        return {tag: float(h.value) for tag, h in self.by_tag.items() if h.source is not None}

    def log_jumps(self, before: Progress) -> None:
        """Name each value that jumps because the budget is no longer that of `before`."""
        for tag, hyperparameter in self.by_tag.items():
            source = hyperparameter.source
            if isinstance(source, Scheduler) and source(before) != source(self._progress):
                old, new = source(before), source(self._progress)
                _log.info("With the new budget, %s jumps from %.4g to %.4g.", tag, old, new)
