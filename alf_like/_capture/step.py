"""Runs a step of the platform, such as acting or a whole update, as a compiled graph or eagerly.

A slow result is acceptable and a silently different one is not. So a step falls back to eager
code, with one log line, whenever a graph might not do what its Python does.
"""

import dataclasses
import logging
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from alf_like._capture.graph_cache import Failure, GraphCache, key_of
from alf_like._capture.guard.eval_mode import EvalMode
from alf_like._capture.refusals import Untraceable
from alf_like.core._streams import Stream
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CaptureMode:
    enabled: bool
    required: bool = False  # With `compile=True`, an eager update is an error.


class Captured:
    """A step `function(variant, data)` that works by writing to tensors and calling `summary`.

    `variant` is any hashable that selects its control flow, and `data` is a nest of tensors or
    None. Each variant and each shape of data gets a graph of its own.

    Args:
        name: What the step is, for the log.
        root: The module whose state checkpoints hold.
        stream: Where its random numbers come from, compiled or not.

    Attributes:
        inexact: Why a resumed run does not run it as an unbroken one would.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any, Nest], None],
        root: nn.Module,
        stream: Stream,
        mode: CaptureMode,
    ) -> None:
        self.is_compiled = mode.enabled
        self.inexact: list[str] = []
        self._name, self._stream, self._mode = name, stream, mode
        self._step, self._root, self._eval_mode = function, root, EvalMode(root)
        self.graphs = GraphCache(name, function, self._eval_mode.restore, stream, mode.required)
        self._is_resumed = False

    def __call__(self, variant: Hashable = None, data: Nest = None) -> None:
        if not self.is_compiled:
            return self._run_eagerly(variant, data)
        key = variant if data is None else key_of(variant, data)
        try:
            self.graphs.run(key, variant, data)
        except Untraceable as problem:
            self._fall_back(str(problem), key)
            self._run_eagerly(variant, data)
        except Failure as failure:
            self.graphs.verify()
            self.is_compiled = False
            self._run_eagerly(variant, data)
            self._fall_back(str(failure), key, is_failure=True)

    def _run_eagerly(self, variant: Hashable, data: Nest) -> None:
        with self._stream:
            self._step(variant, data)
        self._eval_mode.restore()

    def _fall_back(self, reason: str, key: Hashable = None, is_failure: bool = False) -> None:
        if self._mode.required:
            raise ConfigError(
                f"compile is True, but {self._name} cannot be compiled: {reason}. "
                "Or set TrainerConfig.compile = 'auto' to let it run eagerly.",
                "TrainerConfig.compile",
            )
        if self._is_resumed and (is_failure or self.graphs.was_current_when_saved(key)):
            self.inexact.append(f"{self._name} was compiled, and now runs eagerly: {reason}")
        self.graphs.clear()
        _log.warning("Running %s eagerly: %s.", self._name, reason)
        self.is_compiled = False

    def trace(self, variant: Hashable = None) -> None:
        """Find out ahead of time whether a variant without data can be compiled."""
        try:
            if self.is_compiled:
                self.graphs.trace_ahead(variant)
        except Untraceable as problem:
            self._fall_back(str(problem), variant)
        except Failure:
            pass  # It may only lack real data.

    def compile(self) -> None:
        """Compile whatever has been traced ahead of time."""
        try:
            self.graphs.compile_ahead()
        except Failure as failure:
            self._fall_back(str(failure), is_failure=True)

    def start_afresh(self) -> None:
        """Forget whether an earlier start of the run was eager."""
        self.is_compiled = self._mode.enabled

    def note_resumed(self) -> None:
        """Python's state is now that of the checkpoint, as far as it ever will be."""
        if self.is_compiled:
            self.graphs.note_resumed(self._root)

    def state_dict(self) -> dict[str, Any]:
        """All that decides when it falls back, which changes the rounding."""
        graphs = self.graphs.state_dict() if self.is_compiled else {}
        return {"is_compiled": self.is_compiled} | graphs

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A step that has fallen back stays eager, as it does in an unbroken run."""
        self.is_compiled &= state["is_compiled"] or self._mode.required
        self._is_resumed = True
        self.graphs.load_state_dict(state)
