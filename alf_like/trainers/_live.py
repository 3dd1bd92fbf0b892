"""Applies the bindings in `live.gin` to the running job.

A binding takes effect through a *twin*: a second agent, built under the new configuration, whose
hyperparameters are copied into the real one. So whatever reaches a `Hyperparameter` can be changed,
in users' algorithms too, and compiled code sees it as it sees a schedule.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from alf_like._config import gin_names, gin_session
from alf_like._config.audit import giving_argument
from alf_like._config.reader import MAX_FILE_BYTES, read_configuration
from alf_like._config.statements import Binding, Configuration, references, to_text
from alf_like._runtime.samplers import attach_sampler
from alf_like._runtime.schedules import Schedules
from alf_like._storage.record import Change
from alf_like.core import _ranks
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.core.hyperparameter import Hyperparameter
from alf_like.core.schedulers import _LIMITS, Scheduler
from alf_like.trainers._ending import THRESHOLD_SETTINGS, Threshold
from alf_like.trainers._parts import Parts
from alf_like.trainers._resume.changes import is_another_experiment, is_phase_length, is_structural
from alf_like.trainers._resume.plan import budget_of
from alf_like.trainers._session import Session
from alf_like.trainers.config import TrainerConfig

_log = logging.getLogger(__name__)

# The file must stay the same for this long, so that one that is being written is not read.
_SETTLE_SECONDS = 0.6
_SAVE = "save"
_LIVE_SETTINGS = (
    *_LIMITS,
    *THRESHOLD_SETTINGS,
    "max_wall_time",
    "num_checkpoints",
    "checkpoint_interval_seconds",
    "keep_checkpoints",
    "eval_interval",
    "num_eval_episodes",
    "epsilon_greedy",
    "summary_interval",
    "min_free_memory_mb",
)


@dataclasses.dataclass(frozen=True)
class _Outcome:
    """All that can change while running: `TrainerConfig` settings and hyperparameters' sources."""

    settings: dict[str, Any]
    sources: dict[str, Any]
    constants: dict[str, Any]  # The agent's plain numbers, which cannot change.

    def differences(self, other: _Outcome) -> set[str]:
        ours, theirs = self.settings | self.sources, other.settings | other.sources
        return {name for name in ours if repr(ours[name]) != repr(theirs[name])}


