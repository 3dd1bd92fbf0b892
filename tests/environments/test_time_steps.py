import numpy as np
import pytest
import torch
from gymnasium import spaces
from odd_envs import Collected

from alf_like import StepType, TrainingError, create_environment

FIRST, MID, LAST = StepType.FIRST, StepType.MID, StepType.LAST


def scripted(size=1, info_keys=(), wrappers=(), **arguments):
    return create_environment(
        "odd_envs:Scripted-v0", size, arguments, wrappers, info_keys=info_keys
    )


def trace(batch, num_steps):
    steps = [batch.current_time_step(), *(batch.step([1]) for _ in range(num_steps))]
    names = ("step_type", "observation", "reward", "discount", "prev_action")
    return [tuple(getattr(step, name).item() for name in names) for step in steps]


@pytest.mark.parametrize(
    ("ending", "discount"), [((True, False), 0), ((False, True), 1), ((True, True), 0)]
)
def test_only_a_true_ending_has_discount_zero_and_a_filler_follows(ending, discount):
    batch = create_environment("odd_envs:Counting-v0", env_kwargs={"ending": ending})
    episode = [(FIRST, 0, 0, 1, 0), (MID, 1, 1, 1, 1), (MID, 2, 1, 1, 1), (LAST, 3, 1, discount, 1)]
    assert trace(batch, 7) == episode * 2


def test_a_time_limit_keeps_the_real_final_observation():
    batch = create_environment("odd_envs:Counting-v0", 1, {"length": 99}, max_episode_steps=5)
    assert trace(batch, 6)[-2:] == [(LAST, 5, 1, 1, 1), (FIRST, 0, 0, 1, 0)]


def test_a_limit_of_zero_lifts_the_registered_one():
    for limit, num_endings in ((None, 1), (0, 0)):
        batch = create_environment("Pendulum-v1", max_episode_steps=limit)
        assert sum(batch.step([[0.0]]).is_last().item() for _ in range(210)) == num_endings


def test_ten_episodes_of_three_steps_are_thirty_environment_steps():
    batch = create_environment("odd_envs:Counting-v0", 2)
    assert [batch._step(np.zeros(2, int)) for _ in range(20)] == [2, 2, 2, 0] * 5
    assert batch._finished == [(0, 3.0, 3, {}), (1, 3.0, 3, {})] * 5


def test_the_action_of_a_filler_never_reaches_the_environment():
    batch = scripted(wrappers=[envs := Collected()], length=2)
    for action in (0, 0, 1, 0, 0, 1):
        batch.step([action])
    assert envs[0].actions == [0, 0, 0, 0]


def test_each_environment_and_each_seed_has_episodes_of_its_own():
    def first(size, seed):
        step = create_environment("CartPole-v1", size, seed=seed).current_time_step()
        assert step.env_id.tolist() == list(range(size))
        return [tuple(row) for row in step.observation.tolist()]

    assert len({*first(3, seed=0), *first(3, seed=1)}) == 6
    assert first(3, seed=0)[:2] == first(2, seed=0)


def test_a_seeded_reset_depends_on_the_seed_alone():
    batch = create_environment("CartPole-v1", 2)
    one = batch.reset([7, 8]).observation
    batch.step([0, 1])
    assert torch.equal(batch.reset(np.array([8, 7])).observation, one.flip(0))


def test_the_wrong_number_of_actions_or_seeds_is_refused():
    batch = create_environment("CartPole-v1", 2)
    with pytest.raises(ValueError, match=r"shape \(2,\), not \(1,\)"):
        batch.step([0])
    with pytest.raises(ValueError, match="give 2 seeds"):
        batch.reset([0])


def test_info_keys_are_in_each_time_step_and_summed_up_for_each_episode():
    infos = [{"speed": 2, "other": "text"}, {}, {"speed": np.float32(5), "is_success": np.True_}]
    batch = scripted(info_keys=["speed"], infos=infos)
    for episode in (1, 2):
        speeds = []
        for _ in range(4):
            batch._step(np.zeros(1, int))
            speeds.append(batch.current_time_step().env_info["speed"].item())
        assert speeds == [2, 0, 5, 0]
        extras = {"speed": 5, "speed_sum": 7, "SuccessRate": 1}
        assert [finished.extras for finished in batch._finished] == [extras] * episode


def test_the_last_word_on_success_counts():
    batch = scripted(infos=[{"is_success": True}, {"is_success": False}, {}])
    trace(batch, 3)
    assert batch._finished[0].extras == {"SuccessRate": 0}


def test_an_info_key_must_name_a_number():
    with pytest.raises(TrainingError, match=r"info\['mood'\] = 'good'.*info_keys"):
        scripted(info_keys=["mood"], infos=[{"mood": "good"}]).step([0])


@pytest.mark.parametrize("reward", [2, np.float32(2), np.array(2.0), np.array([2.0]), [2]])
def test_a_reward_may_be_any_single_number(reward):
    assert scripted(reward=reward).step([0]).reward.tolist() == [2]


def test_a_vector_reward_is_kept_whole_and_its_sum_is_the_return():
    batch = scripted(reward=[1, 10], reward_space=spaces.Box(0, 10, (2,)))
    assert batch.reward_spec().shape == (2,)
    assert [batch.step([0]).reward.tolist() for _ in range(3)] == [[[1, 10]]] * 3
    assert batch._finished[0].total_reward == 33


@pytest.mark.parametrize("reward", [None, [1, 2], np.ones(2), "much", {}])
def test_a_reward_that_is_no_number_is_reported(reward):
    with pytest.raises(TrainingError, match="A reward is a number"):
        scripted(reward=reward).step([0])


@pytest.mark.parametrize("reward", [1.0, [1, 2, 3], [1, [2]]])
def test_a_vector_reward_must_have_the_shape_of_its_space(reward):
    with pytest.raises(TrainingError, match=r"`reward_space` has the shape \(2,\)"):
        scripted(reward=reward, reward_space=spaces.Box(0, 9, (2,))).step([0])


@pytest.mark.parametrize("reward", [np.nan, -np.inf, 1e39, [1, np.nan], [1e39, -1e39]])
def test_a_non_finite_reward_is_reported_with_its_place(reward):
    space = {"reward_space": spaces.Box(0, 9, (2,))} if np.ndim(reward) else {}
    with pytest.raises(TrainingError, match=r"environment 0, at step 1 .* non-finite reward"):
        scripted(reward=reward, **space).step([0])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_observation_is_reported_with_its_key_and_place(value):
    box = spaces.Box(-1, 1, (2,))
    fine = {"arm": np.zeros(2), "leg": np.zeros(2)}
    space, envs = spaces.Dict(arm=box, leg=box), Collected()
    batch = scripted(2, wrappers=[envs], observation=fine, observation_space=space)
    batch.step([0, 0])
    envs[1].observation = fine | {"leg": np.array([0, value])}
    with pytest.raises(TrainingError, match=r"environment 1, at step 2 .* observation 'leg'"):
        batch.step([0, 0])


@pytest.mark.filterwarnings("ignore:overflow")
def test_huge_observations_are_finite_even_if_their_sum_is_not():
    huge = np.full(2, 3e38, np.float32)
    batch = scripted(observation=huge, observation_space=spaces.Box(0, np.inf, (2,)))
    assert np.array_equal(batch.step([0]).observation[0], huge)
