"""Returns, advantages and TD targets.

`reward[t]` and `discount[t]` belong to the transition from step t to step t + 1, and `discount`
already includes gamma.
"""

import torch
from torch import Tensor

from alf_like.ops.masking import select


def one_step_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """The TD(0) target. All arguments are `[T, B]`."""
    return reward + discount * next_value.detach()


def greedy_value(q_to_choose_by: Tensor, q_to_evaluate: Tensor) -> Tensor:
    """One network's value of another's best action (van Hasselt et al., 2016). `[..., A]` each."""
    return select(q_to_evaluate, q_to_choose_by.argmax(-1))


def discounted_sum(terms: Tensor, decay: Tensor) -> Tensor:
    """`y[t] = terms[t] + decay[t] * y[t + 1]`, with `y[T] = 0`. Both are `[T, B]`.

    Each round doubles the number of steps summed, so it takes log T operations rather than T.
    """
    span = 1
    while span < len(terms):
        terms = torch.cat([terms[:-span] + decay[:-span] * terms[span:], terms[-span:]])
        decay = torch.cat([decay[:-span] * decay[span:], decay[-span:]])
        span *= 2
    return terms


def generalized_advantage(
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    td_lambda: Tensor | float,
    valid: Tensor | None = None,
) -> Tensor:
    """GAE (Schulman et al., 2016). `value` is `[T + 1, B]`; the rest and the result are `[T, B]`.

    Nothing flows back through a step that is not `valid`, such as the filler after a time limit.
    """
    value = value.detach()
    td_error = reward + discount * value[1:] - value[:-1]
    decay = discount * td_lambda
    if valid is not None:
        td_error, decay = td_error * valid, decay * valid
    return discounted_sum(td_error, decay)


def lambda_return(
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    td_lambda: Tensor | float,
    valid: Tensor | None = None,
) -> Tensor:
    """The TD(lambda) target (Sutton, 1988), with the shapes of `generalized_advantage`."""
    return generalized_advantage(reward, discount, value, td_lambda, valid) + value[:-1].detach()


def vtrace(
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    ratio: Tensor,
    td_lambda: Tensor | float = 1.0,
    clip_rho: Tensor | float = 1.0,
    clip_pg_rho: Tensor | float = 1.0,
    valid: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018): the advantages, and the value targets minus the values.

    `ratio` is each action's probability under the present policy over that under the one that took
    it. The shapes are those of `generalized_advantage`, which both results equal where it is 1.
    """
    value, ratio = value.detach(), ratio.detach()
    if valid is not None:
        ratio = torch.where(valid, ratio, 0)
    td_error, decay = reward + discount * value[1:] - value[:-1], discount * td_lambda
    gain = discounted_sum(ratio.clamp(max=clip_rho) * td_error, ratio.clamp(max=1) * decay)
    later_gain = torch.cat([gain[1:], torch.zeros_like(gain[:1])])
    return ratio.clamp(max=clip_pg_rho) * (td_error + decay * later_gain), gain


def n_step_transition(
    reward: Tensor, discount: Tensor, is_last: Tensor, n: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Joins `n` transitions into one, or fewer if the episode ends before.

    The arguments are `[T + n - 1, B]`, where `is_last[t]` says that step t + 1 ends its episode.
    Returns the discounted sum of rewards, the discount of the value to bootstrap from, and how
    many steps later that value is; `[T, B]` each.
    """
    length = len(reward) - n + 1
    total, decay, has_ended = reward[:length], discount[:length], is_last[:length]
    span = torch.ones_like(has_ended, dtype=torch.int64)
    for ahead in range(1, n):
        later = slice(ahead, ahead + length)
        total = torch.where(has_ended, total, total + decay * reward[later])
        decay = torch.where(has_ended, decay, decay * discount[later])
        span = span + ~has_ended
        has_ended = has_ended | is_last[later]
    return total, decay, span


def rescale_value(value: Tensor, epsilon: float = 1e-3) -> Tensor:
    """`sign(x) * (sqrt(|x| + 1) - 1) + epsilon * x` (Pohlen et al., 2018)."""
    return value / ((value.abs() + 1).sqrt() + 1) + epsilon * value


def unscale_value(scaled: Tensor, epsilon: float = 1e-3) -> Tensor:
    """The inverse of `rescale_value`, in a form that keeps its digits in float32."""
    # With u = sqrt(|x| + 1) - 1, |scaled| = epsilon * u ** 2 + (1 + 2 * epsilon) * u.
    slope, size = 1 + 2 * epsilon, scaled.abs()
    signed_u = 2 * scaled / ((slope**2 + 4 * epsilon * size).sqrt() + slope)
    return signed_u * (signed_u.abs() + 2)
