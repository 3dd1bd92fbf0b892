from pathlib import Path

import gin
import numpy as np
import pytest
import runs
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import alf_like
from alf_like import ConfigError, TensorSpec
from alf_like.algorithms.regressor import Regressor
from alf_like.core.batch import Batch
from alf_like.data.sources.arrays import arrays
from alf_like.data.sources.datasets import torch_dataset

WEIGHTS = torch.tensor([[2.0, 0.0], [-3e4, 1e-3], [0.0, 0.0]])
LINEAR = """TrainerConfig.algorithm_ctor = @Regressor
    TrainerConfig.data_ctor = @houses
    TrainerConfig.mini_batch_size = 64
    Regressor.model_ctor = @linear_model
    Regressor.optimizer = @SGD()
    SGD.lr = 0.3
"""


def rows(count, seed):
    """Columns of very different sizes, of which the last is constant."""
    normal = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return normal * torch.tensor([1e3, 1e-2, 0]) + torch.tensor([5e3, 1, 7])


@alf_like.configurable
def houses(columns=(0, 1), seed=0):
    """The test samples lie elsewhere, and their targets are off by 10."""
    train, test = rows(150, seed), rows(20, 9) + torch.tensor([4e3, 0, 0])
    return torch_dataset(
        TensorDataset(train, (train @ WEIGHTS)[:, columns]),
        validation=TensorDataset(test, (test @ WEIGHTS)[:, columns]),
        test=TensorDataset(test, (test @ WEIGHTS)[:, columns] + 10),
    )


@alf_like.configurable
def linear_model(input_spec, num_outputs):
    return nn.Linear(input_spec.numel, num_outputs)


@pytest.mark.parametrize("columns", [0, (0,), (0, 1)], ids=str)
def test_a_linear_map_is_found_whatever_the_units(columns):
    run = runs.train("run", f"{LINEAR}houses.columns = {columns}", num_iterations=20, evaluate=True)
    model, new = alf_like.load_model("run", "latest"), rows(5, 3)
    assert_close(torch.tensor(model.predict(new)), (new @ WEIGHTS)[:, columns], rtol=1e-4, atol=0)
    assert run.eval["eval/test_loss"] == pytest.approx(100, rel=0.01)
    train, kept = rows(150, 0), model.algorithm
    assert_close(kept.inputs[0].mean, train.mean(0))
    assert_close(kept.inputs[0].std[:2], train.std(0, correction=0)[:2])
    assert_close(kept.targets.std, (train @ WEIGHTS)[:, columns].std(0, correction=0))


def test_the_gradient_is_that_of_standardised_errors_and_the_value_is_in_the_targets_units():
    inputs = rows(20, 0)[:, :2]
    targets = inputs.square()
    regressor = Regressor(TensorSpec((2,)), TensorSpec((2,)), lambda: nn.Linear(2, 2))
    regressor.observe_training_data(map(Batch, inputs.split(7), targets.split(7)))
    (loss,) = regressor.train_step(Batch(inputs, targets)).loss.values()
    x, y = ((v - v.mean(0)) / v.std(0, correction=0) for v in (inputs, targets))
    plain, weight = nn.functional.mse_loss(regressor.model(x), y), regressor.model.weight
    gradients = (torch.autograd.grad(value, weight) for value in (loss.mean(), plain))
    assert_close(*gradients, rtol=1e-3, atol=1e-4)
    errors = regressor.predict(inputs).output - targets
    assert_close(loss, errors.square().mean(1), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("shape", "axes"), [((3, 8, 8), (0, 2, 3)), ((8, 8, 3), (0, 1, 2))])
def test_an_image_is_standardised_by_channel(shape, axes):
    images = torch.randint(256, (6, *shape), dtype=torch.uint8)
    regressor = Regressor(TensorSpec(shape, "uint8"), TensorSpec())
    regressor.observe_training_data(map(Batch, images.split(4), torch.rand(6).split(4)))
    assert_close(regressor.inputs[0].std.flatten(), images.float().std(axes, correction=0))
    assert regressor.predict(images).output.shape == (6,)


