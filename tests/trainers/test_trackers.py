"""`WandbLogger` and `MlflowLogger`. Nothing here leaves the machine."""

import importlib.util
import json
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import runs
import tracking
from ranks import on_ranks
from suite import Hook, Killed, kill, on_classic_control, terminate
from toy_supervised import NUMBERED, interrupted_at
from tracking import curves_of, in_mlflow, in_tensorboard, in_wandb, without_timings

from alf_like import summary
from alf_like._storage.record import RunRecord
from alf_like._storage.scalars import ScalarFollower
from alf_like.trainers._reporting.tracker_link import _config_of

RL = f"""import suite
    {on_classic_control("a2c")}
    TrainerConfig.num_eval_episodes = 1"""
SETTINGS = {"num_iterations": 12, "num_checkpoints": 3, "summary_interval": 1}
SETTINGS |= {"evaluate": True, "eval_interval": 3}
BOTH = "[@Hook(), @WandbLogger(), @MlflowLogger()]"

needs_the_libraries = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("wandb", "mlflow"))),
    reason="needs the extras wandb and mlflow",
)


@pytest.fixture(autouse=True)
def locally(in_a_scratch_folder, monkeypatch):
    tracking.keep_local(monkeypatch)


@pytest.fixture
def fake_wandb(locally, monkeypatch):
    Path("fake").mkdir()
    shutil.copy(Path(runs.SUPPORT, "fake_wandb.py"), "fake/wandb.py")
    monkeypatch.syspath_prepend(Path("fake").absolute())


def train(actions=(), text=RL, root="run", callbacks="[@Hook(), @WandbLogger()]", **settings):
    Hook.actions = dict(actions)
    try:
        return runs.train(root, text, callbacks=callbacks, **SETTINGS | settings)
    finally:
        Hook.actions = {}


def on_the_fake_server():
    (server,) = Path("run").glob("server-*")
    return curves_of(
        (tag, row["env_steps" if "_vs_" in tag else "_step"], value)
        for row in map(json.loads, server.read_text().splitlines())
        for tag, value in row.items()
        if not tag.startswith(("_", "env_steps"))
    )


def test_a_tracker_that_is_added_late_and_outlives_a_checkpoint_has_each_point_once(fake_wandb):
    with pytest.raises(Killed):
        train({7: kill}, callbacks="[@Hook()]")
    with pytest.raises(Killed):
        train({11: kill})
    assert on_the_fake_server()["loss"][-1][0] == 10 and runs.status("run")["iteration"] > 8
    train()
    assert without_timings(on_the_fake_server()) == without_timings(in_tensorboard("run"))
    assert [step for step, _ in on_the_fake_server()["throughput"]] == list(range(1, 13))
    assert "WARNING" not in runs.log("run")


def test_arguments_within_a_value_have_keys_of_their_own():
    text = f"""{RL}
        ActorCriticAlgorithm.optimizer = @SplitOptimizer(parts=[%part])
        part = @Part(optimizer=@SGD(lr=1.5), ndim=1)
        ActorCriticAlgorithm.value_network_ctor = @ValueNetwork(lstm_hidden_size=2)"""
    runs.train("run", text, num_iterations=1)
    config = _config_of(RunRecord.read(Path("run")))
    assert config["ActorCriticAlgorithm.optimizer.parts.0.optimizer"] == "@SGD(lr=1.5)"
    assert config["ActorCriticAlgorithm.optimizer.parts.0.optimizer.lr"] == 1.5
    assert config["ActorCriticAlgorithm.value_network_ctor.lstm_hidden_size"] == 2


def test_the_points_of_an_unfinished_epoch_wait_for_its_end(fake_wandb):
    text = f"import suite\n{NUMBERED}"
    with interrupted_at(9), pytest.raises(SystemExit):
        train(text=text, num_iterations=3)
    train(text=text, num_iterations=3)
    assert on_the_fake_server() == in_tensorboard("run")


