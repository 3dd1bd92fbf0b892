"""Which phase a run is in, and what changes when the next begins."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from torch import nn

from alf_like._runtime.agent import Agent
from alf_like._storage.record import Change, refuse
from alf_like.algorithms.base import Algorithm
from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.schedulers import Progress
from alf_like.optimizers._assignment import Declaration
from alf_like.trainers._resume.changes import is_phase_length
from alf_like.trainers._stages.stage import Stage

_log = logging.getLogger(__name__)


class Phases:
    """Only the current phase has optimizer state, and this saves it. A plain run has one phase."""

    def __init__(self, agent: Agent, stages: Sequence[Stage], progress: Progress) -> None:
        self._agent, self.stages, self._progress = agent, stages, progress
        self._trainable = [p for p in agent.algorithm.parameters() if p.requires_grad]
        self._first_iteration = self._first_update = 0
        for stage in stages[:-1]:
            if not stage.phase._length:
                raise ConfigError(
                    f"phase '{stage.phase.name}' is not the last, so it needs Phase.num_epochs.",
                    "TrainerConfig.phases",
                )
        self.current = stages[-1]
        self._rewind()

    @property
    def main(self) -> Stage:
        """The current stage or, while that trains only a part of the algorithm, the one of RL."""
        return self.current if self.current.algorithm is self._agent.algorithm else self.stages[-1]

    def _rewind(self) -> None:
        for index in reversed(range(len(self.stages))):  # Any mistake in a later one shows now.
            self._enter(index)

    def _enter(self, index: int) -> None:
        self.current.learner.end()
        self._index, self.current = index, self.stages[index]
        stage, frozen = self.current, self._frozen()
        resting = [m for part in frozen if isinstance(part, nn.Module) for m in part.modules()]
        kept = {id(p) for module in resting for p in module.parameters()} | set(map(id, frozen))
        own = {id(p) for p in self._own_parameters()} - kept
        for parameter in self._trainable:
            parameter.requires_grad_(id(parameter) in own)
        if self._trainable and frozen and not any(p.requires_grad for p in self._trainable):
            raise ConfigError(
                f"phase '{stage.phase.name}' freezes every weight. Leave some to train.",
                "Phase.frozen",
            )
        stage.learner.begin(self._declarations(), resting)
        stage.begin()

    def _own_modules(self) -> list[nn.Module]:
        """All that the current algorithm holds, except through algorithms that phases train."""
        algorithm = self.current.algorithm
        others: set[nn.Module] = {stage.algorithm for stage in self.stages}
        others |= {m for m in algorithm.modules() if isinstance(m, Algorithm) and m.needs_a_phase}
        others -= {algorithm}
        found: dict[nn.Module, None] = {}
        pending: list[nn.Module] = [algorithm]
        while pending:
            if (module := pending.pop()) not in found and module not in others:
                found[module] = None
                pending += module.children()
        return list(found)

    def _own_parameters(self) -> list[nn.Parameter]:
        return [p for module in self._own_modules() for p in module.parameters(recurse=False)]

    def _frozen(self) -> list[Any]:
        root, names = self._agent.algorithm, self.current.phase.frozen
        parts: dict[str, Any] = dict(root.named_modules(remove_duplicate=False))
        parts |= dict(root.named_parameters(remove_duplicate=False))
        if missing := [name for name in names if name not in parts]:
            top = ", ".join(name for name in parts if name and name.count(".") < 2)
            raise ConfigError(
                f"{type(root).__name__} has no '{missing[0]}' to freeze."
                + (_suggest(missing[0], parts) or f" It has: {top}."),
                f"{self.current.phase.name}/Phase.frozen",
            )
        return [parts[name] for name in names]

    def _declarations(self) -> list[Declaration]:
        stage, own = self.current, set(self._own_modules())
        return [
            dataclasses.replace(d, optimizer=stage.phase.optimizer or d.optimizer)
            for d in self._agent.declarations()
            if d.owner in own
        ]

    def check(self, changes: Sequence[Change]) -> None:
        """Refuse a new length for a phase that is over, and warn if the budget cuts one short."""
        over = {stage.phase.name for stage in self.stages[: self._index]}
        if late := [c for c in changes if is_phase_length(c) and c.key.rpartition("/")[0] in over]:
            raise refuse(late, "that phase is over. Undo the change, or use a new --root_dir:")
        end, budget = self._first_iteration, self._progress.num_iterations
        for phase in (stage.phase for stage in self.stages[self._index :]):
            end += phase._length or 1
            if 0 < budget < end:
                _log.warning(
                    "TrainerConfig.num_iterations ends the run before phase '%s' is over.",
                    phase.name,
                )
                return

    @property
    def is_next_due(self) -> bool:
        if self.current is self.stages[-1] or self._progress.epoch_share:
            return False
        return self._progress.iteration - self._first_iteration >= self.current.phase._length

    def advance(self) -> bool:
        """Begin the next phase, if the current one has had its length."""
        if not self.is_next_due:
            return False
        self._enter_next()
        _log.info("Phase '%s' begins.", self.current.phase.name)
        return True

    def try_each(self) -> None:
        """For `train --check`."""
        for stage in self.stages:
            if stage is not self.current:
                self._enter_next()
            stage.try_once()

    def _enter_next(self) -> None:
        self.current.learner.update.graphs.verify()
        self._first_iteration, self._first_update = self._progress.iteration, self._progress.updates
        self._enter(self._index + 1)

    def local(self, progress: Progress) -> Progress:
        """The counters and the budget of the current phase, which its schedules follow."""
        if len(self.stages) == 1:
            return progress
        local = dataclasses.replace(
            progress,
            iteration=progress.iteration - self._first_iteration,
            updates=progress.updates - self._first_update,
        )
        if self.current is not self.stages[-1]:
            local.num_iterations = self.current.phase._length
        elif progress.num_iterations:
            local.num_iterations = max(1, progress.num_iterations - self._first_iteration)
        return local

    def go_to(self, state: dict[str, Any]) -> None:
        """Enter the phase of a state that is about to be loaded."""
        index, self._first_iteration, self._first_update = state.get("phase", (0, 0, 0))
        if index < self._index:
            self._rewind()
        # Frozen weights lie where an earlier phase left them, and rounding can depend on that.
        while self._index < min(index, len(self.stages) - 1):
            self._enter(self._index + 1)

    def state_dict(self) -> dict[str, Any]:
        phase = (self._index, self._first_iteration, self._first_update)
        return self.current.state_dict() | {"phase": phase}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.current.load_state_dict(state)
