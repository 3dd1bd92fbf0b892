"""The budget in episodes, and the stop on a metric."""

import shutil
from pathlib import Path

import gymnasium
import pytest
import runs
from suite import on_classic_control, on_toy, train_with_hook
from toy_envs import Constant

import alf_like
from alf_like._capture import cpu
from alf_like._capture.step import Captured
from alf_like.core.errors import ConfigError
from alf_like.trainers import _interrupts, _live
from alf_like.workflow._status import describe_runs


class Growing(Constant):
    """Each episode has three steps, and its number is its `level`."""

    level = 0

    def __init__(self, continuous=False):
        super().__init__(continuous, length=3)

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed)

    def step(self, action):
        return *super().step(action)[:4], {"level": self.level}


gymnasium.register("Growing-v0", Growing)

# Four environments, each of which finishes an episode with a return of 5 in every iteration.
STEADY = on_toy("a2c", "Constant")
OPEN_ENDED = STEADY + "Adam.lr = 1e-2\nTrainerConfig.unused_bindings = 'warn'\n"
GROWING = (
    STEADY
    + """create_environment.env_name = 'Growing-v0'
    create_environment.info_keys = ['level']
    TrainerConfig.unroll_length = 4
    TrainerConfig.stop_metric = 'train/Metrics/level'
    TrainerConfig.num_iterations = 30
    """
)
EVALUATED = {"evaluate": True, "num_eval_episodes": 1}
TRAIN_RETURN = "'train/Metrics/AverageReturn'"


class Killed(BaseException):
    pass


def kill(_trainer):
    raise Killed


def edit(text):
    return lambda running: (running.root_dir / "live.gin").write_text(text)


def steps(tag, folder="run/train"):
    return [step for step, _ in runs.events(folder)[tag]]


def checkpoints():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.fixture
def at_once(monkeypatch):
    """An edit made in one iteration applies before the next."""
    monkeypatch.setattr(_live, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)


@pytest.mark.parametrize(
    ("num_iterations", "last", "limit"), [(None, 5, "num_episodes"), (3, 3, "num_iterations")]
)
def test_episodes_are_summed_and_the_nearer_limit_counts(num_iterations, last, limit):
    run = runs.train("run", STEADY, num_episodes=18, num_iterations=num_iterations)
    assert (run.state, run.iteration, run.episodes) == ("finished", last, 4 * last)
    assert limit in run.stop_reason


def test_schedules_saves_evaluations_and_status_follow_the_episodes():
    settings = {"num_episodes": 80, "num_checkpoints": 2, "summary_interval": 1} | EVALUATED
    with pytest.raises(Killed):
        train_with_hook("run", STEADY, {15: kill}, **settings)
    assert "75%" in describe_runs("run")
    runs.train("run", STEADY, **settings)
    assert dict(runs.events("run/train")["lr/main"])[11] == pytest.approx(5.5e-3)
    assert steps("Metrics/AverageReturn", "run/eval") == list(range(2, 21, 2))
    assert {"ckpt-10", "ckpt-20"} <= set(checkpoints())
    assert "80 episodes" in runs.log("run")


@pytest.mark.parametrize(
    "end",
    [{"num_episodes": 12}, {"num_iterations": 9, "stop_metric": TRAIN_RETURN, "stop_above": 5}],
)
def test_last_iteration_is_summarized_and_those_before_it_are_not(end):
    runs.train("run", STEADY, summary_interval=100, **end)
    assert steps("loss") == steps("Metrics/AverageReturn") == [1, 3]


def test_episode_budget_cuts_the_initial_collection_short():
    run = runs.train("run", on_toy("dqn", "Constant"), num_episodes=4, initial_collect_steps=500)
    assert (run.iteration, run.episodes) == (1, 4)


@pytest.mark.parametrize(("num_episodes", "compiles"), [(3, False), (10_000, True)])
def test_auto_compiles_only_for_many_episodes(num_episodes, compiles, monkeypatch):
    class Decided(BaseException):
        pass

    def report(step, *_):
        raise Decided(step.is_compiled)

    monkeypatch.setattr(cpu, "has_compiler", lambda: True)
    monkeypatch.setattr(Captured, "trace", report)
    with pytest.raises(Decided, match=str(compiles)):
        runs.train("run", STEADY, num_episodes=num_episodes, compile="'auto'")


def test_episode_budget_resumes_exactly_exits_at_once_and_can_grow():
    text, settings = on_classic_control("dqn"), {"num_episodes": 8, "num_checkpoints": 4}
    straight = train_with_hook("straight", text, {}, **settings)
    with pytest.raises(Killed):
        train_with_hook("run", text, {straight.iteration - 1: kill}, **settings)
    run = train_with_hook("run", text, {}, **settings)
    assert "Resuming" in runs.log("run")
    assert (run.iteration, run.weights_sha256) == (straight.iteration, straight.weights_sha256)
    before = contents()
    assert alf_like.train(root_dir="run") == run and contents() == before
    assert alf_like.train(None, "TrainerConfig.num_episodes = 12", "run").episodes in (12, 13)


