"""Models that use torch.func and torch.autograd."""

import torch
from torch import func, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from conformance.harness import Model, case, mlp


def penalised(penalty):
    return Model(
        loss=lambda m, x, y: functional.cross_entropy(m.net(x), y) + penalty(m.net, x).mean(),
        net=mlp(),
    )


@case()
def ensemble_with_vmap():
    weights, _ = func.stack_module_state([nn.Linear(8, 3) for _ in range(4)])
    skeleton = nn.Linear(8, 3, device="meta").requires_grad_(False)

    def forward(m, x):
        return func.vmap(lambda own: func.functional_call(skeleton, own, x))(dict(m.own)).mean(0)

    return Model(forward, own=nn.ParameterDict(weights))


@case(is_quick=True)
def meta_learning():
    def loss(m, x, y):
        def of(weights, rows):
            return functional.cross_entropy(func.functional_call(m.net, weights, x[rows]), y[rows])

        weights = dict(m.net.named_parameters())
        gradients = func.grad(of)(weights, slice(8))
        return of({name: weights[name] - 0.1 * gradients[name] for name in weights}, slice(8, None))

    return Model(loss=loss, net=mlp())


@case()
def hypernetwork():
    target = nn.Linear(8, 3).requires_grad_(False)

    def forward(m, x):
        weight, bias = m.maker(x.mean(0)).split([24, 3])
        return func.functional_call(target, {"weight": weight.view(3, 8), "bias": bias}, x)

    return Model(forward, maker=nn.Linear(8, 27))


@case()
def jacobian_penalty():
    return penalised(lambda net, x: func.vmap(func.jacrev(net))(x).square())


@case()
def forward_mode_penalty():
    return penalised(lambda net, x: func.jvp(net, (x,), (torch.randn_like(x),))[1].square())


@case()
def hessian_penalty():
    return penalised(lambda net, x: func.hessian(lambda row: net(row).sum())(x[0]).square())


@case()
def gradient_penalty():
    def penalty(net, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square()

    return penalised(penalty)


@case()
def adversarial_training():
    def loss(m, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(functional.cross_entropy(m.net(x), y), x)
        return functional.cross_entropy(m.net(x.detach() + 0.1 * slope.sign()), y)

    return Model(loss=loss, net=mlp())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.weight = weight
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.weight * gradient, None


@case()
def gradient_reversal():
    return mlp(Model(lambda m, x: Reversed.apply(x, 0.5)))


@case()
def hook_on_an_activation():
    def forward(m, x):
        x = x * 1
        x.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
        return x

    return mlp(Model(forward))


def checkpointed(inner, **options):
    return mlp(Model(lambda m, x: checkpoint(m.inner, x, **options), inner=inner))


@case()
def activation_checkpointing():
    return checkpointed(nn.Sequential(nn.Linear(8, 8), nn.GELU()), use_reentrant=False)


@case(ends="eager", saying="rewinds")
def activation_checkpointing_with_dropout():
    return checkpointed(nn.Sequential(nn.Dropout(), nn.Linear(8, 8)), use_reentrant=False)


@case(ends="refused", saying="use_reentrant=False", is_quick=True)
def reentrant_checkpointing():
    return checkpointed(nn.Linear(8, 8), use_reentrant=True)
