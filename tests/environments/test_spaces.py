import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from odd_envs import Collected

from alf_like import ConfigError, TrainingError, create_environment
from alf_like.core import _rules


def scripted(*wrappers, size=1, **arguments):
    return create_environment("odd_envs:Scripted-v0", size, {"length": 99, **arguments}, wrappers)


def received(space, *actions):
    """The spec that an algorithm sees, and what the environment gets for `actions`."""
    batch = scripted(envs := Collected(), action_space=space)
    for action in actions:
        assert batch.step([action]).prev_action.tolist() == [action]
    given = envs[0].actions
    assert all(space.contains(action) for action in given)
    return batch.action_spec(), [np.asarray(action).tolist() for action in given]


def box(low, high, dtype=np.float32):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_actions_from_minus_one_to_one_span_unequal_bounds(dtype):
    spec, given = received(box([0, -1], [5, 3], dtype), [-1, -1], [0, 0], [1, 1], [7, -7])
    assert given == [[0, -1], [2.5, 1], [5, 3], [5, -1]]
    assert (spec.minimum.tolist(), spec.maximum.tolist()) == ([-1, -1], [1, 1])


def test_unbounded_actions_are_not_scaled_but_keep_to_a_bound_that_exists():
    spec, given = received(box([-np.inf, 0, 0], [np.inf, np.inf, 4]), [-9, -9, 0], [9, 9, 1])
    assert given == [[-9, 0, 2], [9, 9, 4]]
    assert spec.maximum.tolist() == [np.inf, np.inf, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_action_is_scaled_to_the_same_bits_in_a_batch_of_any_size(dtype):
    space = box([-0.3, 0.1, -np.inf], [0.7, np.inf, np.inf], dtype)
    actions = np.random.default_rng(0).uniform(-1.5, 1.5, (200, 3)).astype(np.float32)
    actions[0] = np.nan
    single = scripted(one := Collected(), action_space=space, length=999)
    for action in actions:
        single.step([action])
    scripted(many := Collected(), size=len(actions), action_space=space).step(actions)
    at_once = np.array([env.actions[0] for env in many])
    np.testing.assert_array_equal(np.array(one[0].actions), at_once, strict=True)


def test_a_box_of_integers_gets_the_nearest_ones():
    assert received(box([0], [10], np.int32), [-1], [0.125], [1])[1] == [[0], [6], [10]]


@pytest.mark.parametrize(
    ("space", "categories", "action", "given"),
    [
        (spaces.Discrete(3), (3,), 2, 2),
        (spaces.Discrete(3, start=-1), (3,), 0, -1),
        (spaces.MultiDiscrete([2, 4], start=[5, -2]), (2, 4), [1, 0], [6, -2]),
        (spaces.MultiDiscrete([[2], [3]]), (2, 3), [[1], [2]], [[1], [2]]),
        (spaces.MultiBinary(3), (2, 2, 2), [1, 0, 1], [1, 0, 1]),
    ],
)
def test_an_algorithms_discrete_actions_start_at_zero(space, categories, action, given):
    spec, actions = received(space, action)
    assert (spec.num_categories, actions) == (categories, [given])


@pytest.mark.parametrize(
    ("space", "observation", "shown", "dtype"),
    [
        (spaces.Discrete(3, start=10), 12, 2, torch.int64),
        (spaces.MultiDiscrete([2, 4], start=[5, -2]), [6, -2], [1, 0], torch.int64),
        (spaces.MultiBinary([1, 2]), np.array([[0, 1]], np.int8), [[0, 1]], torch.int64),
        (box([0], [255], np.uint8), np.array([200], np.uint8), [200], torch.uint8),
        (box([2], [9], np.int64), np.array([3]), [3], torch.int64),
        (box([2], [9], np.float64), np.array([2.5]), [2.5], torch.float32),
        (spaces.Box(0, 1, ()), 0.5, 0.5, torch.float32),
    ],
)
def test_observations_keep_their_values_and_categories_start_at_zero(
    space, observation, shown, dtype
):
    seen = scripted(observation_space=space, observation=observation).step([0]).observation
    assert (seen.tolist(), seen.dtype) == ([shown], dtype)


@pytest.mark.parametrize("observation", [np.zeros(1, np.float32), np.array(["a", "b"]), 0.0])
def test_a_plain_observation_is_never_broadcast_or_misread(observation):
    with pytest.raises(TrainingError, match=r"observation does not fit .* shape \(2,\)"):
        scripted(observation_space=spaces.Box(0, 1, (2,)), observation=observation).step([0])


def test_nested_observations_go_by_key_whatever_the_order():
    inner = spaces.Tuple([spaces.Discrete(2, start=1), spaces.Dict(x=box([0], [9]))])
    space = spaces.Dict([("z", box([0], [9])), ("a", box([0], [9])), ("m", inner)])
    observation = {"m": (2, {"x": [3.0]}), "a": [1.0], "z": [2.0]}
    seen = scripted(observation_space=space, observation=observation).step([0]).observation
    leaves = seen["a"], seen["z"], seen["m"][0], seen["m"][1]["x"]
    assert [leaf.item() for leaf in leaves] == [1, 2, 1, 3]


@pytest.mark.parametrize("observation", [{"arm": np.zeros(3)}, {"arm": 0.0}, {}, np.zeros(2)])
def test_an_observation_that_does_not_fit_its_space_is_reported(observation):
    space = spaces.Dict(arm=spaces.Box(0, 1, (2,)))
    with pytest.raises(TrainingError, match=r"observation\['arm'\] does not fit .* shape \(2,\)"):
        scripted(observation_space=space, observation=observation).step([0])


@pytest.mark.parametrize(
    ("role", "space", "name"),
    [
        ("observation", spaces.Text(4), "Text"),
        ("observation", spaces.Dict(a=spaces.Sequence(spaces.Discrete(2))), "Sequence"),
        ("action", spaces.Dict(a=spaces.Text(2)), "Text"),
        ("action", spaces.Tuple([]), "Tuple"),
    ],
)
def test_other_spaces_are_refused_with_a_way_out(role, space, name):
    with pytest.raises(ConfigError, match=f"{role} space has a {name}.*gym_env_wrappers"):
        scripted(**{f"{role}_space": space})


def test_an_action_mask_needs_one_entry_for_each_discrete_action():
    masked = spaces.Dict(action_mask=spaces.MultiBinary(5))
    scripted(observation_space=masked, action_space=spaces.MultiDiscrete([2, 3]))
    with pytest.raises(ConfigError, match=r"must have shape \(4,\)"):
        scripted(observation_space=masked, action_space=spaces.Discrete(4))
    with pytest.raises(ConfigError, match="needs discrete actions"):
        scripted(observation_space=masked, action_space=spaces.Box(0, 1, (5,)))


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [
        (np.float32, np.finfo(np.float32).max),
        (np.float64, np.finfo(np.float64).max),
        (np.float64, np.finfo(np.float32).max),
        (np.float16, np.finfo(np.float16).max),
        (np.float32, sys.maxsize),
        (np.int32, 2**31 - 1),
    ],
)
def test_the_largest_number_is_no_bound_of_an_action(dtype, largest):
    spec, given = received(
        box([-largest, 0, 0], [largest, largest, 4], dtype), [-9, -9, 0], [9, 9, 1]
    )
    assert given == [[-9, 0, 2], [9, 9, 4]]
    assert spec.maximum.tolist() == [np.inf, np.inf, 1]


def test_a_run_from_before_that_rule_keeps_its_bounds():
    with _rules.following(1):
        assert received(box([-(2.0**100)], [2.0**100]), [0.5])[1] == [[2.0**99]]
