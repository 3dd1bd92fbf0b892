import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alf_like.core import _rules
from alf_like.core._streams import Stream
from alf_like.core._table import Table
from alf_like.core.nest import flatten
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience, StepType, TimeStep, Window
from alf_like.data._replay.epochs import Epochs
from alf_like.data.replay_buffer import ReplayBuffer

NUMBER, INDEX = TensorSpec(), TensorSpec((), "int64")
OBSERVATION = {"row": INDEX, "step": TensorSpec((), "uint8")}
SPEC = Experience(TimeStep(INDEX, NUMBER, NUMBER, OBSERVATION, INDEX, INDEX, {}), INDEX, (), (), ())
LIMIT = 5

windows = st.builds(Window, st.integers(2, 4), st.booleans(), st.integers(0, 2), st.integers(0, 2))
unroll_lengths = st.lists(st.integers(1, 12), min_size=1, max_size=8)


def step_in_episode(row, env):
    return (row + env) % (LIMIT + 1)


def add(buffer, length, num_envs, packed=True):
    """Numbered steps, in episodes that a time limit ends, at other times in each environment."""
    table = Table(SPEC, (length + 1, num_envs))
    steps = table.tensors
    row, env = torch.arange(length + 1)[:, None] + buffer.count, torch.arange(num_envs)
    step = step_in_episode(row, env)
    steps.observation["row"].copy_(row)
    steps.observation["step"].copy_(step)
    steps.time_step.env_id.copy_(env)
    steps.time_step.step_type.fill_(StepType.MID)
    steps.time_step.step_type[step == 0] = StepType.FIRST
    steps.time_step.step_type[step == LIMIT] = StepType.LAST
    steps.discount.fill_(1)
    steps.action.copy_(row)
    steps.action[-1] = -1
    buffer.add(table.bytes if packed else steps)


def filled(lengths, num_envs, max_length, window, history=0, packed=True):
    torch.manual_seed(0)
    buffer = ReplayBuffer(SPEC, num_envs, max_length, window, history)
    for length in lengths:
        add(buffer, length, num_envs, packed)
    return buffer


def trained_steps(batch):
    rows, envs = batch.observation["row"][batch.valid], batch.time_step.env_id[batch.valid]
    return collections.Counter(zip(rows.tolist(), envs.tolist()))


def real_steps(rows, num_envs):
    pairs = ((row, env) for row in rows for env in range(num_envs))
    return collections.Counter(pair for pair in pairs if step_in_episode(*pair) != LIMIT)


@given(
    unroll_lengths, st.integers(1, 3), st.integers(6, 12), windows, st.integers(0, 3), st.booleans()
)
def test_sampled_windows_are_consecutive_steps_of_one_environment(
    lengths, num_envs, max_length, window, history, packed
):
    buffer = filled([6, *lengths], num_envs, max_length, window, history, packed)
    total, lead = 6 + sum(lengths), history + window.burn_in
    batch = buffer.sample(600)
    rows, envs = batch.observation["row"], batch.time_step.env_id
    offsets = torch.arange(history + window.num_steps)[:, None] - lead
    expected = rows[lead] + offsets
    exists = expected >= 0
    assert torch.equal(rows[exists], expected[exists])
    assert torch.equal(batch.action[exists], expected[exists])
    assert (envs == envs[lead])[exists].all()
    is_trained = (offsets >= 0) & (offsets < window.length - window.bootstraps)
    assert torch.equal(batch.valid, is_trained & (step_in_episode(rows, envs) != LIMIT))
    starts = range(max(0, total - max_length), total - window.length - window.look_ahead + 1)
    assert set(zip(rows[lead].tolist(), envs[lead].tolist())) == {
        (row, env) for row in starts for env in range(num_envs)
    }


def test_time_limit_bootstraps_from_the_real_final_observation_after_wrapping():
    batch = filled([5] * 5, 2, 10, Window()).sample(500)
    before, after = batch.observation["step"][:, batch.valid[0]].tolist()
    assert set(zip(before, after)) == {(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)}


def test_sampling_is_uniform():
    counts = filled([7, 7], 1, 5, Window()).sample(8000).observation["row"][0].bincount()
    assert counts.tolist() == pytest.approx([0] * 9 + [2000] * 4, rel=0.08)


