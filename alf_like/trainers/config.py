"""`TrainerConfig`: everything about a run that is not the algorithm or the environment.

The parts of the platform declare their own settings, and it derives from those declarations.
"""

import copy
import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import torch

from alf_like._config import gin_names
from alf_like._config.settings import by_algorithm, fallbacks_of
from alf_like._distributed.actors.rollouts import ActorSettings
from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import LearnerSettings
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.replay_settings import ReplaySettings
from alf_like._runtime.rollout import RolloutSettings
from alf_like.algorithms.base import Algorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core._configurable import configurable
from alf_like.core.checks import Count, Fraction, NonNegative, Positive, PositiveCount, Range
from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.hyperparameter import ScheduledFraction
from alf_like.core.schedulers import Scheduler
from alf_like.data._loading.settings import DataSettings
from alf_like.data.transformers import DataTransformer
from alf_like.optimizers import Optimizer
from alf_like.trainers.callbacks import Callback
from alf_like.trainers.initial_weights import InitialWeights
from alf_like.trainers.phase import Phase

_TransformerCtor = Callable[..., DataTransformer]


class _KnowingItsArguments:
    _passed: dict[str, Any]

    def __new__(cls, *args: Any, **passed: Any) -> Self:
        self = super().__new__(cls)
        self._passed = passed  # Here, gin has not added its own yet.
        return self


@dataclasses.dataclass(kw_only=True)
class _RunSettings(_KnowingItsArguments):
    algorithm_ctor: Callable[..., Algorithm]
    root_dir: str | os.PathLike[str] = "runs/run"
    ml_type: Literal["rl", "sl"] | None = None
    random_seed: Annotated[int, Range(0, 2**63)] | None = None
    num_iterations: Count | None = None
    num_env_steps: Count | None = None
    num_episodes: Count | None = None
    stop_metric: str = "eval/Metrics/AverageReturn"
    stop_above: float | None = None
    stop_below: float | None = None
    max_wall_time: Positive | None = None
    device: str = "cpu"
    deterministic: bool = False
    num_threads: Annotated[int, Range(1, 1024)] = 1
    compile: Literal["auto", True, False] = "auto"
    initial_weights: InitialWeights | Sequence[InitialWeights] = ()
    unused_bindings: Literal["error", "warn"] = "error"
    min_free_memory_mb: NonNegative = 200
    rank_timeout: Positive = 600.0
    mini_batch_size: Annotated[int, Range(1, 10_000_000)] = by_algorithm(64)
    data_transformer_ctor: _TransformerCtor | Sequence[_TransformerCtor] = by_algorithm(())
    phases: Sequence[Phase] = ()


@dataclasses.dataclass(kw_only=True)
class _RLSettings(ActorSettings, PrioritySettings, ReplaySettings, RolloutSettings):
    demonstration_ratio: ScheduledFraction = 0.25
    env_attributes: Mapping[str, float | Scheduler] | None = None
    num_eval_episodes: PositiveCount = 10
    max_eval_episode_steps: PositiveCount | None = None
    epsilon_greedy: Fraction = 0.0
    opponent: Callable[..., Any] | None = None


def _check_default(key: str) -> None:
    name, _, parameter = key.rpartition(".")
    try:
        known = inspect.signature(gin_names.lookup(name).wrapped).parameters.keys()
    except ConfigError as error:
        raise ConfigError(f"the algorithm's defaults have '{key}': {error.message}") from None
    allowed = fallbacks_of(TrainerConfig).keys() if name == "TrainerConfig" else known
    if parameter not in allowed:
        advice = _suggest(parameter, allowed) if parameter not in known else ""
        raise ConfigError(
            f"the algorithm's defaults cannot set '{key}'."
            + (advice or f" Of {name} they can set: {', '.join(allowed)}.")
        )


