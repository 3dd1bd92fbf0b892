import copy

import pytest
import runs
import suite
import torch
from torch import nn
from torch.nn import functional

from alf_like.algorithms.classifier import Classifier
from alf_like.algorithms.regularizers import (
    ConditionalDecoder,
    CutMix,
    VirtualAdversarialLoss,
    _beta_quantiles,
)
from alf_like.core.batch import Batch
from alf_like.core.errors import ConfigError
from alf_like.core.specs import TensorSpec
from alf_like.networks.classifiers import MLP, ResNet

CLASSES = TensorSpec.discrete(3)
IMAGE = TensorSpec((1, 6, 6))
EVERYTHING = """
    TrainerConfig.algorithm_ctor = @Classifier
    TrainerConfig.data_ctor = @digits
    TrainerConfig.mini_batch_size = 10
    split_data.max_samples = 100
    split_data.num_labels = 20
    ResNet.channels = (4,)
    Classifier.optimizer = @SGD()
    Classifier.label_smoothing = 0.1
    Classifier.random_shift = 1
    Classifier.cutmix = @CutMix()
    Classifier.vat = @VirtualAdversarialLoss()
    Classifier.decoder_ctor = @ConditionalDecoder
    CutMix.alpha = 0.5
    CutMix.probability = @LinearScheduler()
    VirtualAdversarialLoss.weight = @LinearScheduler()
    LinearScheduler.progress_type = 'percent'
    LinearScheduler.schedule = [(0, 1), (1, 0.2)]
"""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def everything():
    return {
        "cutmix": CutMix(),
        "vat": VirtualAdversarialLoss(),
        "decoder_ctor": ConditionalDecoder,
        "random_shift": 1,
    }


def random_batch(shape=IMAGE.shape, size=5):
    return Batch(torch.rand(size, *shape), torch.randint(3, (size,)), torch.rand(7, *shape))


class Spy(nn.Module):
    def __init__(self, input_spec, num_classes):
        super().__init__()
        self.spec, self.seen = input_spec, []
        self.linear = nn.Linear(input_spec.numel, num_classes)

    def forward(self, inputs):
        self.seen.append(inputs)
        return self.linear(inputs.flatten(1))


