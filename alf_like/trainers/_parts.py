"""What a kind of trainer builds for the loop."""

import dataclasses
from collections.abc import Callable, Sequence, Set

from alf_like._capture.step import Captured
from alf_like._process.memory import describe_bytes
from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import Learner
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.trainers._dataset import Dataset
from alf_like.trainers._phases import Phases
from alf_like.trainers._saver import Stateful


@dataclasses.dataclass(frozen=True)
class Parts:
    """
    Attributes:
        metric_tags: All that `stop_metric` may name, each beginning with `train/` or `eval/`.
        settled_metrics: Gives the training metrics, with NaN for an average that rests on too
            little so far. It follows the state tree alone, and is called in every iteration.
        collecting: The steps of RL other than the update.
        environment_selectors: The user's configurables that the environment is built from.
    """

    agent: Agent
    phases: Phases
    per_rank_state: dict[str, Stateful]
    compiles: bool
    steps_per_iteration: int
    metric_tags: Sequence[str]
    settled_metrics: Callable[[], dict[str, float]]
    dataset: Dataset | None = None
    buffer: ReplayBuffer | None = None
    collecting: Sequence[Captured] = ()
    environment_selectors: Set[str] = frozenset()

    @property
    def learner(self) -> Learner:
        return self.phases.current.learner

    @property
    def captured(self) -> list[Captured]:
        """The steps of the current phase."""
        return [*(() if self.phases.current.supervision else self.collecting), self.learner.update]

    def trace(self) -> None:
        """Find out now, before anything is written, what cannot be compiled."""
        self.learner.trace()
        for captured in self.captured:
            if captured is not self.learner.update:
                captured.trace()

    def verify(self) -> None:
        """Stop the run if a graph has gone wrong unnoticed, before its results are kept."""
        self.learner.check_updates()
        for captured in self.captured:
            captured.verify()

    def describe_optimizers(self) -> str:
        lines = []
        for group in self.learner.groups:
            losses = ", ".join(group.losses or ["all that no other optimizer has"])
            lines += [
                f"{group.name}: {group.optimizer}",
                f"  losses: {losses}; period: {group.period}",
            ]
            lines += [f"  {name} {tuple(p.shape)}" for name, p in group.parameters.items()]
        return "\n".join(lines) or "none"

    def describe(self) -> str:
        trainable = sum(p.numel() for p in self.agent.parameters() if p.requires_grad)
        replay = "There is no replay buffer." if self.dataset is None else self.dataset.description
        if self.buffer is not None:
            rows, *others = (ring.rows for ring in self.buffer._rings().values())
            total = rows.nbytes + sum(ring.nbytes for ring in others)
            episodes = "".join(f", and {len(e):,} episodes x {e.shape[1]:,} bytes" for e in others)
            replay = (
                f"Replay will need {describe_bytes(total)} of memory: "
                f"{self.buffer.max_length:,} steps x {rows.shape[1]} environments x "
                f"{rows.shape[2]:,} bytes{episodes}."
            )
        path = "compiled" if self.learner.update.is_compiled else "eagerly"
        if len(self.phases.stages) > 1:
            names = ", ".join(stage.phase.name for stage in self.phases.stages)
            replay += f"\nThe phases are {names}. The optimizers above are those of the first."
        return (
            f"{self.agent.algorithm}\n\nOptimizers:\n{self.describe_optimizers()}\n\n"
            f"{trainable:,} trainable parameters. Updates will run {path}.\n{replay}"
        )