def test_a_record_that_is_half_written_is_read_once_it_is_whole():
    train(callbacks="[]", num_iterations=3)
    (file,) = Path("run/train").glob("events*")
    whole = file.read_bytes()
    file.write_bytes(whole[:-7])
    follower = ScalarFollower(Path("run"))
    points = follower.take(3, 1000)
    file.write_bytes(whole)
    last = follower.take(3, 1000)
    assert {point.step for point in last} == {3}
    found = ((p.tag, p.env_steps or p.step, p.value) for p in [*points, *last])
    assert curves_of(found) == in_tensorboard("run")


TROUBLES = [
    f"{trouble} in {call}"
    for trouble in ("error", "crash", "hang")
    for call in ("import", "init", "log", "finish")
]


@pytest.mark.parametrize(
    "trouble", runs.slow_unless(TROUBLES, lambda name: name in ("error in import", "hang in log"))
)
@pytest.mark.quick_cases(1)
def test_a_tracker_in_trouble_costs_one_warning_and_the_same_command_makes_up_for_it(
    trouble, fake_wandb, monkeypatch, capfd
):
    children, plain = psutil.Process().children(), train(root="plain", callbacks="[]")
    monkeypatch.setenv("TROUBLE", trouble)
    capfd.readouterr()
    is_hanging = trouble.startswith("hang")
    text = f"{RL}\nWandbLogger.timeout = {5 if is_hanging else 60}"
    wait = {} if "finish" in trouble else {6: lambda _: runs.wait_until(Path("troubled").exists)}
    run = train(wait, text)
    assert (run.state, run.weights_sha256) == ("finished", plain.weights_sha256)
    output, errors = capfd.readouterr()
    cause = {"error": "the tracker is broken", "crash": "SIGKILL", "hang": "not answered for 5 s"}
    assert errors.count("Warning") == 1 and cause[trouble.split()[0]] in errors
    assert not output and "noise" not in errors and "noise" in Path("run/trackers.log").read_text()
    assert set(psutil.Process().children()) <= set(children)
    monkeypatch.delenv("TROUBLE")
    train(text=text)
    assert on_the_fake_server() == in_tensorboard("run")
    monkeypatch.setenv("TROUBLE", trouble)
    train(text=text)  # It has everything now, so it is not started.
    assert "Warning" not in capfd.readouterr().err


def test_a_missing_library_is_named_with_its_extra(fake_wandb):
    Path("fake/wandb.py").write_text("raise ModuleNotFoundError(name='wandb')")
    assert train(num_iterations=1).state == "finished"
    assert '".[wandb]"' in runs.log("run")


@pytest.mark.slow
def test_a_stopped_run_does_not_wait_long_for_a_tracker_that_hangs(fake_wandb, monkeypatch):
    monkeypatch.setenv("TROUBLE", "hang in init")
    start = time.monotonic()
    with pytest.raises(SystemExit) as ending:
        train({2: terminate}, f"{RL}\nWandbLogger.timeout = 500")
    assert ending.value.code == 143 and time.monotonic() - start < 60
    assert runs.log("run").count("WARNING") == 1


@pytest.mark.slow
def test_two_ranks_make_one_tracked_run(fake_wandb):
    on_ranks(2, lambda _: train())
    assert on_the_fake_server() == in_tensorboard("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"compile": True}, {"num_actors": 1}, {"update_counter_every_mini_batch": True}]
)
def test_other_kinds_of_run_are_tracked_and_unchanged(settings, fake_wandb):
    text = f"import suite\n{on_classic_control('dqn')}\nTrainerConfig.num_eval_episodes = 1"
    run, plain = train(text=text, **settings), train((), text, "plain", "[]", **settings)
    assert (run.weights_sha256, run.compiled) == (plain.weights_sha256, plain.compiled)
    assert on_the_fake_server() == in_tensorboard("run")


