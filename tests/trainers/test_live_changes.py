import json
import shutil
from pathlib import Path

import pytest
import runs
from suite import Killed, kill, on_classic_control, terminate, train_with_hook

import alf_like
from alf_like.trainers import _interrupts, _live

DQN = on_classic_control("dqn") + "Adam.lr = 1e-3\n"
SETTINGS = {"num_iterations": 20, "num_checkpoints": 2, "summary_interval": 1}


def edit(text):
    return lambda running: (running.root_dir / "live.gin").write_text(text, encoding="utf-8")


def train(actions, root="run", text=DQN, **settings):
    return train_with_hook(root, text, actions, **SETTINGS | settings)


def curve(tag, root="run"):
    return {step: float(value) for step, value in runs.events(f"{root}/train")[tag]}


@pytest.fixture
def at_once(monkeypatch):
    """An edit made in one iteration applies before the next."""
    monkeypatch.setattr(_live, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)


@pytest.mark.parametrize(
    ("name", "line", "tag"),
    [
        ("dqn", "Adam.lr = 0.25", "lr/q"),
        ("dqn", "DqnAlgorithm.rollout_epsilon_greedy = 0.25", "values/epsilon"),
        ("dqn", "RewardNoise.std = 0.25", "values/reward_noise"),
        ("ppo", "PPOLoss.entropy_regularization = 0.25", "values/entropy_regularization"),
        ("sac", "SacAlgorithm.temperature = 0.25", "values/temperature"),
        ("a2c", "\ufeff# caf\u00e9\r\nRATE = 0.25\r\nAdam.lr = %RATE\r\n", "lr/main"),
    ],
)
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "traced"])
@pytest.mark.quick_cases(4)
def test_edit_changes_training_from_the_next_iteration(name, line, tag, compiles, at_once):
    text = on_classic_control(name) + "TrainerConfig.data_transformer_ctor = @RewardNoise"
    settings = {"text": text, "compile": compiles, "num_iterations": 8}
    run = train({4: edit(line)}, **settings)
    assert run.compiled == compiles
    assert [step for step, value in curve(tag).items() if value == 0.25] == [5, 6, 7, 8]
    assert run.weights_sha256 != train({}, "unchanged", **settings).weights_sha256
    (entry,) = json.loads(Path("run/journal.json").read_text())["entries"]
    assert entry["iteration"] == 4 and "-> 0.25" in entry["changes"][0]
    assert b"At iteration 4" in runs.events("run/train")["changes"][0][1].item()


def test_edit_can_bring_a_schedule_and_reach_one_scope(at_once):
    lines = """actor/Adam.lr = @late/StepScheduler()
late/StepScheduler.progress_type = 'iterations'
late/StepScheduler.schedule = [(4, 0.5), (9, 0.125)]
"""
    text = on_classic_control("sac") + "SacAlgorithm.actor_optimizer = @actor/Adam()\nAdam.lr = 0"
    train({2: edit(lines)}, text=text, num_iterations=6)
    assert list(curve("lr/actor").values()) == [0, 0, 0.5, 0.5, 0.125, 0.125]
    assert set(curve("lr/critic").values()) == {0}


@pytest.mark.parametrize("budget", [3, 8, 30])
def test_edit_changes_the_budget_and_intervals_and_the_same_command_respects_that(budget, at_once):
    lines = f"TrainerConfig.num_iterations = {budget}\nTrainerConfig.summary_interval = 4"
    run = train({5: edit(lines)})
    assert (run.state, run.iteration) == ("finished", max(5, budget))
    later = {step for step in curve("loss") if step > 5}
    assert later == {step for step in range(6, budget + 1) if step % 4 == 0 or step == budget}
    assert train({}) == run
    assert train({}, num_iterations=40).iteration == 40


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Adam.lr = (0.5", "never closed"),
        ("Adam.lr =", "syntax error"),
        ("Adam.lr = -1", "at least 0"),
        ("Adam.rl = 0.5", "no parameter 'rl'"),
        ("lr = 0.5", "changes nothing"),
        ("critc/Adam.lr = 0.5", "changes nothing"),
        (
            "Adam.lr = 0.5\nTrainerConfig.mini_batch_size = 8",
            "live.gin:2: TrainerConfig.mini_batch",
        ),
        ("QNetwork.fc_layer_params = (3,)", "cannot change while running"),
        ("DqnAlgorithm.q_optimizer = @SGD()", "cannot change while running"),
        ("import os", "imports nothing"),
    ],
)
def test_bad_edit_is_reported_once_and_ignored(line, message, at_once):
    run = train({3: edit(line)})
    assert runs.log("run").count("Ignoring") == 1 and message in runs.log("run")
    assert run.weights_sha256 == train({}, "unchanged").weights_sha256