class LiveChanges:
    """Changes the session's `config` in place. `on_change` gets the description of each change."""

    def __init__(
        self,
        session: Session,
        parts: Parts,
        schedules: Schedules,
        on_change: Callable[[list[str]], None],
    ) -> None:
        self._session, self._journal = session, session.journal
        self._path = session.root / "live.gin"
        self._config = session.config
        self._record, self._base = session.record, session.record.configuration()
        self._agent, self._schedules, self._progress = parts.agent, schedules, session.progress
        self._metric_tags = parts.metric_tags
        self._on_change = on_change
        self._stamp: tuple[int, ...] | None = None
        self._read_at: float | None = None

    def catch_up(self) -> None:
        """At the start: take the changes made so far, under those of this very command."""
        journal, changes, stored = self._journal, self._session.changes, self._session.start.stored
        self._schedules.refresh()
        journal.take_due(self._progress)
        overlay = journal.overlay()
        # A limit on the time belongs to the command that it was given to.
        released = [b.key for b in overlay.bindings if b.key == "TrainerConfig.max_wall_time"]
        if changes and overlay.bindings and stored is not None:
            released += self._masking(overlay, stored.configuration())
        if changes or released:
            journal.add(self._progress, "resume", changes, released=released)
        if journal.overlay().bindings:
            self._apply(self._outcome(journal.overlay()))

    def _masking(self, overlay: Configuration, earlier_base: Configuration) -> list[str]:
        """The keys of `overlay` that would hide what the command has changed."""
        nothing = Configuration()
        changed = self._outcome(nothing, earlier_base).differences(self._outcome(nothing))
        with_all, keys = self._outcome(overlay), []
        for binding in overlay.bindings:
            others = Configuration(bindings=[b for b in overlay.bindings if b is not binding])
            with contextlib.suppress(ConfigError):  # The others need it, and go or stay as one.
                if self._outcome(others).differences(with_all) & changed:
                    keys.append(binding.key)
        return keys

    def replay(self) -> None:
        """Make again, at the same point of the run, the changes that a kill took back."""
        for entry in self._journal.take_due(self._progress):
            if entry.bindings or entry.released:
                self._change(self._outcome(self._journal.overlay()), entry.changes)

    def poll(self) -> bool:
        """Act on `live.gin` if it has changed. Returns whether it asks for a checkpoint.

        Rank 0 reads the file, and the others take its journal.
        """
        ranks, journal = _ranks.current(), self._journal
        count = len(journal.entries)
        asks_for_save = ranks.is_first and self._poll_file()
        news = journal.entries if len(journal.entries) != count else None
        asks_for_save, news = ranks.first((asks_for_save, news))
        if news is not None and not ranks.is_first:
            journal.entries = news
            self.replay()
        return asks_for_save

    def _poll_file(self) -> bool:
        try:
            status = self._path.stat()
        except OSError:
            if self._journal.seen and self._stamp is not None:
                self._journal.seen = {}  # The same file may come back, and ask for another save.
            self._stamp = None
            return False
        stamp = (status.st_mtime_ns, status.st_size, status.st_ino)
        if stamp != self._stamp:
            self._stamp, self._read_at = stamp, time.monotonic() + _SETTLE_SECONDS
        if self._read_at is None or time.monotonic() < self._read_at:
            return False
        self._read_at = None
        try:
            return self._take_file()
        except Exception as error:  # No edit may end the run, whatever code it makes fail.
            cause = error.message if isinstance(error, ConfigError) else repr(error)
            _log.warning("Ignoring %s, as a whole: %s", self._path, cause)
            return False

    def _take_file(self) -> bool:
        with self._path.open("rb") as file:
            digest = hashlib.sha256(file.read(4 * MAX_FILE_BYTES)).hexdigest()
        journal = self._journal
        if digest == journal.seen.get("sha256"):
            _log.info(
                "%s has been applied already. For another save, change its value.", self._path
            )
            return False
        edit = read_configuration([str(self._path)])
        save = next((b.value for b in reversed(edit.bindings) if b.key == _SAVE), None)
        edit.bindings = [binding for binding in edit.bindings if binding.key != _SAVE]
        lines = self._canonical(edit)
        # A line that stands as it did is no request, or it would undo a later command line.
        fresh = [b for b in lines if str(b) not in journal.seen.get("lines", ())]
        changes = self._changes(fresh)
        changed = [b for b in fresh if b.key in {change.key for change in changes}]
        outcome = self._checked_outcome(changed, changes) if changed else None
        asks_for_save = bool(save) and to_text(save) != journal.seen.get(_SAVE)
        before = list(journal.entries), journal.num_applied, journal.seen
        journal.seen = {"sha256": digest, _SAVE: to_text(save), "lines": list(map(str, lines))}
        if changed:
            journal.add(self._progress, "live.gin", changes, list(map(str, changed)))
        try:
            journal.write()
        except OSError:
            journal.entries, journal.num_applied, journal.seen = before
            raise
        if outcome is not None:
            self._change(outcome, list(map(str, changes)))
        return asks_for_save

    def _canonical(self, edit: Configuration) -> list[Binding]:
        """The edit's bindings, checked, and named as in the run's stored configuration."""
        if edit.imports:
            raise ConfigError(
                f"{next(iter(edit.imports.values()))}: a running job imports nothing."
            )
        whole = self._base + self._journal.overlay() + edit
        with gin_session.activated(whole):
            canonical = {b.key: b for b in gin_session.current_configuration().bindings}
        found = {}
        for binding in edit.bindings:
            name = binding.name
            if binding.parameter:
                name = gin_names.short_name(gin_names.lookup(name))
            key = dataclasses.replace(binding, name=name).key
            found[key] = dataclasses.replace(canonical[key], where=binding.where)
        return list(found.values())

    def _changes(self, bindings: Sequence[Binding]) -> list[Change]:
        current = self._record.default_bindings() + self._base + self._journal.overlay()
        old = {binding.key: binding.value for binding in current.bindings}
        return [
            Change(b.key, to_text(old[b.key]) if b.key in old else "unset", to_text(b.value))
            for b in bindings
            if old.get(b.key, ...) != b.value
        ]

    def _checked_outcome(self, bindings: list[Binding], changes: list[Change]) -> _Outcome:
        overlay, old = self._journal.overlay(), gin_session.plain_values(self._base)
        for binding, change in zip(bindings, changes):
            is_fixed = (
                is_structural(change) or is_another_experiment(change) or is_phase_length(change)
            )
            if is_fixed or _parts(binding.value) not in ([], _parts(old.get(binding.key))):
                raise ConfigError(f"{binding.where}: {binding.key} cannot change while running.")
        outcome = self._outcome(overlay + Configuration(bindings=bindings))
        Threshold.of(outcome.settings).check(self._metric_tags)
        for binding in bindings:
            others = [other for other in bindings if other is not binding]
            try:
                without = self._outcome(overlay + Configuration(bindings=others))
            except ConfigError:
                continue  # The others need it.
            if without.constants != outcome.constants:
                raise ConfigError(
                    f"{binding.where}: {binding.key} sets a value that is no Hyperparameter. Stop "
                    "the run, and resume it with this binding."
                )
            if not without.differences(outcome):
                remedy = "Check its scope, or stop the run and resume it with this binding."
                if whole := giving_argument(self._base.bindings, binding):
                    remedy = f"`{whole}` wins over it. Write that line with the new value."
                raise ConfigError(
                    f"{binding.where}: {binding.key} changes nothing that a running job can "
                    f"change. {remedy}"
                )
        return outcome

    def _outcome(self, overlay: Configuration, base: Configuration | None = None) -> _Outcome:
        callbacks = Binding("", "TrainerConfig", "callbacks", ())
        whole = (base or self._base) + overlay + Configuration(bindings=[callbacks])
        with gin_session.activated(whole), isolated_streams(seed=0):
            config = TrainerConfig()  # type: ignore[call-arg]
            twin = config._agent(self._agent.interface, self._agent.device)
            attach_sampler(twin, config.sampler_ctor if hasattr(self._agent, "sampler") else None)
            schedules = Schedules(twin, budget_of(config), config._bounded_optimizers)
            schedules.check_followers(self._metric_tags)
            sources = {tag: h.source for tag, h in schedules.by_tag.items()}
        if sources.keys() != self._schedules.by_tag.keys():
            raise ConfigError("it changes the structure of the algorithm.")
        constants = {
            f"{path}.{name}": repr(value)
            for path, module in twin.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, int | float) and not isinstance(module, Hyperparameter)
        }
        settings = {name: getattr(config, name) for name in _LIVE_SETTINGS}
        return _Outcome(settings, sources, constants)

    def _change(self, outcome: _Outcome, description: list[str]) -> None:
        before = copy.copy(self._progress)
        self._apply(outcome)
        self._on_change(description)
        self._schedules.log_jumps(before)

    def _apply(self, outcome: _Outcome) -> None:
        vars(self._config).update(outcome.settings)
        new = budget_of(self._config)
        vars(self._progress).update({limit: getattr(new, limit) for limit in _LIMITS})
        for tag, source in outcome.sources.items():
            self._schedules.by_tag[tag]._configure(source)
        self._schedules.refresh()


def _parts(value: Any) -> list[str]:
    """The names of all that `value` refers to, but for schedulers."""
    targets = ((r.scoped_name, gin_names.lookup(r.name).wrapped) for r in references(value))
    return [name for name, t in targets if not (inspect.isclass(t) and issubclass(t, Scheduler))]
