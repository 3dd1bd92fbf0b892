"""Runs that are configured from Python."""

import argparse
import functools
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import runs
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import alf_like
from alf_like import ConfigError
from alf_like._config import gin_session
from alf_like._config.python import configuration_of
from alf_like._storage.record import RunRecord
from alf_like.algorithms import PPOAlgorithm, Regressor
from alf_like.networks import ValueNetwork
from alf_like.optimizers import Adam
from alf_like.workflow._report.comparison import compare
from alf_like.workflow._report.runs import read_runs

QUICK = {"random_seed": 0, "evaluate": False, "compile": False, "num_checkpoints": 1}
SHORT = QUICK | {"num_iterations": 2, "unroll_length": 4, "num_updates_per_train_iter": 1}
OBSERVATION = np.zeros(4, np.float32)


def train(root="run", algorithm=PPOAlgorithm, env="CartPole-v1", **settings):
    return alf_like.train(algorithm=algorithm, env=env, root_dir=root, **SHORT | settings)


def directly(root="run", algorithm=PPOAlgorithm, env="CartPole-v1", **settings):
    config = alf_like.TrainerConfig(algorithm_ctor=algorithm, root_dir=root, **SHORT | settings)
    return alf_like.RLTrainer(config, partial(alf_like.create_environment, env)).train()


both_ways = pytest.mark.parametrize("way", [train, directly])


def ppo(lr=0.01, **arguments):
    return partial(PPOAlgorithm, optimizer=Adam(lr=lr), **arguments)


def tanh_critic():
    return partial(ValueNetwork, activation=lambda x: x.tanh())


@both_ways
def test_python_and_gin_train_the_same_weights_and_so_does_configured_gin(way):
    runs.train("earlier", "SacAlgorithm.target_update_tau = 0.5", "sac_pendulum", num_env_steps=1)
    run = way(algorithm=ppo())
    gin = "TrainerConfig.algorithm_ctor = @PPOAlgorithm\nAdam.lr = 0.01\n"
    from_gin = runs.train("gin", gin + "create_environment.env_name = 'CartPole-v1'", **SHORT)
    rebuilt = alf_like.train("run/configured.gin", root_dir="rebuilt")
    assert run.weights_sha256 == from_gin.weights_sha256 == rebuilt.weights_sha256
    text = Path("run/configured.gin").read_text()
    assert "PPOAlgorithm.optimizer = @Adam(lr=0.01)" in text
    assert "Adam.gradient_clipping = 0.5" in text
    assert "Adam.lr" not in text and "Sac" not in text


@both_ways
def test_another_experiment_is_refused_and_the_same_one_is_found_finished(way):
    first = way(algorithm=ppo())
    assert way(algorithm=ppo()) == first
    with pytest.raises(ConfigError, match=r"(?s)has finished.*lr=0.01\) -> @Adam\(lr=0.02"):
        way(algorithm=ppo(0.02))
    with pytest.raises(ConfigError, match="holds another experiment"):
        way(algorithm=ppo(), env="Acrobot-v1")
    with pytest.raises(ConfigError, match="cannot take these changes"):
        way(algorithm=ppo(value_network_ctor=tanh_critic()), num_iterations=3)


def test_a_run_goes_on_exactly_from_its_folder_alone():
    train(algorithm=ppo())
    longer = alf_like.train(root_dir="run", num_iterations=4)
    assert longer.weights_sha256 == train("whole", ppo(), num_iterations=4).weights_sha256


@both_ways
def test_the_run_uses_the_very_objects_and_records_what_was_assigned(way):
    optimizer, seen = Adam(lr=0.01), []
    optimizer.weight_decay = 0.25

    def look(trainer):
        seen.append(trainer.algorithm._declarations[0].optimizer is optimizer)

    for root in ("first", "second"):
        way(root, partial(PPOAlgorithm, optimizer=optimizer), callbacks=[look])
        assert "@Adam(lr=0.01, weight_decay=0.25)" in Path(root, "configured.gin").read_text()
    assert seen == [True] * 4


