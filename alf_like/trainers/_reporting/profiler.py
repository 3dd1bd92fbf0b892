"""`TrainerConfig.profiling`: a trace of a few iterations."""

import logging
import warnings
from pathlib import Path

import torch

from alf_like.core.timing import record_time

_log = logging.getLogger(__name__)

_WARM_UP_ITERATIONS = 2
_TRACED_ITERATIONS = 5


class Profiler:
    def __init__(self, root: Path, iterations_left: int | None) -> None:
        self._folder = root / "profile"
        is_short = iterations_left is not None and iterations_left <= _WARM_UP_ITERATIONS
        self._countdown = 0 if is_short else _WARM_UP_ITERATIONS
        self._profile: torch.profiler.profile | None = None

    def before_iteration(self) -> None:
        if self._countdown == 0:
            with warnings.catch_warnings(action="ignore"):
                self._profile = torch.profiler.profile().__enter__()
            record_time._profiler_range = torch.profiler.record_function
        elif self._countdown == -_TRACED_ITERATIONS:
            self.close()
        self._countdown -= 1

    def close(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        record_time._profiler_range = None
        profile.__exit__(None, None, None)
        self._folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(self._folder / "trace.json"))
        table = profile.key_averages().table(sort_by="cpu_time_total", row_limit=40)
        (self._folder / "summary.txt").write_text(table, encoding="utf-8")
        _log.info("Wrote a profile to the run's folder. Open profile/trace.json in Perfetto.")
