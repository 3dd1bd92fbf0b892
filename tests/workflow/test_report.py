import csv
import functools
import html.parser
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import runs
from PIL import Image
from scipy import stats
from suite import Killed, kill, on_classic_control, on_toy, train_with_hook
from toy_supervised import NUMBERED

import alf_like
from alf_like._storage import events
from alf_like.workflow._report import plots
from alf_like.workflow._report.comparison import compare
from alf_like.workflow._report.curves import read_curves, resampled
from alf_like.workflow._report.runs import read_runs
from alf_like.workflow._report.statistics import chance_to_beat, estimated_iqm


def rows(name):
    with open(name, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def report(roots, output, code=0):
    flags = [f"--root_dir={root}" for root in roots]
    return runs.call("report", *flags, f"--output={output}", code=code)


def bootstrapped(samples, statistic):
    options = {"n_resamples": 4000, "method": "percentile", "rng": np.random.default_rng(1)}
    return tuple(stats.bootstrap(samples, statistic, **options).confidence_interval)


@pytest.mark.parametrize("count", [3, 7, 12, 40])
def test_the_interquartile_mean_and_its_interval_are_scipys(count):
    values = np.random.default_rng(count).exponential(size=(count, 2))
    value, low, high = estimated_iqm(values)
    assert value == pytest.approx(stats.trim_mean(values, 0.25))
    theirs = bootstrapped([values[:, 1]], lambda x, axis: stats.trim_mean(x, 0.25, axis))
    assert (low[1], high[1]) == pytest.approx(theirs, abs=0.08 * (theirs[1] - theirs[0]))


def test_the_chance_to_beat_is_that_of_mann_and_whitney():
    assert chance_to_beat(np.array([1, 2, 3]), np.array([2, 0])).value == (4 + 0.5) / 6
    ours, theirs = (np.random.default_rng(n).integers(0, 6 + n, 9 + n) for n in (3, 0))

    def share(a, b, axis=-1):
        return stats.mannwhitneyu(a, b, axis=axis, method="asymptotic").statistic / (12 * 9)

    value, *interval = chance_to_beat(ours, theirs)
    assert value == pytest.approx(share(ours, theirs))
    assert interval == pytest.approx(bootstrapped([ours, theirs], share), abs=0.03)


def test_a_dense_curve_is_averaged_and_a_sparse_one_joined():
    grid, x = np.linspace(0, 10, 3), np.linspace(0, 10, 1001)
    assert resampled(x, x + (-1) ** np.arange(1001), grid)[1] == pytest.approx(5, abs=0.02)
    assert resampled(np.array([0, 4, 10]), np.array([0, np.nan, 2]), grid).tolist() == [0, 1, 2]


def test_curves_leave_out_what_a_resume_took_back_its_break_and_a_cut_off_point():
    for first, clock, steps in ((0, 100, [1, 2, 3]), (3, 900, [3, 4, 5])):
        with mock.patch.object(events.time, "time", lambda: now):  # noqa: B023
            now = clock
            file = events._EventFile(Path("events"), first)
            for step in steps:
                now += 10
                file.add_scalars(step, {"loss": first + step})
                file.add_scalars(step, {"other": 0})
        file.close()
    file._path.write_bytes(file._path.read_bytes()[:-60])
    (curve,) = read_curves(Path("events"), ["loss"]).values()
    assert [axis.tolist() for axis in curve] == [[1, 2, 3, 4], [10, 20, 30, 40], [1, 2, 6, 7]]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


HOSTILE = "<script>$\\x</script>"
PAYS = {"low": [1, 2, 3, 4, 90], "high": [4, 6]}


def test_runs_are_grouped_by_their_bindings_compared_and_marked():
    def train(root, pay, seed, *more, hooks=None):
        def set_pay(trainer):
            trainer._parts.stage.playing.evaluator._environment._set_attributes({"dial": pay})

        text = "\n".join([on_toy("a2c", "Dial"), "create_environment.env_kwargs = {}", *more])
        settings = {"num_iterations": 4, "evaluate": True, "random_seed": seed}
        train_with_hook(root, text, {"start": set_pay} | (hooks or {}), **settings)

    named = f"create_environment.info_keys = {[HOSTILE]}"
    for seed, pay in enumerate(PAYS["low"]):  # Stating a default makes no other group.
        train(f"a/{seed}", pay, seed, *["ActorCriticLoss.gamma = 0.99"] * (seed == 0))
    for seed, pay in enumerate(PAYS["high"]):
        train(f"b/={seed}<i>", pay, seed, named, f"TrainerConfig.num_checkpoints = {seed + 1}")
    with pytest.raises(Killed):
        train("b/=cut", 1000, 2, named, hooks={3: kill})
    Path("b/broken").mkdir()
    Path("b/broken/run.json").write_text("{")

    assert "b/broken is left out" in report(["a", "b", "a/0"], "out/page.html")
    high, low = rows("out/page.csv")
    assert [float(group["iqm"]) for group in (high, low)] == [5, 3]
    assert (high["seeds"], high["notes"], low["notes"]) == ("2", "too few seeds, 1 unfinished", "")
    assert list(high)[8:] == ["create_environment.info_keys"]
    assert float(rows("out/page_pairs.csv")[0]["chance to beat"]) == pytest.approx((3.5 + 4) / 10)
    points = [p for p in rows("out/page_curves.csv") if p["group"] == "B"]
    assert {p["axis"] for p in points} == {"steps", "seconds"}
    assert [float(p["iqm"]) for p in points] == pytest.approx([3] * len(points))

    page = Page("out/page.html")
    assert not page.tags & {"script", "i"} and repr(HOSTILE) in page.text
    assert "b/=0<i>" in page.text and "unfinished: failed" in page.text
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"]
    report(["b/=0<i>", "b/=1<i>"], "out")
    assert {run["run"] for run in rows("out/report_runs.csv")} == {"'=0<i>", "'=1<i>"}


def test_a_run_that_was_changed_on_its_way_is_a_group_of_its_own():
    text = on_classic_control("a2c")
    for root, rate in (("plain", 0.5), ("longer", 0.5), ("changed", 0.9)):
        if root != "plain":
            runs.train(f"all/{root}", text + f"ActorCriticLoss.gamma = {rate}", num_iterations=1)
        runs.train(f"all/{root}", text + "ActorCriticLoss.gamma = 0.5", num_iterations=2)
    found = {run.name: run.value("changed") for run in read_runs(["all"])[0]}
    change = "ActorCriticLoss.gamma: 0.9 -> 0.5 at iteration 1"
    assert found == {"plain": "nothing", "longer": "nothing", "changed": change}


def test_a_run_without_evaluation_changes_no_others_score_and_tasks_without_gin_stay_apart():
    for name in ("CartPole-v1", "Acrobot-v1"):
        for seed, evaluates in enumerate((True, False)):
            config = alf_like.TrainerConfig(
                algorithm_ctor=alf_like.algorithms.ActorCriticAlgorithm,
                root_dir=f"all/{name}{seed}",
                num_iterations=3,
                random_seed=seed,
                evaluate=evaluates,
                max_eval_episode_steps=3,
            )
            alf_like.RLTrainer(config, functools.partial(alf_like.create_environment, name)).train()
    found = [(c.task, c.metric, c.groups[0].iqm.value) for c in compare(read_runs(["all"])[0])]
    metric = "eval/Metrics/AverageReturn"
    assert found == [("Acrobot-v1", metric, -3), ("CartPole-v1", metric, 3)]


def test_each_task_has_its_section_and_a_single_run_shows_all_its_panels():
    runs.train("all/rl", on_classic_control("sac"), num_iterations=30, evaluate=True)
    runs.train("all/sl", NUMBERED, num_iterations=3, evaluate=True)
    before = sorted(Path("all").rglob("*"))
    text = report(["all"], "report.html")
    assert "final evaluation return" in text and "final validation accuracy" in text
    assert before == sorted(Path("all").rglob("*")) and len(Page("report.html").sources) == 2
    assert Image.open("report.png").height == 2 * round(9.3 * 120)
    scores = [float(row["score"]) for row in rows("report_runs.csv")]
    status = [
        json.loads(Path(f"all/{name}/status.json").read_text())["eval"] for name in ("rl", "sl")
    ]
    assert scores == [status[0]["Metrics/AverageReturn"], status[1]["eval/validation_acc"]]
    for run in read_runs(["all"])[0]:
        *curves, time = plots._single(run).axes
        assert all(axes.lines for axes in curves)
        labels = {label.get_text() for label in time.get_yticklabels()}
        assert labels > {"updates", "evaluation"}
        whole = max(curve.seconds[-1] for curve in run.curves.values())
        assert sum(bar.get_width() for bar in time.patches) == pytest.approx(whole, rel=0.2)


@pytest.mark.parametrize(
    ("root", "output", "message"),
    [("none", "r.html", "there is no run in or under none"), (".", "r.txt", "ends in .html")],
)
def test_bad_flags_are_refused(root, output, message):
    assert message in report([root], output, code=2)