def test_a_python_run_of_an_earlier_release_goes_on_as_it_began():
    """It recorded neither the partial nor the environment, and `Adam` took no defaults."""
    plain = {"gradient_clipping": None, "clip_by_global_norm": False, "eps": 1e-8}
    as_it_was = partial(PPOAlgorithm, optimizer=Adam(lr=0.01, **plain))
    directly(algorithm=as_it_was)
    record = json.loads(Path("run/run.json").read_text())
    stored = record["run"]
    stored["bindings"] = re.sub(r".*(Algorithm|env_name).*\n", "", stored["bindings"])
    stored["rules"] = 2
    del stored["from_python"], stored["code"]
    Path("run/run.json").write_text(json.dumps(record))
    directly(algorithm=ppo(), num_iterations=3)
    resumed = alf_like.train(root_dir="run", num_iterations=4)
    assert resumed.weights_sha256 == directly("whole", as_it_was, num_iterations=4).weights_sha256


def groups():
    return [sorted(r.name for r in g.runs) for c in compare(read_runs(["."])[0]) for g in c.groups]


def test_a_report_groups_by_what_differs_and_not_by_the_seed():
    for name, lr, steps in [("a", 0.1, 5), ("b", 0.2, 5), ("c", 0.1, 6)]:
        for seed in (0, 1):
            flags = argparse.Namespace(seed=seed, steps=steps)
            make = lambda: gymnasium.make("CartPole-v1", max_episode_steps=flags.steps)  # noqa: B023, E731
            train(f"runs/{name}{seed}", ppo(lr), make, random_seed=seed)
    assert sorted(groups()) == [[f"{n}0", f"{n}1"] for n in "abc"]


@alf_like.configurable
class Quiet(alf_like.Callback):
    pass


def test_a_configurable_without_a_constructor_is_recorded():
    assert "= [@Quiet()]" in str(configuration_of({"TrainerConfig.callbacks": [Quiet()]}))


def test_a_tracker_makes_no_run_another():
    def record(*callbacks):
        configuration = configuration_of({"TrainerConfig.callbacks": list(callbacks)})
        return RunRecord(str(configuration), "", [], 0, False, [], "", from_python=[])

    assert not record().changes_in(record(alf_like.WandbLogger(name="seed 1")))
    assert record().changes_in(record(alf_like.WandbLogger(), print))


def test_parts_without_a_name_are_announced_and_can_be_passed_again(caplog):
    run = train(algorithm=ppo(value_network_ctor=tanh_critic()))
    assert "Another process cannot import @from_python('lambda:" in runs.log("run")
    with pytest.raises(ConfigError, match=r"cannot be imported.*the `algorithm` that trained it"):
        alf_like.load_policy("run")
    loaded = alf_like.load_policy("run", algorithm=ppo(value_network_ctor=tanh_critic()))
    assert loaded.value(OBSERVATION + 1) == run.policy().value(OBSERVATION + 1)
    assert "is loaded with" not in caplog.text
    alf_like.load_policy("run", algorithm=ppo())
    assert "is loaded with" in caplog.text
    assert pickle.loads(pickle.dumps(run)) == run


def test_a_runs_policy_keeps_its_variables_and_its_weights_when_the_script_goes_on():
    trunk, found = nn.Linear(4, 3), []
    for activation in (nn.ReLU, nn.Tanh):
        encoder = lambda spec: nn.Sequential(trunk, activation())  # noqa: B023, E731
        run = train(
            activation.__name__, ppo(value_network_ctor=partial(ValueNetwork, encoder_ctor=encoder))
        )
        policy = run.policy()
        found.append((run, policy, policy.value(OBSERVATION + 1)))
    assert ["earlier run has trained" in runs.log(n) for n in ("ReLU", "Tanh")] == [False, True]
    for run, policy, value in found:
        assert policy.value(OBSERVATION + 1) == run.policy().value(OBSERVATION + 1) == value


def test_one_of_torchs_activations_has_a_name():
    run = train(
        algorithm=ppo(value_network_ctor=partial(ValueNetwork, activation=nn.LeakyReLU(0.3)))
    )
    assert (
        "@torch.nn.LeakyReLU(inplace=False, negative_slope=0.3)"
        in Path("run/configured.gin").read_text()
    )
    assert alf_like.load_policy("run").value(OBSERVATION + 1) == run.policy().value(OBSERVATION + 1)