def test_columns_that_float32_blurs_are_named(caplog):
    spans = torch.tensor([1, 60, 1000, 1e7, 0]) * torch.linspace(0, 1, 50).double()[:, None]
    inputs = (spans + torch.tensor([0, 1.7e9, 1.7e9, 1.7e9, 7])).float()
    Regressor(TensorSpec((5,)), TensorSpec()).observe_training_data([Batch(inputs, inputs[:, 0])])
    (message,) = caplog.messages
    assert "columns [1, 2] of the inputs are too large" in message


def test_a_loss_that_is_reduced_is_refused():
    regressor = Regressor(TensorSpec((2,)), TensorSpec(), loss_fn=nn.L1Loss())
    with pytest.raises(ConfigError, match=r"Regressor\.loss_fn.*reduction='none'"):
        regressor.train_step(Batch(torch.zeros(4, 2), torch.zeros(4)))


@alf_like.configurable
def of_width(width, num_outputs):
    return nn.Linear(width, num_outputs)


@pytest.mark.parametrize(
    "ctor",
    [
        lambda spec: nn.Linear(spec.numel, 1),
        lambda space, num_outputs: nn.Linear(space.numel, num_outputs),
        lambda num_species=3: nn.Linear(num_species, 1),
        lambda: nn.LazyLinear(1),
        of_width,
    ],
)
def test_a_model_is_built_as_a_trunk_is(ctor):
    gin.bind_parameter("of_width.width", 3)
    try:
        assert Regressor(TensorSpec((3,)), TensorSpec(), ctor).model.weight.shape == (1, 3)
    finally:
        gin.clear_config()


def test_initial_weights_bring_their_statistics_along():
    runs.train("first", LINEAR, num_iterations=1)
    more = "houses.seed = 1\nInitialWeights.root_dir = 'first'"
    runs.train("second", LINEAR + more, num_iterations=1, initial_weights="@InitialWeights()")
    assert_close(runs.saved("second")["weights"]["inputs.0.mean"], rows(150, 0).mean(0))


@alf_like.configurable
def as_arrays(gap=None, dtype="float64"):
    inputs = rows(40, 0)
    targets = (inputs @ WEIGHTS).numpy().astype(dtype)
    if gap is None:
        return arrays(inputs.numpy(), targets[:, 0] if dtype == "int64" else targets)
    (inputs if gap == "inputs" else targets)[10:, 1] = np.nan
    return TensorDataset(inputs, torch.tensor(targets))


def test_arrays_are_predicted_by_the_command_and_by_an_exported_file():
    text = "TrainerConfig.algorithm_ctor = @Regressor\nTrainerConfig.data_ctor = @as_arrays"
    runs.train("run", text, num_iterations=1)
    np.save("new.npy", new := rows(3, 1))
    expected = alf_like.load_model("run").predict(new)
    runs.call("predict", "--root_dir=run", "--input=new.npy", "--output=new.csv")
    header, *lines = Path("new.csv").read_text().splitlines()
    assert header == "row,value_0,value_1"
    assert np.loadtxt(lines, delimiter=",")[:, 1:] == pytest.approx(expected)
    runs.call("export", "--root_dir=run", "--output=model.pt2")
    assert torch.export.load("model.pt2").module()(new)[0].numpy() == pytest.approx(expected)


@alf_like.configurable
def too_wide():
    return nn.Linear(3, 5)


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("as_arrays.gap = 'inputs'", "training samples hold NaN"),
        ("as_arrays.gap = 'targets'", r"(?s)target of sample 1\d is .*nan"),
        ("as_arrays.dtype = 'int64'", "give them as floats"),
        ("TrainerConfig.data_ctor = @digits", r"targets\.float\(\)"),
        ("Regressor.model_ctor = @too_wide", r"Regressor\.model_ctor .* must return \(batch, 2\)"),
        ("Regressor.model_ctor = @too_wide()", "Regressor.model_ctor must build an nn.Module"),
    ],
)
def test_bad_input_is_refused(binding, message):
    text = "TrainerConfig.algorithm_ctor = @Regressor\nTrainerConfig.data_ctor = @as_arrays"
    with pytest.raises(ConfigError, match=message):
        runs.train("run", f"{text}\n{binding}", num_iterations=1)
