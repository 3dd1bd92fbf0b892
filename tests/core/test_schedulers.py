import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import alf_like
from alf_like.core.errors import ConfigError
from alf_like.core.schedulers import ExponentialScheduler, LinearScheduler, Progress, StepScheduler


@given(st.dictionaries(st.integers(0, 50), st.floats(-9, 9), min_size=1), st.integers(0, 60))
def test_linear_scheduler_matches_numpy(points, iteration):
    schedule = sorted(points.items())
    value = LinearScheduler("iterations", schedule)(Progress(iteration))
    assert value == pytest.approx(np.interp(iteration, *zip(*schedule)))


def test_two_values_at_one_point_make_a_jump():
    scheduler = LinearScheduler("iterations", [(0, 0), (4, 4), (4, 10), (6, 20)])
    assert [scheduler.value_at(i) for i in (3, 4, 5)] == [3, 10, 15]


def test_each_step_holds_until_its_progress_and_the_last_for_ever():
    scheduler = StepScheduler("env_steps", [(10, 1), (20, 2)])
    assert [scheduler(Progress(env_steps=n)) for n in (0, 9, 10, 20, 999)] == [1, 1, 2, 2, 2]


def test_exponential_scheduler_decays_smoothly():
    scheduler = ExponentialScheduler("iterations", 8, 0.25, 10)
    assert [scheduler(Progress(n)) for n in (0, 5, 10, 20)] == [8, 4, 2, 0.5]


@pytest.mark.parametrize(
    ("num_iterations", "num_env_steps", "expected"),
    [(8, 0, 0.25), (0, 200, 0.5), (8, 200, 0.5), (4, 1000, 0.5), (1, 0, 1), (0, 0, 0)],
)
def test_percent_follows_the_nearer_budget_and_stops_at_one(
    num_iterations, num_env_steps, expected
):
    progress = Progress(2, 100, 7, num_iterations, num_env_steps)
    assert ExponentialScheduler("percent", 1, 0.5, 1)(progress) == 0.5**expected


def test_restored_progress_keeps_the_new_budget():
    progress = Progress(num_iterations=40)
    progress.load_state_dict(Progress(10, 20, 30, num_iterations=10).state_dict())
    assert progress == Progress(10, 20, 30, num_iterations=40)


@pytest.mark.parametrize("kind", [LinearScheduler, StepScheduler])
@pytest.mark.parametrize(
    ("progress_type", "schedule", "message"),
    [
        ("iterations", [], "pairs in rising progress"),
        ("iterations", [(5, 1), (2, 0)], "pairs in rising progress"),
        ("iterations", [(-1, 1)], "at least 0"),
        ("iterations", (0, 1), "must be a list"),
        ("percent", [(0, 1), (100, 0)], "runs from 0 to 1"),
        ("env_step", [(0, 1)], "Did you mean 'env_steps'"),
    ],
)
def test_a_bad_schedule_is_refused(kind, progress_type, schedule, message):
    with pytest.raises(ConfigError, match=message):
        kind(progress_type, schedule)


def test_constant_stepwise_and_gaussian_rules_give_the_values_of_their_formulas():
    def values(scheduler, *iterations):
        return [scheduler(Progress(iteration=n, num_iterations=100)) for n in iterations]

    assert values(alf_like.ConstantScheduler(0.25), 0, 99) == [0.25, 0.25]
    stepwise = alf_like.StepDecayScheduler("percent", 8, 0.5, 0.1, final_value=0.75)
    assert values(stepwise, 0, 9, 10, 29, 30, 40, 100) == [8, 8, 4, 2, 1, 0.75, 0.75]
    gaussian = alf_like.GaussianDecayScheduler("iterations", 3, 1, width=10)
    expected = [3, 1 + 2 * 0.60653066, 1 + 2 * 0.13533528, 1]
    assert values(gaussian, 0, 10, 20, 10**200) == pytest.approx(expected)


def test_follower_starts_at_its_initial_value_and_keeps_to_its_bounds():
    rule = alf_like.FollowLeaderScheduler("Metrics/x", 7, 2, scale=2, minimum=0, maximum=9)
    progress, seen, memory = Progress(), [], []
    for value in (1, 2, -9, 30, 0):
        seen.append(rule(progress))
        progress.followed[rule.memory_name] = memory = rule.remember(memory, value)
    assert seen == [7, 2, 3, 0, 9]
