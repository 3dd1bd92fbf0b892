"""Runs a step of the platform, such as acting or a whole update, as a compiled graph or eagerly.

A slow result is acceptable and a silently different one is not. So a step falls back to eager
code, with one log line, whenever a graph might not do what its Python does.
"""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from alf_like._capture import cpu
from alf_like._capture.graph_cache import Failure, GraphCache, key_of
from alf_like._capture.guard.eval_mode import EvalMode
from alf_like._capture.refusals import Untraceable
from alf_like._capture.self_check import obstacle
from alf_like.core._streams import Stream
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest

_log = logging.getLogger(__name__)

_CALLS_BEFORE_COMPILING = 50


@dataclasses.dataclass(frozen=True)
class CaptureMode:
    enabled: bool
    required: bool = False  # With `compile=True`, an eager update is an error.
    delay: int = 0  # So many calls are eager first. Then it finds out whether it can compile.


def mode_for_loaded(is_wanted: bool) -> CaptureMode:
    """For a loaded policy, which may act only a few times, and on a machine without a compiler."""
    return CaptureMode(False, delay=_CALLS_BEFORE_COMPILING * is_wanted)


class Captured:
    """A step `function(variant, data)` that works by writing to tensors and calling `summary`.

    `variant` is any hashable that selects its control flow, and `data` is a nest of tensors or
    None. Each variant and each shape of data gets a graph of its own.

    Args:
        name: What the step is, for the log.
        root: The module whose state checkpoints hold.
        stream: Where its random numbers come from, compiled or not. None is torch's global one.

    Attributes:
        inexact: Why a resumed run does not run it as an unbroken one would.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any, Nest], None],
        root: nn.Module,
        stream: Stream | None,
        mode: CaptureMode,
    ) -> None:
        self.is_compiled = mode.enabled
        self.inexact: list[str] = []
        self._name, self._stream, self._mode = name, stream, mode
        self._step, self._root, self._eval_mode = function, root, EvalMode(root)
        self.graphs = GraphCache(name, function, self._eval_mode.restore, stream, mode.required)
        self._is_resumed, self._delay = False, mode.delay

    def __call__(self, variant: Hashable = None, data: Nest = None) -> None:
        self.run_some(variant, data, 1, None)

    def repeat(self, times: int, variant: Hashable = None, goes_on: Tensor | None = None) -> int:
        """Call it `times` times, or until it leaves the flag `goes_on` false. Returns how often.

        Compiled, that is a loop in C++. No Python runs there, so none can change what it uses.
        """
        done = 0
        while done < times and (not done or goes_on is None or goes_on):
            done += self.run_some(variant, None, times - done, goes_on)
        return done

    def run_some(self, variant: Hashable, data: Nest, times: int, goes_on: Tensor | None) -> int:
        """As `repeat`, but only for as many times as take no Python between them."""
        if not self.is_compiled:
            self._run_eagerly(variant, data)
            # Two threads must not trace at once.
            if self._delay and threading.current_thread() is threading.main_thread():
                self._delay -= 1
                self.is_compiled = not self._delay and cpu.has_compiler() and not obstacle()
            return 1
        key = variant if data is None else key_of(variant, data)
        try:
            return self.graphs.run(key, variant, data, times, goes_on)
        except Untraceable as problem:
            self._fall_back(str(problem), key)
            self._run_eagerly(variant, data)
        except Failure as failure:
            self.graphs.verify()
            self.is_compiled = False
            self._run_eagerly(variant, data)
            self._fall_back(str(failure), key, is_failure=True)
        return 1

    def _run_eagerly(self, variant: Hashable, data: Nest) -> None:
        with self._stream or contextlib.nullcontext():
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