KILLER = """if True:
    import os, signal, sys, time
    from pathlib import Path
    import psutil, runs, suite, tracking
    from alf_like.bin.train import main

    def freeze(trainer):
        time.sleep(3)
        for child in psutil.Process().children(recursive=True):
            child.suspend()

    def die(trainer):
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os.kill(os.getpid(), signal.SIGKILL)

    def wait_for_trackers(trainer):
        runs.wait_until(lambda: list(Path().glob("mlruns/**/configured.gin")))
        before = trainer.progress.iteration - 1
        runs.wait_until(lambda: before in dict(tracking.in_mlflow("run")["curves"].get("loss", ())))

    suite.Hook.actions = eval(sys.argv[1])
    main(sys.argv[2:])
"""


@pytest.mark.slow
@needs_the_libraries
def test_after_kills_each_tracker_holds_the_curves_of_an_unbroken_run():
    text = f"{RL}\nWandbLogger.timeout = 200\nMlflowLogger.timeout = 200"
    flags = runs.train_flags("run", text, callbacks=BOTH, **SETTINGS)
    kills = [
        "{2: die}",  # Before the first checkpoint, while the trackers start.
        "{7: wait_for_trackers, 8: die}",  # They are ahead of the checkpoint of iteration 4.
        "{5: wait_for_trackers, 6: freeze, 11: die}",  # They are behind that of iteration 8.
        "{9: freeze, 'end': die}",  # The run has finished, and they have not.
    ]
    for actions in kills:
        result = runs.python("-c", KILLER, actions, *flags)
        assert result.returncode == -signal.SIGKILL, result.stderr
    assert in_mlflow("run")["curves"]["loss"][-1][0] < 12
    result = runs.python("-c", KILLER, "{}", *flags)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    unbroken = train(root="unbroken", callbacks="[]")
    assert runs.status("run")["weights_sha256"] == unbroken.weights_sha256
    wanted = in_tensorboard("unbroken")
    for tracked in (in_wandb("run"), in_mlflow("run")):
        assert without_timings(tracked["curves"]) == without_timings(wanted)
        assert tracked["curves"].keys() == wanted.keys() and tracked["state"] == "finished"
        assert [step for step, _ in tracked["curves"]["throughput"]] == list(range(1, 13))
        assert str(tracked["config"]["TrainerConfig.num_iterations"]) == "12"
        assert tracked["gin"] == Path("run/configured.gin").read_text()


@pytest.mark.slow
@needs_the_libraries
def test_trackers_take_odd_scalars_a_pause_and_a_changed_configuration():
    odd = {1: lambda _: summary.scalar("/odd//(name)", 3), 2: lambda _: summary.scalar("n", 1e999)}
    train(odd, callbacks=BOTH, num_iterations=3)
    train(callbacks="[]", num_iterations=6)
    train(callbacks=BOTH, num_iterations=9)
    wandb, mlflow, wanted = in_wandb("run"), in_mlflow("run"), in_tensorboard("run")
    assert wandb["curves"] == wanted and wandb["config"]["TrainerConfig.num_iterations"] == 9
    assert mlflow["curves"]["loss"] == wanted["loss"] and mlflow["curves"]["odd/_name_"] == [(1, 3)]
    key = "TrainerConfig.num_iterations"
    assert (mlflow["config"][key], mlflow["tags"][key]) == ("3", "9")
    assert "WARNING" not in runs.log("run")


@pytest.mark.slow
@needs_the_libraries
def test_a_store_that_is_a_folder_takes_a_tag_beside_those_below_it():
    for length in (3, 6):
        text = f"{RL}\nMlflowLogger.tracking_uri = 'store'"
        train(text=text, callbacks="[@MlflowLogger()]", num_iterations=length)
    wanted = {tag.replace("loss/", "loss_/"): curve for tag, curve in in_tensorboard("run").items()}
    assert in_mlflow("run", "store")["curves"] == wanted
    assert any(tag.startswith("loss_/") for tag in wanted)
