import os
from pathlib import Path

import pytest
import runs

import alf_like

GOOD = """\
create_environment.env_name = 'CartPole-v1'
TrainerConfig.algorithm_ctor = @PPOAlgorithm
TrainerConfig.num_iterations = 1
TrainerConfig.compile = False
"""
ENV = "create_environment.env_name"


def refusal(gin_file="mine.gin", gin_params=(), root_dir=None):
    """The message, after checking that nothing was created."""
    before = sorted(Path().rglob("*"))
    with pytest.raises(alf_like.ConfigError) as error:
        alf_like.train(gin_file, gin_params, root_dir)
    assert sorted(Path().rglob("*")) == before
    return str(error.value)


@pytest.mark.parametrize(
    ("line", "causes"),
    [
        ("TrainerConfig.unroll_length = 2 * 3", ["syntax error", "2 * 3"]),
        ("ValueNetwork.fc_layer_params = (64, 64", ["never closed"]),
        ("PPOAlgorithm.optimizer = @Adam(rate=1e-3)", ["Adam has no parameter 'rate'"]),
        ("include 'ppo_cartpole.gin'", ["no file", "Did you mean 'ppo_cart_pole.gin'?"]),
        ("import no_such_module", ["cannot import 'no_such_module'"]),
        ("TrainerConfg.unroll_length = 2", ["unknown name", "Did you mean 'TrainerConfig'?"]),
        ("PPOAlgorithm.optimizer = @Adom()", ["unknown name", "Did you mean 'Adam'?"]),
        ("PPOLoss.gama = 0.9", ["no parameter 'gama'", "Did you mean 'gamma'?"]),
        ("PPOLoss.gamma = %GAMMA", ["%GAMMA is not defined"]),
        ("PPOLoss.gamma = 'high'", ["PPOLoss.gamma", "'high'"]),
        ("PPOLoss.gamma = 1.5", ["PPOLoss.gamma", "1.5"]),
        ("TrainerConfig.unroll_length = 2.5", ["unroll_length", "2.5"]),
        ("TrainerConfig.device = 'gpu'", ["'cuda'", "'gpu'"]),
        (
            "PPOAlgorithm.optimizer = @Adam",
            ["PPOAlgorithm.optimizer", "written @Name()", "not @Adam."],
        ),
        ("TrainerConfig.algorithm_ctor = @PPOAlgorithm()", ["algorithm_ctor", "@PPOAlgorithm"]),
        ("create_environment.num_parallel_environments = 0", ["num_parallel_environments"]),
        ("create_environment.num_workers = -1", ["num_workers", "-1"]),
        ("create_environment.info_keys = 'speed'", ["info_keys", "'speed'"]),
        ("create_environment.env_kwargs = {'mass': 2}", ["env_kwargs", "'mass'"]),
        ("create_environment.gym_env_wrappers = ['Clip']", ["gym_env_wrappers", "'Clip'"]),
        (f"{ENV} = 'Cartpole-v1'", ["unknown environment", "Did you mean 'CartPole-v1'?"]),
        (f"eval/{ENV} = 'Cartpole-v1'", ["unknown environment", "Did you mean 'CartPole-v1'?"]),
        (f"eval/{ENV} = 'Pendulum-v1'", ["must have the spaces"]),
        (f"{ENV} = 'odd_envs:Texting-v0'", ["observation space has a Text"]),
    ],
)
def test_a_bad_line_is_refused_with_its_place_and_cause(line, causes):
    Path("mine.gin").write_text(f"{GOOD}{line}\n")
    message = refusal()
    assert message.startswith("mine.gin:5: ")
    assert [cause for cause in causes if cause not in message] == [], message


def test_a_bad_training_environment_is_placed_on_its_own_line_not_the_evaluations():
    Path("mine.gin").write_text(f"{GOOD}{ENV} = 'Cartpole-v1'\neval/{ENV} = 'CartPole-v1'\n")
    assert refusal().startswith("mine.gin:5: unknown environment")


def test_an_algorithm_that_cannot_serve_the_space_names_one_that_can():
    Path("mine.gin").write_text(
        f"{GOOD}{ENV} = 'Pendulum-v1'\nTrainerConfig.algorithm_ctor = @DqnAlgorithm\n"
    )
    message = refusal()
    assert message.startswith("mine.gin:") and "SacAlgorithm" in message


def test_a_missing_file_is_refused_with_the_nearest_one():
    Path("mine.gin").write_text(GOOD)
    assert "no file or bundled example 'nime.gin'. Did you mean 'mine.gin'?" in refusal("nime.gin")
    assert "ppo_cart_pole" in refusal("ppo_cartpole")


def test_a_bad_gin_param_is_quoted():
    message = refusal("ppo_cart_pole", [f"{ENV}=CartPole-v1"])
    assert message.startswith(f"--gin_param '{ENV}=CartPole-v1'") and "needs quotes" in message


@pytest.mark.parametrize("key", [ENV, "TrainerConfig.algorithm_ctor"])
def test_a_required_binding_that_is_missing_is_named(key):
    Path("mine.gin").write_text(GOOD.replace(key, "# "))
    assert f"{key} is not set" in refusal()


def test_training_needs_a_file_or_a_run():
    assert "give a --gin_file" in refusal(None)
    assert "holds no run to resume" in refusal(None, root_dir="nowhere")


@pytest.mark.parametrize("root", ["mine.gin", "mine.gin/run"])
def test_a_root_dir_that_is_a_file_is_refused(root):
    Path("mine.gin").write_text(GOOD)
    assert f"{root} cannot be used as a run's folder" in refusal(root_dir=root)
    assert Path("mine.gin").read_text() == GOOD


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("PPOLoss.gama = 0.9", "PPOLoss has no parameter 'gama' to set. Did you mean 'gamma'?"),
        (f"{ENV} = 'odd_envs:Texting-v0'\ncreate_environment.num_workers = 2", "has a Text"),
    ],
)
def test_the_command_exits_with_2_and_one_line(lines, cause):
    Path("mine.gin").write_text(f"{GOOD}{lines}\n")
    result = runs.command("train", "--gin_file=mine.gin")
    assert (result.returncode, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    assert message.startswith("Error: mine.gin:5: ") and cause in message
    assert os.listdir() == ["mine.gin"]
