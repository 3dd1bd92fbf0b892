"""`train --seeds`: a sweep of one setting, whose trials lie in `root_dir` itself."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from alf_like._config import gin_session
from alf_like._config.statements import Configuration
from alf_like._distributed.group import launched_rank
from alf_like._process.cores import usable_cores
from alf_like._process.signals import Requests
from alf_like._storage.files import replace_text
from alf_like._storage.run_folder import read_status
from alf_like.core.errors import ConfigError
from alf_like.workflow._csv import save_table
from alf_like.workflow._scores import note_sweep, read_sweep, seed_folders
from alf_like.workflow._sweep.pool import Launcher
from alf_like.workflow._sweep.results import Result
from alf_like.workflow._sweep.space import SEED, Setting, Space, seeds_text
from alf_like.workflow._sweep.sweep import Sweep
from alf_like.workflow._sweep.trials import Trials
from alf_like.workflow._text_table import aligned, number, printable
from alf_like.workflow.training import _trainer


class _TrialsInRoot(Trials):
    def result(self, setting: Setting) -> Result:
        return Result(setting, self._root)

    def _begun(self, result: Result) -> list[int]:
        """With those of earlier commands, since a report takes the folder as one experiment."""
        return list(seed_folders(self._root))


class Seeds(Sweep):
    """
    Args:
        at_a_time: How many train at once. By default, as many as fill the cores.
    """

    _trials_class = _TrialsInRoot

    def __init__(
        self,
        base: Configuration,
        seeds: Sequence[int],
        at_a_time: int | None,
        root: Path,
        requests: Requests,
        launcher: Launcher,
    ) -> None:
        _refuse_clashes(base)
        workers = min(at_a_time or _as_many_as_fit(base, root), len(seeds))
        space = Space("--seeds", {}, seeds, max_worker_num=workers, num_settings=1)
        super().__init__(base, space, root, requests, launcher)

    def describe(self) -> str:
        """For `--check`. Nothing is written."""
        self._check_folder()
        self._trials.check({})
        self._trials.finish_checks()
        return self._trials.description

    def _check_folder(self) -> None:
        root, stored = self._root, read_sweep(self._root)
        if (root / "run.json").exists() or "pid" in read_status(root):
            raise ConfigError(
                f"{root} holds a single run. Give the seeds a new --root_dir, or leave out --seeds "
                "to resume that run."
            )
        if stored and "seeds" not in stored:
            raise ConfigError(f"{root} holds a grid search. Give the seeds a new --root_dir.")

    def _note_start(self, folder: Path) -> None:
        seeds = seeds_text({*self._space.seeds, *seed_folders(self._root)})
        note_sweep(folder, metric=self._metric, sign=self._sign, seeds=seeds)

    def _left_out(self) -> int:
        return len(seed_folders(self._root).keys() - set(self._space.seeds))

    def _sum_up(self, folder: Path) -> str:
        (result,) = self._results
        rows = [[seed, result.scores.get(seed, float("nan"))] for seed in self._space.seeds]
        lines = [f"{self._metric} at the end of each run:", ""]
        lines += [aligned([["seed", "score"], *rows]), "", *self._overall(result)]
        lines += [
            f"{result.root(seed).name}: {printable(problem.splitlines()[0])}"
            for seed, problem in sorted(result.problems.items())
        ]
        text = "\n".join(lines)
        replace_text(folder / "results.txt", f"{text}\n")
        save_table(folder / "results.csv", [["seed", self._metric], *rows])
        return text

    def _overall(self, result: Result) -> list[str]:
        scores, wanted = result.scores, len(self._space.seeds)
        if not scores:
            return []
        count = f"{len(scores):,}" + f" of {wanted:,}" * (len(scores) < wanted)
        mean = f"Mean of {count} seed{'s' * (wanted > 1)}: {number(result.mean)}"
        if len(scores) == 1:
            return [mean]
        deviation, best = statistics.stdev(scores.values()), result.best_seed(self._sign)
        return [
            f"{mean} (standard deviation {number(deviation)}, standard error "
            f"{number(result.standard_error)})",
            f"Best seed: {best} ({number(scores[best])})",
        ]


def _refuse_clashes(base: Configuration) -> None:
    """The seed of a gin file is a default, which gives way. One in the command was meant."""
    for binding in base.bindings:
        if binding.key.endswith(SEED) and binding.where.startswith("--gin_param"):
            raise ConfigError(f"--seeds and {binding.where} both choose the seed. Leave one out.")
    if launched_rank() is not None:
        raise ConfigError("under torchrun, each rank would train all the seeds. Leave out --seeds.")


def _as_many_as_fit(base: Configuration, root: Path) -> int:
    """Each keeps its `num_threads`, on which its bits depend. A GPU may have memory for one."""
    with gin_session.activated(base):
        config = _trainer(root).config
    return max(1, usable_cores() // config.num_threads) if config.device == "cpu" else 1
