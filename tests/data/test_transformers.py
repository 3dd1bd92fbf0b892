from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience, StepType, TimeStep
from alf_like.data.transformers import (
    DataTransformer,
    FrameStacker,
    ObservationNormalizer,
    RewardClipping,
    RewardNormalizer,
    RewardScaling,
    _Chain,
)


def time_steps(observation=(), step_type=None, reward=()):
    if step_type is None:
        step_type = torch.full(observation.shape[:2], StepType.MID)
    return TimeStep(step_type, reward, (), observation, (), (), {})


def learn(transformer, time_step):
    transformer.observe(time_step)
    transformer.refresh()


@pytest.mark.parametrize("stack_size", [1, 2, 4, 7])
def test_frame_stacker_matches_gymnasium(stack_size):
    raw, expected, types = [], [], []
    for limit in (1, 5):
        env = gymnasium.make("CartPole-v1", max_episode_steps=limit)
        env = gymnasium.wrappers.FrameStackObservation(env, stack_size)
        for number in range(12):
            step = number % (limit + 1)
            stack = env.step(number % 2)[0] if step else env.reset(seed=number)[0]
            expected.append(np.array(stack))
            raw.append(np.float32(env.unwrapped.state))
            types.append({0: StepType.FIRST, limit: StepType.LAST}.get(step, StepType.MID))
    raw, expected, types = (
        torch.tensor(np.array(x)).unflatten(0, (2, 12)).transpose(0, 1)
        for x in (raw, expected, types)
    )
    stacker = FrameStacker(TensorSpec((4,)), stack_size)
    stale = torch.full((stacker.history, 2, 4), 99.0)
    result = stacker(
        time_steps(torch.cat([stale, raw]), torch.cat([torch.ones(stacker.history, 2), types]))
    )
    assert torch.equal(result.observation, expected)
    assert torch.equal(result.step_type, types)
    assert stacker.transformed_observation_spec.shape == (stack_size, 4)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 99))
def test_normalizer_matches_numpy_however_the_steps_are_split(lengths, seed):
    data = np.random.default_rng(seed).normal([1000, -3], [2, 0.01], (sum(lengths), 3, 2))
    data = data.astype(np.float32)
    normalizer = ObservationNormalizer(TensorSpec((2,)))
    for part in torch.tensor(data).split(lengths):
        learn(normalizer, time_steps(part))
    exact = data.astype(np.float64)
    expected = (exact - exact.mean((0, 1))) / np.sqrt(exact.var((0, 1)) + 1e-8)
    result = normalizer(time_steps(torch.tensor(data))).observation
    np.testing.assert_allclose(result, expected, atol=1e-3)


def test_statistics_take_effect_at_refresh_and_survive_a_save():
    normalizer, restored = (ObservationNormalizer(TensorSpec()) for _ in range(2))
    steps = time_steps(torch.tensor([[0.0, 10.0]]))
    learn(normalizer, steps)
    normalizer.observe(time_steps(torch.tensor([[0.0, 0.0, 0.0]])))
    restored.load_state_dict(normalizer.state_dict())
    for each in (normalizer, restored):
        assert_close(each(steps).observation, torch.tensor([[-1.0, 1.0]]))
        each.refresh()
        assert_close(each(steps).observation, torch.tensor([[-0.5, 2.0]]))


@pytest.mark.parametrize(("clipping", "expected"), [(3, [-3, 3]), (0, [-50, 50])])
def test_normalizer_clips_unless_clipping_is_zero(clipping, expected):
    normalizer = ObservationNormalizer(TensorSpec(), clipping)
    assert normalizer(time_steps(torch.tensor([[-50.0, 50.0]]))).observation.tolist() == [expected]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
def test_normalizer_turns_other_types_into_floats(dtype):
    normalizer = ObservationNormalizer(TensorSpec((), dtype))
    steps = time_steps(torch.tensor([[0, 1]], dtype=getattr(torch, dtype)))
    learn(normalizer, steps)
    assert_close(normalizer(steps).observation, torch.tensor([[-1.0, 1.0]]))
    assert normalizer.transformed_observation_spec.dtype == "float32"


def test_action_mask_is_neither_stacked_nor_normalized_and_categories_stay_whole():
    spec = {"action_mask": TensorSpec((2,), "int8"), "n": TensorSpec.discrete(9), "x": TensorSpec()}
    chain = _Chain(spec, [ObservationNormalizer, partial(FrameStacker, stack_size=2)])
    observation = {
        "action_mask": torch.tensor([[[1, 1]], [[1, 0]], [[0, 1]]], dtype=torch.int8),
        "n": torch.tensor([[6], [7], [8]]),
        "x": torch.tensor([[0.0], [2.0], [4.0]]),
    }
    steps = time_steps(observation, torch.full((3, 1), StepType.MID))
    learn(chain, steps)
    result = chain(steps).observation
    assert_close(result["action_mask"], observation["action_mask"][1:])
    assert_close(result["n"], torch.tensor([[[6, 7]], [[7, 8]]]))
    assert_close(result["x"], torch.tensor([[[-3.0, -1.0]], [[-1.0, 1.0]]]))
    assert map_structure(lambda s: (s.shape, s.dtype), chain.transformed_observation_spec) == {
        "action_mask": ((2,), "int8"),
        "n": ((2,), "int64"),
        "x": ((2,), "float32"),
    }


