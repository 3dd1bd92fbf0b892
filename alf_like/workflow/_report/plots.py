"""The report's picture, a row of panels after another, and its figure for a paper."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from alf_like.workflow._report.comparison import Comparison, Group
from alf_like.workflow._report.curves import Curve, read_curves, thinned
from alf_like.workflow._report.runs import Run
from alf_like.workflow._scores import PREFERRED, name_of
from alf_like.workflow._text_table import shortened

_STYLE: Any = {
    "text.parse_math": False,  # A user's text may have dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "font.size": 10,
}
# Publishers refuse Type 3 fonts.
_FOR_PAPER = {"font.size": 8, "pdf.fonttype": 42, "svg.hashsalt": "the same file each time"}
_PANEL_SIZE, _PANELS_IN_A_ROW = (3.25, 2.4), 3  # Inches. It is one column of a page with two.
_WIDTH, _ROW_HEIGHT, _DPI = 11, 3.1, 120
_LONGEST_LABEL = 60
_MOST_UNFINISHED = 20
_POINTS = 500


@contextlib.contextmanager
def styled(for_paper: bool = False) -> Iterator[None]:
    style = _STYLE | (_FOR_PAPER if for_paper else {})
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):
        yield


def paper_figure(comparisons: Sequence[Comparison]) -> Figure:
    """A panel of curves for each task, in which a label keeps its colour. Draw it `styled`."""
    columns = min(len(comparisons), _PANELS_IN_A_ROW)
    rows, (width, height) = -(-len(comparisons) // columns), _PANEL_SIZE
    labels = [
        [textwrap.fill(each.legend(group, 2 * _LONGEST_LABEL), 44) for group in each.shown]
        for each in comparisons
    ]
    lines = max(sum(label.count("\n") + 1 for label in some) for some in labels)
    figure = Figure((width * columns, (height + 0.17 * lines) * rows), layout="constrained")
    colours: dict[str, int] = {}
    panels = figure.subfigures(rows, columns, squeeze=False).flat
    for panel, comparison, names in zip(panels, comparisons, labels):
        axes, tag = panel.subplots(), _curve_of_all(comparison)
        _axes(axes, comparison.runs[0].step_name, name_of(tag))
        axes.set_title(shortened(comparison.task, _LONGEST_LABEL))
        used: list[int] = []
        for group, name in zip(comparison.shown, names):
            wanted = colours.get(name, len(colours))
            used.append(next(n % 10 for n in range(wanted, wanted + 10) if n % 10 not in used))
            colours.setdefault(name, used[-1])
            _draw_group(axes, group, tag, "steps", f"C{used[-1]}")
        keys = [Line2D([], [], color=f"C{number}") for number in used]
        panel.legend(keys, names, loc="outside lower center", frameon=False)
    return figure


def _curve_of_all(comparison: Comparison) -> str:
    """The most telling tag of which every shown group has more than one point."""
    for tag in PREFERRED:
        curves = ((run.curves.get(tag) for run in group.runs) for group in comparison.shown)
        if all(any(curve and len(curve.steps) > 1 for curve in some) for some in curves):
            return tag
    return comparison.metric


def picture(comparison: Comparison) -> bytes:
    with styled():
        is_single = len(comparison.runs) == 1 and not comparison.runs[0].is_baseline
        figure = _single(comparison.runs[0]) if is_single else _several(comparison)
        figure.suptitle(shortened(comparison.task, _LONGEST_LABEL), fontweight="bold")
        figure.savefig(content := io.BytesIO(), format="png", dpi=_DPI)
    return content.getvalue()


def one_above_another(pictures: Sequence[bytes]) -> bytes:
    pixels = np.concatenate(
        [Image.open(io.BytesIO(content)).convert("RGB") for content in pictures]
    )
    Image.fromarray(pixels).save(whole := io.BytesIO(), "PNG")
    return whole.getvalue()


def _axes(axes: Any, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_tick))


def _tick(value: float, _: Any) -> str:
    if abs(value) >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if abs(value) >= 1e3 else f"{value:g}"


def _several(comparison: Comparison) -> Figure:
    groups, runs = comparison.shown, comparison.runs
    names = [f"{group.name}: {comparison.legend(group, _LONGEST_LABEL)}" for group in groups]
    tags = [tag for tag in PREFERRED if any(tag in run.curves for run in runs)]
    heights = [*[_ROW_HEIGHT] * len(tags), 1.1 + 0.3 * len(groups)]
    heights[0] += 0.22 * -(-len(groups) // 2)  # For the legend.
    figure = Figure((_WIDTH, sum(heights) + 0.4), layout="constrained")
    *rows, bottom = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
    for row, tag in zip(rows, tags):
        units = {"steps": runs[0].step_name, "seconds": "wall time, seconds"}
        for axes, (axis, unit) in zip(row.subplots(1, 2, sharey=True), units.items()):
            _axes(axes, unit, name_of(tag) if axis == "steps" else "")
            for number, group in enumerate(groups):
                _draw_group(axes, group, tag, axis, f"C{number}")
    keys = [Line2D([], [], color=f"C{number}") for number in range(len(groups))]
    for row in rows[:1]:
        row.legend(keys, names, loc="outside upper center", ncols=2, frameon=False)
    axes = bottom.subplots()
    for number, group in enumerate(groups):
        value, low, high = group.iqm
        axes.barh(number, high - low, 0.6, low, color=f"C{number}", alpha=0.3)
        axes.plot([value] * 2, [number - 0.3, number + 0.3], color=f"C{number}", linewidth=3)
        axes.plot(group.scores, [number] * len(group.scores), ".", color="0.25", markersize=5)
    axes.set_yticks(range(len(groups)), names)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.use_sticky_edges = False
    axes.set_xlabel(f"final {name_of(comparison.metric)}: interquartile mean, interval and runs")
    for number, label in enumerate(axes.get_yticklabels()):
        label.set_color(f"C{number}")
    return figure


def _draw_group(axes: Any, group: Group, tag: str, axis: str, colour: str) -> None:
    if (band := group.band(tag, axis)) is not None:
        grid, (value, low, high) = band
        axes.fill_between(grid, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.plot(grid, value, color=colour, marker="o" if grid[0] == grid[-1] else "")
    unfinished = [
        run.curves[tag] for run in group.runs if not run.is_finished and tag in run.curves
    ]
    for curve in unfinished[:_MOST_UNFINISHED]:
        axes.plot(getattr(curve, axis), curve.values, "--", color=colour, linewidth=0.8)


def _single(run: Run) -> Figure:
    train = read_curves(run.folder / "train", ["loss", "grad_norm/", "time/"])
    evaluated = read_curves(run.folder / "eval", ["Metrics/InitialValue", "time/test"])
    scores = {name_of(tag): curve for tag, curve in run.curves.items()}
    is_rl = run.is_rl
    unit = "updates" if run.counts_updates else "iterations" if is_rl else "epochs"
    figure = Figure((_WIDTH, 3 * _ROW_HEIGHT), layout="constrained")
    panels = figure.subplots(3, 2).ravel()
    first = {k: c for k, c in scores.items() if "loss" not in k} or scores
    what = "return" if len(first) != 1 and is_rl else next(iter(first), "score")
    _lines(panels[0], first, run.step_name, what)
    _lines(panels[1], first, "wall time, seconds", what, "seconds")
    _lines(panels[2], _named(train, "loss/") or _named(train, "loss"), unit, "loss")
    if is_rl:
        _lines(panels[3], _named(evaluated, "Metrics/"), unit, "value of the first state")
    else:
        _lines(
            panels[3], {k: c for k, c in scores.items() if "loss" in k}, unit, "loss of an epoch"
        )
    _lines(panels[4], norms := _named(train, "grad_norm/"), unit, "gradient norm")
    if norms and all((curve.values > 0).any() for curve in norms.values()):
        panels[4].set_yscale("log")
        panels[4].yaxis.set_major_formatter(ticker.FuncFormatter(_tick))
        panels[4].yaxis.set_minor_formatter(ticker.NullFormatter())
    spent = where_the_time_went(run, train, evaluated)
    bars = panels[5].barh(list(spent)[::-1], list(spent.values())[::-1], color="C0")
    panels[5].bar_label(bars, [f" {s / sum(spent.values()):.0%}" for s in spent.values()][::-1])
    panels[5].set_xlabel("where the time went, seconds")
    panels[5].margins(x=0.12)
    return figure


def _named(curves: dict[str, Curve], start: str) -> dict[str, Curve]:
    return {t.removeprefix(start) or t: curve for t, curve in curves.items() if t.startswith(start)}


def _lines(axes: Any, curves: dict[str, Curve], x: str, y: str, axis: str = "steps") -> None:
    _axes(axes, x, y)
    lines = []
    for curve in (thinned(curve, _POINTS) for curve in curves.values()):
        lines += axes.plot(getattr(curve, axis), curve.values, marker="." * (len(curve.steps) < 40))
    if len(lines) > 1:
        axes.legend(lines, [shortened(name, _LONGEST_LABEL) for name in curves], fontsize=8)
    elif not lines:
        axes.text(0.5, 0.5, "not logged", transform=axes.transAxes, ha="center", color="0.5")


def where_the_time_went(
    run: Run, train: dict[str, Curve], evaluated: dict[str, Curve]
) -> dict[str, float]:
    """Seconds. Each summary holds the mean time of a call since the one before."""

    def total(tag: str, calls: str) -> float:
        if tag not in train or not train[tag].steps[-1]:
            return 0.0
        steps, _, means = train[tag]
        return float(np.average(means, weights=np.diff(steps, prepend=0))) * run.status.get(
            calls, 0
        )

    calls = "iteration" if run.is_rl else "updates"
    names = {"unroll": "collecting", "load": "reading data", "train": "updates"}
    spent = {name: total(f"time/{tag}", calls) for tag, name in names.items()}
    spent["after_train_iter"] = total("time/after_train_iter", calls)
    spent["evaluation"] = evaluated["time/test"].values.sum() if "time/test" in evaluated else 0
    whole = max((curve.seconds[-1] for curve in (*train.values(), *evaluated.values())), default=0)
    spent["compiling, saving, the rest"] = whole - sum(spent.values())
    return {name: seconds for name, seconds in spent.items() if seconds > 0}
