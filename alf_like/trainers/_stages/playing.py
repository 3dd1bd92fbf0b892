"""What the stages that train a policy share: its environments, its sampler and its evaluation."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from alf_like._capture.step import CaptureMode
from alf_like._config import gin_session
from alf_like._runtime.agent import Agent
from alf_like._runtime.collector import episode_tags
from alf_like._runtime.recorded.sources import Recording
from alf_like._runtime.rollout import attribute_values
from alf_like._runtime.samplers import attach_sampler
from alf_like.algorithms.base import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import summary
from alf_like.core._streams import derive_seed, isolated_streams
from alf_like.core.errors import ConfigError
from alf_like.data.sampler import Sampler
from alf_like.environments import BatchedEnvironment
from alf_like.environments._spaces import Interface
from alf_like.trainers._evaluation.episodes import (
    Evaluator,
    evaluation_environment,
    evaluation_metrics,
)
from alf_like.trainers._evaluation.match import game_tags, match_for
from alf_like.trainers._session import Session
from alf_like.trainers._stages.stage import Stage, build_agent

_log = logging.getLogger(__name__)

USUAL_ITERATIONS = (OnPolicyAlgorithm.train_iter, OffPolicyAlgorithm.train_iter)

EnvironmentCtor = Callable[..., BatchedEnvironment]


class Playing:
    """The agent of an RL run and what its stages share. Its methods come in the order of their use.

    Attributes:
        selectors: The user's configurables that the environment is built from.
    """

    agent: Agent
    evaluator: Evaluator | None = None
    _of_sampler: BatchedEnvironment | None = None

    def __init__(self, session: Session, ctor: EnvironmentCtor) -> None:
        self.session, self.ctor = session, ctor
        self.selectors: set[str] = set()

    def environment(self, **arguments: Any) -> BatchedEnvironment:
        """The one that the run is about. It lasts as long as the session."""
        earlier = gin_session.calls().keys()
        environment = self.session.enter_context(self.ctor(**arguments))
        called = {selector for _, selector in gin_session.calls().keys() - earlier}
        self.selectors = {name for name in called if not name.startswith("alf_like.")}
        self.session.status.fields["env_name"] = environment._name
        self.session.status.fields["render_modes"] = environment._render_modes()
        return environment

    def build_agent(self, interface: Interface) -> Agent:
        self.agent = build_agent(self.session, interface)
        if isinstance(self.agent.algorithm, SupervisedAlgorithm):
            raise ConfigError(
                "the algorithm is supervised. Set TrainerConfig.ml_type = 'sl'.",
                "TrainerConfig.ml_type",
            )
        return self.agent

    def recording(self, setting: str) -> Recording | None:
        if not (sources := self.session.config._sources(setting)):
            return None
        folders = gin_session.current_configuration().module_folders
        with self._streams(setting):
            return Recording(sources, folders, f"TrainerConfig.{setting}")

    def sampler(self, scope: str | None = "") -> Sampler | None:
        """The user's own. One that asks gets an environment of that scope, or with None, none."""
        with self._streams("sampler"):
            own = attach_sampler(self.agent, self.session.config.sampler_ctor)
            if own is not None and type(own).meet_task is not Sampler.meet_task:
                single = None
                if scope is not None:
                    with gin_session.scoped(scope):
                        batch = self.ctor(max_batch_size=1, num_workers=0)
                    self._of_sampler = self.session.enter_context(batch)
                    single = batch._single()
                own.meet_task(self.agent.interface.observation_spec, single)
        return own

    def pass_attributes_to_sampler(self) -> None:
        """Its environment has to judge as the training ones do."""
        if self._of_sampler is not None and (values := attribute_values(self.agent)):
            self._of_sampler._set_attributes(values)

    def _streams(self, purpose: str) -> contextlib.AbstractContextManager[None]:
        return isolated_streams(derive_seed(self.session.start.seed, purpose))

    def build_evaluator(self, compiles: bool) -> None:
        session, config, interface = self.session, self.session.config, self.agent.interface
        if not config.evaluate:
            return
        match = match_for(interface, config.opponent)
        with isolated_streams():
            seed, size = session.start.seed, config.num_eval_episodes
            environment = evaluation_environment(self.ctor, interface, seed, size)
            session.enter_context(environment)
        session.status.fields["render_modes"] = environment._render_modes()  # `play` takes this.
        if match is not None:  # An opponent that cannot play says so now, and not after training.
            with isolated_streams():
                match.begin(environment, 0, [0])
                match.opponents_move(0)
        epsilon, limit = config.epsilon_greedy, config.max_eval_episode_steps
        mode, check = CaptureMode(compiles), session.interrupts.check
        self.evaluator = Evaluator(
            self.agent, environment, epsilon, limit, mode, check, match=match
        )


class PolicyStage(Stage):
    """Trains the whole algorithm, and evaluates it on episodes."""

    playing: Playing

    def _evaluation_tags(self) -> list[str]:
        interface = self.playing.agent.interface
        tags = (*episode_tags(interface), "Metrics/InitialValue", *game_tags(interface))
        return [f"eval/{tag}" for tag in tags if self.playing.evaluator]

    def evaluate(self) -> tuple[dict[str, float], float]:
        evaluator, session = self.playing.evaluator, self.playing.session
        assert evaluator is not None
        seed = derive_seed(session.start.seed, "evaluation", session.progress.iteration)
        evaluator.epsilon_greedy = session.config.epsilon_greedy
        count, ranks = session.config.num_eval_episodes, session.ranks
        start, stop = (-(-count * n // ranks.size) for n in (ranks.rank, ranks.rank + 1))
        shares = session.interrupts.gather(lambda: list(evaluator.episodes(stop, seed, start)))
        for name, pixels in evaluator.pictures.items():
            summary.image(name, pixels)
        if num_cut_off := ranks.sums(evaluator.num_cut_off)[0]:
            _log.info(
                "%d evaluation episodes were cut off (TrainerConfig.max_eval_episode_steps).",
                num_cut_off,
            )
        results = evaluation_metrics(itertools.chain(*shares))
        return results, results["Metrics/AverageReturn"]

    def _optional_parts(self) -> dict[str, Any]:
        """Those of its parts with a state that it has. A resumed run may have others."""
        raise NotImplementedError

    def _saved_parts(self) -> Iterator[tuple[str, Any]]:
        yield from self._optional_parts().items()
        if self.playing.evaluator is not None:
            yield "evaluating", self.playing.evaluator.acting

    def state_dict(self) -> dict[str, Any]:
        parts = self._saved_parts()
        return super().state_dict() | {name: part.state_dict() for name, part in parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, part in self._saved_parts():
            if name in state:
                part.load_state_dict(state[name])
