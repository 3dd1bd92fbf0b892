"""When summaries, evaluations and checkpoints are due, and what evaluation has found so far."""

import dataclasses
import math
from typing import Any

from alf_like.core.schedulers import Progress
from alf_like.trainers.config import TrainerConfig

_STEPS_PER_SUMMARY = 1000
_EVALUATIONS_PER_BUDGET = 10
_STEPS_PER_EVALUATION = 20_000  # For a run without a budget.


class Timetable:
    """Follows only the counters, never a clock, so a resumed run does as an unbroken one.

    Attributes:
        latest: The results of the latest evaluation.
        best: The `iteration` and `score` of the best one.
    """

    def __init__(self, config: TrainerConfig, progress: Progress, steps_per_iteration: int) -> None:
        self._progress = progress
        self._steps_per_iteration = steps_per_iteration
        self._previous = progress.state_dict()
        self._evaluated_at: int | None = None
        self.evaluation_is_due = False
        self.checkpoint_is_due = False
        self.latest: dict[str, float] = {}
        self.best: dict[str, Any] | None = None
        self._saved_best: dict[str, Any] | None = None
        self.configure(config)

    def configure(self, config: TrainerConfig) -> None:
        def iterations(steps: int) -> int:
            return math.ceil(steps / self._steps_per_iteration)

        self._evaluates = config.evaluate
        self._num_checkpoints = config.num_checkpoints
        self._summary_interval = config.summary_interval or iterations(_STEPS_PER_SUMMARY)
        self._eval_interval = config.eval_interval
        if config.eval_interval is None and not self._progress.has_budget:
            self._eval_interval = iterations(_STEPS_PER_EVALUATION)
        self._count_marks()

    def _count_marks(self) -> None:
        previous = dataclasses.replace(self._progress, **self._previous)
        self._checkpoint_marks = previous._parts_done(self._num_checkpoints)
        self._evaluation_marks = previous._parts_done(_EVALUATIONS_PER_BUDGET)

    @property
    def has_work_due(self) -> bool:
        return self.evaluation_is_due or self.checkpoint_is_due

    @property
    def is_spent(self) -> bool:
        return self._progress._parts_done(1) > 0 and self._progress.iteration > 0

    @property
    def is_evaluated(self) -> bool:
        """Whether `latest` comes from the present iteration."""
        return self._evaluated_at == self._progress.iteration

    def next_is_summarized(self) -> bool:
        """The first iteration is, every `summary_interval`-th, and any that may be the last.

        Whether one ends the last episode is known only once it has collected its steps.
        """
        progress = self._progress
        number = progress.iteration + 1
        return (
            number % self._summary_interval == 0
            or number in (1, progress.num_iterations)
            or 0 < progress.num_env_steps <= progress.env_steps + self._steps_per_iteration
        )

    def num_quiet(self) -> int:
        """How many iterations may surely come without a summary, and with nothing due between."""
        progress, number = self._progress, self._progress.iteration
        if progress.num_episodes or not number:  # Any may turn out to be the last.
            return 0
        counts = [-(number + 1) % self._summary_interval]
        marks = [(self._checkpoint_marks, self._num_checkpoints)]
        if self._eval_interval is None:
            marks.append((self._evaluation_marks, _EVALUATIONS_PER_BUDGET))
        else:
            counts.append(self._eval_interval - number % self._eval_interval)
        for limit, counter, pace in (
            (progress.num_iterations, number, 1),
            (progress.num_env_steps, progress.env_steps, self._steps_per_iteration),
        ):
            if limit:
                ends = [limit, *(-(-(done + 1) * limit // parts) for done, parts in marks)]
                counts.append((min(ends) - counter - 1) // pace)
        return min(counts)

    def end_iteration(self) -> None:
        progress = self._progress
        self._previous = progress.state_dict()
        marks = progress._parts_done(self._num_checkpoints)
        self.checkpoint_is_due |= marks > self._checkpoint_marks
        self._checkpoint_marks = marks
        if self._eval_interval is not None:
            is_due = progress.iteration % self._eval_interval == 0
        else:
            marks = progress._parts_done(_EVALUATIONS_PER_BUDGET)
            is_due, self._evaluation_marks = marks > self._evaluation_marks, marks
        self.evaluation_is_due = is_due and self._evaluates

    def ask_for_evaluation(self) -> None:
        self.evaluation_is_due = self._evaluates and not self.is_evaluated

    def note_evaluation(self, results: dict[str, float], score: float | None) -> bool:
        """Returns whether it is the best so far. Of equal scores, the later is."""
        self.evaluation_is_due = False
        self.latest, self._evaluated_at = results, self._progress.iteration
        is_best = score is not None and (self.best is None or score >= self.best["score"])
        if is_best:
            self.best = {"iteration": self._progress.iteration, "score": score}
        return is_best

    def note_saved(self) -> None:
        self._saved_best = self.best

    def forget_unsaved_best(self) -> None:
        """After a failed save: the best must be one that has a checkpoint."""
        self.best = self._saved_best

    def iterations_left(self) -> int | None:
        progress = self._progress
        left = [progress.num_iterations - progress.iteration] if progress.num_iterations else []
        if progress.num_env_steps:
            left.append((progress.num_env_steps - progress.env_steps) // self._steps_per_iteration)
        if progress.num_episodes:  # At the least, since an episode may be a single step.
            left.append((progress.num_episodes - progress.episodes) // self._steps_per_iteration)
        return min(left, default=None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "previous": self._previous,
            "evaluated_at": self._evaluated_at,
            "evaluation_is_due": self.evaluation_is_due,
            "latest": self.latest,
            "best": self.best,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._previous, self._evaluated_at = state["previous"], state["evaluated_at"]
        self.evaluation_is_due = state["evaluation_is_due"] and self._evaluates
        self.latest, self.best = state["latest"], state["best"]
        self._saved_best = self.best
        self._count_marks()
