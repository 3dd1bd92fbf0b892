import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import runs
from hypothesis import given
from hypothesis import strategies as st
from ranks import assert_all_end
from suite import on_classic_control, on_toy
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import alf_like
from alf_like import ConfigError
from alf_like._config import gin_session
from alf_like._config.reader import read_configuration
from alf_like._process.fork import fork
from alf_like._process.signals import Requests
from alf_like.workflow._sweep import pool, search
from alf_like.workflow._sweep.space import Interval, read_space
from alf_like.workflow._sweep.sweep import Sweep
from alf_like.workflow.training import _trainer

COMMAND = (sys.executable, "-m", "alf_like.bin.grid_search", "--search_config=search.json")
QUICK = {"num_iterations": 2, "evaluate": True, "num_eval_episodes": 2, "eval_interval": 9}


def space(**content):
    Path("search.json").write_text(json.dumps(content))
    return read_space("search.json")


class InThisProcess:
    """Stands in for a trial's process, which would spend its time on importing torch."""

    started = []

    def __init__(self, launcher, configuration, root, *_):
        self.started.append(root)
        self._failure = ""
        try:
            with gin_session.activated(configuration):
                _trainer(Path(root)).train()
        except Exception as error:
            self._failure = str(error)

    def poll(self, number):
        return self._failure

    def close(self):
        pass


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setattr(pool, "Process", InThisProcess)
    monkeypatch.setattr("alf_like.workflow._sweep.sweep._POLL_SECONDS", 0)

    def run(text, root="sweep", settings=QUICK, **content):
        InThisProcess.started = []
        base = read_configuration([], runs.bindings(text, **settings))
        return Sweep(base, space(**content), Path(root), Requests(), pool.Launcher()).run()

    return run


def table(root="sweep"):
    with Path(root, "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@alf_like.configurable
class Payer(alf_like.Callback):
    """Sets what `Dial` pays in evaluation, to `pay` plus the seed. It fails for a `pay` of 13."""

    def __init__(self, pay=0.0):
        assert pay != -99
        self.pay = pay

    def on_start(self, trainer):
        if self.pay == 13 and trainer.config.random_seed == 1:
            raise alf_like.TrainingError("unlucky")
        environment = trainer._parts.stage.playing.evaluator._environment
        environment._set_attributes({"dial": -((self.pay - 3) ** 2) + trainer.config.random_seed})


PAID = f"""{on_toy("a2c", "Dial")}
    create_environment.env_kwargs = {{}}
    TrainerConfig.callbacks = [@Payer()]
"""


def test_settings_are_ranked_by_their_mean_and_a_failure_stops_no_other(sweep):
    text, code = sweep(PAID, parameters={"Payer.pay": [0, 13, 3, 4]}, seeds=[0, 1, 5], desc="Pay")
    assert code == 1
    ranked = [(row["Payer.pay"], float(row["mean"]), row["seeds"]) for row in table()]
    assert ranked == [
        ("3", 2, "3 of 3"),
        ("4", 1, "3 of 3"),
        ("0", -7, "3 of 3"),
        ("13", -97.5, "2 of 3"),
    ]
    assert float(table()[0]["standard error"]) == pytest.approx((7 / 3) ** 0.5)
    assert "Best setting: Payer.pay = 3 (mean 2)\nBest seed:    5 (5), in pay=3-" in text
    assert (
        "seed_1: failed: unlucky" in text and Path("sweep/results.txt").read_text() == f"{text}\n"
    )
    best = Path("sweep", table()[0]["folder"])
    assert alf_like.load_policy(best / "seed_5").iteration == 2

    events = EventAccumulator(str(Path("sweep/hparams", best.name)))
    events.Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(content).hparams["Payer.pay"].number_value
        == 3
    )
    assert runs.events(Path("sweep/hparams", best.name))["sweep/mean"] == [(0, 2)]

    sweep(PAID, parameters={"Payer.pay": [3, 4, 2]}, seeds=[0, 1, 5], goal="min")
    assert len(InThisProcess.started) == 3 and table()[-1]["Payer.pay"] == "3"


@pytest.mark.slow
def test_a_sweep_that_is_killed_and_run_again_gives_the_table_of_an_unbroken_one(sweep):
    text = on_classic_control("a2c") + "create_environment.max_episode_steps = 60"
    grid = {"ActorCriticLoss.gamma": [0.5, 0.9], "TrainerConfig.unroll_length": "(4, 8)"}
    settings = QUICK | {"num_iterations": 40, "num_checkpoints": 4, "eval_interval": 99}
    sweep(text, "unbroken", settings, parameters=grid, repeats=3, max_worker_num=2)
    flags = runs.train_flags("broken", text, **settings)
    process = fork(lambda: sweep(text, "broken", settings, parameters=grid, repeats=3))
    runs.wait_until(lambda: len(list(Path("broken").glob("*/*/checkpoints/ckpt-10"))) > 6)
    process.kill()
    process.wait()
    result = runs.command("grid_search", COMMAND[-1], *flags)
    assert result.returncode == 0 and result.stderr.count(" scores ") <= 7, result.stderr
    assert (
        table("broken") == table("unbroken") and len({row["mean"] for row in table("broken")}) > 1
    )
    assert result.stdout.startswith(Path("unbroken/results.txt").read_text())


