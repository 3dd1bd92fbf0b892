import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import cases, precisions
from torch.testing import assert_close

from alf_like import ops


@precisions
@pytest.mark.parametrize(
    ("name", "function"),
    [("gae", ops.generalized_advantage), ("lambda_returns", ops.lambda_return)],
)
def test_returns_match_rlax(name, function, dtype, tolerance):
    for x, expected in cases(name, dtype):
        result = function(
            *(x[key][:, None] for key in ("rewards", "discounts", "values")), x["lam"]
        )
        assert_close(result[:, 0], expected, rtol=tolerance, atol=tolerance)


@precisions
def test_vtrace_matches_rlax(dtype, tolerance):
    for x, expected in cases("vtrace", dtype):
        steps = (x[key][:, None] for key in ("rewards", "discounts", "values", "rhos"))
        found = ops.vtrace(*steps, x["lam"], x["clip_rho"], x["clip_pg_rho"])
        for result, key in zip(found, ("pg_advantages", "errors")):
            assert_close(result[:, 0], expected[key], rtol=tolerance, atol=tolerance)


@given(st.lists(st.booleans(), min_size=1, max_size=12), st.floats(0, 1))
def test_vtrace_without_lag_is_gae_whatever_the_fillers_hold(valid, td_lambda):
    torch.manual_seed(0)
    valid, value = torch.tensor(valid)[:, None], torch.randn(len(valid) + 1, 1)
    steps = torch.randn(valid.shape), torch.rand(valid.shape), value
    expected = ops.generalized_advantage(*steps, td_lambda, valid)
    for result in ops.vtrace(*steps, torch.where(valid, 1, torch.nan), td_lambda, valid=valid):
        assert_close(result, expected)


@precisions
def test_double_q_error_matches_rlax(dtype, tolerance):
    for x, expected in cases("double_q_td_error", dtype):
        next_value = ops.greedy_value(x["next_q_online"], x["next_q_target"])
        target = ops.one_step_target(x["reward"], x["discount"], next_value)
        error = target - ops.select(x["q"], x["action"].long())
        assert_close(error, expected, rtol=tolerance, atol=tolerance)


def test_three_step_return_discounts_its_bootstrap_three_times():
    value = torch.tensor([[-5.0], [7.0], [3.0], [20.0]])
    target = ops.lambda_return(torch.ones(3, 1), torch.full((3, 1), 0.9), value, 1.0)
    assert target[0].item() == pytest.approx(17.29)


def test_illegal_actions_do_not_reach_the_q_target():
    q = ops.mask_illegal(torch.tensor([1.0, 100, 2, 100]), torch.tensor([1, 0, 1, 0]))
    target = ops.one_step_target(torch.tensor(0.0), torch.tensor(0.9), ops.greedy_value(q, q))
    assert target.item() == pytest.approx(1.8)


@pytest.mark.parametrize(("last_discount", "first_value"), [(0.9, 10.0), (0.0, 4.0951)])
def test_time_limit_keeps_bootstrapping_and_an_ending_does_not(last_discount, first_value):
    # Five steps, the filler, and a step of an episode that pays far more.
    reward = torch.tensor([1.0, 1, 1, 1, 1, 0, 500])[:, None]
    discount = torch.tensor([0.9, 0.9, 0.9, 0.9, last_discount, 0.9, 0.9])[:, None]
    valid = (torch.arange(7) != 5)[:, None]
    target = ops.lambda_return(reward, discount, torch.full((8, 1), 10.0), 1.0, valid)
    assert target[0].item() == pytest.approx(first_value)


def test_targets_carry_no_gradient_to_the_values():
    value, ones = torch.ones(3, 2, requires_grad=True), torch.ones(2, 2)
    assert not ops.one_step_target(ones, ones, value[1:]).requires_grad
    assert not ops.generalized_advantage(ones, ones, value, 0.9).requires_grad
    assert not ops.lambda_return(ones, ones, value, 0.9).requires_grad


