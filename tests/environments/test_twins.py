"""Each twin takes the steps of its Gymnasium original, and `backend` chooses between them."""

import gymnasium
import numpy as np
import pytest
import runs
import torch
from scipy import stats
from suite import on_classic_control

import alf_like
from alf_like import ConfigError, StepType, create_environment
from alf_like.core import _rules
from alf_like.core.nest import flatten
from alf_like.environments._batches.tensor import TensorBatch

CONTROL = [
    ("CartPole-v1", {}),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("alf_like/MaskedCartPole-v1", {}),
    ("Pendulum-v1", {"g": 4.0}),
    ("MountainCar-v0", {}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.01}),
    ("Acrobot-v1", {}),
]


def twin_of(name, arguments):
    return create_environment(name, env_kwargs=arguments, backend="tensor")._env


def swinging(env):
    """Pushing along the last velocity reaches the walls and the goals that chance would not."""
    space, speed = env.action_space, env.unwrapped.state[-1]
    if np.random.random() < 0.2:
        return space.sample()
    return (space.n - 1) * int(speed > 0) if space.shape == () else np.sign(speed) * space.high


@pytest.mark.parametrize(("name", "arguments"), CONTROL)
def test_a_control_twin_takes_each_step_as_the_original(name, arguments):
    env, twin, steps = gymnasium.make(name, **arguments), twin_of(name, arguments), []
    np.random.seed(0)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(1500):
        state, action = np.array(env.unwrapped.state), swinging(env)
        action = action if np.ndim(action) == 0 else action.astype(np.float32)
        observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((state, action, observation, reward, terminated))
        if terminated or truncated:
            env.reset()
    state, action, *expected = (torch.tensor(np.array(column)) for column in zip(*steps))
    state, reward, terminated = twin.step(state.float().unbind(1), action)
    torch.testing.assert_close(twin.observe(state), expected[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(reward, expected[1].float(), rtol=1e-4, atol=1e-4)
    assert torch.equal(terminated, expected[2])
    assert terminated.any() or name == "Pendulum-v1"
    assert twin.max_episode_steps == env.spec.max_episode_steps


@pytest.mark.parametrize(("name", "arguments"), CONTROL[2:])
def test_a_control_twin_starts_as_the_original(name, arguments):
    env, starts = gymnasium.make(name, **arguments), []
    for seed in range(1000):
        env.reset(seed=seed)
        starts.append(np.array(env.unwrapped.state, float))
    torch.manual_seed(0)
    for ours, theirs in zip(twin_of(name, arguments).reset(1000), np.array(starts).T, strict=True):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


def test_bit_flipping_takes_each_step_as_the_original_and_starts_away_from_its_goal():
    name, arguments = "alf_like/BitFlipping-v0", {"n_bits": 3}
    env, twin, endings = gymnasium.make(name, **arguments), twin_of(name, arguments), set()
    for seed in range(40):
        seen, _ = env.reset(seed=seed)
        state = tuple(torch.tensor(seen[k][None]).bool() for k in ("observation", "desired_goal"))
        assert not torch.equal(*state)
        seen, reward, terminated, *_ = env.step(seed % 3)
        state, *found, _ = twin.step(state, torch.tensor([seed % 3]))
        assert [each.item() for each in found] == [reward, terminated]
        assert all(twin.observe(state)[key][0].tolist() == seen[key].tolist() for key in seen)
        goals = seen["achieved_goal"], seen["desired_goal"], {}
        assert (twin.compute_reward(*goals), twin.compute_terminated(*goals)) == (
            reward,
            terminated,
        )
        endings.add(terminated)
    assert endings == {False, True} and twin.max_episode_steps == 3
    assert torch.ne(*twin.reset(1000)).any(1).all()


@pytest.mark.parametrize("name", ["DeepChain", "TicTacToe", "ConnectFour"])
def test_a_task_or_game_gives_the_time_steps_and_episodes_of_the_original(name):
    arguments = {"length": 3} if name == "DeepChain" else {}
    ours, theirs = (
        create_environment(f"alf_like/{name}-v0", 16, arguments, backend=backend)
        for backend in ("tensor", "gymnasium")
    )
    generator, returns = np.random.default_rng(0), set()
    for _ in range(150):
        time_step = theirs.current_time_step()
        assert all(map(torch.equal, flatten(ours.current_time_step()), flatten(time_step)))
        assert ours._finished == theirs._finished
        returns.update(episode.total_reward for episode in ours._finished)
        is_game = isinstance(time_step.observation, dict)
        mask = time_step.observation["action_mask"].numpy() if is_game else np.ones((16, 2))
        action = (mask + generator.random(mask.shape)).argmax(1)
        ours.step(action)
        theirs.step(action)
    assert returns >= ({1} if name == "ConnectFour" else {0, 1})


@pytest.mark.parametrize(("name", "moves"), [("TicTacToe", 1), ("ConnectFour", 6)])
def test_a_game_refuses_an_illegal_move(name, moves):
    game = create_environment(f"alf_like/{name}-v0", backend="tensor")
    for _ in range(moves):
        assert game.step([0]).step_type == StepType.MID
    with pytest.raises(RuntimeError, match="illegal"):
        game.step([0])


@pytest.mark.parametrize(
    ("name", "settings", "takes_twin"),
    [
        ("CartPole-v1", {}, True),
        ("Pendulum", {"max_episode_steps": 7, "env_kwargs": {"g": 2.0}}, True),
        ("FrozenLake-v1", {}, False),
        (lambda: gymnasium.make("CartPole-v1"), {}, False),
        ("CartPole-v1", {"gym_env_wrappers": [gymnasium.wrappers.TimeAwareObservation]}, False),
        ("CartPole-v1", {"num_workers": 1}, False),
        ("CartPole-v1", {"render_mode": "rgb_array"}, False),
    ],
)
def test_auto_takes_the_twin_unless_something_needs_gymnasium(name, settings, takes_twin):
    with create_environment(name, backend="auto", **settings) as batch:
        assert isinstance(batch, TensorBatch) == takes_twin


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("FrozenLake-v1", {}, "has no tensor twin. These have one: CartPole-v0, CartPole-v1"),
        ("CartPole-v1", {"num_workers": 1}, "cannot take create_environment.num_workers"),
        ("CartPole-v1", {"env_kwargs": {"mass": 1}}, "unexpected keyword argument 'mass'"),
        (lambda: gymnasium.make("CartPole-v1"), {}, "needs an alf_like.TensorEnvironment"),
    ],
)
def test_tensor_refuses_what_it_cannot_be(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        create_environment(name, backend="tensor", **settings)


def trained_on_twin(root):
    return "'tensor'" in repr(runs.saved(root, "training"))


def test_a_twins_run_is_evaluated_and_played_on_the_original(monkeypatch):
    original, steps = gymnasium.envs.classic_control.CartPoleEnv, []
    step = original.step
    monkeypatch.setattr(original, "step", lambda *given: steps.append(1) or step(*given))
    text = f"{on_classic_control('ppo')}create_environment.backend = 'auto'"
    runs.train("run", text, num_iterations=1)
    assert trained_on_twin("run") and not steps
    assert "rgb_array" in runs.status("run")["render_modes"]
    runs.train("evaluated", text, num_iterations=1, evaluate=True)
    assert (count := len(steps))
    runs.call("play", "--root_dir=run", "--num_episodes=1")
    assert len(steps) > count


def test_auto_keeps_to_gymnasium_for_attributes():
    text = f"{on_classic_control('ppo')}create_environment.backend = 'auto'"
    runs.train("run", text, num_iterations=1, env_attributes={"kinematics_integrator": 0})
    assert not trained_on_twin("run")


def test_a_run_from_before_the_twins_goes_on_exactly_once_its_file_says_auto():
    text = on_classic_control("ppo").replace("'percent'", "'iterations'")
    with _rules.following(3):
        unbroken = runs.train("unbroken", text, num_iterations=4)
        runs.train("run", text, num_iterations=2)
    resumed = runs.train("run", f"{text}create_environment.backend = 'auto'", num_iterations=4)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert runs.status("run")["exact_resume"]


def test_a_run_can_change_between_a_twin_and_its_original():
    for iterations, backend in enumerate(["gymnasium", "tensor", "gymnasium"], 1):
        text = f"{on_classic_control('ppo')}create_environment.backend = '{backend}'"
        assert runs.train("run", text, num_iterations=iterations).iteration == iterations
    resumes = runs.status("run")["inexact_resumes"]
    assert ["saved by another backend" in each["reasons"][0] for each in resumes] == [True, True]
    assert alf_like.load_policy("run").act(np.zeros(4)) in (0, 1)
