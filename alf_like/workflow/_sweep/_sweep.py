"""Takes a sweep's settings through their checks and their trials."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import importlib.util
import json
import logging
import math
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from alf_like.core import _gin_session
from alf_like.core._gin_file import parse_configuration
from alf_like.core._gin_statements import Configuration
from alf_like.core._signals import Requests
from alf_like.core.errors import ConfigError, TrainingError, _suggest
from alf_like.runtime._console import Console
from alf_like.runtime._files import replace_text, to_json
from alf_like.runtime._run_folder import locked, read_status
from alf_like.trainers._record import RunRecord
from alf_like.trainers._start import plan_start
from alf_like.workflow._scores import default_metric, final_metrics, sign_of
from alf_like.workflow._status import _progress
from alf_like.workflow._sweep import _search
from alf_like.workflow._sweep._pool import Starter, pool
from alf_like.workflow._sweep._results import Ranking, Result
from alf_like.workflow._sweep._space import SEED, Setting, Space
from alf_like.workflow._text_table import number
from alf_like.workflow.training import _trainer

_FORMAT_VERSION = 1
_POLL_SECONDS = 0.1
_LINE_SECONDS = 30.0
_LONGEST_NAME = 80
_UNFINISHED = "has not finished"


def _folder_name(setting: Setting) -> str:
    """It follows from the setting alone, so a grid that has grown finds its earlier trials."""
    pairs = sorted(setting.items())
    parts = (f"{name.rpartition('.')[2]}={text}" for name, text in pairs)
    readable = ",".join(re.sub(r"[^A-Za-z0-9_.=-]+", "_", part).strip("_") for part in parts)
    digest = hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:8]
    return f"{readable.replace('=_', '=')[:_LONGEST_NAME] or 'default'}-{digest}"


class Sweep:
    def __init__(self, base: Configuration, space: Space, root: Path, requests: Requests) -> None:
        self._base, self._space, self._root, self._requests = base, space, root, requests
        self._metric = space.metric
        self._results: list[Result] = []
        self._console = Console()

    def run(self) -> tuple[str, int]:
        """The table, and the command's exit code."""
        space = self._space
        self._check_tools()
        is_adaptive = space.search == "optuna"
        settings = (
            list(_search.samples_to_check(space)) if is_adaptive else _search.fixed_settings(space)
        )
        for setting in tqdm(settings, "Checking", leave=False, disable=None):
            if self._requests.stop_signal is not None:
                return "Stopped before any trial had started.", 128 + self._requests.stop_signal
            self._check(setting)
        assert self._metric is not None
        sign = self._sign = {"max": 1, "min": -1}.get(space.goal or "") or sign_of(self._metric)
        with locked(self._root), pool(space) as start, self._bar():
            for generation in self._generations() if is_adaptive else [settings]:
                self._run_trials(generation, start)
                if self._is_cut_short:
                    break
            ranking = Ranking(space, self._results, self._metric, sign)
            try:
                ranking.write(self._root)
            except OSError as error:
                raise TrainingError(f"cannot write to {self._root}: {error.strerror}.") from None
        if self._requests.stop_signal is not None:
            return ranking.text(), 128 + self._requests.stop_signal
        has_failures = any(result.problems for result in self._results)
        return ranking.text(), 75 if self._is_cut_short else int(has_failures)

    @property
    def _is_cut_short(self) -> bool:
        problems = (problem for result in self._results for problem in result.problems.values())
        return self._requests.stop_signal is not None or _UNFINISHED in problems

    def _check_tools(self) -> None:
        space = self._space
        if space.search == "optuna":
            _search.require_optuna()
        if (space.use_ray or space.ray_address) and importlib.util.find_spec("ray") is None:
            raise ConfigError("trials on Ray need it: pip install 'alf_like[ray]'.")
        if RunRecord.read(self._root) is not None:
            raise ConfigError(f"{self._root} holds a single run. Give the sweep a new --root_dir.")

    def _result(self, setting: Setting) -> Result:
        return Result(setting, self._root / _folder_name(setting))

    def _configuration(self, setting: Setting, seed: int) -> Configuration:
        own = {"TrainerConfig.device": "'cuda'"} if self._space.use_gpu else {}
        lines = [f"{name} = {text}" for name, text in (own | setting | {SEED: seed}).items()]
        added = parse_configuration("\n".join(lines), "", ())
        where = self._space.path
        added.bindings = [
            type(b)(b.scope, b.name, b.parameter, b.value, where) for b in added.bindings
        ]
        return self._base + added

    def _check(self, setting: Setting) -> None:
        """Bad input stops the sweep. Any other error is the trial's own, and will be reported."""
        result = self._result(setting)
        try:
            for seed in self._space.seeds:
                root = result.root(seed)
                if seed == self._space.seeds[0] or root.exists():
                    with _gin_session.activated(self._configuration(setting, seed)):
                        self._check_trial(root, builds=seed == self._space.seeds[0])
        except ConfigError as error:
            shown = ", ".join(f"{name} = {text}" for name, text in setting.items())
            start = f"with {shown}: " if shown else ""
            raise ConfigError(f"{start}{error.message}\nNo trial was started.") from None

    def _check_trial(self, root: Path, builds: bool) -> None:
        trainer = _trainer(root)
        config, trainer._is_quiet = trainer.config, True
        limits = (config.num_iterations, config.num_env_steps, config.num_episodes)
        if not any(limits) and config.stop_above is None and config.stop_below is None:
            raise ConfigError(
                "the trial would never end. Set a budget: TrainerConfig.num_env_steps."
            )
        if not builds:
            plan_start(config, root)
            return
        try:
            trainer.check()
        except ConfigError:
            raise
        except Exception:
            if self._metric is None and not trainer._metric_tags:
                raise
        if tags := trainer._metric_tags:
            self._metric = metric = self._metric or default_metric(tags)
            if metric not in tags:
                raise ConfigError(
                    f'the run does not measure {metric!r}.{_suggest(metric, tags)} "metric" can '
                    f"be: {', '.join(tags)}."
                )

    def _generations(self) -> Iterator[list[Setting]]:
        """Optuna's settings, as many at a time as keep the workers busy. They are stored before
        they run, so a rerun has the same even with other workers."""
        space, path = self._space, self._root / "sweep.json"
        identity = repr((space.parameters, space.search_seed))
        generations: list[list[Setting]] = []
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(path.read_bytes())
            generations = stored["generations"] if stored["space"] == identity else []
        for generation in generations:
            yield generation[: space.num_settings - len(self._results)]
        size = -(-space.max_worker_num // len(space.seeds))
        while (left := space.num_settings - len(self._results)) > 0:
            tried: list[tuple[Setting, Any]] = [
                (r.setting, math.nan if r.problems else self._sign * r.mean) for r in self._results
            ]
            for _ in range(min(size, left)):
                if (setting := _search.suggested(space, tried)) is not None:
                    tried.append((setting, None))
            if not (generation := [setting for setting, _ in tried[len(self._results) :]]):
                return
            generations.append(generation)
            content = {
                "format_version": _FORMAT_VERSION,
                "space": identity,
                "generations": generations,
            }
            replace_text(path, to_json(content))
            yield generation

    def _run_trials(self, settings: Sequence[Setting], start: Starter) -> None:
        results = list(map(self._result, settings))
        self._results += results
        waiting: collections.deque[tuple[Result, int]] = collections.deque()
        for seed in self._space.seeds:  # Every setting has a first score before any has a second.
            for result in results:
                if self._is_finished(result, seed):
                    self._note_end(result, seed, "")
                else:
                    result.problems[seed] = _UNFINISHED
                    waiting.append((result, seed))
        running: dict[int, tuple[Result, int, Any]] = {}
        try:
            while running or (waiting and self._requests.stop_signal is None):
                for worker in set(range(self._space.max_worker_num)) - running.keys():
                    if waiting and self._requests.stop_signal is None:
                        result, seed = waiting.popleft()
                        given = self._configuration(result.setting, seed)
                        running[worker] = result, seed, start(given, result.root(seed), worker)
                time.sleep(_POLL_SECONDS)
                self._poll(running)
        finally:
            for *_, process in running.values():
                process.close()

    def _is_finished(self, result: Result, seed: int) -> bool:
        root = result.root(seed)
        if read_status(root).get("state") != "finished":
            return False
        with _gin_session.activated(self._configuration(result.setting, seed)):
            return plan_start(_trainer(root).config, root).finished is not None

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
            self._note_end(result, seed, "" if requests.stop_signal else failure)
            outcome = result.problems.get(seed) or f"scores {number(result.scores[seed])}"
            self._say(f"{result.folder.name}/seed_{seed} {outcome.splitlines()[0].rstrip('.')}.")
        shares = (_progress(read_status(r.root(seed))).fraction for r, seed, _ in running.values())
        self._show(sum(shares), len(running))

    def _note_end(self, result: Result, seed: int, failure: str) -> None:
        if failure:
            result.problems[seed] = f"failed: {failure}"
        elif self._is_finished(result, seed):
            score = final_metrics(result.root(seed)).get(self._metric or "", math.nan)
            result.problems.pop(seed, None)
            if math.isfinite(score):
                result.scores[seed] = score
            else:
                result.problems[seed] = f"has finished without a value of {self._metric}"

    @contextlib.contextmanager
    def _bar(self) -> Iterator[None]:
        self._total = self._space.num_settings * len(self._space.seeds)
        self._next_line = time.monotonic() + _LINE_SECONDS
        self._say(
            f"{self._total:,} trials in {self._root}, {self._space.max_worker_num} at a time."
        )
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