def test_an_optimizer_that_a_function_builds_is_said_to_lack_the_defaults():
    train(algorithm=lambda *specs: PPOAlgorithm(*specs, optimizer=Adam(lr=0.01)))
    assert "lacks PPOAlgorithm's usual gradient_clipping=0.5, clip_by" in runs.log("run")
    train("other", ppo())
    assert "lacks" not in runs.log("other")


def test_a_second_thread_is_refused(monkeypatch):
    monkeypatch.setattr(gin_session, "_WAIT_SECONDS", 0.01)

    def train_beside(trainer):
        with ThreadPoolExecutor() as pool:
            pool.submit(train, "second").result()

    with pytest.raises(ConfigError, match="another thread is training"):
        train(callbacks=[train_beside])


def test_an_error_from_a_constructor_can_be_sent_back_by_a_pool():
    with pytest.raises(ZeroDivisionError) as failure:
        train(env=lambda: 1 / 0)
    assert type(pickle.loads(pickle.dumps(failure.value))) is ZeroDivisionError


def test_a_run_loads_without_its_environment_and_play_says_what_it_lacks():
    train(env=lambda: gymnasium.make("CartPole-v1"), callbacks=[lambda trainer: None])
    assert "cannot import" not in runs.log("run")
    assert alf_like.load_policy("run").act(OBSERVATION) in (0, 1)
    assert "move that part into a module" in runs.call("play", "--root_dir=run", code=2)


def test_live_changes_reach_a_run_from_python():
    edits = []

    def edit(trainer):
        if trainer.progress.iteration == 1:
            Path("run/live.gin").write_text("Adam.lr = 0.5")
        if "`PPOAlgorithm.optimizer = @Adam(lr=0.01)` wins" in runs.log("run") and not edits:
            edits.append(Path("run/live.gin").write_text("PPOAlgorithm.optimizer = @Adam(lr=0.5)"))
        if trainer.algorithm._declarations[0].optimizer.lr.source == 0.5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        algorithm = ppo(value_network_ctor=tanh_critic())
        train(algorithm=algorithm, callbacks=[edit], num_iterations=10**6, max_wall_time=30)


def line(slope):
    inputs = torch.linspace(-1, 1, 40)[:, None]
    return TensorDataset(inputs, slope * inputs[:, 0])


def test_a_dataset_and_a_plain_module_train_and_other_data_is_another_experiment():
    def fit(slope):
        algorithm = partial(
            Regressor, model_ctor=lambda *specs: nn.Linear(1, 1), optimizer=Adam(0.1)
        )
        settings = QUICK | {"num_iterations": 30, "mini_batch_size": 8}
        return alf_like.train(algorithm=algorithm, data=line(slope), **settings)

    run = fit(3)
    assert run.root_dir == Path("runs/Regressor") and fit(3) == run
    assert run.model().predict(np.array([[0.5]], np.float32)) == pytest.approx(1.5, abs=0.05)
    with pytest.raises(ConfigError, match=r"torch_dataset.train: "):
        fit(4)


shared = functools.cache(lambda: gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"env": shared()}, r"`env` takes.*env=lambda: gymnasium.make\('CartPole-v1'\)"),
        (lambda: {"env": shared}, "the same environment each time"),
        (lambda: {"env": lambda: gymnasium.make_vec("CartPole-v1")}, "must return one gymnasium"),
        (lambda: {"algorithm": nn.Linear(1, 1)}, "`algorithm` takes a class, not a Linear"),
        (lambda: {"algorithm": partial(PPOAlgorithm, lr=1)}, "PPOAlgorithm has no parameter 'lr'"),
        (
            lambda: {"algorithm": partial(PPOAlgorithm, optimizer=Adam)},
            r"built Optimizer \(written Name\(\)\).*not Adam",
        ),
        (lambda: {"num_env_step": 5}, "Did you mean 'num_env_steps'"),
        (lambda: {"optimizer": Adam()}, r"partial\(PPOAlgorithm, optimizer=...\)"),
        (
            lambda: {"algorithm": ppo(value_network_ctor=partial(ValueNetwork, norm="layer"))},
            "ValueNetwork has no parameter 'norm'",
        ),
        (lambda: {"n_envs": 4}, "Write num_parallel_environments="),
        (lambda: {"env": None}, "nothing to train on"),
        (lambda: {"algorithm": lambda: PPOAlgorithm()}, "from two specs"),
        (
            lambda: {
                "algorithm": ppo(value_network_ctor=partial(ValueNetwork, activation=nn.Tanh))
            },
            r"Write Tanh\(\)",
        ),
        (lambda: {"num_workers": "two"}, "num_workers must be a whole number, not 'two'"),
        (lambda: {"data": DataLoader(line(1))}, "data=loader.dataset"),
        (lambda: {"data": line(1).tensors}, r"TensorDataset\(inputs, targets\)"),
    ],
)
def test_bad_input_is_refused_with_the_right_form(arguments, message):
    with pytest.raises(ConfigError, match=message):
        train(**arguments())
    assert not Path("run").exists()


