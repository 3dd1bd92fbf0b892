"""Whether a resumed run goes on as an unbroken one would, and if not, why."""

import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from alf_like._capture.guard.places import Generator
from alf_like._capture.guard.python_state import Snapshot
from alf_like._storage.saver import Saver
from alf_like.trainers._parts import Parts
from alf_like.trainers._resume.machine import describe_machine, machine_changes
from alf_like.trainers._session import Session

_log = logging.getLogger(__name__)

_SCHEDULE_IT = "Use a scheduler, live.gin or a buffer in its place"
_PUT_IT_BACK = "Have a callback's on_start put it back"
_DRAW_GLOBALLY = "Draw from the global np.random or from torch, whose state is saved"
_REMEDIES = {
    "algorithm": "Make it a buffer, or name it in declare_state",
    "data transformer": "Make it a buffer",
    "sampler": "Make it a buffer",
}


class Exactness:
    """Keeps `exact_resume` and `inexact_resumes` in the status. All ranks call it alike."""

    def __init__(self, session: Session, parts: Parts) -> None:
        self._session, self._parts = session, parts
        self._status, self._ranks = session.status, session.ranks
        self._saved: dict[str, Any] | None = None
        self._warned: set[str] = set()
        self._watch_attributes()

    def note_resume(self, manifest: dict[str, Any], saver: Saver) -> None:
        each = manifest.get("conditions", ())  # The first format has none.
        self._saved = each[self._ranks.rank] if self._ranks.rank < len(each) else {}
        self._entry = {"iteration": self._session.progress.iteration, "reasons": []}
        self._watch_attributes()
        reasons = list(self._reasons(saver))
        self._note([*reasons, *machine_changes(self._saved.get("machine", {}), self._machine())])

    def _reasons(self, saver: Saver) -> Iterable[str]:
        session, parts, stored = self._session, self._parts, self._session.start.stored
        if (saved := saver.saved_ranks) != self._ranks.size:
            ranks = f"{saved} rank{'s' * (saved != 1)}"
            yield f"it was saved with {ranks}, and goes on with {self._ranks.size}"
        for stage in parts.phases.stages:
            yield from stage.after_restore(saver)
        if parts.dataset is not None:
            yield from parts.dataset.check_resume(session.changes)
        if stored is not None and stored.compile != parts.compiles:
            for step in parts.stage.captured:
                step.start_afresh()
            if not any(change.key.endswith((".compile", ".device")) for change in session.changes):
                yield "it was compiled, and cannot be here"
        if session.device.type != "cpu" and not session.config.deterministic:
            yield "a GPU repeats itself only with TrainerConfig.deterministic"

    def note_start(self) -> None:
        """The callbacks have had their chance to put back what a checkpoint does not hold."""
        if self._saved is not None:
            lost = set(self._saved.get("unsaved", ())) - self._changed_attributes().keys()
            self._note(f"{name} had changed, and was not saved" for name in sorted(lost))
            for captured in self._parts.stage.captured:
                captured.note_resumed()
        self._watch_attributes()

    def conditions(self) -> list[dict[str, Any]]:
        """For a checkpoint: what each rank's next start has to compare with."""
        self._note(())
        unsaved = self._changed_attributes() | self._named(lambda snapshot: snapshot.iterators)
        for name in sorted(unsaved.keys() - self._warned):
            self._warned.add(name)
            _log.warning(
                "T%s changes in training but is not saved, so a resumed run will differ. %s.",
                name[1:],
                unsaved[name],
            )
        return self._ranks.gather({"machine": self._machine(), "unsaved": sorted(unsaved)})

    def _note(self, reasons: Iterable[str]) -> None:
        if self._saved is None:
            return
        own = [
            *reasons,
            *(reason for step in self._parts.stage.captured for reason in step.inexact),
        ]
        known: Any = self._entry["reasons"]
        found = dict.fromkeys(itertools.chain(*self._ranks.gather(own)))
        if new := [reason for reason in found if reason not in known]:
            _log.warning("This resume is not exact: %s.", "; ".join(new))
            earlier = self._status.fields["inexact_resumes"][: -1 if known else None]
            self._entry = self._entry | {"reasons": known + new}
            self._status.fields.update(exact_resume=False, inexact_resumes=[*earlier, self._entry])

    def _machine(self) -> dict[str, str]:
        compiles = any(captured.is_compiled for captured in self._parts.stage.captured)
        return describe_machine(self._parts.agent.device, compiles)

    def _watch_attributes(self) -> None:
        agent = self._parts.agent
        roots = {"algorithm": agent.algorithm, "data transformer": agent.transformers}
        roots |= {f"'{each.name}' optimizer": each.optimizer for each in agent.declarations()}
        roots |= {name: part for name, part in agent.named_children() if name == "sampler"}
        optimizers = [each.optimizer for each in agent.declarations()]
        self._snapshots = {k: Snapshot(root, True, optimizers) for k, root in roots.items()}

    def _changed_attributes(self) -> dict[str, str]:
        """What has changed in a place that no checkpoint holds, each with its remedy."""
        values = self._parts.agent.hyperparameters().items()
        by_hand = {f"the value of {tag}": _SCHEDULE_IT for tag, v in values if v._is_set_by_hand()}
        return self._named(Snapshot.changes) | self._named(_drawn_from, _DRAW_GLOBALLY) | by_hand

    def _named(self, find: Callable[[Snapshot], Iterable[str]], remedy: str = "") -> dict[str, str]:
        agent = self._parts.agent
        saved = {*agent.declared_names(), *agent.algorithm.state_dict()}
        saved.update(agent.transformers.state_dict())
        saved.update(name.removeprefix("sampler.") for name, _ in agent.named_buffers())
        return {
            f"the {owner}'s attribute '{name}'": (
                _PUT_IT_BACK
                if name.endswith(("_hooks", ".assigned"))
                else remedy or _REMEDIES.get(owner, _PUT_IT_BACK)
            )
            for owner, snapshot in self._snapshots.items()
            for name in set(find(snapshot)) - saved
        }


def _drawn_from(snapshot: Snapshot) -> list[str]:
    generators = (place for place in snapshot.places if isinstance(place, Generator))
    return [name for place in generators for name in place.changes()]
