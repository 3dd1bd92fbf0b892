"""What an environment returns is held to its spaces and to Gymnasium's API."""

import gymnasium
import numpy as np
import odd_envs
import pytest
import runs
import torch
from gymnasium import spaces
from odd_envs import Collected

import alf_like
from alf_like import ConfigError, TrainingError, create_environment
from alf_like.core import _rules

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")  # Gymnasium's, about the same faults.

BYTES = spaces.Box(0, 255, (2,), np.uint8)
MISFITS = [
    *((BYTES, np.array([1, value]), value) for value in (0.9, 300, -1, np.nan, np.inf)),
    (BYTES, [1, 300], 300),
    (BYTES, torch.tensor([1, 0.5]), 0.5),
    (spaces.Box(0, 1, (2,), np.uint8), np.uint8([1, 255]), 255),
    (spaces.Box(np.int32([0, 2]), np.int32([9, 9]), dtype=np.int32), np.int32([1, 1]), 1),
    (spaces.Box(0, 9, (2,), np.int32), np.array([1, 2**32]), 2**32),
    (spaces.Box(0, 9, (2,), np.uint16), np.array([1, 0.5]), 0.5),
    (spaces.Box(0, 1, (2,), bool), np.array([1, 2]), 2),
    (spaces.Discrete(3), 3, 3),
    (spaces.Discrete(3), -1, -1),
    (spaces.Discrete(3), 1.5, 1.5),
    (spaces.Discrete(3, start=10), np.uint8(2), 2),
    (spaces.MultiDiscrete([5, 2], start=[0, -1]), np.array([4, 1]), 1),
    (spaces.MultiBinary(2), np.int8([1, -1]), -1),
]


def scripted(space, size=2, **settings):
    arguments = {"observation_space": space, "length": 9, **settings.pop("env_kwargs", {})}
    return create_environment("odd_envs:Scripted-v0", size, arguments, **settings)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("space", "observation", "value"), MISFITS)
def test_a_value_outside_a_space_of_whole_numbers_stops_any_step(
    space, observation, value, is_nested
):
    name, kind = r"observation", type(space).__name__
    if is_nested:
        space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([space]))
        observation, name = {"a": 0, "b": (observation,)}, r"observation\['b'\]\[0\]"
    batch = scripted(space, gym_env_wrappers=[envs := Collected()])
    batch.step([0, 0])
    envs[1].observation = observation
    message = rf"environment 1, at step 2 .* gave {value} .*its {name}, where its space, {kind}"
    with pytest.raises(TrainingError, match=message):
        batch.step([0, 0])


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (BYTES, np.array([0.0, 255.0])),
        (BYTES, [True, 7]),
        (BYTES, torch.tensor([3.0, 4.0], dtype=torch.bfloat16, requires_grad=True)),
        (spaces.Box(0, 1, (2,), bool), np.array([1.0, 0.0])),
        (spaces.Box(-np.inf, np.inf, (2,), np.int64), np.array([2**62 + 1, -5])),
        (spaces.Discrete(3), np.float32(2)),
        (spaces.Box(0, 1, (2,)), np.float32([-7, 7])),
    ],
)
def test_another_type_passes_if_nothing_is_lost_and_floats_may_overstep(space, observation):
    seen = scripted(space, 1, env_kwargs={"observation": observation}).step([0]).observation
    assert seen[0].tolist() == torch.as_tensor(observation).tolist()


@pytest.mark.parametrize("value", [0.9, 3])
def test_the_observation_of_a_later_reset_is_held_too(value):
    envs = Collected()
    batch = scripted(spaces.Discrete(3), 1, env_kwargs={"length": 1}, gym_env_wrappers=[envs])
    batch.step([0])
    envs[0].observe = lambda: value
    with pytest.raises(TrainingError, match=rf"at step 0 .* gave {value} .* Discrete\(3\)"):
        batch.step([0])


def test_a_worker_names_the_value_the_space_and_the_step():
    with (
        scripted(BYTES, num_workers=1, env_kwargs={"observation": [1, 300]}) as batch,
        pytest.raises(TrainingError, match=r"step 1 .* 300 .* Box\(0, 255, \(2,\), uint8\)"),
    ):
        batch.step([0, 0])


@pytest.mark.parametrize("value", [0.5, 16])
@pytest.mark.parametrize("backend", ["native", "envpool"])
def test_a_vector_environment_is_held_to_its_space(backend, value):
    name = {"native": "odd_envs:TorchGuess-v0", "envpool": "FrozenLake-v1"}[backend]
    with create_environment(name, 3, backend=backend) as batch:
        others = np.zeros(3), np.zeros(3, bool), np.zeros(3, bool), {}
        batch._env.step = lambda actions: (np.array([0, 1, value]), *others)
        with pytest.raises(TrainingError, match=f"environment 2, at step 1 .* {value} .* Discrete"):
            batch.step([0, 0, 0])