def test_the_loss_is_torchs_smoothed_cross_entropy():
    algorithm, batch = Classifier(IMAGE, CLASSES, MLP, label_smoothing=0.2), random_batch(size=20)
    info, logits = algorithm.train_step(batch), algorithm.predict(batch.inputs).output
    loss = functional.cross_entropy(logits, batch.targets, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(info.loss, {"cross_entropy": loss})
    assert torch.equal(info.extra["accuracy"].bool(), logits.argmax(-1) == batch.targets)


def test_the_default_model_suits_the_input():
    assert isinstance(Classifier(IMAGE, CLASSES).model, ResNet)
    algorithm = Classifier({"a": TensorSpec((4,)), "b": TensorSpec((2, 2), "uint8")}, CLASSES)
    inputs = {"a": torch.rand(5, 4), "b": torch.ones(5, 2, 2, dtype=torch.uint8)}
    expected = algorithm.model({"a": inputs["a"], "b": torch.full((5, 2, 2), 1 / 255)})
    torch.testing.assert_close(algorithm.predict(inputs).output, expected)


def test_a_model_is_told_of_and_given_bytes_as_floats():
    algorithm = Classifier(TensorSpec((2,), "uint8"), CLASSES, Spy)
    inputs = torch.tensor([[51, 255]], dtype=torch.uint8)
    algorithm.predict(inputs)
    algorithm.train_step(Batch(inputs, torch.tensor([0])))
    assert algorithm.model.spec.dtype == "float32"
    torch.testing.assert_close(algorithm.model.seen, [torch.tensor([[0.2, 1.0]])] * 2)


def test_text_goes_through_the_models_tokenizer():
    class Lengths(nn.Linear):
        def __init__(self):
            super().__init__(1, 3)

        def tokenize(self, texts):
            return torch.tensor([[float(len(text))] for text in texts])

    assert Classifier(None, CLASSES, Lengths).prepare_inputs(["a", "abc"]).tolist() == [[1], [3]]


@pytest.mark.parametrize("shape", [(3, 2, 2), (3, 70, 37), (11, 9, 3)])
def test_every_weight_learns_from_a_single_image_of_any_shape(shape):
    algorithm = Classifier(TensorSpec(shape), CLASSES, **everything())
    losses = algorithm.train_step(random_batch(shape, size=1)).loss
    sum(loss.mean() for loss in losses.values()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in algorithm.parameters())


def test_random_shift_makes_every_move_up_to_its_limit_and_only_in_training():
    algorithm = Classifier(TensorSpec((1, 7, 9)), CLASSES, Spy, random_shift=2)
    dots = torch.zeros(400, 1, 7, 9)
    dots[..., 3, 4] = 1
    algorithm.train_step(Batch(dots, torch.zeros(400, dtype=torch.int64)))
    algorithm.predict(dots)
    trained, predicted = algorithm.model.seen
    places = trained.nonzero()[:, 2:].tolist()
    assert len(places) == 400 and torch.equal(predicted, dots)
    assert set(map(tuple, places)) == {(y, x) for y in range(1, 6) for x in range(2, 7)}


@pytest.mark.parametrize("shape", [(3, 5, 8), (5, 8, 3), (5, 8)])
def test_cutmix_weighs_labels_by_the_pixels_of_each_image(shape):
    images = torch.arange(50).reshape(-1, *[1] * len(shape)).expand(50, *shape)
    mixed, labels = CutMix(probability=1)(images.float(), torch.eye(50))
    shares = functional.one_hot(mixed.long().flatten(1), 50).float().mean(1)
    torch.testing.assert_close(labels, shares)
    assert (labels.diagonal() < 1).sum() > 40
    if 3 in shape:
        assert not mixed.diff(dim=shape.index(3) + 1).any()


def test_cutmix_boxes_have_the_expected_clipped_area():
    # A box of side s keeps s - s^2 / 4 of each side. With s^2 uniform, its square averages 77/240.
    _, labels = CutMix(probability=0.5)(torch.zeros(1500, 1, 16, 16), torch.eye(1500))
    assert 1 - labels.diagonal().mean() == pytest.approx(0.5 * 77 / 240, abs=0.015)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1, 4, 500])
def test_areas_follow_the_beta_distribution(alpha):
    areas, beta = _beta_quantiles(alpha), torch.distributions.Beta(float(alpha), float(alpha))
    assert areas.mean() == pytest.approx(0.5, abs=1e-3)
    assert areas.var() == pytest.approx(beta.variance.item(), rel=0.01)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_vat_finds_the_normal_of_a_linear_boundary_despite_dropout_and_bfloat16(is_mixed):
    linear, inputs = nn.Linear(200, 2), torch.rand(30, 200)
    model, seen = nn.Sequential(nn.Dropout(0.5), linear), []
    model.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
        loss = VirtualAdversarialLoss(epsilon=2, weight=3)(model, inputs)
    normal = functional.normalize(linear.weight[0] - linear.weight[1], dim=0).detach()
    lengths = (seen[-1] - inputs) @ normal
    torch.testing.assert_close(lengths.abs(), torch.full((30,), 2.0), rtol=1e-3, atol=0)
    moved = linear(inputs + lengths.unsqueeze(1) * normal).log_softmax(-1)
    expected = 3 * functional.kl_div(
        moved, linear(inputs).softmax(-1).detach(), reduction="batchmean"
    )
    tolerance = 0.05 if is_mixed else 1e-3
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    ours, theirs = (torch.autograd.grad(value, linear.weight)[0] for value in (loss, expected))
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    assert model[0].training


@pytest.mark.parametrize("margin", [60.0, 1000.0])
def test_vat_stays_finite_where_the_model_is_certain(margin):
    model = nn.Linear(4, 2)
    model.bias.data = torch.tensor([margin, 0])
    assert VirtualAdversarialLoss()(model, torch.rand(5, 4)).abs() < 1e-6


