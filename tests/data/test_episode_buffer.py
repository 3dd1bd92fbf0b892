import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_like import ConfigError, EpisodeLayout, TrainingError
from alf_like._storage.replay_chunks import ReplayChunks
from alf_like.core._table import Table
from alf_like.core.nest import flatten
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience, StepType, TimeStep, Window
from alf_like.data._replay.episode_buffer import EpisodeBuffer
from alf_like.data.replay_buffer import ReplayBuffer

NUMBER, INDEX = TensorSpec(), TensorSpec((), "int64")
OBSERVATION = {"image": TensorSpec((1000,)), "row": INDEX}
TIME_STEP = TimeStep(INDEX, NUMBER, NUMBER, OBSERVATION, INDEX, INDEX, {})
SPEC = Experience(TIME_STEP, INDEX, (), NUMBER, ())
CONSTANT, LONGEST = ("time_step/observation/image", "rollout_info"), 4

lengths = st.lists(st.integers(1, LONGEST), min_size=1, max_size=5)
windows = st.builds(Window, st.integers(2, 3), st.booleans(), st.integers(0, 2), st.integers(0, 1))


def steps(episode_lengths, num_envs, count):
    """Each image and `rollout_info` holds the number of its episode, from 1."""
    rows = Table(SPEC, (count + 1, num_envs)).tensors
    for env in range(num_envs):
        own = itertools.islice(itertools.cycle(episode_lengths), env, None)
        kinds = ([StepType.FIRST, *[StepType.MID] * (n - 1), StepType.LAST] for n in own)
        column = list(itertools.islice(itertools.chain.from_iterable(kinds), count + 1))
        rows.time_step.step_type[:, env] = torch.tensor(column)
    rows.time_step.env_id.copy_(torch.arange(num_envs))
    rows.observation["row"].copy_(torch.arange(count + 1)[:, None])
    rows.rollout_info.copy_(rows.time_step.is_first().cumsum(0) + 1000 * torch.arange(num_envs))
    rows.observation["image"].copy_(rows.rollout_info[..., None])
    return rows


def build(num_envs, length, window, whole=False):
    return EpisodeBuffer(SPEC, num_envs, length, window, 0, EpisodeLayout(LONGEST, CONSTANT, whole))


def fill(buffer, rows, stop, unroll=3):
    while buffer.count < stop:
        part = rows.steps(buffer.count, min(buffer.count + unroll, stop) + 1)
        info = part.rollout_info.clone()
        info[-1] = -1  # Nothing has acted on the last step yet.
        buffer.add(part._replace(rollout_info=info))
    return buffer


def drawn(buffer):
    torch.manual_seed(0)
    return buffer.sample(200)


@given(lengths, st.integers(1, 3), st.integers(6, 60), windows, st.integers(1, 6))
def test_windows_are_those_of_a_buffer_that_stores_everything(own, num_envs, size, window, unroll):
    rows = steps(own, num_envs, 90)
    buffer = fill(build(num_envs, size, window), rows, 90, unroll)
    plain = fill(ReplayBuffer(SPEC, num_envs, buffer.count - buffer.oldest, window), rows, 90)
    assert all(map(torch.equal, flatten(drawn(buffer)), flatten(drawn(plain))))
    if set(own) == {LONGEST}:
        assert buffer.size == size * num_envs


def test_constants_take_their_room_once_for_each_episode():
    rings = build(1, 5000, Window())._rings().values()
    assert sum(ring.rows.nbytes for ring in rings) < 1.1 * 1000 * 4000


@given(lengths, st.integers(1, 3), st.integers(10, 30))
def test_each_window_is_one_whole_episode_and_all_are_drawn(own, num_envs, size):
    rows = steps(own, num_envs, 50)
    buffer = fill(build(num_envs, size, Window(LONGEST + 1), whole=True), rows, 50)
    torch.manual_seed(0)
    batch = buffer.sample(1000)
    assert batch.time_step.is_first()[0].all()
    is_own = batch.rollout_info == batch.rollout_info[0]
    assert torch.equal(batch.valid, is_own & ~batch.time_step.is_last())
    first_rows = rows.steps(buffer.oldest, 50 - LONGEST)
    expected = first_rows.rollout_info[first_rows.time_step.is_first()]
    assert set(batch.rollout_info[0].tolist()) == set(expected.tolist())


def test_long_and_short_episodes_have_the_same_chance():
    buffer = fill(build(1, 200, Window(LONGEST + 1), whole=True), steps([1, 4], 1, 200), 200)
    torch.manual_seed(0)
    assert buffer.sample(2000).valid.sum(0).float().mean() == pytest.approx(2.5, abs=0.15)


@pytest.mark.parametrize("new_size", [40, 12, 100])
@pytest.mark.parametrize("own", [[1], [4, 2, 3]])
def test_a_saved_buffer_goes_on_as_it_would_have_at_any_size(own, new_size, tmp_path):
    rows, window = steps(own, 2, 200), Window(burn_in=1)
    saved, restored = build(2, 40, window), build(2, new_size, window)
    chunks = ReplayChunks(tmp_path, saved)
    for stop in (20, 61, 152):
        fill(saved, rows, stop)
        manifest = chunks.save()
    chunks.delete_all_but(manifest)
    restored.load_state_dict(saved.state_dict())
    ReplayChunks(tmp_path, restored).load(manifest)
    for stop in (152, 200):
        batch = drawn(fill(restored, rows, stop))
        place = batch.observation["row"], batch.time_step.env_id
        assert torch.equal(batch.rollout_info, rows.rollout_info[place])
        assert torch.equal(batch.observation["image"][..., 0], rows.rollout_info[place])
        if new_size == 40:
            assert all(map(torch.equal, flatten(batch), flatten(drawn(fill(saved, rows, stop)))))


def test_what_is_not_constant_or_not_there_or_too_long_is_named():
    rows = steps([2], 1, 9)
    rows.observation["image"][2, 0, 7] = 99
    with pytest.raises(TrainingError, match="'time_step/observation/image' has changed"):
        fill(build(1, 9, Window()), rows, 9)
    with pytest.raises(TrainingError, match="more than the 4 steps"):
        fill(build(1, 9, Window()), steps([5], 1, 9), 9)
    with pytest.raises(ConfigError, match="Did you mean 'rollout_info'"):
        EpisodeBuffer(SPEC, 1, 9, Window(), 0, EpisodeLayout(4, ("rolout_info",)))


def test_a_buffer_that_has_forgotten_goes_on_from_the_middle_of_an_episode():
    rows = steps([4], 1, 30)
    buffer = fill(build(1, 20, Window()), rows, 7)
    buffer._forget()
    buffer.add(rows.steps(7, 15))
    batch = drawn(buffer)
    assert np.array_equal(batch.rollout_info, rows.rollout_info[batch.observation["row"], 0])


@pytest.mark.parametrize("unroll", [1, 3])
def test_an_episode_that_is_cut_off_at_its_first_step_is_no_part_of_the_one_before(unroll):
    rows = steps([LONGEST, 1], 1, 14)
    rows.time_step.step_type[5:7, 0] = StepType.LAST
    rows.observation["image"][6], rows.rollout_info[6] = 9, 9
    batch = drawn(fill(build(1, 30, Window(length=LONGEST + 1), whole=True), rows, 14, unroll))
    assert set(batch.valid.sum(0).tolist()) == {0, LONGEST}