def test_stored_run_of_format_1_keeps_its_episode_count():
    shutil.copytree(Path(__file__).parents[1] / "stored_runs" / "v1", "run")
    count = runs.saved("run", "training")["ranks"][0]["collector"]["num_episodes"]
    assert alf_like.train(root_dir="run").episodes == count > 0
    budget = "TrainerConfig.num_iterations = 999\nTrainerConfig.num_episodes = {}"
    with pytest.raises(ConfigError, match="raise its budget"):
        alf_like.train(None, budget.format(count), "run")
    run = alf_like.train(None, budget.format(count + 1), "run")
    assert run.episodes == count + 1 and run.iteration > 40
    assert runs.events("run/train")["Metrics/NumberOfEpisodes"] == [(run.iteration, count + 1)]


def test_evaluation_that_passes_finishes_a_run_without_a_budget():
    run = runs.train("run", OPEN_ENDED, stop_above=5, eval_interval=4, **EVALUATED)
    assert (run.state, run.iteration) == ("finished", 4)
    assert checkpoints() == ["ckpt-4"] and runs.status("run")["best"]["iteration"] == 4
    assert steps("Metrics/AverageReturn") == [1, 4]
    reason = "eval/Metrics/AverageReturn is 5, which passes stop_above = 5"
    assert runs.status("run")["stop_reason"] == reason
    assert reason in runs.log("run") and reason in describe_runs("run")


@pytest.mark.parametrize(
    ("bounds", "last"),
    [({"stop_below": 5}, 3), ({"stop_above": 4}, 3), ({"stop_below": 4, "stop_above": 6}, 6)],
)
def test_training_average_counts_once_its_window_is_full(bounds, last):
    run = runs.train("run", STEADY, num_iterations=6, stop_metric=TRAIN_RETURN, **bounds)
    assert run.iteration == last


def test_count_does_not_wait_for_the_window():
    tag = "'train/Metrics/EnvironmentSteps'"
    assert runs.train("run", STEADY, num_iterations=6, stop_metric=tag, stop_above=1).iteration == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_above": 6},
        {"stop_metric": "'eval/Metrics/InitialValue'", "stop_above": 1, "eval_interval": 2}
        | EVALUATED,
    ],
    ids=["train", "eval"],
)
def test_killed_run_stops_where_an_unbroken_one_does(settings):
    settings = settings | {"num_checkpoints": 10}
    straight = train_with_hook("straight", GROWING, {}, summary_interval=1, **settings)
    assert 3 < straight.iteration < 30
    with pytest.raises(Killed):
        train_with_hook("run", GROWING, {straight.iteration: kill}, **settings)
    run = train_with_hook("run", GROWING, {}, **settings)
    assert "Resuming" in runs.log("run")
    assert (run.iteration, run.weights_sha256) == (straight.iteration, straight.weights_sha256)


def test_passed_run_exits_at_once_and_goes_on_with_a_stricter_threshold_or_none():
    first = runs.train("run", GROWING, stop_above=4)
    before = contents()
    assert runs.train("run", GROWING, stop_above=4) == first
    for change in ({"stop_above": 3}, {"stop_above": 4, "num_iterations": 40}):
        with pytest.raises(ConfigError, match="make its threshold stricter"):
            runs.train("run", GROWING, **change)
    assert contents() == before
    stricter = runs.train("run", GROWING, stop_above=7)
    assert stricter.iteration == first.iteration + 3
    assert stricter.weights_sha256 == runs.train("straight", GROWING, stop_above=7).weights_sha256
    assert runs.train("run", GROWING, stop_above=None).iteration == 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop_above": 1}, "evaluation is off.*Did you mean 'train/Metrics/AverageReturn'"),
        (
            {"stop_metric": "'eval/Metrics/AvgReturn'", "stop_above": 1} | EVALUATED,
            "Did you mean 'eval/Metrics/AverageReturn'.*train/Metrics/SuccessRate",
        ),
        ({"stop_metric": "'train/Metrics/level'"}, "does not measure"),
        ({"stop_metric": TRAIN_RETURN, "stop_above": 1, "stop_below": 2}, "every value"),
    ],
)
def test_bad_threshold_is_refused_before_the_folder_exists(settings, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", STEADY, num_iterations=1, **settings)
    assert not Path("run").exists()


def test_metric_that_nothing_reports_draws_one_warning():
    tag = "'train/Metrics/SuccessRate'"
    assert runs.train("run", STEADY, num_iterations=6, stop_metric=tag, stop_below=1).iteration == 6
    assert runs.log("run").count("Nothing reports train/Metrics/SuccessRate") == 1


@pytest.mark.parametrize(
    ("line", "last"),
    [
        ("num_episodes = 16", 4),
        ("stop_above = 4", 5),
        ("stop_above = 9", 10),
        ("stop_metric = 'train/Metrics/levl'", 7),
    ],
)
def test_live_change_moves_the_end_and_the_same_command_respects_that(line, last, at_once):
    run = train_with_hook("run", GROWING, {2: edit(f"TrainerConfig.{line}")}, stop_above=6)
    assert (run.state, run.iteration) == ("finished", last)
    assert ("Did you mean 'train/Metrics/level'" in runs.log("run")) == ("levl" in line)
    before = contents()
    assert train_with_hook("run", GROWING, {}, stop_above=6) == run and contents() == before


def test_lowered_threshold_waits_for_an_evaluation_of_the_present_policy(at_once):
    actions = {4: edit("TrainerConfig.stop_above = 5")}
    settings = {"num_iterations": 12, "stop_above": 9, "eval_interval": 3} | EVALUATED
    assert train_with_hook("run", STEADY, actions, **settings).iteration == 6