@configurable(denylist=["root_dir"])
@dataclasses.dataclass(kw_only=True)
class TrainerConfig(LearnerSettings, DataSettings, _RLSettings, _RunSettings):
    """The settings of a run. docs/reference/settings.md explains each.

    A training setting that is None takes the algorithm's default.
    """

    num_checkpoints: PositiveCount = 10
    checkpoint_interval_seconds: Positive | None = 900.0
    keep_checkpoints: Annotated[int, Range(2)] | None = by_algorithm(None)
    evaluate: bool = True
    eval_interval: PositiveCount | None = None
    summary_interval: PositiveCount | None = by_algorithm(None)
    profiling: bool = False
    callbacks: Sequence[Callback | Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        self._unset = [name for name in fallbacks_of(self) if getattr(self, name) is None]
        ctor = getattr(self.algorithm_ctor, "func", self.algorithm_ctor)
        self._take_defaults(getattr(ctor, "defaults", {}))
        self._is_supervised = self.ml_type == "sl"
        if self.ml_type is None and inspect.isclass(ctor):
            self._is_supervised = issubclass(ctor, SupervisedAlgorithm)
        elif self.ml_type is None:
            self._is_supervised = bool(self.data_ctor) and not any(p.algorithm for p in self.phases)
        base = SupervisedAlgorithm if self._is_supervised else Algorithm
        self._algorithm_class: type[Algorithm] = ctor if isinstance(ctor, type) else base
        self.phases = type(self.phases)(map(copy.copy, self.phases))  # type: ignore[call-arg]
        for number, phase in enumerate(self.phases, 1):
            is_taken = phase.name in ("", *(other.name for other in self.phases[: number - 1]))
            phase.name = f"{phase.name or 'phase'}_{number}" if is_taken else phase.name
        lengths = [phase.num_epochs or 0 for phase in self.phases]
        if self._is_supervised and self.num_iterations is None and lengths and all(lengths):
            self.num_iterations = sum(lengths)
        self._as_built = dict(vars(self))

    def _from_python(self) -> dict[str, Any]:
        """The settings that were passed or have been assigned since, by their gin keys."""
        found = {}
        for field in dataclasses.fields(TrainerConfig):
            name, value = field.name, getattr(self, field.name)
            if value is not self._as_built[name]:
                found[name] = value
            elif self._passed.get(name, field.default) is not field.default:
                found[name] = self._passed[name] if name == "phases" else value
        return {f"TrainerConfig.{name}": v for name, v in found.items() if name != "root_dir"}

    @property
    def _bounded_optimizers(self) -> list[Optimizer]:
        return [phase.optimizer for phase in self.phases if phase.optimizer and phase._length]

    def _agent(self, interface: Any, device: torch.device) -> Agent:
        optimizers = {phase.name: phase.optimizer for phase in self.phases if phase.optimizer}
        ctors, settings = self._transformer_ctors, self._scheduled_settings
        attributes = self.env_attributes
        return Agent(
            interface, self.algorithm_ctor, ctors, device, settings, optimizers, attributes
        )

    def _take_defaults(self, defaults: dict[str, Any]) -> None:
        """Fill the unset training settings. Done again once the algorithm's class is known."""
        self._algorithm_defaults = defaults
        for key in defaults:
            _check_default(key)
        fallbacks = fallbacks_of(self)
        for name in self._unset:
            setattr(self, name, defaults.get(f"TrainerConfig.{name}", fallbacks[name]))
        if self.clear_replay_buffer is None:
            self.clear_replay_buffer = self.whole_replay_buffer_training

    @property
    def _transformer_ctors(self) -> Sequence[_TransformerCtor]:
        ctors = self.data_transformer_ctor or ()
        return [ctors] if callable(ctors) else ctors

    def _sources(self, setting: str) -> Sequence[Any]:
        sources = getattr(self, setting)
        return sources if isinstance(sources, list | tuple) else [sources]

    @property
    def _scheduled_settings(self) -> dict[str, Any]:
        """Those that are in use, of the settings that take a scheduler."""
        names = ["demonstration_ratio"] if self._sources("demonstrations") else []
        if names or self.priority_replay:
            names += ["priority_replay_alpha", "priority_replay_beta"]
        values = {name: getattr(self, name) for name in names}
        has_only_demonstrations = "demonstration_ratio" in names and self.replay_buffer_length == 0
        return values | {"demonstration_ratio": 1.0} if has_only_demonstrations else values