def test_vat_sees_labelled_and_unlabelled_inputs_unmixed():
    switches = {"vat": VirtualAdversarialLoss(), "cutmix": CutMix(probability=1)}
    algorithm, batch = Classifier(IMAGE, CLASSES, Spy, **switches), random_batch()
    algorithm.train_step(batch)
    assert algorithm.uses_unlabeled and not Classifier(IMAGE, CLASSES).uses_unlabeled
    assert torch.equal(algorithm.model.seen[1], torch.cat([batch.inputs, batch.unlabeled]))


def test_only_the_labelled_pass_moves_batch_norm_statistics():
    switches = {"vat": VirtualAdversarialLoss(), "decoder_ctor": ConditionalDecoder}
    algorithm, batch = Classifier(IMAGE, CLASSES, **switches), random_batch()
    plain = copy.deepcopy(algorithm.model)
    plain(batch.inputs)
    algorithm.train_step(batch)
    suite.assert_equal_trees(algorithm.model.state_dict(), plain.state_dict())


def test_the_decoders_losses_are_those_of_its_definition():
    model, batch = MLP(IMAGE, 3), random_batch()
    weights = {"reconstruction_weight": 2, "class_weight": 3, "latent_weight": 5}
    decoder = ConditionalDecoder(IMAGE, model.feature_size, 3, **weights)
    features, labels = model.features(batch.inputs), torch.eye(3)
    torch.manual_seed(1)
    losses = decoder(model, batch.inputs, features, labels[batch.targets])
    torch.manual_seed(1)
    others, latent = torch.randint(3, (5,)), decoder.to_latent(features)
    rebuilt, other = (decoder.decode(latent, labels[y]) for y in (batch.targets, others))
    drift = decoder.to_latent(model.features(other)) - latent
    expected = {
        "reconstruction": 2 * (rebuilt - batch.inputs).abs().mean((1, 2, 3)),
        "decoded_class": 3 * functional.cross_entropy(model(other), others, reduction="none"),
        "decoded_latent": 5 * drift.abs().mean(1),
    }
    torch.testing.assert_close(losses, expected)


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        (IMAGE, {"target_spec": TensorSpec()}, "one class for each sample"),
        (None, {"vat": VirtualAdversarialLoss()}, "Classifier.vat .* is text"),
        (TensorSpec((4,), "int64"), {"vat": VirtualAdversarialLoss()}, "floats or bytes"),
        (TensorSpec((4,)), {"cutmix": CutMix()}, "Classifier.cutmix is for images"),
        (TensorSpec((4,)), {"random_shift": 1}, "Classifier.random_shift is for images"),
        (TensorSpec((4,)), {"model_ctor": ResNet}, "three axes"),
        (None, {"model_ctor": MLP}, "TransformerClassifier"),
        (IMAGE, {"model_ctor": nn.Flatten()}, "without parentheses"),
        (IMAGE, {"model_ctor": nn.Flatten}, r"\(batch, 3\).*\(5, 36\)"),
        (IMAGE, {"model_ctor": Spy, "decoder_ctor": ConditionalDecoder}, "no `features`"),
    ],
)
def test_what_does_not_fit_is_refused(spec, arguments, message):
    with pytest.raises(ConfigError, match=message):
        Classifier(spec, **{"target_spec": CLASSES} | arguments).train_step(random_batch())


def test_eager_equals_compiled_with_everything_on():
    suite.assert_paths_agree(EVERYTHING, iterations=3, tolerance=1e-4)
    names = ("cross_entropy", "vat", "reconstruction", "decoded_class", "decoded_latent")
    assert {f"loss/{name}" for name in names} <= runs.events("compiled/train").keys()


def test_everything_trains_in_mixed_precision():
    for root in ("full", "mixed"):
        runs.train(root, EVERYTHING, num_iterations=1, enable_amp=root == "mixed")
    full, mixed = (runs.events(f"{root}/train") for root in ("full", "mixed"))
    for tag in ("loss/cross_entropy", "loss/vat", "loss/reconstruction"):
        assert 0 < abs(mixed[tag][-1][1] / full[tag][-1][1] - 1) < 0.25, tag
