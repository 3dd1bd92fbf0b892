"""The stage that trains a policy on recorded episodes, without a step of any environment."""

import logging
import math
from typing import Any, NoReturn

from alf_like._capture.step import CaptureMode
from alf_like._config import gin_session
from alf_like._config.settings import part_of
from alf_like._runtime.batches.replay import ReplayBatches
from alf_like._runtime.prioritized import PrioritySettings
from alf_like._runtime.recorded.offline import OfflineReplay
from alf_like._runtime.recorded.sources import Recording
from alf_like._runtime.recorded.spaces import implied_interface
from alf_like._runtime.replay_settings import ReplaySettings
from alf_like._storage.saver import Saver
from alf_like.algorithms._protocols import Attachments
from alf_like.core._streams import Stream, derive_seed
from alf_like.core.errors import ConfigError
from alf_like.data.sampler import Sampler
from alf_like.environments import create_environment
from alf_like.trainers._stages.playing import USUAL_ITERATIONS, Playing, PolicyStage
from alf_like.trainers._stages.stage import Hooks, build_learner, capture_mode
from alf_like.trainers.phase import Phase

_log = logging.getLogger(__name__)


class OfflineStage(PolicyStage):
    """As a phase before online training, it makes one update in each iteration."""

    is_offline = True

    def __init__(
        self,
        playing: Playing,
        phase: Phase,
        recording: Recording,
        sampler: Sampler | None,
        mode: CaptureMode,
        hooks: Hooks,
    ) -> None:
        session, agent, config = playing.session, playing.agent, playing.session.config
        self.playing, self.phase, self.algorithm, self.mode = playing, phase, agent.algorithm, mode
        self._progress, self._hooks = session.progress, hooks
        settings, priority = part_of(config, ReplaySettings), part_of(config, PrioritySettings)
        if phase.num_updates:
            settings.num_updates_per_train_iter = 1
        self.steps_per_iteration = count = settings.num_updates_per_train_iter
        size = phase.mini_batch_size or config.mini_batch_size
        self.replay = replay = OfflineReplay(agent, recording, settings, priority, size, sampler)
        self.description = (
            f"The offline data has {replay.num_episodes:,} episodes of {replay.num_steps:,} steps."
        )
        _log.info("%s", self.description)
        seed = derive_seed(session.ranks.own_seed(session.start.seed), "learning", "offline")
        stream = Stream(seed)
        self.learner = build_learner(session, agent, self.algorithm, stream, mode, count > 1)
        self.batches = ReplayBatches(agent, replay, stream)

    def begin(self) -> None:
        self.algorithm._attachments = Attachments(
            unroll=self._refuse,
            train_from_unroll=self._refuse,
            finish_iteration=self._refuse,
            is_in_initial_collection=lambda: False,
            safe_point=self._hooks.safe_point,
            observe_for_replay=self._refuse,
            train_from_replay_buffer=self._train,
            is_offline=True,
        )

    def _train(self) -> int:
        num_samples = self.learner.train(self.batches)
        self.learner.checks.has_finished_an_iteration = True
        return num_samples

    def _refuse(self, *_: object) -> NoReturn:
        raise ConfigError(
            f"{type(self.algorithm).__name__}.train_iter works with an unroll, and an offline run "
            "has none. Where self.is_offline, let it only call train_from_replay_buffer.",
            "TrainerConfig.offline_data",
        )

    @property
    def moment(self) -> str:
        return f"after {self._progress.updates:,} updates"

    def trace(self) -> None:
        if type(self.algorithm).train_iter in USUAL_ITERATIONS and not self.batches.draws_ahead:
            self.learner.trace(self.batches)

    def tags(self) -> list[str]:
        """All that `stop_metric` may name."""
        return [*self._evaluation_tags(), *(f"train/{tag}" for tag in self.metrics())]

    def metrics(self) -> dict[str, float]:
        return {"Metrics/Updates": self._progress.updates}

    def _optional_parts(self) -> dict[str, Any]:
        return {"offline_data": self.replay, "sampler": self.replay.samplers}

    def after_restore(self, saver: Saver) -> list[str]:
        return [*self.replay.inexact, *self.replay.samplers.inexact]


def only_stage(playing: Playing, phase: Phase, hooks: Hooks) -> OfflineStage:
    """For a run that is offline to its end. An environment gives the spaces, and evaluates."""
    session, config = playing.session, playing.session.config
    if (config.num_env_steps or config.num_episodes) and not config.num_iterations:
        key = f"TrainerConfig.{'num_env_steps' if config.num_env_steps else 'num_episodes'}"
        raise ConfigError(
            f"an offline run takes no environment step, so {key} would never end it. Set "
            "TrainerConfig.num_iterations, which counts its updates.",
            key,
        )
    if config._sources("demonstrations"):
        raise ConfigError(
            "an offline run has no replay to mix demonstrations into. Add them to the list of "
            "TrainerConfig.offline_data.",
            "TrainerConfig.demonstrations",
        )
    interface = None
    if has_environment := _names_an_environment(playing):
        with gin_session.scoped("eval"):
            interface = playing.environment(max_batch_size=1)._interface
    else:
        config.evaluate = False
    recording = playing.recording("offline_data")
    assert recording is not None
    playing.build_agent(interface or implied_interface(recording))
    updates = (config.num_iterations or math.inf) * config.num_updates_per_train_iter
    mode = capture_mode(session, updates)
    sampler = playing.sampler("eval" if has_environment else None)
    stage = OfflineStage(playing, phase, recording, sampler, mode, hooks)
    playing.build_evaluator(mode.enabled)
    return stage


def _names_an_environment(playing: Playing) -> bool:
    keys = {binding.key for binding in gin_session.current_configuration().bindings}
    is_named = keys & {"create_environment.env_name", "eval/create_environment.env_name"}
    return bool(is_named) or getattr(playing.ctor, "func", playing.ctor) is not create_environment
