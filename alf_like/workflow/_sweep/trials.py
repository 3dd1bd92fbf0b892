"""What each trial of a sweep is, and whether all of them can run."""

import collections
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path

from alf_like._config import gin_session
from alf_like._config.audit import Verdict
from alf_like._config.reader import parse_configuration
from alf_like._config.statements import Configuration
from alf_like._storage.checkpoints import CheckpointStore
from alf_like._storage.record import RunRecord, refuse
from alf_like._storage.run_folder import read_status
from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.schedulers import _LIMITS
from alf_like.trainers import Trainer, TrainerConfig
from alf_like.trainers._resume.plan import plan_start, wanted_record
from alf_like.workflow._scores import INCIDENTAL, default_metric
from alf_like.workflow._sweep.results import Result
from alf_like.workflow._sweep.space import SEED, Setting, Space
from alf_like.workflow.training import _trainer

_LONGEST_NAME = 80
_MAY_CHANGE = INCIDENTAL | {f"TrainerConfig.{limit}" for limit in _LIMITS}


def _folder_name(setting: Setting) -> str:
    """It follows from the setting alone, so a grid that has grown finds its earlier trials."""
    pairs = sorted(setting.items())
    parts = (f"{name.rpartition('.')[2]}={text}" for name, text in pairs)
    readable = ",".join(re.sub(r"[^A-Za-z0-9_.=-]+", "_", part).strip("_") for part in parts)
    digest = hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:8]
    return f"{readable.replace('=_', '=')[:_LONGEST_NAME] or 'default'}-{digest}"


class Trials:
    """
    Args:
        expect_compiling: Is called before a setting is tried that may compile for the CPU.

    Attributes:
        metric: What they are ranked by, once a setting has been checked.
        notices: What the checks have to say that is no mistake, each once.
        description: What `train --check` prints of the setting that was checked last.
    """

    def __init__(
        self, base: Configuration, space: Space, root: Path, expect_compiling: Callable[[], None]
    ) -> None:
        self._base, self._space, self._root = base, space, root
        self._expect_compiling = expect_compiling
        self.metric = space.metric
        self.notices: dict[str, None] = {}
        self.description = ""
        self._num_built = 0
        self._idle: collections.Counter[str] = collections.Counter()
        self._errors: list[Exception] = []

    def result(self, setting: Setting) -> Result:
        return Result(setting, self._root / _folder_name(setting))

    def configuration(self, setting: Setting, seed: int) -> Configuration:
        own = {"TrainerConfig.device": "'cuda'"} if self._space.use_gpu else {}
        lines = [f"{name} = {text}" for name, text in (own | setting | {SEED: seed}).items()]
        added = parse_configuration("\n".join(lines), "", ())
        added.bindings = [dataclasses.replace(b, where=self._space.path) for b in added.bindings]
        return self._base + added

    def is_finished(self, result: Result, seed: int) -> bool:
        root = result.root(seed)
        if read_status(root).get("state") != "finished":
            return False
        with gin_session.activated(self.configuration(result.setting, seed)):
            return plan_start(_trainer(root).config, root).finished is not None

    def check(self, setting: Setting) -> None:
        result, first = self.result(setting), self._space.seeds[0]
        try:
            for seed in dict.fromkeys([first, *self._begun(result)]):
                with gin_session.activated(self.configuration(setting, seed)):
                    trainer = _trainer(result.root(seed))
                    _check_plan(trainer.config, seed, trainer.root_dir)
                    if seed == first:
                        self._try(trainer)
        except ConfigError as error:
            shown = ", ".join(f"{name} = {text}" for name, text in setting.items())
            raise _refusal(f"with {shown}: " * bool(shown) + error.message) from None
        except Exception as error:  # No bad input, so the trial will fail and be reported.
            self._errors.append(error)

    def _begun(self, result: Result) -> list[int]:
        return [seed for seed in self._space.seeds if result.root(seed).exists()]

    def _try(self, trainer: Trainer) -> None:
        if trainer.config.compile is not False and trainer.config.device == "cpu":
            self._expect_compiling()
        trainer._is_quiet = True
        try:
            self.description = trainer.check()
        finally:  # What fails only in its first update has been built all the same.
            if trainer._metric_tags:
                self._note(trainer)

    def _note(self, trainer: Trainer) -> None:
        tags = trainer._metric_tags
        self._num_built += 1
        idle = [finding for finding in trainer._findings if finding.verdict is Verdict.IDLE]
        self._idle.update({f.binding.key for f in idle if f.binding.where == self._space.path})
        self.notices |= dict.fromkeys([*gin_session.session().notices, *map(str, idle)])
        self.metric = metric = self.metric or default_metric(tags)
        if metric not in tags and tags == ["train/Metrics/Updates"]:
            raise ConfigError(
                "an offline run has no score to compare unless it is evaluated. Set "
                "create_environment.env_name, and leave TrainerConfig.evaluate on."
            )
        if metric not in tags:
            raise ConfigError(
                f'the run does not measure {metric!r}.{_suggest(metric, tags)} "metric" can be: '
                f"{', '.join(tags)}."
            )

    def finish_checks(self) -> None:
        if not self._num_built:
            raise self._errors[0]
        for name in (n for n in self._space.parameters if self._idle[n] == self._num_built):
            cause = next((text for text in self.notices if f" {name} " in text), name)
            raise _refusal(f"{cause} That is so in every setting, so take it out of the search.")


def _refusal(cause: str) -> ConfigError:
    return ConfigError(f"{cause}\nNo trial was started.")


def _check_plan(config: TrainerConfig, seed: int, root: Path) -> None:
    limits = (getattr(config, limit) for limit in _LIMITS)
    if not any(limits) and config.stop_above is None and config.stop_below is None:
        limit = "num_iterations" if config.offline_data else "num_env_steps"
        raise ConfigError(f"the trial would never end. Set a budget: TrainerConfig.{limit}.")
    if (stored := RunRecord.read(root)) is not None and CheckpointStore(root).folders():
        changes = stored.changes_in(wanted_record(config, seed, stored))
        if others := [change for change in changes if change.key not in _MAY_CHANGE]:
            raise refuse(
                others,
                f"{root} was trained with other bindings, and would not compare with new trials. "
                "Undo these changes, or use a new --root_dir:",
            )
    plan_start(config, root)
