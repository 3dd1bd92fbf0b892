import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import runs
from suite import on_classic_control

from alf_like._config.reader import examples_folder
from alf_like.workflow._report.baselines import read_baselines
from alf_like.workflow._report.comparison import compare
from alf_like.workflow._report.plots import paper_figure, styled
from alf_like.workflow._report.runs import read_runs


def train(root, seed, text=""):
    text = on_classic_control("a2c") + text
    runs.train(root, text, num_iterations=60, random_seed=seed, evaluate=True, summary_interval=1)


def report(*flags, code=0):
    return runs.call("report", *flags, code=code)


def legend_of(figure):
    return {text.get_text() for text in figure.subfigs[0].legends[0].get_texts()}


def test_a_legend_names_what_differs_within_an_algorithm_and_fits_its_figure():
    long = f"create_environment.info_keys = {['a name'] * 30}"
    for root, name, more in (("a", "a2c", ""), ("b", "a2c", long), ("c", "dqn", "")):
        runs.train(f"all/{root}", on_classic_control(name) + more, num_iterations=20)
    with styled(for_paper=True):
        figure = paper_figure(compare(read_runs(["all"])[0]))
        figure.draw_without_rendering()
    assert "DqnAlgorithm" in legend_of(figure)
    assert sum("info_keys" in text for text in legend_of(figure)) == 2
    box, axes = figure.subfigs[0].legends[0].get_window_extent(), figure.axes[0]
    assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= figure.bbox.x1
    assert box.y1 <= axes.get_tightbbox().y0 and axes.bbox.width > 0.7 * figure.bbox.width


def test_a_baseline_outlives_its_runs_and_is_drawn_beside_others():
    for seed in range(2):
        train(f"old/{seed}", seed)
    (before,) = compare(read_runs(["old"])[0])
    report("--root_dir=old", "--output=lr0.1.json")
    assert "lr0.1 (baseline)" in report("--baseline=lr0.1.json")
    report("--root_dir=old", "--output=lab.json")
    shutil.rmtree("old")
    assert Path("lab.json").stat().st_size < 5000
    (after,) = compare(read_baselines(["lab.json"], ()))
    assert (after.task, after.metric) == (before.task, before.metric)
    assert after.groups[0].iqm == before.groups[0].iqm
    for tag in before.runs[0].curves:
        (old_x, old), (new_x, new) = (c.groups[0].band(tag, "steps") for c in (before, after))
        assert new_x == pytest.approx(old_x) and new.value == pytest.approx(old.value, rel=0.1)

    train("new/a", 0, "ActorCriticLoss.gamma = 0.5")
    train("new/b", 0, "ActorCriticLoss.gamma = 0.25")
    flags = ["--root_dir=new", "--baseline=lab.json", "--baseline=./lab.json"]
    assert "lab (baseline)" in report(*flags) and "lab (baseline)" in Path("report.csv").read_text()
    (mixed,) = compare(read_runs(["new"])[0] + read_baselines(["lab.json"], {after.task}))
    figure = paper_figure([mixed])
    (axes,) = figure.axes
    assert legend_of(figure) == {"lab (baseline)", "gamma = 0.5", "gamma = 0.25"}
    assert len(axes.lines) == 3 and axes.get_ylabel() == "evaluation return"

    report(*flags, "--output=figure.PDF")
    content = Path("figure.PDF").read_bytes()
    assert content.startswith(b"%PDF") and b"/FontFile2" in content and b"/Type3" not in content
    report(*flags, "--output=figure.svg")
    assert ElementTree.parse("figure.svg").getroot().tag.endswith("svg")
    assert "ActorCriticAlgorithm" in report("--root_dir=new/a", "--baseline=lab.json")
    assert "these are 2" in report("--root_dir=new", "--output=both.json", code=2)
    assert "no run on CartPole-v1" in report("--root_dir=new", "--baseline=ppo_pendulum", code=2)
    assert "ppo_cart_pole (baseline)" in report("--root_dir=new", "--baseline=all")


def test_the_bundled_baselines_open_and_have_fresh_seeds():
    files = {run.folder: run for run in read_baselines(["all"], ())}
    assert set(files) == set((examples_folder() / "baselines").iterdir())
    for path, run in files.items():
        assert (examples_folder() / f"{path.name.partition('.')[0]}.gin").exists()
        assert run.seed >= 100 and run.curves
    assert "'CartPole-v1'" in report("--baseline=ppo_cart_pole", "--output=alone.svg")


def one_run(**changes):
    curve = {"steps": [1], "seconds": [1], "values": [1]} | changes
    run = {"seed": 0, "finals": {}, "curves": {"a": curve}}
    return {"format_version": 1, "name": "a", "task": "b", "step_name": "epochs", "runs": [run]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("{", "is no baseline"),
        ("[]", "is no baseline"),
        (json.dumps({"format_version": 2}), "newer alf_like"),
        (json.dumps(one_run() | {"runs": []}), "is no baseline"),
        (json.dumps(one_run(values=[1, 2])), "is no baseline"),
    ],
)
def test_a_bad_file_is_refused(content, message):
    if content:
        Path("bad.json").write_text(content)
    assert message in report("--baseline=bad.json", code=2)


def test_a_misspelt_baseline_gets_a_suggestion():
    assert "Did you mean 'ppo_cart_pole'" in report("--baseline=ppo_cartpole", code=2)
