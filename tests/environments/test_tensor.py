"""Users' own tensor environments."""

import numpy as np
import pytest
import runs
import torch
from gymnasium.spaces import Box, Discrete
from suite import ALGORITHMS, assert_paths_agree, assert_resumes_exactly
from tensor_envs import Slider

import alf_like
from alf_like import ConfigError, StepType, TrainingError, create_environment
from alf_like.algorithms import PPOAlgorithm


def on(name, algorithm="ppo", **arguments):
    return f"""{ALGORITHMS[algorithm].small}
        create_environment.env_name = 'tensor_envs:{name}'
        create_environment.env_kwargs = {arguments}
    """


CUE = f"""{on("Cue")}{ALGORITHMS["ppo"].memory(8)}
    create_environment.info_keys = ['illegal']
    TrainerConfig.mini_batch_length = 12
"""


class Counter(alf_like.TensorEnvironment):
    """It adds up its actions, and terminates above 4."""

    observation_space, action_space = Box(0, 9, (1,)), Box(0, 4, (1,))
    max_episode_steps = 3

    def reset(self, batch_size):
        return torch.zeros(batch_size, 1)

    def step(self, state, action):
        state += action
        return state, 10 * action[:, 0], state[:, 0] > 4


def test_time_steps_follow_endings_time_limits_and_the_spaces_scale():
    batch = create_environment(Counter, 2)
    first, mid, last = StepType.FIRST, StepType.MID, StepType.LAST
    rows, episodes = [], []
    for _ in range(5):
        rows.append(batch.step([[-0.5], [7.0]]))  # 1, and the bound of 4.
        episodes += batch._finished

    def column(name, row):
        return [getattr(time_step, name)[row].item() for time_step in rows]

    assert column("observation", 0) == [1, 2, 3, 0, 1]
    assert column("step_type", 0) == [mid, mid, last, first, mid]
    assert column("discount", 0) == [1] * 5
    assert column("prev_action", 0) == [-0.5, -0.5, -0.5, 0, -0.5]
    assert column("reward", 1) == [40, 40, 0, 40, 40]
    assert column("step_type", 1) == [mid, last, first, mid, last]
    assert column("discount", 1) == [1, 0, 1, 1, 0]
    assert episodes == [(1, 80, 2, {}), (0, 30, 3, {}), (1, 80, 2, {})]


def test_a_seeded_episode_starts_alike_in_any_batch():
    one, many = (create_environment(Slider, size, seed=size) for size in (1, 30))
    starts = many.reset(range(30)).observation
    assert one.reset([17]).observation == starts[17] and len(starts.unique()) == 30


def test_a_class_trains_from_python_and_loads():
    settings = {"num_env_steps": 20_000, "random_seed": 0, "compile": True}
    run = alf_like.train(algorithm=PPOAlgorithm, env=Slider, root_dir="run", **settings)
    assert run.eval["Metrics/AverageReturn"] > -3 and "eagerly" not in runs.log("run")
    policy = alf_like.load_policy("run")
    assert policy.act([2.0]) < -0.5 and policy.act([-2.0]) > 0.5


def test_a_memory_learns_with_masks_and_reports_its_info():
    runs.train("run", CUE, num_iterations=150, compile=True, evaluate=True)
    train = runs.events("run/train")
    assert train["Metrics/SuccessRate"][0][1] < 0.9 and train["Metrics/SuccessRate"][-1][1] == 1
    assert {float(value) for _, value in train["Metrics/illegal_sum"]} == {0}
    assert runs.status("run")["eval"]["Metrics/AverageReturn"] == 1
    assert "eagerly" not in runs.log("run")


def test_a_scheduled_attribute_stays_compiled():
    text = f"""{CUE}
        TrainerConfig.env_attributes = {{'prize': @prize/LinearScheduler()}}
        prize/LinearScheduler.progress_type = 'iterations'
        prize/LinearScheduler.schedule = [(0, 100), (12, 1300)]
    """
    assert_paths_agree(text, tolerance=1e-3)
    train = runs.events("compiled/train")
    returns, successes = (
        train[f"Metrics/{tag}"][-1][1] for tag in ("AverageReturn", "SuccessRate")
    )
    assert returns == pytest.approx(1200 * successes, rel=0.1) and successes


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.quick_cases(1)
def test_state_that_the_environment_keeps_itself_is_followed_and_saved(in_python):
    assert_resumes_exactly(on("Drifting", in_python=in_python), compile=True)
    assert ("acting eagerly" in runs.log("unbroken")) == in_python


