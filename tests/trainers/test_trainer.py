"""The loop, and what it leaves in the run's folder."""

import functools
import json
import signal
from pathlib import Path

import gin
import numpy as np
import pytest
import runs
import torch
from suite import ALGORITHMS, ONE_OF_EACH_FAMILY, on_classic_control, on_toy, train_with_hook

import alf_like
from alf_like import ConfigError, summary
from alf_like._capture import cpu
from alf_like.algorithms import PPOAlgorithm

DQN, PPO = on_classic_control("dqn"), on_classic_control("ppo")


def steps(points):
    return [step for step, _ in points]


def test_every_documented_tag_is_written():
    settings = {"evaluate": True, "eval_interval": 10, "summary_interval": 10}
    run = runs.train("run", on_toy("dqn", "Cue"), num_iterations=20, **settings)
    train = runs.events("run/train")
    metrics = ("AverageReturn", "AverageEpisodeLength", "NumberOfEpisodes", "EnvironmentSteps")
    scalars = [
        *(f"Metrics/{name}" for name in metrics),
        *(f"time/{name}" for name in ("train_iter", "unroll", "train", "after_train_iter")),
        *("loss", "loss/td", "grad_norm/q", "lr/q", "values/epsilon"),
        *("replay/size", "throughput", "memory/cpu"),
    ]
    assert {tag: steps(train[tag]) for tag in scalars} == {tag: [1, 10, 20] for tag in scalars}
    assert train["Metrics/EnvironmentSteps"][-1][1] == run.env_steps
    assert train["values/epsilon"][1][1] == pytest.approx(1 - 0.7 * 9 / 20)
    texts = {tag: train[tag][0][1].item().decode() for tag in ("config", "optimizers", "seed")}
    assert "    QNetwork.fc_layer_params = (16,)" in texts["config"]
    assert "q_network.head.weight (2, 16)" in texts["optimizers"] and texts["seed"].strip() == "0"
    assert {"commandline", "revision", "diff"} <= train.keys()
    evaluation = runs.events("run/eval")
    names = ("AverageReturn", "AverageEpisodeLength", "InitialValue", "SuccessRate")
    for tag in (*(f"Metrics/{name}" for name in names), "time/test"):
        assert steps(evaluation[tag]) == [10, 20]
    for folder in ("train", "eval"):
        against_steps = runs.events(f"run/{folder}/env_steps")
        assert (
            steps(against_steps["Metrics_vs_EnvironmentSteps/AverageReturn"])[-1] == run.env_steps
        )


def test_returns_are_the_environments_own_whatever_training_sees():
    text = on_toy("ppo", "Constant") + "TrainerConfig.data_transformer_ctor = @RewardScaling"
    run = runs.train("run", f"{text}\nRewardScaling.scale = 0.01", num_iterations=2, evaluate=True)
    assert run.eval["Metrics/AverageReturn"] == 5
    assert runs.events("run/train")["Metrics/AverageReturn"][-1][1] == 5


def test_step_axis_can_count_updates():
    settings = {"update_counter_every_mini_batch": True, "num_updates_per_train_iter": 3}
    runs.train("run", DQN, num_iterations=4, summary_interval=2, **settings)
    train = runs.events("run/train")
    assert steps(train["loss"]) == [1, 2, 3, 4, 5, 6, 10, 11, 12]
    assert steps(train["Metrics/EnvironmentSteps"]) == [3, 6, 12]


@pytest.mark.parametrize("compiles", [False, True])
def test_histograms_come_on_request(compiles):
    settings = {"summarize_grads_and_vars": True, "debug_summaries": True, "compile": compiles}
    runs.train("run", DQN, num_iterations=1, **settings)
    train = runs.events("run/train")
    for kind in ("grads", "vars"):
        assert train[f"summarize_{kind}/q_network.head.weight"][0][1][:, 2].sum() == 2 * 16
    assert train["batch/reward"][0][1][:, 2].sum() == 2 * 64


