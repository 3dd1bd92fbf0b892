import importlib

import gin
import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from toy_images import boxes

from alf_like.data.sources.tiles import image_tiles
from alf_like.environments.segmentation import SegmentationEnv


def started(**settings):
    env = SegmentationEnv(boxes, **settings)
    observation, _ = env.reset(seed=0)
    return env, observation, env.state_dict()["truth"]


def as_action(env, weights):
    return np.pad(weights, (0, env.action_space.shape[0] - len(weights)), constant_values=1)


@pytest.mark.parametrize("reward", ["edge", "subgraph", "global"])
def test_reward_is_minus_the_squared_error_of_an_edges_group(reward):
    env, first, truth = started(reward=reward, subgraph_size=4)
    weights = np.random.default_rng(0).random(count := len(truth), np.float32)
    observation, rewards, *_ = env.step(as_action(env, weights))
    assert env.observation_space.contains(first) and env.observation_space.contains(observation)
    assert np.array_equal(observation["weights"][:count], weights) and observation["round"] == 1
    assert not rewards[count:].any() and not observation["weights"][count:].any()
    groups = first["groups"][:count]
    assert np.bincount(groups).max() == {"edge": 1, "subgraph": 4, "global": count}[reward]
    for own in (groups == group for group in set(groups)):
        assert rewards[:count][own] == pytest.approx(-np.mean((weights - truth)[own] ** 2))
        ends = first["edges"][:count][own]
        _, parts = connected_components(coo_array((np.ones(len(ends)), ends.T), shape=(99, 99)))
        assert len(set(parts[ends].flat)) == 1


def test_episode_ends_at_its_limit_or_below_the_stop_quality():
    env, _, truth = started(num_rounds=3)
    steps = [env.step(as_action(env, truth)) for _ in range(3)]
    assert [step[2] for step in steps] == [False, False, True]
    scores = steps[-1][4]
    assert (scores["edge_error"], scores["edge_accuracy"], scores["is_success"]) == (0, 1, True)
    env, _, truth = started(num_rounds=3)
    env.stop_quality = 0.2
    steps = [env.step(as_action(env, np.abs(truth - error))) for error in (0.21, 0.19)]
    assert [step[2] for step in steps] == [False, True] and not steps[-1][4]["is_success"]


def test_other_labels_change_the_reward_and_no_observation():
    image, seen = np.random.default_rng(0).random((1, 20, 20)), []
    for labels in (np.zeros((20, 20), int), np.indices((20, 20))[0] // 10):
        pair = (image, labels)
        areas = dict.fromkeys("abcdef", 400)
        env = SegmentationEnv(
            lambda pair=pair, areas=areas: image_tiles(areas, lambda _: pair, 1), reward="subgraph"
        )
        seen.append([env.reset(seed=0)[0], *env.step(np.zeros(env.action_space.shape))[:2]])
    np.testing.assert_equal(seen[0][:2], seen[1][:2])
    assert seen[0][2].sum() == 0 > seen[1][2].sum()


@pytest.mark.parametrize(
    "selector",
    [
        "alf_like.data.sources.discs.discs",
        "alf_like.data.sources.segmentation_folder.segmentation_folder",
        "alf_like.data.sources.tiles.image_tiles",
        "alf_like.data.superpixels.Superpixels",
        "alf_like.environments.segmentation.SegmentationEnv",
    ],
)
def test_a_public_path_serves_both_python_and_gin(selector):
    module, _, name = selector.rpartition(".")
    assert getattr(importlib.import_module(module), name) is gin.get_configurable(selector)