@pytest.mark.parametrize(
    "setting", ["TrainerConfig.unroll_with_grad = True", "TrainerConfig.async_unroll = True"]
)
def test_other_ways_to_collect_step_it_too(setting):
    run = runs.train("run", f"{on('Slider', 'sac')}{setting}", num_env_steps=120)
    assert run.env_steps >= 120
    assert runs.events("run/train")["Metrics/AverageEpisodeLength"][-1][1] <= 20


@pytest.mark.gpu
def test_it_runs_on_a_gpu():
    assert_paths_agree(f"{CUE}TrainerConfig.device = 'cuda'", tolerance=2e-4)


class Broken(alf_like.TensorEnvironment):
    """Its third step gives `value` as the observation or the reward of environment 1."""

    action_space = Discrete(2)

    def __init__(self, part, value):
        self.part, self.value = part, value
        self.observation_space = Discrete(4) if part == "category" else Box(0, 1, ())

    def reset(self, batch_size):
        return torch.zeros(batch_size)

    def spoiled(self, state, is_spoiled):
        return torch.where(is_spoiled & (state == 3) & (torch.arange(4) == 1), self.value, 0.0)

    def step(self, state, action):
        return state + 1, self.spoiled(state + 1, self.part == "reward"), False

    def observe(self, state):
        return self.spoiled(state, self.part != "reward")


@pytest.mark.parametrize(
    ("part", "value", "compiles", "message"),
    [
        ("reward", np.nan, True, "the non-finite reward nan"),
        ("reward", np.inf, False, "the non-finite reward inf"),
        ("box", -np.inf, True, r"a non-finite observation: -inf, where its space is Box"),
        ("category", 4.0, False, r"4 of its observation, where its space, Discrete\(4\), has"),
        ("category", 1.5, True, r"1.5 of its observation, where its space, Discrete\(4\), has"),
    ],
)
def test_a_bad_value_gets_the_error_of_any_environment(part, value, compiles, message):
    place = "environment 1, at step 3 of its episode, gave "
    with pytest.raises(TrainingError, match=place + message):
        alf_like.train(
            gin_params=runs.bindings(ALGORITHMS["ppo"].small, num_iterations=1, compile=compiles),
            env=lambda: Broken(part, value),
            backend="tensor",
            root_dir="run",
        )


def keeping_a_goal(self, size):
    self.goal = torch.randn(size, 1)
    return torch.zeros(size, 1)


def step_giving(make):
    return {"step": lambda self, state, action: make(state)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reset": lambda self, size: np.zeros((size, 1))}, r"reset\(2\) gave ndarray"),
        ({"reset": lambda self, size: torch.zeros(1)}, "each with 2 rows"),
        ({"observe": lambda self, state: state[:, 0]}, r"array of shape \(2, 1\) there, as Odd"),
        ({"reset": keeping_a_goal}, "sets the attribute 'goal'.* part of the state"),
        ({"action_space": None}, "needs an `action_space`"),
        ({"max_episode_steps": 0.5}, "max_episode_steps must be a whole number"),
        (step_giving(lambda s: (s, s[:, 0], False, False, {})), "gave 5 values"),
        (step_giving(lambda s: (s, s[:, 0], False, s[:, 0] > 0)), "set max_episode_steps"),
        (step_giving(lambda s: (s, s, False)), r"float32\[2, 1\] as the reward"),
        (step_giving(lambda s: (s, 0, s > 0)), "as `terminated`"),
        (step_giving(lambda s: (s.double(), 0, False)), r"float64\[2, 1\], and reset gave float32"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises((TrainingError, ConfigError), match=message):
        create_environment(type("Odd", (Slider,), changes), 2).step(np.zeros((2, 1)))


def test_a_misspelt_class_and_an_instance_get_their_remedies():
    with pytest.raises(ConfigError, match="Did you mean 'Slider'"):
        create_environment("tensor_envs:Slidr")
    with pytest.raises(ConfigError, match=r"Write env=Slider\."):
        alf_like.train(algorithm=PPOAlgorithm, env=Slider())


def test_a_function_needs_the_backend():
    with pytest.raises(ConfigError, match=r"Set create_environment\.backend = 'tensor'"):
        create_environment(lambda: Slider())


def test_a_reward_can_be_a_vector():
    changes = {"reward_space": Box(0, 9, (2,)), "max_episode_steps": 1}
    changes |= step_giving(lambda state: (state, torch.tensor([[1.0, 2.0]]), False))
    batch = create_environment(type("Two", (Slider,), changes))
    assert batch.step([[0]]).reward.tolist() == [[1, 2]] and batch._finished[0].total_reward == 3
