"""What a kind of trainer builds for the loop."""

from collections.abc import Mapping, Sequence, Set

from torch import Tensor

from alf_like._capture.step import CaptureMode
from alf_like._process.memory import describe_bytes
from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import Learner
from alf_like._storage.saver import Stateful
from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.trainers._phases import Phases
from alf_like.trainers._session import Session
from alf_like.trainers._stages.dataset import Dataset
from alf_like.trainers._stages.stage import Stage
from alf_like.trainers.config import TrainerConfig


class Parts:
    """The agent, and a stage for each phase. A subclass builds them, and sets the attributes.

    Attributes:
        metric_tags: All that `stop_metric` may name, each beginning with `train/` or `eval/`.
        environment_selectors: The user's configurables that the environment is built from.
    """

    steps_per_iteration: int
    metric_tags: list[str]
    per_rank_state: dict[str, Stateful]
    dataset: Dataset | None = None
    buffer: ReplayBuffer | None = None
    environment_selectors: Set[str] = frozenset()

    def __init__(
        self, session: Session, agent: Agent, stages: Sequence[Stage], mode: CaptureMode
    ) -> None:
        self._config, self.agent, self.compiles = session.config, agent, mode.enabled
        self.phases = Phases(agent, stages, session.progress)

    @property
    def stage(self) -> Stage:
        return self.phases.current

    @property
    def is_offline(self) -> bool:
        """Whether the whole run is."""
        return self.phases.stages[-1].is_offline

    @property
    def learner(self) -> Learner:
        return self.phases.current.learner

    @property
    def has_unreadable_sample(self) -> bool:
        return self.dataset is not None and self.dataset.fetcher.has_failed

    def shrink(self, config: TrainerConfig) -> None:
        """Change a fresh `config`, so that one quick iteration of these parts makes an update."""
        config.compile = config.evaluate = False
        config._unset = []

    def why_unused(self, key: str) -> str | None:
        """Why the feature that a binding's key belongs to is not in use, if it is not."""
        raise NotImplementedError

    def describe_optimizers(self) -> str:
        lines = []
        for group in self.learner.groups:
            losses = ", ".join(group.losses or ["all that no other optimizer has"])
            lines += [
                f"{group.name}: {'in parts' if group.parts else group.optimizer}",
                f"  losses: {losses}; period: {group.period}",
            ]
            lines += [] if group.parts else _listed(group.parameters, "  ")
            for title, parameters in group.parts.items():
                lines += [f"  {title}", *_listed(parameters, "    ")]
        return "\n".join(lines) or "none"

    def describe(self) -> str:
        trainable = sum(p.numel() for p in self.agent.parameters() if p.requires_grad)
        replay = "There is no replay buffer." if self.dataset is None else self.dataset.description
        if self.is_offline:
            replay = self.phases.stages[-1].description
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


def _listed(parameters: Mapping[str, Tensor], indent: str) -> list[str]:
    return [f"{indent}{name} {tuple(p.shape)}" for name, p in parameters.items()]
