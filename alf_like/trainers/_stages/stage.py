"""What the loop needs of a stage, and the parts that every kind of stage is built from."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from alf_like._capture import cpu, self_check
from alf_like._capture.step import Captured, CaptureMode
from alf_like._config.settings import part_of
from alf_like._distributed.learner import DataParallelLearner
from alf_like._runtime.agent import Agent
from alf_like._runtime.learner import Learner, LearnerSettings
from alf_like._runtime.loops.iterations import IterationLoop
from alf_like._runtime.modes import warn_of_resting_models
from alf_like._runtime.precision import check_bfloat16
from alf_like._storage.saver import Saver
from alf_like.algorithms.base import Algorithm
from alf_like.core._streams import Stream, derive_seed, isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.data.samples import DataFormat
from alf_like.environments._spaces import Interface
from alf_like.trainers._session import Session
from alf_like.trainers.initial_weights import InitialWeights
from alf_like.trainers.phase import Phase

_log = logging.getLogger(__name__)

# With fewer updates, compiling small networks takes longer than it saves.
_WORTH_COMPILING = 1000


@dataclasses.dataclass(frozen=True)
class Hooks:
    """What a stage tells the loop inside an iteration.

    Attributes:
        safe_point: The state tree is consistent, so the loop may save or stop.
        after_update: The same, between two updates of an epoch. With several ranks, it is told
            whether any of them has something to answer.
        after_episodes: An unroll has finished some episodes.
    """

    safe_point: Callable[[], None] = lambda: None
    after_update: Callable[[bool | None], None] = lambda is_due: None
    after_episodes: Callable[[], None] = lambda: None


class Stage:
    """Its state is that of its learner, which has one only while the phase lasts."""

    phase: Phase
    algorithm: Algorithm
    learner: Learner
    loop: IterationLoop | None = None
    is_offline = False
    description = ""  # Of its data.

    @property
    def captured(self) -> list[Captured]:
        """The steps that may be compiled."""
        return [self.learner.update]

    @property
    def moment(self) -> str:
        """How far the run is, for the log."""
        raise NotImplementedError

    def begin(self) -> None:
        """The phase starts."""

    def trace(self) -> None:
        """Find out now, before anything is written, what cannot be compiled."""

    def try_once(self) -> None:
        """For `train --check`."""
        self.algorithm.train_iter()

    def metrics(self) -> dict[str, float]:
        """Of training. They follow from the state tree alone."""
        raise NotImplementedError

    def settled_metrics(self) -> dict[str, float]:
        """The same, with NaN for an average that rests on too little so far."""
        return self.metrics()

    def evaluate(self) -> tuple[dict[str, float], float | None]:
        """The results, and what the best checkpoint is chosen by, if this one may be it."""
        raise NotImplementedError

    def after_restore(self, saver: Saver) -> list[str]:
        """Returns the reasons, if any, why the resume is not exact."""
        return []

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)


def build_agent(session: Session, interface: Interface | DataFormat) -> Agent:
    config, start = session.config, session.start
    if config.enable_amp:
        check_bfloat16(session.device)
    with isolated_streams(derive_seed(start.seed, "weights")):
        agent = config._agent(interface, session.device)
    warn_of_resting_models(agent.algorithm, agent.resting)
    config._take_defaults(agent.algorithm.defaults)
    sources = config.initial_weights
    for source in [sources] if isinstance(sources, InitialWeights) else sources:
        source._apply(agent, is_new_run=not start.has_checkpoint)
    if session.ranks.size > 1:  # Another machine may round an initialiser otherwise.
        for tensor in (*agent.parameters(), *agent.buffers()):
            session.ranks.copy_first_(shared := tensor.detach().contiguous())
            tensor.detach().copy_(shared)
    return agent


def build_learner(
    session: Session,
    agent: Agent,
    algorithm: Algorithm,
    stream: Stream,
    mode: CaptureMode,
    has_many_updates: bool,
) -> Learner:
    """`has_many_updates` in an iteration lets a GPU run ahead."""
    kind = Learner if session.ranks.size == 1 else DataParallelLearner
    settings = part_of(session.config, LearnerSettings)
    runs_ahead = has_many_updates and agent.device.type != "cpu"
    return kind(agent, algorithm, settings, session.progress, stream, mode, runs_ahead)


def capture_mode(session: Session, work: float, obstacle: str | None = None) -> CaptureMode:
    """What `TrainerConfig.compile` comes to, for `work` updates. It never depends on a timing."""
    if session.config.compile is False:
        return CaptureMode(False)
    is_required, stored = session.config.compile is True, session.start.stored
    wanted = is_required or (stored.compile if stored else work >= _WORTH_COMPILING)
    if session.device.type == "cpu" and not session.ranks.all(cpu.has_compiler()):
        obstacle = "there is no C++ compiler (install g++, or set CXX)"
    if not obstacle and session.ranks.any(wanted and self_check.obstacle() is not None):
        obstacle = self_check.obstacle() or "the compiler's self-check fails on another rank"
    if obstacle and is_required:
        raise ConfigError(f"compile is True, but {obstacle}.", "TrainerConfig.compile")
    if obstacle and wanted:
        _log.warning("Running eagerly, which is slower: %s.", obstacle)
    return CaptureMode(wanted and not obstacle, is_required)