def test_the_table_is_printed_where_the_locale_lacks_its_letters(sweep, monkeypatch):
    text = on_classic_control("a2c")
    sweep(text, desc="Zoë's café")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    flags = runs.train_flags("sweep", text, **QUICK)
    result = runs.command("grid_search", COMMAND[-1], *flags, encoding="utf-8")
    assert result.returncode == 0 and "Zoë's café" in result.stdout, result.stderr


@pytest.mark.slow
def test_trials_on_ray_are_saved_when_the_sweep_is_stopped():
    pytest.importorskip("ray")
    space(use_ray=True)
    flags = runs.train_flags("sweep", on_classic_control("a2c"), num_iterations=10**9)
    with runs.started(flags, COMMAND, stdout=subprocess.PIPE, text=True) as process:
        root = runs.wait_until(lambda: next(Path("sweep").glob("*/seed_0"), None))
        runs.wait_until(lambda: runs.status(root)["iteration"])
        others = psutil.Process(process.pid).children(recursive=True)
        assert psutil.Process(runs.status(root)["pid"]).ppid() != process.pid
        os.kill(process.pid, signal.SIGTERM)
        assert "seed_0: has not finished" in process.communicate(timeout=60)[0]
        assert_all_end(others)
    assert process.returncode == 143 and runs.status(root)["state"] == "interrupted"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"parameters": {"Payer.pay": [1], "Adam.eps": [1e-8, -1]}}, "Adam.eps = -1: search.json"),
        ({"parameters": {"Payer.pai": [1]}}, "Did you mean 'pay'"),
        ({"parameters": {"critc/Adam.lr": [1]}}, "nothing uses the scope 'critc'"),
        ({"parameters": {"TrainerConfig.num_iterations": [1, None]}}, "would never end"),
        ({"parameters": {"TrainerConfig.mini_batch_size": [1, 2]}}, "so in every setting"),
        ({"metric": "eval/Metrics/AverageRetrun"}, "Did you mean 'eval/Metrics/AverageReturn'"),
    ],
)
def test_every_trial_is_checked_before_any_starts(sweep, content, message):
    with pytest.raises(ConfigError, match=f"(?s){message}.*No trial was started"):
        sweep(PAID, **content)
    assert not Path("sweep").exists()


def test_a_larger_budget_goes_on_but_other_bindings_never_mix_in_one_table(sweep):
    sweep(PAID)
    longer = QUICK | {"num_iterations": 3}
    with pytest.raises(ConfigError, match=r"(?s)would not compare.*Payer.pay: 0.0 -> 2"):
        sweep(PAID + "Payer.pay = 2", settings=longer, repeats=2)
    assert sweep(PAID, settings=longer, repeats=2)[1] == 0 and len(InThisProcess.started) == 2


def test_a_setting_that_breaks_as_it_is_built_fails_alone(sweep):
    assert sweep(PAID, parameters={"Payer.pay": [-99, 3]})[1] == 1
    assert [row["seeds"] for row in table()] == ["1 of 1", "0 of 1"]


def test_a_report_ranks_by_the_metric_of_the_sweep(sweep):
    sweep(PAID, parameters={"Payer.pay": [3, 5]}, goal="min")
    runs.call("report", "--root_dir=sweep")
    assert [
        row["Payer.pay"] for row in csv.DictReader(Path("report.csv").read_text().splitlines())
    ] == ["5", "3"]


def test_optuna_closes_in_on_the_best_and_a_rerun_goes_on_with_the_same_settings(sweep):
    pytest.importorskip("optuna")
    content = {"parameters": {"Payer.pay": {"min": -20.0, "max": 12.0}}, "search": "optuna"}
    sweep(PAID, num_settings=20, **content)
    asked = [
        float(g[0]["Payer.pay"])
        for g in json.loads(Path("sweep/sweep.json").read_text())["generations"]
    ]
    assert sorted(abs(pay - 3) for pay in asked[10:])[5] < 4  # By chance, the median is 8.
    sweep(PAID, "in two", num_settings=6, **content)
    sweep(PAID, "in two", num_settings=8, **content)
    assert len(InThisProcess.started) == 2
    assert {float(row["Payer.pay"]) for row in table("in two")} == set(asked[:8])