@pytest.mark.parametrize(("order", "expected"), [(1, [-1, 0.5, 1]), (-1, [-5, 0.5, 2.5])])
def test_reward_transformers_run_in_the_order_given(order, expected):
    chain = _Chain(TensorSpec(), [partial(RewardScaling, scale=5), RewardClipping][::order])
    steps = time_steps(torch.zeros(1, 3), reward=torch.tensor([[-3.0, 0.1, 0.5]]))
    assert_close(chain(steps).reward, torch.tensor([expected]))


def test_reversed_reward_bounds_are_refused():
    with pytest.raises(ConfigError, match=r"minmax is \(lowest, highest\)"):
        RewardClipping(TensorSpec(), (1, -1))


@pytest.mark.parametrize(("order", "mean"), [(1, 4.5), (-1, [2.5, 3.5, 4.5])])
def test_a_normalizer_in_a_chain_does_not_count_history_again(order, mean):
    links = [ObservationNormalizer, partial(FrameStacker, stack_size=3)][::order]
    chain, numbers = _Chain(TensorSpec(), links), torch.arange(8.0)[:, None]
    chain.observe(time_steps(numbers[:5]))
    chain.observe(time_steps(numbers[3:]))
    (moments,) = chain.links[0 if order == 1 else 1].moments
    assert (moments.count, moments.mean.tolist()) == (6, mean)


def test_histories_add_up_and_actions_stay_with_their_observations():
    chain = _Chain(TensorSpec(), [partial(FrameStacker, stack_size=n) for n in (2, 3)])
    numbers = torch.arange(5)[:, None]
    result = chain.transform_experience(Experience(time_steps(numbers), numbers, (), (), ()))
    assert result.action.tolist() == [[3], [4]]
    assert result.observation[1, 0].tolist() == [[1, 2], [2, 3], [3, 4]]


@pytest.mark.parametrize(
    ("base", "history", "forward", "message"),
    [
        (torch.nn.Identity, 0, lambda step: step, "must derive from"),
        (DataTransformer, 0, lambda step: step.observation, r"returns a Tensor.*_replace"),
        (DataTransformer, 1, lambda step: step, "must drop its `history`"),
        (
            DataTransformer,
            0,
            lambda step: step._replace(observation=step.observation[..., :2]),
            r"shapes \[\(2,\)\], but declares \[\(3,\)\]",
        ),
    ],
)
def test_a_transformer_that_breaks_its_contract_is_named(base, history, forward, message):
    mine = type("Mine", (base,), {"history": history, "forward": staticmethod(forward)})
    with pytest.raises(ConfigError, match=f"data_transformer_ctor builds a Mine that .*{message}"):
        _Chain(TensorSpec((3,)), [mine])(time_steps(torch.zeros(2, 1, 3)))


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=5), st.sampled_from([1, 3]), st.integers(0, 99)
)
def test_reward_normalizer_follows_a_plain_running_return_however_it_is_cut(lengths, size, seed):
    generator = np.random.default_rng(seed)
    is_first = generator.random((sum(lengths), size)) < 0.25
    is_first[0] = True
    rewards = np.where(is_first, 0, 3 + generator.normal(size=is_first.shape))
    running, seen = np.zeros(size), []
    for reward, first in zip(rewards, is_first):
        running = np.where(first, 0, 0.9 * running + reward)
        seen += list(running[~first])
    normalizer = RewardNormalizer(TensorSpec((1,)), gamma=0.9, clipping=5)
    step_type = torch.tensor(np.where(is_first, StepType.FIRST, StepType.MID))
    reward = torch.tensor(rewards, dtype=torch.float32)
    for part in zip(step_type.split(lengths), reward.split(lengths)):
        learn(normalizer, time_steps((), *part))
    expected = (rewards / np.sqrt(np.var(seen) + 1e-8 if seen else 1)).clip(-5, 5)
    found = normalizer(time_steps((), step_type, reward)).reward
    assert found.numpy() == pytest.approx(expected, rel=1e-3)


def test_reward_normalizer_takes_many_environments_and_refuses_a_vector():
    normalizer, step_type = RewardNormalizer(TensorSpec((1,))), torch.ones(1, 1000)
    learn(normalizer, steps := time_steps((), step_type, torch.tensor([[0.0, 4.0] * 500])))
    assert normalizer(steps).reward[0, -2:].tolist() == pytest.approx([0, 2])
    with pytest.raises(ConfigError, match="needs a number as the reward"):
        normalizer(time_steps((), step_type, torch.ones(1, 1000, 2)))