@given(st.integers(0, 70), st.integers(0, 99))
def test_discounted_sum_equals_a_backward_loop(length, seed):
    torch.manual_seed(seed)
    terms, decay = torch.rand(2, length, 3, dtype=torch.float64)
    expected = torch.zeros(length + 1, 3, dtype=torch.float64)
    for t in reversed(range(length)):
        expected[t] = terms[t] + decay[t] * expected[t + 1]
    assert_close(ops.discounted_sum(terms, decay), expected[:-1])


@given(
    st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=6),
    st.floats(0, 1),
    st.integers(0, 99),
)
def test_each_episode_in_a_sequence_gets_the_returns_it_would_get_alone(episodes, lam, seed):
    torch.manual_seed(seed)
    rewards, discounts, values, valid, expected = [], [], [], [], []
    for length, is_time_limit in episodes:
        reward, value = torch.randn(length).tolist(), torch.randn(length + 1).tolist()
        discount = [0.9] * (length - 1) + [0.9 * is_time_limit]
        returns = [value[-1]]
        for t in reversed(range(length)):
            future = (1 - lam) * value[t + 1] + lam * returns[0]
            returns.insert(0, reward[t] + discount[t] * future)
        expected += returns[:-1]
        rewards += [*reward, 1e6]
        discounts += [*discount, 0.9]
        values += value
        valid += [True] * length + [False]
    reward, discount, value, expected = (
        torch.tensor(x, dtype=torch.float64)[:, None]
        for x in (rewards, discounts, [*values, 1e6], expected)
    )
    valid = torch.tensor(valid)[:, None]
    assert_close(ops.lambda_return(reward, discount, value, lam, valid)[valid], expected[:, 0])
    advantage = ops.generalized_advantage(reward, discount, value, lam, valid)
    assert_close(advantage[valid], expected[:, 0] - value[:-1][valid])
    assert not advantage[~valid].any()


@precisions
def test_n_step_returns_match_rlax(dtype, tolerance):
    for x, expected in cases("n_step_returns", dtype):
        n, length = int(x["n"]), len(x["rewards"])
        # Their trajectory's end is a time limit to us. What follows it must not count.
        reward, discount = (
            torch.cat([x[key], torch.full([n - 1], torch.nan)])[:, None]
            for key in ("rewards", "discounts")
        )
        is_last = (torch.arange(length + n - 1) == length - 1)[:, None]
        total, decay, span = (y[:, 0] for y in ops.n_step_transition(reward, discount, is_last, n))
        result = total + decay * x["values"][torch.arange(length) + span]
        assert_close(result, expected, rtol=tolerance, atol=tolerance)


@given(
    st.lists(st.tuples(st.integers(-3, 3), st.sampled_from("....ET")), min_size=5, max_size=12),
    st.integers(1, 5),
)
def test_n_step_transition_stops_at_endings_and_time_limits(steps, n):
    reward = torch.tensor([[float(r)] for r, _ in steps])
    discount = torch.tensor([[0.5 * (kind != "E")] for _, kind in steps])
    is_last = torch.tensor([[kind != "."] for _, kind in steps])
    found = torch.cat(ops.n_step_transition(reward, discount, is_last, n), 1).tolist()
    assert len(found) == len(steps) - n + 1
    for start, row in enumerate(found):
        span = next(m for m in range(1, n + 1) if m == n or steps[start + m - 1][1] != ".")
        total = sum(0.5**k * steps[start + k][0] for k in range(span))
        assert row == [total, 0.5**span * (steps[start + span - 1][1] != "E"), span]


@precisions
def test_value_rescaling_matches_rlax(dtype, tolerance):
    for x, expected in cases("value_rescaling", dtype):
        given = x["x"], x["eps"].item()
        found = {"forward": ops.rescale_value(*given), "inverse": ops.unscale_value(*given)}
        assert_close(found, expected, rtol=tolerance, atol=tolerance)


@given(st.floats(-1e6, 1e6, width=32, allow_subnormal=False))
def test_rescaling_is_undone_to_six_digits_however_small_the_value(number):
    value = torch.tensor(number)
    assert_close(ops.unscale_value(ops.rescale_value(value)), value, rtol=2e-6, atol=1e-37)