def test_file_that_is_still_being_written_is_not_read(monkeypatch):
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)
    monkeypatch.setattr(_live, "_SETTLE_SECONDS", 60)
    train({3: edit("Adam.lr = 1"), 5: edit("Adam.lr = 1e-4")})
    assert max(curve("lr/q").values()) == pytest.approx(1e-3)


def test_resume_replays_the_journal_at_the_same_iterations(at_once):
    edits = {
        4: edit("Adam.lr = 0.01"),
        13: edit("Adam.lr = 0.02"),
        15: edit("OneStepTDLoss.gamma = 0.5"),
    }
    straight = train(edits, "straight")
    with pytest.raises(Killed):
        train(edits | {17: kill})
    with pytest.raises(Killed):
        train({14: kill})
    assert train({}).weights_sha256 == straight.weights_sha256
    assert curve("lr/q") == curve("lr/q", "straight")

    Path("copy").mkdir()
    shutil.copy("straight/journal.json", "copy")
    assert (
        alf_like.train("straight/configured.gin", root_dir="copy").weights_sha256
        == straight.weights_sha256
    )


def test_changed_command_wins_over_an_earlier_edit(at_once):
    with pytest.raises(SystemExit):
        train({2: edit("Adam.lr = 0.5"), 5: terminate})
    changed = DQN + "Adam.lr = 0.25"
    with pytest.raises(SystemExit):
        train({7: edit("Adam.lr = 0.5\nOneStepTDLoss.gamma = 0.5"), 9: terminate}, text=changed)
    train({}, text=changed)
    assert [curve("lr/q")[step] for step in (5, 6, 20)] == [0.5, 0.25, 0.25]
    assert curve("values/gamma")[20] == 0.5


def test_save_request_fires_once(at_once):
    edits = {2: edit("save = True"), 4: edit("save = True\nAdam.lr = 0.5"), 6: terminate}
    with pytest.raises(SystemExit):
        train(edits, num_checkpoints=1)
    train({9: edit("save = 2\nAdam.lr = 0.5")}, num_checkpoints=1)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "ckpt-2",
        "ckpt-20",
        "ckpt-9",
    ]


def test_edit_reaches_a_real_process_within_seconds():
    text = DQN.replace("'percent'", "'iterations'")
    with runs.started(runs.train_flags("run", text, summary_interval=20)):
        runs.wait_until(lambda: runs.status("run")["iteration"] > 0)
        Path("run/live.gin").write_text("Adam.lr = 0.0\nsave = True\n")
        runs.wait_until(lambda: runs.status("run")["checkpoint_iteration"], seconds=15)
        runs.wait_until(lambda: 0 in curve("lr/q").values(), seconds=15)
        assert "running" in runs.command("status", "--root_dir=.").stdout


@pytest.mark.parametrize(
    ("first", "line", "second"),
    [
        ("LR = 1e-3\nAdam.lr = %LR", "LR = 0.5", "LR = 0.25\nAdam.lr = %LR"),
        ("", "Adam.lr = 0.5", "lr/LinearScheduler.schedule = [(0, 0.25)]"),
    ],
)
def test_changed_command_also_wins_through_a_macro_or_a_schedule(first, line, second, at_once):
    text = on_classic_control("dqn")
    with pytest.raises(SystemExit):
        train({2: edit(line), 5: terminate}, text=text + first)
    train({}, text=text + second)
    assert [curve("lr/q")[step] for step in (5, 6)] == [0.5, 0.25]
    assert "WARNING" not in runs.log("run")


def test_live_wall_time_stops_one_command_only(at_once):
    assert train({3: edit("TrainerConfig.max_wall_time = 1e-6")}).state == "interrupted"
    assert train({}).state == "finished"
