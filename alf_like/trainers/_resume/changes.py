"""Which changes to its configuration a stored run can take."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import Any

import gymnasium

from alf_like._config import gin_session
from alf_like._config.statements import IN_PYTHON, Binding, Configuration
from alf_like._storage.checkpoints import CheckpointStore
from alf_like._storage.record import Change, RunRecord, refuse
from alf_like.core import _rules
from alf_like.networks import Network
from alf_like.trainers.config import TrainerConfig
from alf_like.trainers.initial_weights import InitialWeights

_SEED = "TrainerConfig.random_seed"
_IDENTITY = {_SEED, "TrainerConfig.algorithm_ctor", "TrainerConfig.data_ctor"} | {
    f"create_environment.{name}"
    for name in ("env_name", "env_kwargs", "gym_env_wrappers", "max_episode_steps")
}
_STRUCTURE = {
    "TrainerConfig.data_transformer_ctor",
    "TrainerConfig.use_rollout_state",
    "TrainerConfig.update_counter_every_mini_batch",
    "create_environment.num_parallel_environments",
    "create_environment.info_keys",
    "create_environment.agent_groups",
    "create_environment.global_state",
    "FrameStacker.stack_size",
    "TrainerConfig.initial_weights",
    "TrainerConfig.phases",
}


def _configures(change: Change, *kinds: type) -> bool:
    target = change.configurable and change.configurable.wrapped
    return inspect.isclass(target) and issubclass(target, kinds)


def is_another_experiment(change: Change) -> bool:
    is_environment = _configures(change, gymnasium.Env) and not change.key.startswith("eval/")
    return change.key in _IDENTITY or is_environment


def is_phase_length(change: Change) -> bool:
    return change.key.rpartition("/")[2] in ("Phase.num_epochs", "Phase.num_updates")


def is_structural(change: Change) -> bool:
    chooses_network = change.key.endswith(("_network_ctor", "_network_cls", ".model_ctor"))
    is_phase = change.key.endswith(("Phase.frozen", "Phase.algorithm"))
    is_network = _configures(change, Network, InitialWeights)
    return change.key in _STRUCTURE or chooses_network or is_phase or is_network


def check_changes(
    root: Path, stored: RunRecord, wanted: RunRecord, environment_selectors: Set[str]
) -> list[Change]:
    """The changes to a run that is about to resume. Refuses those that cannot be applied."""
    changes = stored.changes_in(wanted)
    fixed = [
        change
        for change in changes
        if is_structural(change)
        or (
            getattr(change.configurable, "selector", None) in environment_selectors
            and not change.key.startswith("eval/")
        )
    ]
    if not fixed and stored.start_sha256 != wanted.start_sha256:
        # They set a starting value, which the checkpoint would overwrite.
        fixed = [change for change in changes if not change.key.startswith("TrainerConfig.")]
    if fixed and CheckpointStore(root).folders():
        raise refuse(
            fixed,
            f"the run in {root} cannot take these changes. Undo them, or use a new --root_dir:",
        )
    return changes


def _config_bindings(values: dict[str, Any], skip: set[str]) -> list[Binding]:
    found = (
        gin_session.writable_binding("", "TrainerConfig", name, value)
        for name, value in values.items()
        if f"TrainerConfig.{name}" not in skip
    )
    return [binding for binding in found if binding is not None]


def current_record(
    config: TrainerConfig,
    seed: int,
    compiles: bool = False,
    idle: Sequence[str] = (),
    start_sha256: str = "",
    why_unused: Callable[[str], str | None] = lambda key: None,
) -> RunRecord:
    """The record of gin's present bindings, among which are those that Python gave."""
    configuration = gin_session.current_configuration()
    configuration.bindings = [binding for binding in configuration.bindings if binding.key != _SEED]
    configuration.bindings.append(Binding("", "TrainerConfig", "random_seed", seed))
    resolved = {f.name: getattr(config, f.name) for f in dataclasses.fields(config)}
    resolved = {k: v for k, v in resolved.items() if not why_unused(f"TrainerConfig.{k}")}
    resolved["num_iterations"] = None  # Unless it is bound, and never the sum of the phases.
    bound = {binding.key for binding in configuration.bindings} | {"TrainerConfig.root_dir"}
    defaults = _config_bindings(resolved, bound) + [
        binding for binding in gin_session.operative_defaults() if binding.name != "TrainerConfig"
    ]
    return RunRecord(
        str(configuration),
        str(Configuration(bindings=defaults)),
        configuration.module_folders,
        seed,
        compiles,
        list(idle),
        start_sha256,
        _rules.version(),
        [binding.key for binding in gin_session.session().bindings if binding.where == IN_PYTHON],
        configuration.code,
    )
