"""What a folder's run is, and whether a configuration may continue it."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from alf_like._config import gin_names, gin_session
from alf_like._config.reader import parse_configuration
from alf_like._config.statements import Binding, Configuration, to_text
from alf_like._storage.checkpoints import FORMAT_VERSION, CheckpointStore, check_format_version
from alf_like._storage.files import replace_text, to_json
from alf_like.core import _rules
from alf_like.core.errors import ConfigError
from alf_like.networks import Network, NormalProjectionNetwork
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
    "FrameStacker.stack_size",
    "TrainerConfig.initial_weights",
    "TrainerConfig.phases",
}
_PER_COMMAND = {"TrainerConfig.max_wall_time", "TrainerConfig.unused_bindings"}
_UNSET = "unset"


@dataclasses.dataclass(frozen=True)
class Change:
    key: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.key}: {self.old} -> {self.new}"

    @property
    def configurable(self) -> Any:
        """Gin's record of what the key configures, if that still exists."""
        try:
            return gin_names.lookup(self.key.rpartition("/")[2].rpartition(".")[0])
        except ConfigError:
            return None

    def _configures(self, *kinds: type) -> bool:
        target = self.configurable and self.configurable.wrapped
        return inspect.isclass(target) and issubclass(target, kinds)

    @property
    def is_another_experiment(self) -> bool:
        is_environment = self._configures(gymnasium.Env) and not self.key.startswith("eval/")
        return self.key in _IDENTITY or is_environment

    @property
    def is_of_phase_length(self) -> bool:
        return self.key.rpartition("/")[2] == "Phase.num_epochs"

    @property
    def is_structural(self) -> bool:
        chooses_network = self.key.endswith(("_network_ctor", "_network_cls", ".model_ctor"))
        is_phase = self.key.endswith(("Phase.frozen", "Phase.algorithm"))
        is_network = self._configures(Network, NormalProjectionNetwork, InitialWeights)
        return self.key in _STRUCTURE or chooses_network or is_phase or is_network


def refuse(changes: Sequence[Change], reason: str) -> ConfigError:
    listed = "".join(f"\n    {change}" for change in changes)
    return ConfigError(f"{reason}{listed}", changes[0].key if changes else None)


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The contents of `run.json`, which each checkpoint repeats.

    Attributes:
        bindings: What the user set, as gin text, seed included.
        defaults: The values that the other parameters took, as gin text.
        module_folders: Where the user's modules were.
        compile: What `TrainerConfig.compile` came to.
        idle: The keys of the bindings that have no effect.
        start_sha256: A digest of the algorithm's buffers and scalar parameters, as they are built.
        rules: The version of the platform's rules that the run began under, and keeps.
    """

    bindings: str
    defaults: str
    module_folders: list[str]
    seed: int
    compile: bool
    idle: list[str]
    start_sha256: str
    rules: int = 1

    @classmethod
    def read(cls, root: Path) -> RunRecord | None:
        """The record of the run in `root`, if there is one."""
        path = root / "run.json"
        try:
            content = json.loads(path.read_bytes())
            check_format_version(content, path)
            return cls(**content["run"])
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            newest = next(CheckpointStore(root).readable(), None)
            return None if newest is None else cls(**newest.manifest["run"])

    def write(self, root: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "run": vars(self)}
        replace_text(root / "run.json", to_json(content))
        replace_text(root / "configured.gin", self.complete_text)

    @property
    def complete_text(self) -> str:
        lines = self.bindings.splitlines(keepends=True)
        bindings = "".join(
            f"# No effect: {line}" if line.partition(" = ")[0] in self.idle else line
            for line in lines
        )
        return f"# Set for this run.\n{bindings}\n# Left at their defaults.\n{self.defaults}"

    def configuration(self, source: str = "the run's stored configuration") -> Configuration:
        return parse_configuration(self.bindings, source, self.module_folders)

    def default_bindings(self) -> Configuration:
        return parse_configuration(self.defaults, "the run's stored defaults", ())

    def changes_in(self, other: RunRecord) -> list[Change]:
        """How `other` differs. Setting a value that was the default anyway is no change."""
        (old, old_defaults), (new, new_defaults) = self._values(), other._values()
        changes = []
        for key in sorted((old.keys() - self.idle | new.keys()) - {*other.idle} - _PER_COMMAND):
            before, after = (
                old.get(key, old_defaults.get(key, ...)),
                new.get(key, new_defaults.get(key, ...)),
            )
            if before != after:
                changes.append(
                    Change(key, *(_UNSET if v is ... else to_text(v) for v in (before, after)))
                )
        return changes

    def _values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        bound = gin_session.plain_values(self.configuration())
        return bound, gin_session.plain_values(self.default_bindings())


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
    switched_off: Callable[[str], str | None] = lambda key: None,
) -> RunRecord:
    """The record of gin's present bindings, and of what Python code gave `config`."""
    configuration = gin_session.current_configuration()
    configuration.bindings = [binding for binding in configuration.bindings if binding.key != _SEED]
    given = config._given | {"random_seed": seed}
    configuration.bindings += _config_bindings(given, {b.key for b in configuration.bindings})
    resolved = {f.name: getattr(config, f.name) for f in dataclasses.fields(config)}
    resolved = {k: v for k, v in resolved.items() if not switched_off(f"TrainerConfig.{k}")}
    resolved["num_iterations"] = config._given.get("num_iterations")  # Not the sum of the phases.
    bound = {binding.key for binding in configuration.bindings} | {"TrainerConfig.root_dir"}
    defaults = _config_bindings(resolved, bound) + [
        binding for binding in gin_session.operative_defaults() if binding.name != "TrainerConfig"
    ]
    texts = str(configuration), str(Configuration(bindings=defaults))
    folders = configuration.module_folders
    return RunRecord(*texts, folders, seed, compiles, list(idle), start_sha256, _rules.version())
