"""Writes the report: a page with its tables and its picture, a figure, or a baseline."""

import base64
import html
import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alf_like.core.errors import ConfigError, _missing_extra
from alf_like.workflow._csv import save_table
from alf_like.workflow._output import appearing_whole, output_path
from alf_like.workflow._report.baselines import baseline_text, read_baselines
from alf_like.workflow._report.comparison import ENOUGH_SEEDS, Comparison, compare
from alf_like.workflow._report.runs import read_runs
from alf_like.workflow._report.statistics import LEVEL, NUM_RESAMPLES, Estimate
from alf_like.workflow._scores import name_of
from alf_like.workflow._text_table import aligned, number

_MOST_TASKS = 60
_Rows = list[list[Any]]
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>alf_like report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1100px;
  margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc } img { max-width: 100% }
.table { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; overflow-wrap: normal }
th, td { padding: .25em .8em; text-align: left; vertical-align: top; border-bottom: 1px solid #ddd;
  font-variant-numeric: tabular-nums; white-space: pre-wrap }
.mark { color: #8a4500; background: #fff3df } p.mark { padding: .4em .8em } .method { color: #555 }
summary { cursor: pointer; font-weight: 600; margin: .5em 0 }
</style>
<h1>alf_like report</h1>
"""
_METHOD = (
    "Runs that differ only in their seed are a group. A score is the last one of a finished run, "
    "never its best. The interquartile mean (IQM) leaves out the lowest and the highest quarter of "
    f"a group's runs. Intervals and bands hold {LEVEL:.0%} of {NUM_RESAMPLES:,} resamples "
    f"of the runs, and are too narrow with fewer than {ENOUGH_SEEDS} seeds. A group's curve is its "
    "IQM over the stretch that all its runs cover. Unfinished runs are dashed, and enter no "
    "statistic. Wall time leaves out the breaks between resumes. A baseline's is that of another "
    "machine."
)


class _Marked(str):
    """A cell that warns."""


def write_report(roots: Sequence[str], output: str, baselines: Sequence[str] = ()) -> str:
    """Returns what to tell the user."""
    has_name = Path(output).suffix and not Path(output).expanduser().is_dir()
    name = output if has_name else str(Path(output, "report.html"))
    path = output_path(name, [".html", ".pdf", ".svg", ".json"])
    kind = path.suffix.lower()
    if kind != ".json" and importlib.util.find_spec("matplotlib") is None:
        raise _missing_extra("a report", "report")
    runs, notes = read_runs(roots) if roots else ([], [])
    runs += read_baselines(baselines, {run.task for run in runs})
    if len(comparisons := compare(runs)) > _MOST_TASKS:
        raise ConfigError(f"a report takes {_MOST_TASKS} tasks at most. Give fewer folders.")
    if kind == ".html":
        _write_page(comparisons, notes, path)
    elif kind == ".json":
        with appearing_whole(path) as partial:
            partial.write_text(baseline_text(comparisons, path.stem))
    else:
        _write_figure(comparisons, path)
    summaries = [
        f"{c.task!r}, final {name_of(c.metric)}:\n{aligned(_groups(c, True))}\n"
        for c in comparisons
    ]
    more = ", with a PNG and CSV files beside it" * (kind == ".html")
    return "\n".join([*summaries, *notes, f"Wrote {path}{more}."])


def _write_figure(comparisons: Sequence[Comparison], path: Path) -> None:
    from alf_like.workflow._report import plots

    undated = {"CreationDate" if path.suffix.lower() == ".pdf" else "Date": None}
    with plots.styled(for_paper=True), appearing_whole(path) as partial:
        plots.paper_figure(comparisons).savefig(partial, metadata=undated)


def _write_page(comparisons: Sequence[Comparison], notes: Sequence[str], page: Path) -> None:
    from alf_like.workflow._report import plots

    runs = [run for comparison in comparisons for run in comparison.runs]
    pictures = list(map(plots.picture, comparisons))
    parts = [_HEAD, *(_paragraph(note, "mark") for note in notes)]
    parts += [_section(c, name_of(c.metric), p) for c, p in zip(comparisons, pictures)]
    parts += [_paragraph(_METHOD, "method")] * (len(runs) > 1)
    with appearing_whole(page) as partial:
        partial.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")
    with appearing_whole(page.with_suffix(".png")) as partial:
        partial.write_bytes(plots.one_above_another(pictures))
    for ending, rows in _tables(comparisons).items():
        save_table(page.with_name(f"{page.stem}{ending}.csv"), rows)


def _interval(estimate: Estimate, show: Any = number) -> str:
    return "" if math.isnan(estimate.low) else f"{show(estimate.low)} to {show(estimate.high)}"


def _groups(comparison: Comparison, is_brief: bool = False) -> _Rows:
    rows: _Rows = [["group", "IQM", f"{LEVEL:.0%} interval", "seeds", "notes", "bindings"]]
    for group in comparison.shown if is_brief else comparison.groups:
        lines = [f"{key} = {text}" for key, text in group.bindings.items() if text != "unset"]
        bindings = group.label(80) if is_brief else "\n".join(lines)
        if not bindings and len(comparison.groups) > 1 and not group.is_baseline:
            bindings = comparison.legend(group, 80)
        figures = float(group.iqm.value), _interval(group.iqm), len(group.counted)
        rows.append([group.name, *figures, _Marked(", ".join(group.marks)), bindings])
    return rows


def _chances(comparison: Comparison) -> _Rows:
    names = [group.name for group in comparison.shown if group.counted]
    rows: _Rows = [["", *names]]
    for ours in names:
        found = (comparison.chances.get((ours, theirs)) for theirs in names)
        cells = (f"{e.value:.2f}\n{_interval(e, '{:.2f}'.format)}" if e else "" for e in found)
        rows.append([ours, *cells])
    return rows


def _runs(comparison: Comparison) -> _Rows:
    rows: _Rows = [["run", "group", "seed", "state", "score", "env steps", "iterations", "error"]]
    for group in comparison.groups:
        for run in group.runs:
            state = run.state if run.is_finished else _Marked(f"unfinished: {run.state}")
            counts = (run.status.get(name, 0) for name in ("env_steps", "iteration"))
            error = (run.status.get("error") or "").partition("\n")[0]
            score = run.score(comparison.metric)
            rows.append([run.name, group.name, run.seed, state, score, *counts, error])
    return rows


def _section(comparison: Comparison, metric: str, picture: bytes) -> str:
    runs, count = comparison.runs, len(comparison.groups)
    image = (
        f'<img alt="Curves of {html.escape(metric)}" '
        f'src="data:image/png;base64,{base64.b64encode(picture).decode()}">'
    )
    parts = [f"<h2>{html.escape(comparison.task)}</h2>"]
    if len(runs) == 1:
        parts += [
            _paragraph(f"One run. Its score is the {metric}."),
            _table(_runs(comparison)),
            image,
        ]
    else:
        size = f"{len(runs):,} runs in {count:,} group{'s' * (count > 1)}"
        limit = f" The picture has the best {len(comparison.shown)}." * (
            count > len(comparison.shown)
        )
        parts += [_paragraph(f"{size}, ranked by the final {metric}.{limit}")]
        parts += [_table(_groups(comparison)), image]
        if comparison.chances:
            parts += ["<h3>The chance that a run of the row's group beats one of the column's</h3>"]
            parts += [_table(_chances(comparison))]
        is_open = any(not run.is_finished for run in runs)
        parts += [_folded("Runs", _runs(comparison), is_open)]
    common = [["binding", "value"], *map(list, comparison.common.items())]
    return "\n".join([*parts, _folded("Bindings" + " in common" * (len(runs) > 1), common)])


def _paragraph(text: str, kind: str = "") -> str:
    return f'<p class="{kind}">{html.escape(text)}</p>'


def _folded(title: str, rows: _Rows, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{title}</summary>{_table(rows)}</details>"


def _table(rows: _Rows) -> str:
    def cell(tag: str, value: Any) -> str:
        kind = ' class="mark"' if isinstance(value, _Marked) and value else ""
        text = number(value) if isinstance(value, float) else str(value)
        return f"<{tag}{kind}>{html.escape(text)}</{tag}>"

    lines = (
        "".join(cell("td" if n else "th", value) for value in row) for n, row in enumerate(rows)
    )
    return f'<div class="table"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def _tables(comparisons: Sequence[Comparison]) -> dict[str, _Rows]:
    """By the ending of their files' names."""
    keys = sorted({key for comparison in comparisons for key in comparison.keys})
    groups: _Rows = [["task", "metric", "group", "iqm", "low", "high", "seeds", "notes", *keys]]
    runs: _Rows = [["task", "metric", *_runs(comparisons[0])[0]]]
    pairs: _Rows = [["task", "group", "other", "chance to beat", "low", "high"]]
    curves: _Rows = [["task", "metric", "group", "axis", "x", "iqm", "low", "high"]]
    for comparison in comparisons:
        start = [comparison.task, comparison.metric]
        for group in comparison.groups:
            figures = *map(float, group.iqm), len(group.counted), ", ".join(group.marks)
            groups.append(
                [*start, group.name, *figures, *(group.bindings.get(k, "") for k in keys)]
            )
        runs += [[*start, *row] for row in _runs(comparison)[1:]]
        pairs += [[start[0], *names, *map(float, e)] for names, e in comparison.chances.items()]
        for group in comparison.shown:
            for axis in ("steps", "seconds"):
                if (band := group.band(comparison.metric, axis)) is not None:
                    points = zip(*(values.tolist() for values in (band[0], *band[1])))
                    curves += [[*start, group.name, axis, *point] for point in points]
    return {"": groups, "_runs": runs, "_pairs": pairs, "_curves": curves}
