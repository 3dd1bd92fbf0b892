"""Stateless maths. Time is the first axis."""

from alf_like.ops import _activations  # noqa: F401  (registers gin names)
from alf_like.ops._precision import full_precision
from alf_like.ops._scan import scan
from alf_like.ops.distributional import categorical_projection, quantile_huber_loss, two_hot
from alf_like.ops.graphs import (
    dice_loss,
    discriminative_loss,
    mean_where,
    segment_mean,
    segment_sizes,
    segment_sum,
    smooth_norm,
    take_rows,
)
from alf_like.ops.losses import (
    clipped_surrogate_loss,
    cross_entropy,
    element_wise_huber_loss,
    element_wise_squared_loss,
    scale_gradient,
    standard_normal_divergence,
)
from alf_like.ops.masking import (
    ILLEGAL_SCORE,
    align,
    epsilon_greedy,
    explained_variance,
    mask_illegal,
    masked_mean,
    masked_normalize,
    random_legal_action,
    select,
)
from alf_like.ops.noise import dirichlet_noise, gumbel_noise
from alf_like.ops.particles import Flow, gfsf_flow, rbf_kernel, svgd_flow
from alf_like.ops.returns import (
    discounted_sum,
    generalized_advantage,
    greedy_value,
    lambda_return,
    n_step_transition,
    one_step_target,
    rescale_value,
    unscale_value,
    vtrace,
)
from alf_like.ops.search import Leaf, Plan, Root, gumbel_search, puct_search

__all__ = [
    "ILLEGAL_SCORE",
    "Flow",
    "Leaf",
    "Plan",
    "Root",
    "align",
    "categorical_projection",
    "clipped_surrogate_loss",
    "cross_entropy",
    "dice_loss",
    "dirichlet_noise",
    "discounted_sum",
    "discriminative_loss",
    "element_wise_huber_loss",
    "element_wise_squared_loss",
    "epsilon_greedy",
    "explained_variance",
    "full_precision",
    "generalized_advantage",
    "gfsf_flow",
    "greedy_value",
    "gumbel_noise",
    "gumbel_search",
    "lambda_return",
    "mask_illegal",
    "masked_mean",
    "masked_normalize",
    "mean_where",
    "n_step_transition",
    "one_step_target",
    "puct_search",
    "quantile_huber_loss",
    "random_legal_action",
    "rbf_kernel",
    "rescale_value",
    "scale_gradient",
    "scan",
    "segment_mean",
    "segment_sizes",
    "segment_sum",
    "select",
    "smooth_norm",
    "standard_normal_divergence",
    "svgd_flow",
    "take_rows",
    "two_hot",
    "unscale_value",
    "vtrace",
]