@given(unroll_lengths, st.integers(1, 3), st.integers(6, 12), windows, st.integers(0, 2))
def test_whole_buffer_windows_train_on_each_step_once(
    lengths, num_envs, max_length, window, history
):
    buffer, total = filled(lengths, num_envs, max_length, window, history), sum(lengths)
    batch = buffer.gather(torch.cat([buffer.window_starts(), torch.tensor([-1, -1])]))
    ahead = max(1, window.bootstraps + window.look_ahead)
    rows = range(max(0, total - max_length), total - ahead + 1)
    assert trained_steps(batch) == real_steps(rows, num_envs)
    stored, trained = batch.observation["row"], batch.valid[:-1]
    assert torch.equal(stored[1:][trained], stored[:-1][trained] + 1)


@pytest.mark.parametrize(("rules", "num_distinct"), [(2, 3), (3, 8)])
def test_an_epochs_last_batch_is_filled_with_distinct_steps_that_do_not_count(rules, num_distinct):
    buffer = filled([5], 2, 5, Window(1, bootstraps=False))
    with _rules.following(rules):
        epochs = Epochs(buffer, 8, 1, Stream(0))
    assert next(epochs.shuffled()) == (2, 10)
    first, last = epochs.read(again=False), epochs.read(again=False)
    assert not last.valid[:, 2:].any()
    assert trained_steps(first) + trained_steps(last) == real_steps(range(5), 2)
    assert len((2 * last.observation["row"] + last.time_step.env_id).unique()) == num_distinct


def test_clearing_forgets_the_steps_but_keeps_the_history_for_the_next_ones():
    buffer = filled([4, 4], 2, 4, Window(1, bootstraps=False), history=2)
    buffer.clear()
    assert (buffer.size, buffer.can_sample, len(buffer.window_starts())) == (0, False, 0)
    add(buffer, 3, 2)
    batch = buffer.gather(buffer.window_starts())
    assert trained_steps(batch) == real_steps(range(8, 11), 2)
    assert batch.observation["row"][:, 0].tolist() == [6, 7, 8]


def test_sampling_waits_for_one_whole_window_and_size_stops_at_the_capacity():
    buffer, seen = filled([], 3, 5, Window(2, look_ahead=2)), []
    for _ in range(6):
        add(buffer, 1, 3)
        seen.append((buffer.size, buffer.can_sample))
    assert seen == [(3, False), (6, False), (9, False), (12, True), (15, True), (15, True)]


def test_an_unroll_far_longer_than_the_buffer_leaves_its_last_steps():
    buffer = filled([2, 40], 2, 4, Window())
    assert trained_steps(buffer.gather(buffer.window_starts())) == real_steps(range(38, 42), 2)


@pytest.mark.parametrize("lengths", [[4], [4, 4, 3], [4] * 9])
def test_a_buffer_restored_from_its_state_and_rows_reads_the_same(lengths):
    saved, restored = (filled(each, 2, 8, Window(3, burn_in=1), 1) for each in (lengths, []))
    restored.load_state_dict(saved.state_dict())
    rows = saved._rings()["steps"].in_use
    for source, target in zip(
        *(b._rings()["steps"].memory(rows.start, rows.stop) for b in (saved, restored))
    ):
        target[:] = source
    batches = (flatten(b.gather(b.window_starts())) for b in (saved, restored))
    assert all(map(torch.equal, *batches))


@given(st.lists(unroll_lengths, min_size=1, max_size=4), st.integers(1, 3), windows, st.booleans())
def test_copy_for_a_gpu_gives_the_same_batches(rounds, num_envs, window, whole):
    plain, copied = (filled([6], num_envs, 9, window, history=1) for _ in range(2))
    copied._read_from(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for lengths in rounds:
        batches = []
        for buffer in (plain, copied):
            for length in lengths:
                add(buffer, length, num_envs)
            buffer._catch_up()
            torch.manual_seed(0)
            batches.append(buffer.gather(buffer.window_starts()) if whole else buffer.sample(200))
        torch.testing.assert_close(*map(flatten, batches), rtol=0, atol=0, check_device=False)
