"""Steps a batch of environments in this process with the algorithm's rollout policy."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import nn

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._capture.step import Captured, CaptureMode
from alf_like._config.settings import by_algorithm
from alf_like._runtime.actor import Actor
from alf_like._runtime.agent import Agent
from alf_like._runtime.loops.gymnasium_unroll import GymnasiumUnroll, is_suitable
from alf_like.algorithms.base import Algorithm
from alf_like.core._streams import Stream
from alf_like.core._table import Rows
from alf_like.core.checks import Range
from alf_like.core.nest import Nest, map_structure
from alf_like.core.time_step import AlgStep, StepType, TimeStep
from alf_like.data.unroll import Unroll
from alf_like.environments._batches.tensor import TensorBatch
from alf_like.environments.batched import BatchedEnvironment, _Episode


@dataclasses.dataclass(kw_only=True)
class RolloutSettings:
    unroll_length: Annotated[int, Range(1, 10_000_000)] = by_algorithm(8)
    unroll_with_grad: bool = by_algorithm(False)
    use_rollout_state: bool = by_algorithm(True)


class Collected(NamedTuple):
    """What an unroll adds to the counters."""

    num_steps: int
    episodes: list[_Episode]


def rollout_actor(
    agent: Agent, environment: BatchedEnvironment, size: int, settings: RolloutSettings
) -> tuple[Actor, Unroll]:
    """An actor and an unroll for `size` environments like these, once acting has been tried."""
    with leaving_no_trace(agent):
        trial = Actor(agent, environment.batch_size)
        trial.observe(environment._table)
        info_spec = trial.info_spec("rollout_step")
        trial.info_spec("predict_step")
    actor = Actor(agent, size, info_spec, settings.use_rollout_state, is_stored=True)
    length = settings.unroll_length
    return actor, Unroll(actor.table.spec, length, size, agent.transformers, agent.device)


def attribute_values(agent: Agent) -> dict[str, float]:
    return {name: float(h.value) for name, h in agent.env_attributes.named_children()}


class Rollout:
    """Fills `latest` again and again.

    Args:
        first_id: The `env_id` of the first environment, where the run has more than these.

    Attributes:
        inexact: After loading a state, why some environments could not go on where they were.
    """

    def __init__(
        self,
        agent: Agent,
        environment: BatchedEnvironment,
        settings: RolloutSettings,
        stream: Stream,
        mode: CaptureMode,
        first_id: int = 0,
    ) -> None:
        self._agent, self._settings = agent, settings
        self.environment: Any = environment
        self._stream, self._first_id = stream, first_id
        self._algorithm = algorithm = agent.algorithm
        self._history = agent.transformers.history
        self._has_attributes = bool(attribute_values(agent))
        self._sent: dict[str, float] = {}
        if isinstance(environment, TensorBatch):
            environment.prepare(settings.unroll_length, agent.device)
        self._send_attributes()  # One that the environment lacks is refused before the run starts.
        actor, self.latest = rollout_actor(agent, environment, environment.batch_size, settings)
        self.actor = actor
        self._observe()
        # Acting may fall back to eager code even where the update must not.
        mode = CaptureMode(mode.enabled and not settings.unroll_with_grad)
        self._in_torch = None
        if isinstance(environment, TensorBatch):
            self._in_torch = _ActingAndStepping(agent, actor, environment, self.latest, first_id)
        step: Any = self._in_torch or (lambda *_: actor.act(algorithm.rollout_step))
        self.acting = Captured("acting", step, agent, stream, mode)
        self._shortcut = None
        if mode.enabled and is_suitable(environment):
            self._shortcut = GymnasiumUnroll(self.acting, actor, environment, self.latest, first_id)
        self.captured = [self.acting]
        self.inexact: list[str] = []
        self._is_cut_off = False

    def _send_attributes(self) -> None:
        if (values := attribute_values(self._agent)) != self._sent:
            self.environment._set_attributes(values)
            self._sent = values

    def _observe(self) -> None:
        self.actor.observe(self.environment._table)
        if self._first_id:
            self.actor.table.arrays.time_step.env_id[-1] += self._first_id

    def take_over(self, rows: Rows) -> None:
        """Go on from the last `rows` of other environments, whose episodes end as at a time limit.

        So no transition leads from one of those to one of ours, which must just have been reset.
        """
        self.actor.table.bytes[...] = rows
        self.actor.table.arrays.time_step.step_type[-1] = StepType.LAST
        self._is_cut_off = True

    def fill(self, random_steps: int, is_initial: bool = False) -> Collected:
        """With `random_steps` still to come, the actions of this unroll are random."""
        if self._has_attributes:
            self._send_attributes()
        actor, unroll = self.actor, self.latest
        history, rows = self._history, unroll._table.bytes
        if history:
            rows[:history] = actor.table.bytes[:-1]
        if self._settings.unroll_with_grad and not is_initial:
            act = _GradientActing(self._algorithm, actor, self._stream)
            num_steps = self._step_by_step(act, random_steps > 0)
            unroll.rollout_info = act.finish()
        elif self._in_torch is not None:
            num_steps = self._in_torch.fill(self.acting, random_steps > 0, self._is_cut_off)
            self._is_cut_off = False
        else:
            num_steps = self._step_by_step(self.acting, random_steps > 0)
        actor.note_upcoming_state()
        rows[-1] = actor.row
        return self._collected(num_steps)

    def _collected(self, num_steps: int) -> Collected:
        finished = self.environment._finished.copy()
        self.environment._finished.clear()
        return Collected(num_steps, finished)

    @property
    def is_all_in_torch(self) -> bool:
        """Whether `fill` only repeats `acting`, and then copies the actor's row."""
        has_more = self._has_attributes or self._settings.unroll_with_grad or self.actor.keeps_state
        return self._in_torch is not None and not has_more

    def settle(self, earlier_steps: int) -> Collected:
        """After such unrolls by other means, of which all but the last had `earlier_steps`."""
        environment = self.environment
        return self._collected(earlier_steps * environment.batch_size + environment.settle())

    def _step_by_step(self, act: Callable[[], None], is_random: bool) -> int:
        actor, unroll, row, num_steps = self.actor, self.latest, 0, 0
        while row < unroll.length:
            if self._shortcut is not None and not (is_random or self._is_cut_off):
                num_rows, steps = self._shortcut.run(row)
                row, num_steps = row + num_rows, num_steps + steps
                if num_rows:
                    continue
            act()
            if is_random:
                with self._stream:
                    actor.randomize_action()
            unroll._table.bytes[self._history + row] = actor.row
            if self._is_cut_off:
                self._is_cut_off = False
            else:
                num_steps += self.environment._step(actor.action)
            self._observe()
            row += 1
        return num_steps

    def state_dict(self) -> dict[str, Any]:
        return {
            "actor": self.actor.state_dict(),
            "acting": self.acting.state_dict(),
            "stream": self._stream.state_dict(),
            "environments": self.environment._save(),
            "is_cut_off": self._is_cut_off,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "environments" not in state:
            self.inexact = ["it was collected asynchronously, so new episodes start"]
            if state["has_rows"]:
                self.take_over(state["actor"]["rows"].numpy())
            return
        self.actor.load_state_dict(state["actor"])
        self.acting.load_state_dict(state["acting"])
        self._stream.load_state_dict(state["stream"])
        self.inexact = self.environment._restore(state["environments"])
        self._sent, self._is_cut_off = {}, state.get("is_cut_off", False)
        if not self._is_cut_off:
            self.actor.replace_time_step(self.environment._table)


class _ActingAndStepping:
    """Each call makes one row of an unroll, all in torch. So an unroll is one compiled loop."""

    def __init__(
        self, agent: Agent, actor: Actor, environment: TensorBatch, unroll: Unroll, first_id: int
    ) -> None:
        self._algorithm, self._actor, self._environment = agent.algorithm, actor, environment
        self._length, self._first_id = unroll.length, first_id
        rows = unroll._table.bytes[agent.transformers.history :]
        self._rows = torch.from_numpy(rows).view(torch.int64)  # Words are copied faster than bytes.
        self._time_steps = torch.from_numpy(environment._table.bytes)

    def __call__(self, is_random: bool | None, _: None) -> None:
        actor, environment = self._actor, self._environment
        actor.act(self._algorithm.rollout_step)
        if is_random:
            actor.randomize_action()
        self._rows.index_copy_(0, environment.num_steps.view(1), actor.bytes[-1:].view(torch.int64))
        environment.advance(actor.now.action)
        actor.observe_in_torch(self._time_steps)
        if self._first_id:
            actor.now.time_step.env_id.add_(self._first_id)

    def fill(self, captured: Captured, is_random: bool, is_cut_off: bool) -> int:
        """`captured` is this step. Returns how many of the new steps are no fillers."""
        if is_cut_off:
            self._environment.end_episodes()
        captured.repeat(self._length, is_random or None, self._environment.is_sound)
        return self._environment.settle()


class _RolloutStep(nn.Module):
    """`rollout_step` as a `forward`, which is what `functional_call` calls."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm = algorithm

    def forward(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self.algorithm.rollout_step(time_step, state)


class _GradientActing:
    """Acts for one unroll with autograd on, through copies of the weights.

    Updates overwrite the weights in place before `after_train_iter` differentiates the unroll. The
    copies keep the values that the graph needs, and pass gradients on to the weights.
    """

    def __init__(self, algorithm: Algorithm, actor: Actor, stream: Stream) -> None:
        self._step = _RolloutStep(algorithm)
        self._actor = actor
        self._stream = stream
        self._infos: list[Nest] = []
        self._state: Nest = None
        with torch.enable_grad():
            self._weights = {name: p.clone() for name, p in self._step.named_parameters()}

    def __call__(self) -> None:
        with self._stream, torch.enable_grad():
            time_step, state = self._actor.inputs(copy=True, carried=self._state)
            step = torch.func.functional_call(self._step, self._weights, (time_step, state))
        with torch.no_grad():
            self._actor.commit(state, step)
        self._state = step.state
        self._infos.append(step.info)

    def finish(self) -> Nest:
        with torch.enable_grad():
            return map_structure(lambda *leaves: torch.stack(leaves), *self._infos)
