"""A user's algorithm, with its networks and optimizers, moved onto the tiny tasks."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium

from alf_like._config import gin_names, gin_session
from alf_like._config.statements import Binding, Configuration, Reference
from alf_like.core._configurable import using_defaults
from alf_like.core.errors import ConfigError
from alf_like.core.nest import flatten
from alf_like.environments import create_environment
from alf_like.networks import TargetNetwork
from alf_like.trainers import RLTrainer, Run, TrainerConfig
from alf_like.trainers._parts import Parts
from alf_like.trainers._resume.plan import Start
from alf_like.trainers._session import Session
from alf_like.trainers._stages.stage import Hooks
from alf_like.workflow._probe import tasks

GAMMA = 0.5
_MOST_UPDATES, _MOST_STEPS = 6000, 300_000  # For each task.
_DISCOUNTS = ("gamma", "discount", "discount_factor")
# Targets that are meant for long runs are made quicker. One that is as good as still is left so.
_PERIOD, _ENDLESS_PERIOD, _LEAST_TAU = 50, 20_000, 0.005
_SUPPORT = {"min_value": -3.0, "max_value": 3.0}  # For a head whose own cannot hold 0 to 2.
_TRAINER_LIMITS = {
    "initial_collect_steps": 500,
    "replay_buffer_length": 2000,
    "mini_batch_size": 128,
}
_MOST_ENVIRONMENTS = 16
_KEPT_SETTINGS = (
    *("algorithm_ctor", "ml_type", "compile", "enable_amp", "unroll_length", "unroll_with_grad"),
    *("use_rollout_state", "num_updates_per_train_iter", "mini_batch_length"),
    *("whole_replay_buffer_training", "clear_replay_buffer", "data_transformer_ctor"),
    *("priority_replay", *(f"priority_replay_{n}" for n in ("alpha", "beta", "eta", "eps"))),
    *_TRAINER_LIMITS,
)
_REWARD_TRANSFORMERS = ("RewardScaling", "RewardClipping", "RewardNoise", "RewardNormalizer")


def _setting(name: str, value: Any, of: str = "TrainerConfig") -> Binding:
    return Binding("", of, name, value, "the probe")


def _is_kept(binding: Binding) -> bool:
    if binding.name == "TrainerConfig":
        return binding.parameter in _KEPT_SETTINGS
    if binding.name == "create_environment":
        return binding.key == "create_environment.num_parallel_environments"
    return binding.parameter not in ("conv_layer_params", "intrinsic_reward_ctor")


def _without_reward_transformers(binding: Binding) -> Binding:
    if binding.key != "TrainerConfig.data_transformer_ctor" or binding.value is None:
        return binding
    given = binding.value if isinstance(binding.value, list | tuple) else [binding.value]
    kept = [
        each
        for each in given
        if not (isinstance(each, Reference) and each.scoped_name.endswith(_REWARD_TRANSFORMERS))
    ]
    return dataclasses.replace(binding, value=kept)


class _Trainer(RLTrainer):
    _is_quiet = True

    def _build(self, session: Session, hooks: Hooks) -> Parts:
        parts = super()._build(session, hooks)
        for target in (m for m in parts.agent.modules() if isinstance(m, TargetNetwork)):
            if target._period <= _ENDLESS_PERIOD:
                target._period = min(target._period, _PERIOD)
            tau = target.target_update_tau
            if isinstance(tau.source, float) and tau.source > 0:
                tau._configure(max(tau.source, _LEAST_TAU))
        return parts


class Subject:
    """
    Attributes:
        obstacle: Why the tiny tasks do not suit the algorithm. It then keeps its own environment.
        knows_discount: Whether gin could set the discount to `GAMMA`.
        iterations: The budget for a task.
        warnings: What the latest run has logged as such.
    """

    def __init__(self, given: Configuration) -> None:
        with gin_session.activated(given):
            config = TrainerConfig()  # type: ignore[call-arg]
            if config._is_supervised:
                raise ConfigError("probe is for reinforcement learning. Try `train --check`.")
            if config._algorithm_class.only_imitates:
                raise ConfigError("probe's tasks are learned from rewards. Try `train --check`.")
            self._seed = config.random_seed or 0
            whole = gin_session.current_configuration()
            places = {binding.key: binding.where for binding in gin_session.session().bindings}
            kinds = self._action_kinds(whole, config)
        whole.bindings = [
            dataclasses.replace(b, where=places.get(b.key, "")) for b in whole.bindings
        ]
        kept = [_without_reward_transformers(b) for b in whole.bindings if _is_kept(b)]
        self._base, self.obstacle = dataclasses.replace(whole, bindings=kept), ""
        self.warnings: list[str] = []
        for self.is_discrete in kinds:
            try:
                self._examine()
                return
            except ConfigError as error:
                refusal = error.message
            except Exception as error:  # If that is no matter of the task, it comes again below.
                refusal = f"{type(error).__name__}: {error}"
        own = [b for b in whole.bindings if b.name != "TrainerConfig" or _is_kept(b)]
        self._base, self.obstacle = dataclasses.replace(whole, bindings=own), refusal
        self._examine()

    @staticmethod
    def _action_kinds(whole: Configuration, config: TrainerConfig) -> list[bool]:
        """Whether to try discrete actions or continuous ones: as in the configured environment."""
        if not any(binding.key == "create_environment.env_name" for binding in whole.bindings):
            return [True, False]
        make: Any = create_environment
        with using_defaults(config._algorithm_defaults), make(max_batch_size=1) as environment:
            return [flatten(environment.action_spec())[0].is_discrete]

    def _examine(self) -> None:
        """Build it once, to see what there is to cut down."""
        with (
            self._trainer("constant", {}, Path("probe")) as trainer,
            trainer._new_session() as session,
        ):
            with session.building(Start(self._seed)):
                parts = trainer._build(session, Hooks())
            added = list(self._cuts())
        config, agent = trainer.config, parts.agent
        self.knows_discount = any(binding.parameter in _DISCOUNTS for binding in added)
        self.has_memory = bool(
            flatten(agent.algorithm.initial_state(1)) or agent.transformers.history
        )
        size = min(agent.algorithm.num_environments, _MOST_ENVIRONMENTS)
        added.append(_setting("num_parallel_environments", size, "create_environment"))
        steps, updates = size * (config.unroll_length or 1), 1.0
        if parts.buffer is not None:
            limits = {
                n: min(getattr(config, n) or most, most) for n, most in _TRAINER_LIMITS.items()
            }
            limits["initial_collect_steps"] *= bool(config.initial_collect_steps)
            limits["replay_buffer_length"] = max(limits["replay_buffer_length"], steps // size)
            added += [_setting(name, value) for name, value in limits.items()]
            updates = config.num_updates_per_train_iter or 1
            if config.whole_replay_buffer_training:
                updates *= math.ceil(
                    steps / parts.buffer.window.num_trained / limits["mini_batch_size"]
                )
        self.updates_per_iteration = updates
        self.iterations = math.ceil(min(_MOST_UPDATES / updates, _MOST_STEPS / steps))
        self._base.bindings += added

    def _cuts(self) -> Iterator[Binding]:
        values = gin_session.plain_values(
            Configuration(bindings=gin_session.operative_defaults()) + self._base
        )
        for (scope, selector), parameters in gin_session.calls().items():
            record = gin_names.lookup(selector)
            if inspect.isclass(record.wrapped) and issubclass(record.wrapped, gymnasium.Env):
                continue
            own = Binding(scope, gin_names.short_name(record), "", None, "the probe")
            changes = dict.fromkeys(parameters & set(_DISCOUNTS), GAMMA)
            if parameters >= _SUPPORT.keys():
                keys = ((f"{own.key}.{end}", f"{own.name}.{end}") for end in _SUPPORT)
                low, high = (values.get(scoped, values.get(plain)) for scoped, plain in keys)
                if low is not None and high is not None and (low > 0 or high < 2):
                    changes |= _SUPPORT
            yield from (dataclasses.replace(own, parameter=n, value=v) for n, v in changes.items())

    @contextlib.contextmanager
    def _trainer(self, task: str, settings: dict[str, Any], root: Path) -> Iterator[RLTrainer]:
        usual = {"random_seed": self._seed, "evaluate": False, "num_checkpoints": 1}
        usual |= {"summary_interval": 10**6, "num_iterations": 1, "unused_bindings": "warn"}  # type: ignore[dict-item]
        added = [_setting(name, value) for name, value in (usual | settings).items()]
        ctor: Any = create_environment
        if not self.obstacle:
            arguments = {"kind": task, "is_discrete": self.is_discrete}
            ctor = functools.partial(create_environment, tasks.ENV_NAME, env_kwargs=arguments)
        with gin_session.activated(self._base + Configuration(bindings=added)):
            yield _Trainer(TrainerConfig(root_dir=root), ctor)  # type: ignore[call-arg]

    def train(
        self, task: str, root: Path, after_iteration: Callable[[Any], None], **settings: Any
    ) -> Run:
        self.warnings = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.warnings.append(record.getMessage())  # type: ignore[method-assign]
        with self._trainer(task, settings, root) as trainer:
            trainer.config.callbacks = [after_iteration]
            logging.getLogger("alf_like").addHandler(handler)
            try:
                return trainer.train()
            finally:
                logging.getLogger("alf_like").removeHandler(handler)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="alf_like-") as folder:
        yield Path(folder)
