"""A baseline: the curves and scores of one group of runs, in a small file that outlives them."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alf_like._config.reader import examples_folder
from alf_like.core.errors import ConfigError, _suggest
from alf_like.workflow._report.comparison import Comparison
from alf_like.workflow._report.curves import Curve, thinned
from alf_like.workflow._report.runs import Run
from alf_like.workflow._scores import PREFERRED

_FORMAT_VERSION = 1
_POINTS, _DIGITS = 40, 5


def baseline_text(comparisons: Sequence[Comparison], name: str) -> str:
    groups = [group for each in comparisons for group in each.groups if group.counted]
    if len(groups) != 1:
        raise ConfigError(
            f"a baseline is one group of finished runs, and these are {len(groups)}. Give a "
            "--root_dir whose runs differ only in their seed, and no --baseline."
        )
    first = groups[0].counted[0]
    about = {"name": name, "task": first.task, "step_name": first.step_name}
    head = {"format_version": _FORMAT_VERSION, **about, "bindings": first.bound}
    runs = ",\n".join(json.dumps(_stored(run), separators=(",", ":")) for run in groups[0].counted)
    return f'{json.dumps(head, indent=1)[:-2]},\n "runs": [\n{runs}\n ]\n}}\n'


def _stored(run: Run) -> dict[str, Any]:
    def rounded(values: np.ndarray) -> list[float]:
        short = (float(f"{value:.{_DIGITS}g}") for value in values)
        return [int(value) if value.is_integer() else value for value in short]

    curves = {
        tag: {axis: rounded(values) for axis, values in thinned(curve, _POINTS)._asdict().items()}
        for tag, curve in run.curves.items()
    }
    finals = {t: v for t, v in run.finals.items() if t in PREFERRED or t.startswith("eval/")}
    return {"seed": run.seed, "finals": finals, "curves": curves}


def read_baselines(names: Sequence[str], tasks: Collection[str]) -> list[Run]:
    """The runs on `tasks`, or on any if there are none. A name is an example, `all` or a file."""
    found: dict[Path, list[Run]] = {}
    for name in names:
        stored = {path: _read(path) for path in _files(name)}
        fitting = {path: runs for path, runs in stored.items() if runs[0].task in tasks}
        if tasks and not fitting:
            raise ConfigError(
                f"--baseline {name} has no run on {' or '.join(sorted(tasks))}. Its tasks are "
                f"{', '.join(sorted({runs[0].task for runs in stored.values()}))}."
            )
        found |= {path.resolve(): runs for path, runs in (fitting or stored).items()}
    return [run for runs in found.values() for run in runs]


def _files(name: str) -> list[Path]:
    """A bundled one is `<example>.json` or `<example>.<task>.json`."""
    if name.lower().endswith(".json"):
        return [Path(name).expanduser()]
    bundled = sorted((examples_folder() / "baselines").glob("*.json"))
    examples = [path.name.partition(".")[0] for path in bundled]
    if files := [path for path, example in zip(bundled, examples) if name in (example, "all")]:
        return files
    raise ConfigError(
        f"there is no baseline {name!r}.{_suggest(name, examples)} --baseline takes a .json file "
        f"that `report` has written, `all`, or one of {', '.join(dict.fromkeys(examples))}."
    )


def _read(path: Path) -> list[Run]:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] <= _FORMAT_VERSION:
            first, *others = (_run(path, content, stored) for stored in content["runs"])
            return [first, *others]
    except OSError as error:
        raise ConfigError(f"cannot read the baseline {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ConfigError(
            f"{path} is no baseline, or is damaged. Write one with `report --output NAME.json`."
        ) from None
    raise ConfigError(f"{path} was written by a newer alf_like. Upgrade to read it.")


def _run(path: Path, content: dict[str, Any], stored: dict[str, Any]) -> Run:
    curves = {
        tag: Curve(*np.array([axes[name] for name in Curve._fields], float))
        for tag, axes in stored["curves"].items()
    }
    if any(curve.steps.ndim != 1 or not len(curve.steps) for curve in curves.values()):
        raise ValueError
    steps = max((int(curve.steps[-1]) for curve in curves.values()), default=0)
    is_rl = content["step_name"] == "environment steps"
    status = {"env_name": str(content["task"]), "env_steps" if is_rl else "iteration": steps}
    finals = {tag: float(value) for tag, value in stored["finals"].items()}
    name, seed = f"{content['name']} (baseline)", int(stored["seed"])
    return Run(path, name, "finished", status, seed, {}, {}, finals, curves, is_baseline=True)
