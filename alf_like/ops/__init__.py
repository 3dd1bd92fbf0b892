"""Stateless maths. Time is the first axis."""

from alf_like.ops.losses import (
    clipped_surrogate_loss,
    element_wise_huber_loss,
    element_wise_squared_loss,
)
from alf_like.ops.masking import (
    mask_illegal,
    masked_mean,
    masked_normalize,
    random_legal_action,
    select,
)
from alf_like.ops.returns import (
    discounted_sum,
    generalized_advantage,
    greedy_value,
    lambda_return,
    one_step_target,
)

__all__ = [
    "clipped_surrogate_loss",
    "discounted_sum",
    "element_wise_huber_loss",
    "element_wise_squared_loss",
    "generalized_advantage",
    "greedy_value",
    "lambda_return",
    "mask_illegal",
    "masked_mean",
    "masked_normalize",
    "one_step_target",
    "random_legal_action",
    "select",
]
