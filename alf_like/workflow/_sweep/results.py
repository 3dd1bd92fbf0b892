"""Ranks a sweep's settings by their mean over seeds, for the terminal, a file and TensorBoard."""

import ast
import dataclasses
import math
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import summary as protos

from alf_like._storage.events import _EventFile
from alf_like._storage.files import replace_text
from alf_like.workflow._csv import save_table
from alf_like.workflow._sweep.space import Setting, Space
from alf_like.workflow._text_table import aligned, number, printable


@dataclasses.dataclass
class Result:
    """`scores` has the seeds that have finished, and `problems` says what became of the others."""

    setting: Setting
    folder: Path
    scores: dict[int, float] = dataclasses.field(default_factory=dict)
    problems: dict[int, str] = dataclasses.field(default_factory=dict)

    def root(self, seed: int) -> Path:
        return self.folder / f"seed_{seed}"

    def best_seed(self, sign: int) -> int:
        return max(sorted(self.scores), key=lambda seed: sign * self.scores[seed])

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores.values()) if self.scores else math.nan

    @property
    def standard_error(self) -> float:
        count = len(self.scores)
        return statistics.stdev(self.scores.values()) / math.sqrt(count) if count > 1 else math.nan


class Ranking:
    """A setting that lacks a seed comes after all complete ones, since its mean has seen less."""

    def __init__(self, space: Space, results: Sequence[Result], metric: str, sign: int) -> None:
        self._space, self._metric, self._sign = space, metric, sign
        self._numeric = {
            name
            for name, values in space.parameters.items()
            if not isinstance(values, list) or all(v.lstrip("-")[0].isdigit() for v in values)
        }
        self._results = sorted(
            results, key=lambda r: (-len(r.scores), -sign * r.mean if r.scores else 0)
        )

    def _rows(self) -> list[list[Any]]:
        names, seeds = list(self._space.parameters), self._space.seeds
        rows: list[list[Any]] = [["rank", *names, "mean", "standard error", "seeds", "best seed"]]
        for rank, result in enumerate(self._results, 1):
            values = [result.setting[name] for name in names]
            count = f"{len(result.scores)} of {len(seeds)}"
            best = result.best_seed(self._sign) if result.scores else math.nan
            rows.append([rank, *values, result.mean, result.standard_error, count, best])
        return rows

    def text(self) -> str:
        order = "highest" if self._sign > 0 else "lowest"
        lines = [printable(self._space.desc)] if self._space.desc else []
        lines += [f"{self._metric} at the end of each run, {order} mean first:", ""]
        lines += [aligned(self._rows()), ""]
        if self._results and (best := self._results[0]).scores:
            seed = best.best_seed(self._sign)
            setting = ", ".join(f"{name} = {text}" for name, text in best.setting.items())
            lines += [
                f"Best setting: {printable(setting) or 'the only one'} (mean {number(best.mean)})",
                f"Best seed:    {seed} ({number(best.scores[seed])}), in "
                f"{best.folder.name}/{best.root(seed).name}",
            ]
        lines += [
            f"{result.folder.name}/{result.root(seed).name}: {printable(problem.splitlines()[0])}"
            for result in self._results
            for seed, problem in sorted(result.problems.items())
        ]
        return "\n".join(lines)

    def write(self, root: Path) -> None:
        replace_text(root / "results.txt", f"{self.text()}\n")
        header, *rows = self._rows()
        seeds = self._space.seeds
        header += [*(f"seed {seed}" for seed in seeds), "folder"]
        for row, result in zip(rows, self._results):
            row[1 : 1 + len(result.setting)] = self._values(result).values()
            row += [*(result.scores.get(seed, math.nan) for seed in seeds), result.folder.name]
        save_table(root / "results.csv", [header, *rows])
        shutil.rmtree(root / "hparams", ignore_errors=True)
        for result in (result for result in self._results if result.scores):
            self._write_hparams(root / "hparams" / result.folder.name, result)

    def _write_hparams(self, folder: Path, result: Result) -> None:
        best = result.scores[result.best_seed(self._sign)]
        metrics = {"sweep/mean": result.mean, "sweep/best": best}
        file = _EventFile(folder, 0)
        # Without an experiment's summary, TensorBoard takes the columns from all settings.
        for summary in protos.hparams(self._values(result), metrics)[1:]:
            file.add(0, summary)
        file.add_scalars(0, metrics)
        file.close()

    def _values(self, result: Result) -> dict[str, Any]:
        """The setting, with numbers for each parameter that has nothing else."""
        texts = ((name, result.setting[name]) for name in self._space.parameters)
        return {name: ast.literal_eval(t) if name in self._numeric else t for name, t in texts}
