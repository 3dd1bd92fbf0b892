"""An algorithm together with its data transformers: all that it takes to act."""

import collections
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from alf_like._capture.guard.python_state import Snapshot
from alf_like._runtime.team.building import build_team
from alf_like.algorithms.base import Algorithm
from alf_like.core._configurable import using_defaults
from alf_like.core._plain import NotPlain, decode, encode
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.schedulers import Scheduler
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience
from alf_like.data.samples import DataFormat
from alf_like.data.transformers import DataTransformer, _Chain
from alf_like.environments._spaces import Interface
from alf_like.networks.text import _keeping_files
from alf_like.optimizers import Optimizer
from alf_like.optimizers._assignment import Declaration


class Agent(nn.Module):
    """The root of the module tree. It rests in evaluation mode, and only updates leave that.

    Args:
        settings: The trainer's own values that may follow a schedule or change while running.
        optimizers: Those of the run's phases, by name.
        env_attributes: Such values for the training environments.
    """

    def __init__(
        self,
        interface: Interface | DataFormat,
        algorithm_ctor: Callable[..., Algorithm],
        transformer_ctors: Sequence[Callable[..., DataTransformer]],
        device: torch.device,
        settings: Mapping[str, float | Scheduler] | None = None,
        optimizers: Mapping[str, Optimizer] | None = None,
        env_attributes: Mapping[str, float | Scheduler] | None = None,
    ) -> None:
        super().__init__()
        self.interface: Any = interface
        self._optimizers = dict(optimizers or {})
        self.device = device
        self.settings = nn.ModuleDict({k: Hyperparameter(v) for k, v in (settings or {}).items()})
        self.env_attributes: Any = nn.Module()
        for name, source in (env_attributes or {}).items():
            self.env_attributes._modules[name] = Hyperparameter(source)
        files = interface.pretrained if isinstance(interface, DataFormat) else {}
        with using_defaults(getattr(algorithm_ctor, "defaults", {})), _keeping_files(files, self):
            build = functools.partial(_build, algorithm_ctor, transformer_ctors)
            if isinstance(interface, Interface) and interface.groups:
                built: Any = build_team(interface, build)
            else:
                built = build(interface)
            self.transformers: _Chain = built[0]
            self.algorithm: Algorithm = built[1]
        kind = type(self.algorithm).__name__
        for name, module in self.algorithm.named_modules(prefix=kind):
            if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
                raise ConfigError(
                    f"{name} is a {type(module).__name__} that has no shape yet, so it can have no "
                    "optimizer. Call it once in the constructor, on zeros of the input's shape."
                )
        if unregistered := Snapshot(self.algorithm).unregistered:
            raise ConfigError(
                f"{kind}.{unregistered[0]} holds trainable weights in a plain container, where "
                "they are neither trained nor saved. Use nn.ModuleList or nn.ModuleDict, or a "
                "TargetNetwork."
            )
        # These stay in evaluation mode in updates too, as the algorithm's own target network does.
        self.resting = [module for module in self.algorithm.modules() if not module.training]
        self.to(device).eval()
        if isinstance(interface, Interface):
            with isolated_streams():
                self.transformers.meet_state(self.algorithm.initial_state(1))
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
        state = map_structure(lambda x: x.to(self.device).expand(steps, *x.shape), initial)
        return batch._replace(state=state)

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
                name = prefix + (declaration.optimizer.name or declaration.name)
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
        own = {declaration.name: declaration.optimizer for declaration in self.declarations()}
        of_phases = [(each.name or phase, each) for phase, each in self._optimizers.items()]
        for owner, optimizer in (*own.items(), *of_phases):
            for tag, module in optimizer._hyperparameters(owner).items():
                while tag in found:
                    tag += "_phase"
                found[tag] = module
        return found

    def declared_names(self) -> set[str]:
        """The Python attributes that are saved, as paths from the algorithm."""
        return {
            p + name for p, algorithm in self._algorithms() for name in algorithm._declared_state
        }

    def declared_state(self) -> dict[str, Any]:
        attributes = {}
        for prefix, algorithm in self._algorithms():
            for name in algorithm._declared_state:
                try:
                    attributes[prefix + name] = encode(getattr(algorithm, name))
                except (AttributeError, NotPlain) as problem:
                    raise ConfigError(
                        f"declare_state('{name}') cannot save it: {problem}."
                    ) from None
        return attributes

    def load_declared_state(self, attributes: dict[str, Any]) -> None:
        for prefix, algorithm in self._algorithms():
            for name in algorithm._declared_state:
                if prefix + name in attributes:
                    setattr(algorithm, name, decode(attributes[prefix + name], self.device))

    def policy_state(self) -> dict[str, Any]:
        return {
            "interface": encode(_fields(self.interface)),
            "weights": dict(self.algorithm.state_dict()),
            "transformers": dict(self.transformers.state_dict()),
            "attributes": self.declared_state(),
        }

    def load_policy_state(self, state: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(state["weights"])
        self.transformers.load_state_dict(state["transformers"])
        self.load_declared_state(state["attributes"])


def _fields(interface: Interface | DataFormat) -> dict[str, Any]:
    return {name: getattr(interface, name) for name in interface.__dataclass_fields__}


def saved_interface(policy_state: dict[str, Any]) -> Interface | DataFormat:
    fields = decode(policy_state["interface"])
    return DataFormat(**fields) if "class_names" in fields else Interface(**fields)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def weights_sha256(policy_state: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(policy_state["weights"].items()):
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(bytes_of(value))
    return digest.hexdigest()


def _build(
    ctor: Callable[..., Algorithm],
    transformer_ctors: Sequence[Callable[..., DataTransformer]],
    interface: Interface | DataFormat,
) -> tuple[_Chain, Algorithm]:
    inputs, outputs, more = _arguments(ctor, interface)
    _check_actions(getattr(ctor, "func", ctor), outputs)  # Its constructor would fail obscurely.
    chain = _Chain(inputs, transformer_ctors)
    algorithm = ctor(chain.transformed_observation_spec, outputs, **more)
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(
            f"TrainerConfig.algorithm_ctor built a {type(algorithm).__name__}. It must build an "
            "OnPolicyAlgorithm, an OffPolicyAlgorithm or a SupervisedAlgorithm.",
            "TrainerConfig.algorithm_ctor",
        )
    _check_actions(type(algorithm), outputs)
    return chain, algorithm


def _check_actions(kind: Any, spec: Nest) -> None:
    if not isinstance(spec, TensorSpec) and not getattr(kind, "takes_structured_actions", True):
        raise ConfigError(
            f"{kind.__name__} cannot take Dict or Tuple actions. Use PPOAlgorithm or "
            "ActorCriticAlgorithm. An algorithm of your own that can take them sets "
            "takes_structured_actions = True.",
            "TrainerConfig.algorithm_ctor",
        )


def _arguments(
    ctor: Callable[..., Algorithm], interface: Interface | DataFormat
) -> tuple[Nest, Nest, dict[str, Any]]:
    """The two specs that an algorithm is built from, and what else its constructor asks for."""
    parameters = inspect.signature(ctor).parameters
    if isinstance(interface, DataFormat):
        more = {"num_samples": interface.num_samples} if "num_samples" in parameters else {}
        return interface.input_spec, interface.target_spec, more
    specs = interface.observation_spec, interface.action_spec
    if "reward_spec" in parameters:
        return *specs, {"reward_spec": interface.reward_spec}
    if interface.reward_shape:
        raise ConfigError(
            f"the reward has shape {interface.reward_shape}, but the algorithm takes no "
            "`reward_spec`, so it needs a number. Combine the parts in a wrapper.",
            "create_environment.env_name",
        )
    return *specs, {}