def test_users_code_can_write_summaries_and_timings():
    def write(trainer):
        with alf_like.record_time("time/mine"):
            summary.scalar("mine", trainer.progress.iteration)
            summary.image("picture", torch.rand(3, 4, 5))
            summary.text("note", "<b>*plain*</b>\r[a](b)")

    train_with_hook("run", PPO, {"every": write}, num_iterations=3)
    train = runs.events("run/train")
    assert train["mine"] == [(1, 1), (2, 2), (3, 3)]
    assert list(train["picture"][0][1][:2]) == [b"5", b"4"]
    assert train["note"][0][1].item() == b"    <b>*plain*</b>\n    [a](b)"
    assert train["time/mine"][0][1] > 0


def test_profiling_writes_a_trace_with_the_timed_blocks():
    runs.train("run", DQN, num_iterations=10, profiling=True)
    events = json.loads(Path("run/profile/trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "time/unroll" for event in events) == 5


def test_budget_is_the_nearer_of_iterations_and_environment_steps():
    text = on_toy("a2c", "Constant")  # 4 environments, and 5 real steps in each unroll of 6.
    assert runs.train("a", text, num_env_steps="1e2", num_iterations=9).iteration == 5
    assert runs.train("b", text, num_env_steps=100, num_iterations=3).env_steps == 60


def test_num_checkpoints_spreads_saves_over_the_budget():
    runs.train("run", PPO, num_iterations=9, num_checkpoints=3)
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {
        "ckpt-3",
        "ckpt-6",
        "ckpt-9",
    }


def test_seven_updates_an_iteration_copy_the_target_every_tenth_update():
    copies = []

    def note_copies(trainer):
        target = trainer.algorithm.target
        update = target.update

        def counted():
            before = target.network.head.bias.clone()
            update()
            copies.append(not torch.equal(before, target.network.head.bias))

        target.update = counted

    text = f"{DQN}DqnAlgorithm.target_update_period = 10"
    train_with_hook(
        "run", text, {"start": note_copies}, num_iterations=10, num_updates_per_train_iter=7
    )
    assert [number for number, copied in enumerate(copies, 1) if copied] == list(range(10, 71, 10))


def test_initial_actions_are_uniform_on_the_policys_scale():
    stored = []

    def read_actions(trainer):
        buffer = trainer._parts.buffer
        stored.extend(buffer._table.arrays.action[: buffer.count].ravel())

    text = on_toy("sac", "Constant")  # Its actions run from 0 to 4.
    train_with_hook(
        "run", text, {"end": read_actions}, num_iterations=1, initial_collect_steps=2000
    )
    assert np.quantile(stored, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx(
        [-1, -0.5, 0, 0.5, 1], abs=0.06
    )


def test_normalizer_counts_each_step_once_and_stands_still_in_an_iteration():
    text = f"""{on_toy("ppo", "Constant", offset=1000.0, noise=2.0)}
        TrainerConfig.data_transformer_ctor = @ObservationNormalizer"""
    runs.train("first", text, num_iterations=1)
    assert runs.saved("first")["transformers"]["links.0.moments.0.shift"] == 0
    runs.train("run", text, num_iterations=5)
    moments = {key.rpartition(".")[2]: v for key, v in runs.saved("run")["transformers"].items()}
    assert moments["count"] == 5 * 12 * 4
    assert moments["shift"].item() == pytest.approx(1001, abs=0.5)
    assert moments["scale"].item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
@pytest.mark.quick_cases(2)
def test_watching_a_run_never_changes_it(name):
    text = f"{on_classic_control(name)}TrainerConfig.data_transformer_ctor = @ObservationNormalizer"
    watching = [
        {},
        {"evaluate": True, "eval_interval": 5, "epsilon_greedy": 0.5, "summary_interval": 1},
        {"evaluate": True, "eval_interval": 10, "num_checkpoints": 7, "debug_summaries": True},
    ]
    hashes = {
        runs.train(f"run{number}", text, num_iterations=12, **settings).weights_sha256
        for number, settings in enumerate(watching)
    }
    assert len(hashes) == 1
    assert runs.train("other", text, num_iterations=12, random_seed=1).weights_sha256 not in hashes


def test_configured_gin_alone_reproduces_the_run(tmp_path):
    gin.constant(f"{tmp_path.name}.WIDTHS", (7, 5))
    text = f"""{DQN}
        RATE = 3e-3
        Adam.lr = %RATE
        QNetwork.fc_layer_params = %WIDTHS
        TrainerConfig.data_transformer_ctor = @RewardClipping
        RewardClipping.minmax = (-1e999, 0.5)
    """
    first = runs.train("first", text, num_iterations=6, random_seed=None)
    written = Path("first/configured.gin").read_text()
    assert (
        "QNetwork.fc_layer_params = (7, 5)" in written and "OneStepTDLoss.gamma = 0.99" in written
    )
    assert (
        alf_like.train("first/configured.gin", root_dir="again").weights_sha256
        == first.weights_sha256
    )
    assert alf_like.train("first/configured.gin", root_dir="first").state == "finished"


def test_algorithm_defaults_fill_in_and_never_override():
    text = (
        "TrainerConfig.algorithm_ctor = @PPOAlgorithm\ncreate_environment.env_name = 'CartPole-v1'"
    )
    runs.train("a", text, num_iterations=1, unroll_length=4)
    assert "Adam.lr = 0.0005" in Path("a/configured.gin").read_text()
    assert runs.status("a")["env_steps"] == 4 * 8
    more = "Adam.lr = 0.125\ncreate_environment.num_parallel_environments = 2"
    runs.train("b", f"{text}\n{more}", num_iterations=1, unroll_length=4)
    assert runs.events("b/train")["lr/main"][0][1] == 0.125
    assert runs.status("b")["env_steps"] == 4 * 2


def test_trainer_works_without_gin():
    config = alf_like.TrainerConfig(
        algorithm_ctor=PPOAlgorithm, root_dir="run", num_iterations=2, unroll_length=8
    )
    environment = functools.partial(alf_like.create_environment, "CartPole-v1", 3)
    run = alf_like.RLTrainer(config, environment).train()
    assert (run.state, run.iteration) == ("finished", 2)
    assert alf_like.load_policy("run").act(np.zeros(4, np.float32)) in (0, 1)


def test_training_leaves_the_process_as_it_found_it():
    def state():
        handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return gin.config_str(), handlers, torch.get_num_threads(), torch.get_rng_state().tolist()

    before = state()
    runs.train("run", PPO, num_iterations=1, num_threads=2)
    alf_like.load_policy("run")
    assert state() == before


def test_auto_compiles_long_runs_and_keeps_its_choice():
    assert not runs.train("short", DQN, num_iterations=3, compile="'auto'").compiled
    stop = {"start": lambda trainer: signal.raise_signal(signal.SIGTERM)}
    for root, compiled in (("short", False), ("long", True)):
        with pytest.raises(SystemExit):
            train_with_hook(root, DQN, stop, num_iterations=100_000, compile="'auto'")
        assert runs.status(root)["compiled"] == compiled


def test_without_a_compiler_auto_says_so_and_true_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not cpu.has_compiler()
    run = runs.train("run", DQN, num_iterations=10**6, max_wall_time=0.01, compile="'auto'")
    assert not run.compiled and runs.log("run").count("no C++ compiler") == 1
    with pytest.raises(ConfigError, match="no C\\+\\+ compiler"):
        runs.train("other", DQN, num_iterations=1, compile=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("more", [{}, {"compile": True}, {"compile": True, "enable_amp": True}])
def test_cuda_run_resumes_exactly_and_its_policy_loads_on_the_cpu(name, more):
    text = on_toy(name, "Cue") + "Adam.lr = 1e-3"
    settings = {"device": "'cuda'", "deterministic": True, "evaluate": True} | more
    for root, budget in (("straight", 6), ("run", 3), ("run", 6)):
        runs.train(root, text, num_iterations=budget, **settings)
    assert runs.status("run")["weights_sha256"] == runs.status("straight")["weights_sha256"]
    assert np.isfinite(alf_like.load_policy("run").value(np.ones(2, np.float32)))


@alf_like.configurable
def make_ppo(observation_spec, action_spec):
    return PPOAlgorithm(observation_spec, action_spec)


def test_algorithm_from_a_factory_keeps_its_training_defaults():
    text = "TrainerConfig.algorithm_ctor = @make_ppo\ncreate_environment.env_name = 'CartPole-v1'"
    assert runs.train("run", text, num_iterations=2).updates == 2 * 10
