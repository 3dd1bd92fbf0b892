"""What people do to models while they train them."""

import copy
import functools
import logging
import random

import gin
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import alf_like
from conformance.harness import ADAM, Model, case, mlp


def after(update, action):
    return lambda model, number: action(model) if number == update else None


class ClampedLinear(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.3, 0.3)
        return super().forward(x)


@case(ends="eager", saying=".data", is_quick=True)
def weight_limited_through_data():
    return mlp(ClampedLinear(8, 8))


def clip_weights(model, number):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.3, 0.3)


@case(between=clip_weights)
def weight_clipping_in_place():
    return mlp()


def shrink_through_a_vector(model):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(0.5 * vector, model.parameters())


@case(between=after(3, shrink_through_a_vector), optimizer=ADAM, is_quick=True)
def weights_rebound_to_a_vector():
    return mlp()


def swap_with_the_average(model, number):
    for slow, fast in zip(model.slow.parameters(), model.fast.parameters()):
        slow.data.lerp_(fast.data, 0.3)
        if number == 3:
            slow.data, fast.data = fast.data, slow.data


@case(between=swap_with_the_average)
def weights_swapped_with_their_average():
    net = mlp()
    return Model(lambda m, x: m.fast(x), fast=net, slow=copy.deepcopy(net).requires_grad_(False))


@case(is_quick=True)
def two_parameters_in_one_memory():
    net = mlp(nn.Linear(8, 8))
    net[1].weight = nn.Parameter(net[0].weight.t())
    return net


class Scaled(nn.Linear):
    factor = 1.0

    def train(self, mode=True):
        self.factor = 2.0 if mode else 1.0
        return super().train(mode)

    def forward(self, x):
        return self.factor * super().forward(x)


@case(is_quick=True)
def train_method_that_sets_an_attribute():
    return mlp(Scaled(8, 8))


class FrozenStatistics(nn.Sequential):
    is_frozen = False

    def train(self, mode=True):
        super().train(mode)
        self[1].train(mode and not self.is_frozen)
        return self


@case(between=after(3, lambda model: setattr(model, "is_frozen", True)))
def train_method_that_freezes_batch_norm():
    return FrozenStatistics(*mlp(nn.BatchNorm1d(8)))