SCRIPT = """
import functools, sys
import gymnasium, numpy as np, alf_like
from alf_like.algorithms import DqnAlgorithm
from alf_like.optimizers import Adam

class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = int(self.np_random.integers(2))
        return np.float32([self.x]), {}

    def step(self, action):
        self.x += 1
        return np.float32([self.x]), action * REWARD, self.x >= self.length, False, {}

@alf_like.configurable
class Mine(DqnAlgorithm):
    def __init__(self, observation_spec, action_spec, mark=0, optimizer=None):
        assert mark == 7
        super().__init__(observation_spec, action_spec, q_optimizer=optimizer)

def train(root, **settings):
    return alf_like.train(
        algorithm=functools.partial(Mine, mark=7, optimizer=Adam(lr=0.01)), env=lambda: Walk(5),
        root_dir=root, random_seed=0, compile=False, evaluate=False, num_checkpoints=1,
        num_parallel_environments=2, initial_collect_steps=8, callbacks=[lambda trainer: None],
        **{"num_iterations": 8} | settings,
    )
REWARD = 1.0
"""


def script(ending):
    result = runs.python("-c", SCRIPT + ending)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_a_scripts_own_classes_reach_workers_and_resume_in_a_new_process():
    (whole,) = script(
        "print(train('whole').weights_sha256); train('run', num_iterations=4, num_workers=1)"
    )
    ending = (
        "print(train('run', num_workers=1).weights_sha256, alf_like.load_policy('run').iteration)"
    )
    assert script(ending) == [whole, "8"]
    assert runs.status("run")["exact_resume"]


@pytest.mark.parametrize(
    "settings", runs.slow_unless(["nproc=2", "async_unroll=True"], lambda text: "nproc" in text)
)
@pytest.mark.slow
def test_a_scripts_own_classes_reach_ranks_and_actors(settings):
    # Torch 2.10 prints a line as ranks connect.
    assert int(script(f"print(train('run', {settings}).updates)")[-1]) > 0


def test_an_edit_to_a_scripts_class_is_a_change():
    notebook = {"__name__": "__main__"}
    exec(SCRIPT + "train('runs/a')\nREWARD = 2.0\ntrain('runs/b')", notebook)
    assert sorted(groups()) == [["a"], ["b"]]
    with pytest.raises(ConfigError, match=r"(?s)has finished.*the code of Walk"):
        notebook["train"]("runs/a")
    assert notebook["train"]("runs/a", num_iterations=9).iteration == 9
    assert "the code of Walk" in runs.log("runs/a")


def test_loading_with_an_edited_class_warns(caplog):
    notebook = {"__name__": "__main__"}
    exec(SCRIPT.replace("mark == 7", "mark == 7 * REWARD or True") + "run = train('run')", notebook)
    notebook["run"].policy()
    assert "has changed" not in caplog.text
    notebook["REWARD"] = 2.0
    notebook["run"].policy()
    assert "Mine, or a variable that it reads, has changed" in caplog.text


@pytest.mark.slow
def test_a_spawned_pool_trains_the_scripts_experiment_with_an_id_that_the_script_registers():
    ending = """
gymnasium.register("Walk-v0", Walk, kwargs={"length": 5})
def job(root):
    return train(root, num_workers=1).weights_sha256
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(job, ["run"]) == job("run") == job("other")
"""
    text = SCRIPT.replace("lambda: Walk(5)", "lambda: gymnasium.make('Walk-v0')")
    Path("script.py").write_text(text + ending)
    result = runs.python("script.py")
    assert result.returncode == 0, result.stderr
