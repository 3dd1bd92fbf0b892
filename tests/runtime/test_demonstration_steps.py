from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toy_envs  # noqa: F401
from gymnasium import spaces
from recorded import demonstration_steps

from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.data import Episode, save_demonstrations
from alf_like.environments._batches.local import LocalEnvironment
from alf_like.environments._spaces import Interface

NUMBER, TWO = spaces.Box(-1, 1, ()), spaces.Discrete(2)
MASKED = spaces.Dict({"action_mask": spaces.MultiBinary(5)})


class Watched(gymnasium.Wrapper):
    """Notes what passes in and out of the environment, as a user's script would."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.so_far = [observation], [], []
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, _ = result = super().step(action)
        for values, value in zip(self.so_far, (observation, action, reward)):
            values.append(value)
        if terminated or truncated:
            self.episodes.append(Episode(*self.so_far, terminated))
        return result


def interface_of(observation=NUMBER, action=TWO, reward_shape=()):
    return Interface.of_spaces(observation, action, reward_shape, (), None)


def steps_of(interface, observations=(0, 0, 0), actions=(0, 1), rewards=(0, 0)):
    def expert():
        seen = list(observations) if isinstance(observations, tuple) else observations
        yield Episode(seen, actions, rewards, True)

    return demonstration_steps([expert], interface, [])


@pytest.mark.parametrize("kind", ["discrete", "multi_discrete", "multi_binary", "matrix"])
def test_the_steps_are_those_that_collection_stores(kind):
    env = Watched(gymnasium.make("Everything-v0", max_episode_steps=4, actions=kind))
    rng, live, taken = np.random.default_rng(0), [], []
    with LocalEnvironment(lambda: env, range(1), 0, ("unreported",)) as batch:
        spec = batch.action_spec()
        step = batch.reset([0])
        while len(env.episodes) < 8:
            if spec.is_discrete:
                action = rng.integers(0, spec.maximum + 1, (1, *spec.shape))
            else:
                action = np.float32(rng.uniform(-1, 1, (1, *spec.shape)))
            live.append(step)
            taken.append(action * (not step.is_last()))
            step = batch.step(action)
    assert {episode.terminated for episode in env.episodes} == {True, False}
    save_demonstrations("first.npz", env.episodes[:3])
    found = demonstration_steps(["first.npz", lambda: env.episodes[3:]], batch._interface, [])
    wanted = (
        map_structure(lambda *rows: np.concatenate([row.numpy() for row in rows]), *live, step),
        np.concatenate([*taken, np.zeros_like(action)]),
    )
    map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-6, strict=True), found, wanted
    )


def test_loosely_typed_values_are_taken():
    interface = interface_of(spaces.Box(0, 255, (), np.uint8), spaces.Discrete(2, start=5))
    steps, actions = steps_of(interface, (0.0, 255.0, 7.0), [6.0, 5.0], [True, False])
    assert steps.observation.tolist() == [0, 255, 7] and steps.reward.tolist() == [0, 1, 0]
    assert actions.tolist() == [1, 0, 0]


def test_each_kind_of_bound_gets_the_algorithms_scale():
    box = spaces.Box(np.float32([0, 0, -np.inf, 3]), np.float32([0.7, np.inf, np.inf, 3]))
    _, actions = steps_of(interface_of(action=box), actions=[[0.7, 5, -9, 3], [0, 0, 9, 3]])
    assert actions.tolist() == [[1, 5, -9, 0], [-1, 0, 9, 0], [0, 0, 0, 0]]


def test_a_vector_reward_is_kept():
    steps, _ = steps_of(interface_of(reward_shape=(2,)), rewards=[[1, 2], [3, 4]])
    assert steps.reward.tolist() == [[0, 0], [1, 2], [3, 4]]


def test_a_mask_counts_for_each_element_of_an_action_at_its_own_step():
    interface = interface_of(MASKED, spaces.MultiDiscrete([2, 3]))
    masks = {"action_mask": [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0], [0, 0, 0, 0, 0]]}
    assert steps_of(interface, masks, [[0, 2], [1, 0]])[1].tolist() == [[0, 2], [1, 0], [0, 0]]
    with pytest.raises(ConfigError, match=r"'actions' has 2 at step 1.*'action_mask'"):
        steps_of(interface, masks, [[0, 2], [1, 2]])


BYTE = interface_of(spaces.Box(0, 255, (), np.uint8))


@pytest.mark.parametrize(
    ("interface", "values", "message"),
    [
        (interface_of(MASKED, spaces.Discrete(5)), {}, "environment has 'observations/action_m"),
        (interface_of(spaces.Box(0, 1, (3,))), {}, r"'observations' has steps of shape \(\).*3,"),
        (interface_of(), {"actions": [[0], [1]]}, r"'actions' has steps of shape \(1,\)"),
        (interface_of(reward_shape=(2,)), {}, r"'rewards' has steps of shape \(\)"),
        (interface_of(), {"actions": [0, 2]}, "'actions' has 2 at step 1.*from 0 to 1"),
        (interface_of(), {"actions": [0.5, 1]}, "'actions' has 0.5 at step 0.*whole"),
        (interface_of(spaces.Discrete(3, start=1)), {}, "'observations' has 0.*from 1 to 3"),
        (interface_of(action=NUMBER), {"actions": [0, 1.001]}, "'actions' has 1.001.*-1.0 and 1.0"),
        (interface_of(action=spaces.Box(0, np.inf, ())), {"actions": [-1, 0]}, "'actions' has -1"),
        (BYTE, {"observations": (0, 256, 0)}, "'observations' has 256 at step 1.*uint8"),
        (BYTE, {"observations": (0, 0, 0.5)}, "'observations' has 0.5 at step 2.*uint8"),
        (interface_of(), {"observations": (0, 1e39, 0)}, "'observations' has 1e.39.*float32"),
        (interface_of(), {"rewards": [0, -1e39]}, "'rewards' has -1e.39.*float32"),
        (interface_of(), {"rewards": [0]}, "'rewards' has 1 entries"),
    ],
)
def test_what_does_not_fit_is_refused_by_source_and_field(interface, values, message):
    with pytest.raises(ConfigError, match=rf"^expert\(\).*{message}") as refusal:
        steps_of(interface, **values)
    assert refusal.value.parameter == "TrainerConfig.demonstrations"


def test_a_path_is_found_in_the_working_folder_then_in_the_others(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    for reward, path in enumerate(["a.npz", "gin/a.npz", "gin/b.npz", "home/c.npz"]):
        save_demonstrations(path, [Episode([0, 0], [0], [reward], True)])
    sources = ["a.npz", Path("b.npz"), "~/c.npz"]
    steps, _ = demonstration_steps(sources, interface_of(), iter(["absent", Path("gin")]))
    assert steps.reward[1::2].tolist() == [0, 2, 3]
    with pytest.raises(ConfigError, match=r"no file d\.npz in .* or .*gin"):
        demonstration_steps(["d.npz"], interface_of(), ["gin"])


@pytest.mark.parametrize(
    ("source", "message"), [([], "without parentheses"), (lambda: None, "list of Episodes")]
)
def test_what_is_no_source_is_refused(source, message):
    with pytest.raises(ConfigError, match=message):
        demonstration_steps([source], interface_of(), [])