def test_a_run_from_before_the_check_goes_on_with_one_warning(caplog):
    with _rules.following(1):
        batch = scripted(BYTES, env_kwargs={"observation": np.array([1, 300])})
    assert [batch.step([0, 0]).observation[0].tolist() for _ in range(2)] == [[1, 44]] * 2
    assert caplog.text.count("gave 300") == 1


def test_a_loaded_policy_holds_its_observations_to_the_space():
    text = """
        create_environment.env_name = 'Blackjack-v1'
        TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
    """
    runs.train("cards", text, num_iterations=1)
    policy = alf_like.load_policy("cards")
    assert policy.act((12, 3, 0)) in (0, 1)
    for value in (32, 0.5):
        with pytest.raises(ValueError, match=rf"step 1 .* gave {value} .* Discrete\(32\)"):
            policy.act((value, 3, 0))
    runs.train("pole", text.replace("Blackjack", "CartPole"), num_iterations=1)
    with pytest.raises(ValueError, match="non-finite observation: nan"):
        alf_like.load_policy("pole").act([0, np.nan, 0, 0])


def reset(self):
    return np.zeros(1)


def make(monkeypatch, is_checked=True, **methods):
    kind = type("Mine", (odd_envs.Counting,), methods)
    spec = gymnasium.envs.registration.EnvSpec(
        "Mine-v0", kind, max_episode_steps=9 if is_checked else None
    )
    spec.disable_env_checker = not is_checked
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return create_environment(spec.id)


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize(
    "methods",
    [
        {"step": lambda self, action: (self.observe(), 1, False, {})},
        {"step": lambda self, action: None},
        {"reset": reset},
        {"reset": lambda self, seed=None, options=None: np.zeros(2)},
        {"reset": lambda self, seed=None, options=None: (0, 0)},
    ],
)
def test_the_old_gym_api_is_named_with_what_to_change(methods, is_checked, monkeypatch):
    with pytest.raises(TrainingError, match=rf"`{next(iter(methods))}` .* old Gym API .* return `"):
        make(monkeypatch, is_checked, **methods).step([0])


def test_the_old_api_is_named_in_a_wrapper_and_in_a_vector_environment():
    class Old(gymnasium.Wrapper):
        def step(self, action):
            observation, reward, done, info = self.env.step(action)
            return observation, reward, done, info

    with pytest.raises(TrainingError, match=r"test_misfits.py, line \d+ .* old Gym API"):
        create_environment("CartPole-v1", gym_env_wrappers=[Old]).step([0])
    batch = create_environment("CartPole-v1", backend="native")
    batch._env.step = lambda actions: (0, 0, 0, {})
    with pytest.raises(TrainingError, match="old Gym API"):
        batch.step([0])


def test_a_fault_inside_the_users_step_keeps_its_traceback(monkeypatch):
    def pay(self, action):
        x, y = self.observe()
        return x + y

    with pytest.raises(ValueError, match="not enough values to unpack"):
        make(monkeypatch, pay=pay).step([0])


def test_what_is_no_gymnasium_environment_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match="must specify an action space"):
        make(monkeypatch, __init__=lambda self: None)
    gymnasium.registry["Mine-v0"].entry_point = odd_envs.Player
    with pytest.raises(ConfigError, match=r"Derive it from gymnasium\.Env"):
        create_environment("Mine-v0")


def test_a_vector_environment_in_torch_trains_and_resumes_exactly():
    text = """
        create_environment.env_name = 'odd_envs:TorchGuess-v0'
        create_environment.backend = 'native'
        TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
        TrainerConfig.evaluate = True
        Adam.lr = 1e-2
    """
    unbroken = runs.train("unbroken", text, num_iterations=30)
    runs.train("resumed", text, num_iterations=3)
    assert runs.train("resumed", text, num_iterations=30).weights_sha256 == unbroken.weights_sha256
    assert unbroken.eval["Metrics/AverageReturn"] == unbroken.eval["Metrics/SuccessRate"] == 1


def test_one_that_needs_tensors_and_does_not_say_so_is_told_how(monkeypatch):
    monkeypatch.setattr(odd_envs.TorchGuess, "metadata", {})
    with pytest.raises(AttributeError, match="put 'torch': True in its `metadata`"):
        create_environment("odd_envs:TorchGuess-v0", backend="native").step([0])


def test_flags_must_be_one_for_each_environment():
    batch = create_environment("CartPole-v1", 2, backend="native")
    start, rewards, *_ = batch._env.step(np.zeros(2, int))
    batch._env.step = lambda actions: (start, rewards, np.array([[False], [True]]), False, {})
    assert batch.step([0, 0]).discount.tolist() == [1, 0] and len(batch._finished) == 1
    batch._env.step = lambda actions: (start, rewards, np.zeros(3, bool), False, {})
    with pytest.raises(TrainingError, match="one flag for each"):
        batch.step([0, 0])
