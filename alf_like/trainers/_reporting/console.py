"""What a run shows on stderr: a progress bar on a terminal, and plain timed lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from alf_like.core.schedulers import Progress

_log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0
_SPEED_SECONDS = 5.0
_SHOWN = {
    "Metrics/AverageReturn": "return {:,.1f}",
    "Metrics/Loss": "loss {:.4g}",
    "Metrics/Accuracy": "accuracy {:.1f}%",
}

_DETAILS = ("first", "second", "sum")


def evaluation_line(results: Mapping[str, float]) -> str:
    """Without the tags that break another down, such as `WinRate_first` beside `WinRate`."""
    shown = []
    for tag, value in results.items():
        whole, _, detail = tag.rpartition("_")
        if detail not in _DETAILS or whole not in results:
            shown.append(f"{tag.rpartition('/')[2]} {value:.4g}")
    return ", ".join(shown) or "there are no held-out samples"


class Console(logging.Handler):
    def __init__(self, is_quiet: bool = False) -> None:
        super().__init__(logging.CRITICAL if is_quiet else logging.INFO)
        self._is_quiet = is_quiet
        self._bar: Any = None
        self._marks: list[tuple[float, int, float]] = []  # time, steps, share of the budget
        self._next_line = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        level = "Warning: " if record.levelno == logging.WARNING else ""
        line = f"[{time.strftime('%H:%M:%S')}] {level}{record.getMessage()}"
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not end the run.
            tqdm.write(line, file=sys.stderr)

    def start(self, progress: Progress) -> None:
        now = time.monotonic()
        self._marks = [(now, progress._work, progress.fraction)]
        self._next_line = now + _LINE_SECONDS
        if sys.stderr.isatty() and not self._is_quiet:
            layout = "{percentage:3.0f}%|{bar}| {desc}" if progress.has_budget else "{desc}"
            self._bar = tqdm(total=1.0, bar_format=layout, dynamic_ncols=True, leave=False)

    def show(self, progress: Progress, metrics: Mapping[str, float], last: bool = False) -> None:
        now = time.monotonic()
        self._marks.append((now, progress._work, progress.fraction))
        while len(self._marks) > 2 and self._marks[1][0] < now - _SPEED_SECONDS:
            del self._marks[0]
        then, steps, fraction = self._marks[0]
        seconds = max(now - then, 1e-9)
        is_supervised = "Metrics/Samples" in metrics
        unit = "samples" if is_supervised else "steps"
        count = progress.samples if is_supervised else progress.env_steps
        if "Metrics/Updates" in metrics:
            unit, count = "updates", progress.updates
        parts = [f"{count:,} {unit}"]
        if progress.num_episodes and not is_supervised:
            parts.append(f"{progress.episodes:,} episodes")
        parts += [layout.format(metrics[tag]) for tag, layout in _SHOWN.items() if tag in metrics]
        parts.append(f"{max(0, self._marks[-1][1] - steps) / seconds:,.0f} {unit}/s")
        if fraction < progress.fraction < 1:
            left = (1 - progress.fraction) * seconds / (progress.fraction - fraction)
            parts.append(f"{tqdm.format_interval(left)} left")
        if self._bar is not None:
            self._bar.n = progress.fraction
            self._bar.set_description_str(", ".join(parts))
        if now >= self._next_line or last:
            self._next_line = now + _LINE_SECONDS
            share = f" ({progress.fraction:.0%})" if progress.has_budget else ""
            # With a bar, the line is for train.log alone.
            level = logging.INFO if self._bar is None or last else logging.DEBUG
            _log.log(
                level, "Iteration %s%s: %s", f"{progress.iteration:,}", share, ", ".join(parts)
            )

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