class MergingLora(nn.Linear):
    """In evaluation mode its low-rank part is folded into the frozen weight."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.zeros(8, 2))

    def train(self, mode=True):
        if mode != self.training:
            with torch.no_grad():
                self.weight.add_(self.up @ self.down, alpha=-1 if mode else 1)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.down.T @ self.up.T if self.training else 0)


@case()
def lora_that_merges_for_evaluation():
    return mlp(MergingLora())


@case(optimizer=ADAM, is_quick=True)
def float64_temperature():
    scale = nn.Parameter(torch.tensor(np.log(0.5)))
    return Model(lambda m, x: m.net(x) * m.scale.exp(), net=mlp(), scale=scale)


@case(optimizer=ADAM)
def float64_model():
    return Model(lambda m, x: m.net(x.double()), net=mlp().double())


@case(tolerance=5e-4)
def autocast_in_forward():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.net(x).float()

    return Model(forward, net=mlp())


@case(ends="eager", saying="'weight'")
def weight_norm_by_a_hook():
    return mlp(nn.utils.weight_norm(nn.Linear(8, 8)))


@case()
def weight_norm_and_spectral_norm():
    normed = parametrizations.weight_norm(nn.Linear(8, 8))
    return mlp(normed, parametrizations.spectral_norm(nn.Linear(8, 8)))


@case()
def orthogonal_weights():
    return mlp(parametrizations.orthogonal(nn.Linear(8, 8), orthogonal_map="cayley"))


@case(
    between=after(3, lambda model: prune.l1_unstructured(model[0], "weight", 0.5)),
    ends="eager",
    saying="'weight'",
)
def pruning_half_way():
    return mlp()


def freeze_for_a_while(model, number):
    model[0].requires_grad_(number not in (1, 2, 3))


@case(between=freeze_for_a_while, optimizer=ADAM, is_quick=True)
def layer_frozen_for_a_while():
    return mlp()


@case(optimizer=("AdamW", {"lr": 0.01, "weight_decay": 0.5, "eps": 1e-4}))
def unused_head():
    return Model(lambda m, x: m.net(x), net=mlp(), unused=nn.Linear(8, 3))


@case(ends="eager", saying="reads a tensor's value", optimizer=ADAM)
def layer_drop():
    dropping = Model(lambda m, x: x + m.layer(x) if torch.rand(()) < 0.5 else x, layer=mlp()[0])
    return mlp(dropping)


@case()
def stochastic_depth():
    def forward(m, x):
        return x + m.layer(x) * x.new_empty(len(x), 1).bernoulli_(0.7) / 0.7

    return mlp(Model(forward, layer=nn.Linear(8, 8)))


@case()
def mixup():
    def loss(m, x, y):
        share, order = torch.rand(()), torch.randperm(len(x))
        logits = m.net(x.lerp(x[order], share))
        losses = (functional.cross_entropy(logits, labels) for labels in (y, y[order]))
        return torch.lerp(*losses, share)

    return Model(loss=loss, net=mlp())


@case(ends="eager", saying="random numbers")
def noise_from_python():
    return Model(
        lambda m, x: m.net(x * m.source.uniform(0.5, 1)), net=mlp(), source=random.Random(0)
    )


@case()
def mean_teacher():
    def loss(m, x, y):
        with torch.no_grad():
            torch._foreach_lerp_(list(m.teacher.parameters()), list(m.student.parameters()), 0.5)
        logits = m.student(x)
        return functional.cross_entropy(logits, y) + functional.mse_loss(logits, m.teacher(x))

    return Model(loss=loss, student=mlp(), teacher=mlp().requires_grad_(False))


@case()
def codebook_with_a_moving_average():
    def forward(m, x):
        nearest = functional.one_hot(torch.cdist(x, m.codes).argmin(1), 4).float()
        m.codes.lerp_(nearest.T @ x.detach() / (nearest.sum(0)[:, None] + 1), 0.1)
        return x + (nearest @ m.codes - x).detach()

    return mlp(Model(forward, codes=nn.Buffer(torch.randn(4, 8))))


@case(ends="eager", saying="'count'")
def warm_up_by_a_python_counter():
    def forward(m, x):
        m.count += 1
        return x * min(1, m.count / 4)

    return mlp(Model(forward, count=0))


@case(ends="eager", saying="'mean'")
def initialised_by_the_first_batch():
    def forward(m, x):
        if m.mean is None:
            m.mean = x.detach().mean(0)
        return x - m.mean

    return mlp(Model(forward, mean=None))


@functools.cache
def position_table(size):
    return torch.arange(size).float().sin()


@case()
def cached_table():
    return mlp(Model(lambda m, x: x + position_table(x.shape[1])))


@case(between=lambda model, number: setattr(model[1], "p", 0.1 if number < 3 else 0.5))
def dropout_raised_half_way():
    return mlp(nn.Dropout(0.1))


def masked_gradient(model):
    model[0].weight.register_hook(lambda gradient: gradient * torch.eye(8))


@case(between=after(3, masked_gradient))
def gradient_hook_added_half_way():
    return mlp()


@case()
def hooks_on_modules():
    net = mlp()
    net[0].register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    net[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))
    return net


@case(ends="refused", saying="register_hook")
def hook_after_accumulation():
    net = mlp()
    net[0].weight.register_post_accumulate_grad_hook(
        lambda parameter: setattr(parameter, "grad", None)
    )
    return net


@gin.configurable
def conformance_gain(x, gain=2.0):
    return x * gain


@case(is_quick=True)
def gin_logging_and_timing_in_forward():
    def forward(m, x):
        logging.getLogger("conformance").warning("The shape is %s.", x.shape)
        with alf_like.record_time("time/gain"), torch.profiler.record_function("gain"):
            return conformance_gain(x)

    return mlp(Model(forward))
