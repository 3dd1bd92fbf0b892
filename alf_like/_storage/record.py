"""`run.json`: what a folder's run is, and how another configuration differs from it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alf_like._config import gin_names, gin_session
from alf_like._config.reader import parse_configuration
from alf_like._config.statements import Configuration, to_text
from alf_like._storage.checkpoints import FORMAT_VERSION, CheckpointStore, check_format_version
from alf_like._storage.files import replace_text, to_json
from alf_like.core.errors import ConfigError

_PER_COMMAND = {"TrainerConfig.max_wall_time", "TrainerConfig.unused_bindings"}
_CALLBACKS, _TRACKERS = "TrainerConfig.callbacks", ("WandbLogger", "MlflowLogger")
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
        from_python: The keys of the bindings that Python gave. Earlier releases recorded few.
        code: A digest of each class that the user's script itself defines, by its name.
    """

    bindings: str
    defaults: str
    module_folders: list[str]
    seed: int
    compile: bool
    idle: list[str]
    start_sha256: str
    rules: int = 1
    from_python: list[str] | None = None
    code: dict[str, str] = dataclasses.field(default_factory=dict)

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
        configuration = parse_configuration(self.bindings, source, self.module_folders)
        return dataclasses.replace(configuration, code=self.code)

    def default_bindings(self) -> Configuration:
        return parse_configuration(self.defaults, "the run's stored defaults", ())

    def changes_in(self, other: RunRecord) -> list[Change]:
        """How `other` differs. Setting a value that was the default anyway is no change."""
        (old, old_defaults), (new, new_defaults) = self.values(), other.values()
        keys = (old.keys() - self.idle | new.keys()) - {*other.idle} - _PER_COMMAND
        if self.from_python is None:
            keys -= set(other.from_python or ()) - old.keys()
        changes = [
            Change(f"the code of {name}", digest, other.code[name])
            for name, digest in self.code.items()
            if other.code.get(name, digest) != digest
        ]
        for key in sorted(keys):
            before, after = (
                old.get(key, old_defaults.get(key, ...)),
                new.get(key, new_defaults.get(key, ...)),
            )
            if before != after:
                changes.append(
                    Change(key, *(_UNSET if v is ... else to_text(v) for v in (before, after)))
                )
        return changes

    def values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that were set, and the defaults, by key. A tracker makes no run another."""
        stored = self.configuration()
        stored.bindings = [b for b in stored.bindings if b.name not in _TRACKERS]
        bound = gin_session.plain_values(stored)
        callbacks = bound.pop(_CALLBACKS, [])
        if kept := [each for each in callbacks if getattr(each, "name", "") not in _TRACKERS]:
            bound[_CALLBACKS] = kept
        return bound, gin_session.plain_values(self.default_bindings()) | {_CALLBACKS: []}