def test_a_random_search_draws_distinct_settings_over_its_intervals():
    parameters = {"a.rate": {"min": 1e-5, "max": 1e-1, "log": True}, "a.n": {"min": 1, "max": 3}}
    settings = search.fixed_settings(
        space(parameters=parameters, search="random", num_settings=400)
    )
    assert sum(float(s["a.rate"]) < 1e-3 for s in settings) == pytest.approx(200, abs=30)
    assert {s["a.n"] for s in settings} == {"1", "2", "3"}
    few = space(parameters={"a.b": [1, 2], "a.c": [1, 2]}, search="random", num_settings=9)
    assert len({str(setting) for setting in search.fixed_settings(few)}) == few.num_settings == 4


def test_values_are_read_as_alf_writes_them():
    found = space(
        parameters={
            "a.numbers": "(0.995, 1e-3)",
            "a.layers": ["(100,)", [64, 64], None, True],
            "a.references": "[@torch.relu, '@torch.tanh']",
            "a.texts": ["CartPole-v1", "'quoted'", "1e-3"],
            "a.span": {"min": 1, "max": 3},
            "TrainerConfig.random_seed": [7, 8],
        },
        search="Random",
        num_settings=1,
        gpus=1,
        comment=["anything"],
    )
    assert (found.seeds, found.gpus) == ([7, 8], [1])
    assert found.parameters == {
        "a.numbers": ["0.995", "0.001"],
        "a.layers": ["(100,)", "[64, 64]", "None", "True"],
        "a.references": ["@torch.relu", "@torch.tanh"],
        "a.texts": ["'CartPole-v1'", "'quoted'", "0.001"],
        "a.span": Interval(1, 3),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"parameters": {"a.b": "[open(\'made\', \'w\'), 1]"}}', "never evaluated"),
        ('{"parameters": {"a.b": "range(3)"}}', "never evaluated"),
        ('{"parameters": {"a.b": "[1]]\\nimport os\\nc.d = [[1, 2]"}}', "is no gin value"),
        ('{"parameters": {"a.b = 1\\nc.d": [1]}}', "is no gin name"),
        ('{"parameters": {"a.b": ["0,5"]}}', "is no gin value"),
        ('{"parameters": {"a.b": 0.5}}', "needs a list"),
        ('{"parameters": {"a.b": [1, 1]}}', "the value 1 twice"),
        ('{"parameters": {"a.b": [NaN]}}', "NaN"),
        ('{"parameters": {"a.b": [1], "a.b": [2]}}', "appears twice"),
        ('{"parameters": {"a.b": {"min": 0, "max": 1.0}}}', 'needs "search"'),
        ('{"parameters": {"a.b": {"min": 0, "max": 1}}}', "Write 0.0 and 1.0"),
        ('{"a.b": [1]}', 'inside "parameters"'),
        ('{"repeat": 3}', "Did you mean 'repeats'"),
        ('{"repeats": 2, "seeds": [1, 2, 3]}', "there are 3 seeds"),
        ('{"repeats": 3,}', "line 1, column 15 is not JSON"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps({"parameters": {f"a.b{n}": [1, 2, 3] for n in range(900)}}), "limit of 10,000"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_search_is_refused_with_its_cause(text, message):
    Path("search.json").write_text(text)
    with pytest.raises(ConfigError, match=f"search.json: .*{message}"):
        read_space("search.json")
    assert not Path("made").exists()


anything = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text("[](),@%'1a.\n ", max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["min", "max"]), inner)
    ),
)


@given(anything, st.sampled_from(["seeds", "gpus", "parameters", "desc", "repeats"]), anything)
def test_any_json_is_read_or_refused(values, key, value):
    try:
        found = space(**{"parameters": {"a.b": values}, key: value})
    except ConfigError:
        return
    for setting in search.fixed_settings(found):
        lines = [f"{name} = {text}" for name, text in setting.items()]
        assert [str(b) for b in read_configuration([], lines).bindings] == lines


@pytest.mark.parametrize(
    ("inherited", "given"), [(None, ["1", "0"]), ("2,3", ["3", "2"]), ("GPU-a, GPU-b", None)]
)
def test_numbers_of_gpus_count_those_that_the_sweep_was_given(inherited, given, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": inherited} if inherited else {})
    monkeypatch.setattr(pool, "Process", lambda *job: job[-1]["CUDA_VISIBLE_DEVICES"])
    with pool.pool(space(parameters={}, use_gpu=True, gpus=[1, 0]), None) as start:
        assert [start(None, Path(), worker) for worker in range(2)] == (given or ["GPU-b", "GPU-a"])
    if inherited:
        with pytest.raises(ConfigError, match='"gpus" has 2, but CUDA_VISIBLE_DEVICES'):
            pool.pool(space(parameters={}, use_gpu=True, gpus=[2]), None).__enter__()
