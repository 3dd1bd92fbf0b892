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
