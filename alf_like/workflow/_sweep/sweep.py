"""Takes a sweep's settings through their checks and their trials."""

import collections
import contextlib
import importlib.util
import logging
import math
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from alf_like._config.statements import Configuration
from alf_like._process.signals import Requests
from alf_like._storage.record import RunRecord
from alf_like._storage.run_folder import RunFolder, read_status
from alf_like.core.errors import ConfigError, TrainingError, _missing_extra
from alf_like.trainers._reporting.console import Console
from alf_like.workflow._scores import final_metrics, note_sweep, read_sweep, sign_of
from alf_like.workflow._status import progress_of
from alf_like.workflow._sweep import search
from alf_like.workflow._sweep.pool import Launcher, Starter, pool
from alf_like.workflow._sweep.results import Ranking, Result
from alf_like.workflow._sweep.space import Setting, Space
from alf_like.workflow._sweep.trials import Trials
from alf_like.workflow._text_table import number

_POLL_SECONDS = 0.1
_LINE_SECONDS = 30.0
_UNFINISHED = "has not finished"


class Sweep:
    _trials_class = Trials

    def __init__(
        self, base: Configuration, space: Space, root: Path, requests: Requests, launcher: Launcher
    ) -> None:
        self._space, self._root, self._requests, self._launcher = space, root, requests, launcher
        self._trials = self._trials_class(base, space, root, launcher.prepare_to_compile)
        self._results: list[Result] = []
        self._console = Console()

    def run(self) -> tuple[str, int]:
        """The table, and the command's exit code."""
        space = self._space
        self._check_tools()
        self._check_folder()
        is_adaptive = space.search == "optuna"
        settings = (
            list(search.samples_to_check(space)) if is_adaptive else search.fixed_settings(space)
        )
        for setting in tqdm(settings, "Checking", leave=False, disable=None):
            if self._requests.stop_signal is not None:
                return "Stopped before any trial had started.", 128 + self._requests.stop_signal
            self._trials.check(setting)
        self._trials.finish_checks()
        for notice in self._trials.notices:
            self._say(notice)
        self._metric = self._trials.metric or ""
        self._sign = {"max": 1, "min": -1}.get(space.goal or "") or sign_of(self._metric)
        folder = RunFolder(self._root)
        with folder.locked(), pool(space, self._launcher) as start, self._bar():
            self._note_start(folder.inside)
            for generation in self._generations() if is_adaptive else [settings]:
                self._run_trials(generation, start)
                if self._is_cut_short:
                    break
            try:
                table = self._sum_up(folder.inside)
            except OSError as error:
                raise TrainingError(f"cannot write to {self._root}: {error.strerror}.") from None
        if count := self._left_out():
            self._say(
                f"The table is of this command. It leaves out {count:,} more in {self._root}."
            )
        if self._requests.stop_signal is not None:
            return table, 128 + self._requests.stop_signal
        has_failures = any(result.problems for result in self._results)
        return table, 75 if self._is_cut_short else int(has_failures)

    def _check_folder(self) -> None:
        if RunRecord.read(self._root) is not None:
            raise ConfigError(f"{self._root} holds a single run. Give the sweep a new --root_dir.")
        if "seeds" in read_sweep(self._root):
            raise ConfigError(f"{self._root} is of train --seeds. Give the sweep a new --root_dir.")

    def _note_start(self, folder: Path) -> None:
        note_sweep(folder, metric=self._metric, sign=self._sign)

    def _sum_up(self, folder: Path) -> str:
        """Write the results, and return their table."""
        ranking = Ranking(self._space, self._results, self._metric, self._sign)
        ranking.write(folder)
        return ranking.text()

    def _left_out(self) -> int:
        """How many trials of earlier commands the table lacks."""
        listed = {result.root(seed) for result in self._results for seed in self._space.seeds}
        return len(set(self._root.glob("*/seed_*")) - listed)

    @property
    def _is_cut_short(self) -> bool:
        problems = (problem for result in self._results for problem in result.problems.values())
        return self._requests.stop_signal is not None or _UNFINISHED in problems

    def _check_tools(self) -> None:
        space = self._space
        if space.search == "optuna" and importlib.util.find_spec("optuna") is None:
            raise _missing_extra("a search by Optuna", "optuna")
        if space.is_on_ray and importlib.util.find_spec("ray") is None:
            raise _missing_extra("a sweep on Ray", "ray")

    def _generations(self) -> Iterator[list[Setting]]:
        """Optuna's settings, as many at a time as keep the workers busy. They are stored before
        they run, so a rerun has the same even with other workers."""
        space, stored = self._space, read_sweep(self._root)
        identity = repr((space.parameters, space.search_seed))
        generations = stored["generations"] if stored.get("space") == identity else []
        for generation in generations:
            yield generation[: space.num_settings - len(self._results)]
        size = -(-space.max_worker_num // len(space.seeds))
        while (left := space.num_settings - len(self._results)) > 0:
            tried: list[tuple[Setting, Any]] = [
                (r.setting, math.nan if r.problems else self._sign * r.mean) for r in self._results
            ]
            for _ in range(min(size, left)):
                if (setting := search.suggested(space, tried)) is not None:
                    tried.append((setting, None))
            if not (generation := [setting for setting, _ in tried[len(self._results) :]]):
                return
            generations.append(generation)
            note_sweep(self._root, space=identity, generations=generations)
            yield generation

    def _run_trials(self, settings: Sequence[Setting], start: Starter) -> None:
        results = list(map(self._trials.result, settings))
        self._results += results
        waiting: collections.deque[tuple[Result, int]] = collections.deque()
        for seed in self._space.seeds:  # Every setting has a first score before any has a second.
            for result in results:
                if self._trials.is_finished(result, seed):
                    self._note_score(result, seed)
                else:
                    result.problems[seed] = _UNFINISHED
                    waiting.append((result, seed))
        running: dict[int, tuple[Result, int, Any]] = {}
        try:
            while running or (waiting and self._requests.stop_signal is None):
                for worker in set(range(self._space.max_worker_num)) - running.keys():
                    if waiting and self._requests.stop_signal is None:
                        result, seed = waiting.popleft()
                        given = self._trials.configuration(result.setting, seed)
                        running[worker] = result, seed, start(given, result.root(seed), worker)
                self._launcher.wait(_POLL_SECONDS)
                self._poll(running)
        finally:
            for *_, process in running.values():
                process.close()

    def _poll(self, running: dict[int, tuple[Result, int, Any]]) -> None:
        requests = self._requests
        passed = (
            signal.SIGTERM if requests.stop_signal else signal.SIGUSR1 if requests.save else None
        )
        requests.save = False
        for worker, (result, seed, process) in list(running.items()):
            if (failure := process.poll(passed)) is None:
                continue
            process.close()
            del running[worker]
            if failure and not requests.stop_signal:
                result.problems[seed] = f"failed: {failure}"
            elif self._trials.is_finished(result, seed):
                self._note_score(result, seed)
            outcome = result.problems.get(seed) or f"scores {number(result.scores[seed])}"
            name = result.root(seed).relative_to(self._root)
            self._say(f"{name} {outcome.splitlines()[0].rstrip('.')}.")
        statuses = (read_status(result.root(seed)) for result, seed, _ in running.values())
        self._show(sum(progress_of(status).fraction for status in statuses), len(running))

    def _note_score(self, result: Result, seed: int) -> None:
        score = final_metrics(result.root(seed)).get(self._metric, math.nan)
        result.problems.pop(seed, None)
        if math.isfinite(score):
            result.scores[seed] = score
        else:
            result.problems[seed] = f"has finished without a value of {self._metric}"

    @contextlib.contextmanager
    def _bar(self) -> Iterator[None]:
        self._total = self._space.num_settings * len(self._space.seeds)
        self._next_line = time.monotonic() + _LINE_SECONDS
        trials = f"{self._total:,} trial{'s' * (self._total > 1)}"
        self._say(f"{trials} in {self._root}, {self._space.max_worker_num} at a time.")
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        with tqdm(total=self._total, bar_format=layout, leave=False, disable=None) as self._tqdm:
            yield

    def _show(self, share_of_running: float, num_running: int) -> None:
        done = sum(len(result.scores) for result in self._results)
        failed = sum(p != _UNFINISHED for result in self._results for p in result.problems.values())
        text = f"{done:,} of {self._total:,} trials done, {num_running} running, {failed} failed"
        self._tqdm.n = done + failed + share_of_running
        self._tqdm.set_description_str(text)
        if not sys.stderr.isatty() and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            self._say(f"{self._tqdm.n / self._total:.0%}: {text}.")

    def _say(self, text: str) -> None:
        self._console.emit(logging.makeLogRecord({"msg": text, "levelno": logging.INFO}))
