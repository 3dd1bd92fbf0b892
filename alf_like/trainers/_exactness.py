"""Whether a resumed run goes on as an unbroken one would, and if not, why."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable
from typing import Any

from alf_like._capture.guard.python_state import Snapshot
from alf_like._storage.run_folder import Status
from alf_like.core import _ranks
from alf_like.core.schedulers import Progress
from alf_like.trainers._machine import describe_machine, machine_changes
from alf_like.trainers._parts import Parts

_log = logging.getLogger(__name__)


def _remedy(name: str) -> str:
    if name.startswith("the value"):
        return "Only schedulers and live.gin can set a Hyperparameter; a callback can set a buffer"
    if name.startswith("the '") or name.endswith("_hooks'"):
        return "Have a callback's on_start put it back"
    return "Make it a buffer" + ", or name it in declare_state" * name.startswith("the algorithm")


class Exactness:
    """Keeps `exact_resume` and `inexact_resumes` in the status. All ranks call it alike."""

    def __init__(self, parts: Parts, progress: Progress, status: Status) -> None:
        self._parts, self._progress, self._status = parts, progress, status
        self._ranks = _ranks.current()
        self._saved: dict[str, Any] | None = None
        self._warned: set[str] = set()
        self._watch_attributes()

    def note_resume(
        self, manifest: dict[str, Any], reasons: list[str], is_repeatable: bool
    ) -> None:
        """`reasons` are those that the parts of the state tree have found."""
        each = manifest.get("conditions", ())  # The first format has none.
        self._saved = each[self._ranks.rank] if self._ranks.rank < len(each) else {}
        self._entry = {"iteration": self._progress.iteration, "reasons": []}
        self._watch_attributes()
        if not is_repeatable:
            reasons = [*reasons, "a GPU repeats itself only with TrainerConfig.deterministic"]
        self._note([*reasons, *machine_changes(self._saved.get("machine", {}), self._machine())])

    def note_start(self) -> None:
        """The callbacks have had their chance to put back what a checkpoint does not hold."""
        if self._saved is not None:
            lost = set(self._saved.get("unsaved", ())) - self._changed_attributes()
            self._note(f"{name} had changed, and was not saved" for name in sorted(lost))
            for captured in self._parts.captured:
                captured.note_resumed()
        self._watch_attributes()

    def conditions(self) -> list[dict[str, Any]]:
        """For a checkpoint: what each rank's next start has to compare with."""
        self._note(())
        unsaved = self._changed_attributes() | self._named(lambda snapshot: snapshot.iterators)
        for name in sorted(unsaved - self._warned):
            self._warned.add(name)
            _log.warning(
                "T%s changes in training but is not saved, so a resumed run will differ. %s.",
                name[1:],
                _remedy(name),
            )
        return self._ranks.gather({"machine": self._machine(), "unsaved": sorted(unsaved)})

    def _note(self, reasons: Iterable[str]) -> None:
        if self._saved is None:
            return
        own = [*reasons, *(reason for step in self._parts.captured for reason in step.inexact)]
        known: Any = self._entry["reasons"]
        found = dict.fromkeys(itertools.chain(*self._ranks.gather(own)))
        if new := [reason for reason in found if reason not in known]:
            _log.warning("This resume is not exact: %s.", "; ".join(new))
            earlier = self._status.fields["inexact_resumes"][: -1 if known else None]
            self._entry = self._entry | {"reasons": known + new}
            self._status.fields.update(exact_resume=False, inexact_resumes=[*earlier, self._entry])

    def _machine(self) -> dict[str, str]:
        compiles = any(captured.is_compiled for captured in self._parts.captured)
        return describe_machine(self._parts.agent.device, compiles)

    def _watch_attributes(self) -> None:
        agent = self._parts.agent
        roots = {"algorithm": agent.algorithm, "data transformer": agent.transformers}
        roots |= {f"'{each.name}' optimizer": each.optimizer for each in agent.declarations()}
        self._snapshots = {k: Snapshot(root, tensor_values=True) for k, root in roots.items()}

    def _changed_attributes(self) -> set[str]:
        values = self._parts.agent.hyperparameters().items()
        by_hand = {f"the value of {tag}" for tag, value in values if value._is_set_by_hand()}
        return self._named(Snapshot.changes) | by_hand

    def _named(self, find: Any) -> set[str]:
        agent = self._parts.agent
        saved = {*agent.declared_names(), *agent.algorithm.state_dict()}
        saved.update(agent.transformers.state_dict())
        return {
            f"the {owner}'s attribute '{name}'"
            for owner, snapshot in self._snapshots.items()
            for name in set(find(snapshot)) - saved
        }
