"""Turns time steps into actions, for collection, evaluation and loaded policies alike."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from alf_like._capture.guard.eval_mode import EvalMode
from alf_like._runtime.agent import Agent
from alf_like.core._table import Table, as_tensors
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import AlgStep, Experience, TimeStep
from alf_like.data._sliding import stored
from alf_like.ops.masking import _where_rows, mask_illegal

Decide = Callable[[TimeStep, Nest], AlgStep]


def _specs(nest: Nest, what: str, batch_size: int) -> Nest:
    for leaf in flatten(nest):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (batch_size,):
            found = tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ConfigError(
                f"each leaf of {what} must be a tensor whose first axis is the batch "
                f"({batch_size}), not {found}."
            )
    return map_structure(lambda leaf: TensorSpec.from_tensor(leaf, 1), nest)


def _check_action(owner: str, step: Any, like: Nest) -> None:
    output: Nest = step.output if isinstance(step, AlgStep) else None
    leaves, structure = optree.tree_flatten(output)
    if structure != optree.tree_structure(like) or not all(isinstance(x, Tensor) for x in leaves):
        form = "action tensor" if isinstance(like, Tensor) else "a tensor for each part"
        raise ConfigError(f"{owner} must act by returning AlgStep({form}, state, info).")
    for given, wanted in zip(leaves, flatten(like)):
        is_truncated = given.is_floating_point() and not wanted.is_floating_point()
        if given.shape != wanted.shape or is_truncated:
            raise ConfigError(
                f"{owner} returned actions of shape {tuple(given.shape)} and {given.dtype}. The "
                f"environment takes {tuple(wanted.shape)}, {wanted.dtype}."
            )


def _random_action(spec: TensorSpec, shape: torch.Size, mask: Tensor | None) -> Tensor:
    if not spec.is_discrete:
        is_bounded = torch.as_tensor(spec.maximum).isfinite()
        return torch.where(is_bounded, 2 * torch.rand(shape) - 1, torch.randn(shape))
    scores = mask_illegal(torch.rand(shape[0], sum(spec.num_categories)), mask)
    choices = [part.argmax(-1) for part in scores.split(list(spec.num_categories), -1)]
    return torch.stack(choices, -1).reshape(shape)


class Actor:
    """Holds the recent time steps and the recurrent state of a batch of episodes.

    Everything lives in fixed tensors, so `act` can be captured. The last row of `table` is the
    current step, with the action, state and info that `act` wrote; the rows before it are the
    history that the data transformers need.

    Args:
        info_spec: The specs of `AlgStep.info`, if that is to be kept.
        keeps_state: Whether the recurrent state is kept in the row too.
        is_stored: Whether its rows become unrolls, which may need a longer history.
    """

    def __init__(
        self,
        agent: Agent,
        batch_size: int,
        info_spec: Nest = (),
        keeps_state: bool = False,
        is_stored: bool = False,
    ) -> None:
        self._agent, self._rest = agent, EvalMode(agent).restore
        self._batch_size = batch_size
        self._initial_state = map_structure(
            lambda leaf: leaf.detach().to(agent.device, copy=True),
            agent.algorithm.initial_state(batch_size),
        )
        state_spec = _specs(stored(self._initial_state), "initial_state", batch_size)
        self._state = map_structure(torch.clone, self._initial_state)
        self._is_recurrent = bool(flatten(state_spec))
        self.keeps_state = keeps_state and self._is_recurrent
        self._keeps_info = bool(flatten(info_spec))
        interface = agent.interface
        specs: Any = (interface.action_spec, state_spec if keeps_state else (), info_spec, ())
        needed = agent.transformers.history - agent.transformers.lead
        history = agent.transformers.history if is_stored else needed
        self.table = Table(Experience(interface.time_step_spec, *specs), (history + 1, batch_size))
        self.row, self.bytes = self.table.bytes[-1], torch.from_numpy(self.table.bytes)
        self._time_step_size = Table(interface.time_step_spec, (1,)).used_bytes
        self._time_step_bytes = self.row[:, : self._time_step_size]
        arrays = map_structure(lambda array: array[-1], self.table.arrays)
        self.action = arrays.action
        self.now: Experience = as_tensors(arrays)
        has_transformers = len(agent.transformers.links) > 0
        seen = self.now.time_step
        if has_transformers:
            recent = self.table.arrays.time_step
            seen = as_tensors(map_structure(lambda array: array[-needed - 1 :], recent))
        self._seen: TimeStep = seen._replace(env_info={})
        self._transformers = agent.transformers if has_transformers else None
        self._has_history = history > 0
        self._device = None if agent.device.type == "cpu" else agent.device

    def start_afresh(self) -> None:
        """Be as a new actor, whose initial state follows from the weights as they are now."""
        self.table.bytes[...] = 0
        with torch.no_grad():
            initial = self._agent.algorithm.initial_state(self._batch_size)
            for own in (self._initial_state, self._state):
                map_structure(Tensor.copy_, own, initial)

    def observe(self, time_steps: Table) -> None:
        if self._has_history:
            self.table.bytes[:-1] = self.table.bytes[1:]
        self.replace_time_step(time_steps)

    def observe_in_torch(self, time_steps: Tensor) -> None:
        """As `observe`, with the bytes of the table as a tensor, so that it can be compiled."""
        rows = self.bytes
        if self._has_history:
            rows[:-1] = rows[1:].clone()
        rows[-1, :, : self._time_step_size] = time_steps[:, : self._time_step_size]

    def replace_time_step(self, time_steps: Table) -> None:
        self._time_step_bytes[...] = time_steps.bytes[:, : time_steps.used_bytes]

    def inputs(self, copy: bool = False, carried: Nest = None) -> tuple[TimeStep, Nest]:
        """The current time step as the algorithm sees it, and the state to meet it with.

        For autograd, `copy` keeps the time step from being overwritten, and `carried` is the last
        step's state with its graph.
        """
        time_step, state = self._seen, self._state if carried is None else carried
        if copy or self._device is not None:
            time_step = map_structure(lambda leaf: leaf.to(self._device, copy=True), time_step)
        if self._transformers is not None:
            time_step = map_structure(
                lambda leaf: leaf[0], self._transformers.through_links(time_step)
            )
        if self._is_recurrent:
            first = time_step.is_first()
            state = map_structure(lambda a, b: _where_rows(first, a, b), self._initial_state, state)
        return time_step, state

    def info_spec(self, method: str) -> Nest:
        """Try one of the algorithm's ways to act, check it, and give the specs of its info."""
        with torch.no_grad():
            inputs = self.inputs()
            versions = [leaf._version for leaf in flatten(inputs)]
            step = getattr(self._agent.algorithm, method)(*inputs)
        self._rest()
        owner = f"{type(self._agent.algorithm).__name__}.{method}"
        if versions != [leaf._version for leaf in flatten(inputs)]:
            raise ConfigError(
                f"{owner} changes its time step or state in place, and they are stored afterwards. "
                "Write `x = x * 2` for `x *= 2`."
            )
        _check_action(owner, step, self.now.action)
        shapes = [[leaf.shape for leaf in flatten(nest)] for nest in (step.state, self._state)]
        if shapes[0] != shapes[1]:
            raise ConfigError(f"{owner} returned a state unlike that of its initial_state method.")
        return _specs(step.info, "AlgStep.info", self._batch_size)

    def act(self, decide: Decide) -> None:
        with torch.no_grad():
            time_step, state = self.inputs()
            self.commit(state, decide(time_step, state))
        self._rest()

    def commit(self, state: Nest, step: AlgStep) -> None:
        """Write a decision into the current row, and carry its state on."""
        map_structure(Tensor.copy_, self.now.action, step.output)
        if self._keeps_info:
            map_structure(Tensor.copy_, self.now.rollout_info, step.info)
        if self.keeps_state:
            map_structure(Tensor.copy_, self.now.state, stored(state))
        if self._is_recurrent:
            map_structure(Tensor.copy_, self._state, step.state)

    def note_upcoming_state(self) -> None:
        """Put the state into a row that has not been acted on yet."""
        if self.keeps_state:
            map_structure(Tensor.copy_, self.now.state, stored(self.inputs()[1]))

    def randomize_action(self) -> None:
        """Replace the action with a uniformly random legal one; a normal one where unbounded."""
        interface = self._agent.interface
        masks = interface.masks(self.now.observation)
        for spec, part, mask in zip(
            flatten(interface.action_spec), flatten(self.now.action), masks
        ):
            part.copy_(_random_action(spec, part.shape, mask))

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": torch.tensor(self.table.bytes),
            "state": [leaf.clone() for leaf in flatten(self._state)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table.bytes[...] = state["rows"].numpy()
        for leaf, saved in zip(flatten(self._state), state["state"], strict=True):
            leaf.copy_(saved)
