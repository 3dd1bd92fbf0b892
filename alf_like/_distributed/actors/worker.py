"""What an actor does, in whichever process it runs."""

import contextlib
import dataclasses
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alf_like._capture import cpu, self_check
from alf_like._capture.step import CaptureMode
from alf_like._distributed.actors.messages import Delivery, Order, Plan, Weights
from alf_like._runtime.agent import Agent, bytes_of
from alf_like._runtime.rollout import Rollout, RolloutSettings
from alf_like.core._configurable import using_defaults
from alf_like.core._streams import GlobalStreams, Stream, derive_seed
from alf_like.core._table import Rows
from alf_like.core.errors import ConfigError
from alf_like.environments import BatchedEnvironment


@dataclasses.dataclass(frozen=True)
class Recipe:
    agent_ctor: Callable[[], Agent]
    environment_ctor: Callable[..., BatchedEnvironment]
    defaults: dict[str, Any]
    settings: RolloutSettings
    compiles: bool


def packed(agent: Agent) -> bytes:
    """The weights, the normalisers' statistics, the scheduled values and the declared state."""
    groups = agent.named_parameters(), agent.named_buffers()
    parameters, buffers = ({name: bytes(bytes_of(t)) for name, t in group} for group in groups)
    declared = {name: pickle.dumps(value) for name, value in agent.declared_state().items()}
    return pickle.dumps((parameters, buffers, declared))


class RolloutWorker:
    """Builds its own agent and its share of the environments.

    Args:
        num_restarts: How many actors have had this `number` before.
        rows: The newest steps of the environments that it takes over from.
    """

    def __init__(self, plan: Plan, number: int, num_restarts: int, rows: Rows | None) -> None:
        torch.set_num_threads(1)
        self._cleanup = contextlib.ExitStack()
        if plan.sources:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="alf_like-"))
            for name, source in plan.sources.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(source)
            sys.path.insert(0, folder)
        pickled = pickle.loads(plan.pickled)
        self._cleanup.enter_context(pickled.activated())
        recipe: Recipe = pickled.content()
        ids, seed = plan.ids(number), derive_seed(plan.seed, "actor", number, num_restarts)
        GlobalStreams.seed(seed)
        with using_defaults(recipe.defaults):
            environment = recipe.environment_ctor(seed=seed, max_batch_size=len(ids))
            self._cleanup.enter_context(environment)
            self._agent = agent = recipe.agent_ctor()
        agent.algorithm.num_environments = plan.num_environments
        mode = CaptureMode(recipe.compiles and cpu.has_compiler() and not self_check.obstacle())
        stream = Stream(derive_seed(seed, "acting"))
        self._rollout = Rollout(agent, environment, recipe.settings, stream, mode, ids.start)
        if rows is not None:
            self._rollout.take_over(rows)
        self._given: dict[str, bytes] = {}
        self.version, self._updates = -1, 0

    def load(self, weights: Weights) -> None:
        """A buffer or attribute that the learner has left alone stays as acting has left it."""
        parameters, buffers, declared = pickle.loads(weights.data)
        changed = {n: v for n, v in (buffers | declared).items() if self._given.get(n) != v}
        self._given |= changed
        given = parameters | changed
        for name, tensor in (*self._agent.named_parameters(), *self._agent.named_buffers()):
            if name in given and len(given[name]) != tensor.nbytes:
                raise ConfigError(
                    f"'{name}' has another size in the learner than in an actor. Give it its final "
                    "shape in the constructor, or collect in the learner's process."
                )
            if name in given and tensor.numel():
                source = torch.frombuffer(bytearray(given[name]), dtype=tensor.dtype)
                tensor.detach().copy_(source.view(tensor.shape))
        state = {name: pickle.loads(changed[name]) for name in declared.keys() & changed.keys()}
        self._agent.load_declared_state(state)
        self.version, self._updates = weights.version, weights.updates

    def collect(self, order: Order) -> Delivery:
        table = self._rollout.latest._table.bytes
        rows = np.empty((order.num_unrolls, *table.shape), np.uint8)
        num_steps, episodes = [], []
        for number in range(order.num_unrolls):
            count, finished = self._rollout.fill(order.num_random - number)
            rows[number] = table
            num_steps.append(count)
            episodes.append(finished)
        return Delivery(rows, num_steps, episodes, self._updates)

    @property
    def newest_rows(self) -> Rows:
        return self._rollout.latest._newest_rows.copy()

    def close(self) -> None:
        self._cleanup.close()
