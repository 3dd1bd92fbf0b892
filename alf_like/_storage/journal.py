"""`journal.json`: each change to a run's configuration, written before it applies."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alf_like._config.reader import parse_configuration
from alf_like._config.statements import Configuration
from alf_like._storage.checkpoints import FORMAT_VERSION, check_format_version
from alf_like._storage.files import replace_text, to_json
from alf_like._storage.record import Change
from alf_like.core.errors import ConfigError
from alf_like.core.schedulers import Progress


@dataclasses.dataclass(frozen=True)
class Entry:
    """A change made when the run's counters stood at `iteration`, `env_steps`, `samples`.

    Attributes:
        source: `live.gin` or `resume`.
        changes: What changed, for people.
        bindings: The gin lines that win over the run's configuration from then on.
        released: The keys that follow the run's configuration again.
    """

    iteration: int
    env_steps: int
    source: str
    changes: list[str]
    bindings: list[str] = dataclasses.field(default_factory=list)
    released: list[str] = dataclasses.field(default_factory=list)
    samples: int = 0

    def is_due(self, progress: Progress) -> bool:
        made_at = (self.iteration, self.env_steps, self.samples)
        return made_at <= (progress.iteration, progress.env_steps, progress.samples)


def _key(line: str) -> str:
    return line.partition(" = ")[0]


class Journal:
    """Entries in the order of the run. After a kill, the last ones may still lie ahead of it.

    Attributes:
        num_applied: How many entries this process has acted on.
        seen: What has been taken from `live.gin`: the `sha256` of its text and its `save` value.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / "journal.json"
        self.entries: list[Entry] = []
        self.seen: dict[str, Any] = {}
        self.num_applied = 0
        if not self._path.exists():
            return
        try:
            content = json.loads(self._path.read_bytes())
            check_format_version(content, self._path)
            self.entries = [Entry(**entry) for entry in content["entries"]]
            self.seen = content["seen"]
        except ConfigError:
            raise
        except (ValueError, LookupError, TypeError):
            raise ConfigError(
                f"{self._path} is damaged. Restore it, or delete it to go on without the changes "
                "that it held."
            ) from None

    @property
    def has_entries_ahead(self) -> bool:
        return self.num_applied < len(self.entries)

    def take_due(self, progress: Progress) -> list[Entry]:
        first = self.num_applied
        while self.has_entries_ahead and self.entries[self.num_applied].is_due(progress):
            self.num_applied += 1
        return self.entries[first : self.num_applied]

    def overlay(self) -> Configuration:
        """The bindings that the applied entries put over the run's configuration."""
        lines: dict[str, str] = {}
        for entry in self.entries[: self.num_applied]:
            lines = {key: line for key, line in lines.items() if key not in entry.released}
            lines |= {_key(line): line for line in entry.bindings}
        return parse_configuration("\n".join(lines.values()), str(self._path), ())

    def add(
        self,
        progress: Progress,
        source: str,
        changes: Sequence[Change],
        bindings: Sequence[str] = (),
        released: Sequence[str] = (),
    ) -> None:
        """Put an applied entry at the present position. It wins over those that lie ahead."""
        keys = [change.key for change in changes] + [*map(_key, bindings), *released]
        described = list(map(str, changes))
        entry = Entry(
            progress.iteration,
            progress.env_steps,
            source,
            described,
            [*bindings],
            [] if bindings else keys,
            progress.samples,
        )
        ahead = [
            dataclasses.replace(e, bindings=[line for line in e.bindings if _key(line) not in keys])
            for e in self.entries[self.num_applied :]
        ]
        self.entries[self.num_applied :] = [entry, *ahead]
        self.num_applied += 1

    def move_to(self, root: Path) -> None:
        """The same folder, by another path."""
        self._path = root / self._path.name

    def write(self) -> None:
        entries = [vars(entry) for entry in self.entries]
        content = {"format_version": FORMAT_VERSION, "entries": entries, "seen": self.seen}
        replace_text(self._path, to_json(content))
