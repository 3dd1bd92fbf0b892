"""Losses that use torch.distributions."""

import torch
from torch import distributions, nn
from torch.nn import functional

from conformance.harness import Model, case


def head(loss, size=6):
    """`loss(a, b, x, y)` gets the two halves of a layer's output."""
    return Model(
        loss=lambda m, x, y: loss(*(m.layer(x) / 2).chunk(2, -1), x[:, :3], y),
        layer=nn.Linear(8, size),
    )


@case(is_quick=True)
def variational_autoencoder():
    def loss(mean, scale, x, y):
        posterior = distributions.Independent(distributions.Normal(mean, scale.exp()), 1)
        prior = distributions.Independent(distributions.Normal(torch.zeros(3), 1), 1)
        error = (posterior.rsample() - x).square().sum(-1)
        return error + distributions.kl_divergence(posterior, prior)

    return head(loss)


@case()
def reinforce_with_a_categorical():
    def loss(logits, _, x, y):
        policy = distributions.Categorical(logits=logits)
        action = policy.sample()
        return -policy.log_prob(action) * (action == y) - 0.1 * policy.entropy()

    return head(loss)


@case()
def bernoulli():
    def loss(logits, _, x, y):
        coins = distributions.Bernoulli(logits=logits)
        return -coins.log_prob(coins.sample()) * x

    return head(loss)


@case()
def tanh_transformed_normal():
    def loss(mean, scale, x, y):
        base = distributions.Normal(mean, functional.softplus(scale))
        policy = distributions.TransformedDistribution(base, distributions.TanhTransform(1))
        action = policy.rsample()
        return 0.2 * policy.log_prob(action) - action * x

    return head(loss)


@case()
def multivariate_normal():
    def loss(mean, factor, x, y):
        covariance = factor[:, :, None] * factor[:, None, :] + torch.eye(3)
        normal = distributions.MultivariateNormal(mean, covariance)
        return normal.rsample().square().sum(-1) / 10 - normal.log_prob(x)

    return head(loss)


@case()
def mixture_density():
    def loss(logits, means, x, y):
        parts = distributions.Categorical(logits=logits), distributions.Normal(means, 1.0)
        return -distributions.MixtureSameFamily(*parts).log_prob(x[:, 0])

    return head(loss)


@case()
def straight_through_gumbel():
    return head(lambda logits, _, x, y: functional.gumbel_softmax(logits, hard=True) * x)


@case()
def relaxed_and_straight_through_categoricals():
    def loss(a, b, x, y):
        relaxed = distributions.RelaxedOneHotCategorical(torch.tensor(0.7), logits=a)
        hard = distributions.OneHotCategoricalStraightThrough(logits=b)
        return (relaxed.rsample() + hard.rsample()) * x

    return head(loss)


@case()
def densities():
    def loss(a, b, x, y):
        positive, share = x.abs() + 0.1, x.sigmoid()
        return -(
            distributions.Beta(a.exp(), b.exp()).log_prob(share)
            + distributions.Gamma(a.exp(), b.exp()).log_prob(positive)
            + distributions.StudentT(3.0, a, b.exp()).log_prob(x)
            + distributions.Poisson(a.exp()).log_prob(positive.round())
        )

    return head(loss)


@case()
def draws_by_inverting_a_uniform():
    def loss(a, b, x, y):
        laplace, uniform = distributions.Laplace(a, b.exp()), distributions.Uniform(a, a + b.exp())
        return (laplace.rsample() + uniform.rsample() - x).abs()

    return head(loss)


@case(ends="eager", saying="cannot be lifted")
def beta_policy():
    return head(lambda a, b, x, y: distributions.Beta(a.exp(), b.exp()).rsample() * x)
