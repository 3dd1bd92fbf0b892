"""Users' own periodic work."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from alf_like._capture.guard.eval_mode import EvalMode
from alf_like._runtime.agent import Agent
from alf_like.core import summary
from alf_like.core._plain import NotPlain, decode, encode
from alf_like.core._streams import isolated_streams
from alf_like.core.errors import ConfigError


class Callback:
    """Work for `TrainerConfig.callbacks`. Override the methods that you need.

    They run between iterations, and their `alf_like.summary` calls are always written.
    """

    interval = 1
    """`on_iteration` runs after every this many iterations."""

    def on_start(self, trainer: Any) -> None:
        """Before the first iteration of this process, so after each resume too."""

    def on_iteration(self, trainer: Any) -> None:
        pass

    def on_evaluation(self, trainer: Any, results: dict[str, float]) -> None:
        pass

    def on_scalars(self, trainer: Any, scalars: dict[str, float], step: int) -> None:
        """With the scalars that have just been written to TensorBoard at `step`, by tag.

        Evaluation's tags begin with `eval/`. The `Metrics_vs_EnvironmentSteps/` tags come in calls
        of their own, whose `step` counts environment steps. It runs on rank 0 alone, and its own
        `alf_like.summary` calls are ignored.
        """

    def on_end(self, trainer: Any) -> None:
        """When the run has finished or has been stopped, after its last checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """Plain data to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _FunctionCallback(Callback):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def on_iteration(self, trainer: Any) -> None:
        self._function(trainer)


def _built(item: Callback | Callable[..., Any]) -> Callback:
    built: Any = item() if inspect.isclass(item) else item
    return built if isinstance(built, Callback) else _FunctionCallback(built)


class _Callbacks(list[Callback]):
    def __init__(self, given: Sequence[Callback | Callable[..., Any]], agent: Agent) -> None:
        self._device, self._eval_mode = agent.device, EvalMode(agent)
        for callback in map(_built, given):
            if not isinstance(callback.interval, int) or callback.interval < 1:
                raise ConfigError(
                    f"{type(callback).__name__}.interval must be a whole number, at least 1.",
                    "TrainerConfig.callbacks",
                )
            self.append(callback)
        self._periodic, self._listeners = self._having("on_iteration"), self._having("on_scalars")

    def _having(self, method: str) -> list[Callback]:
        """The others need not slow the loop down."""
        empty = getattr(Callback, method)
        return [c for c in self if getattr(getattr(c, method), "__func__", None) is not empty]

    def due_at(self, iteration: int) -> list[Callback]:
        return [callback for callback in self._periodic if iteration % callback.interval == 0]

    def num_quiet(self, iteration: int) -> int:
        """How many iterations after this one have no callback due."""
        counts = (-(iteration + 1) % callback.interval for callback in self._periodic)
        return min(counts, default=sys.maxsize)

    def give_scalars(self, trainer: Any, scalars: dict[str, float], step: int) -> None:
        for callback in self._listeners:
            # How often summaries are written must not change training.
            with summary._recording_to(None), isolated_streams():
                self.call([callback], "on_scalars", trainer, dict(scalars), step)

    def call(self, callbacks: list[Callback], method: str, *arguments: Any) -> None:
        for callback in callbacks:
            getattr(callback, method)(*arguments)
            self._eval_mode.restore()  # A callback often ends with `train()`.

    def _by_name(self) -> dict[str, Callback]:
        """Keyed so that adding or removing one kind of callback leaves the others their state."""
        names = [type(callback).__name__ for callback in self]
        return {f"{name}/{names[:i].count(name)}": self[i] for i, name in enumerate(names)}

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, callback in self._by_name().items():
            try:
                states[name] = encode(callback.state_dict())
            except NotPlain as problem:
                raise ConfigError(
                    f"{type(callback).__name__}.state_dict cannot be saved: {problem}.",
                    "TrainerConfig.callbacks",
                ) from None
        return states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, callback in self._by_name().items():
            if name in state:
                callback.load_state_dict(decode(state[name], self._device))
