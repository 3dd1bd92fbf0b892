import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from alf_like.core.errors import ConfigError
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import StepType
from alf_like.networks import EncodingNetwork


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_leaves_become_one_hot_scaled_or_flat_in_key_order():
    spec = {
        "d": (TensorSpec(), TensorSpec((2, 1), "int32")),
        "a": TensorSpec.discrete(3),
        "c": TensorSpec((2,), "uint8"),
        "b": TensorSpec.discrete([2, 3]),
    }
    observation = {
        "c": torch.tensor([[255, 51]], dtype=torch.uint8),
        "b": torch.tensor([[1, 0]]),
        "d": (torch.tensor([-4.0]), torch.tensor([[[7], [8]]], dtype=torch.int32)),
        "a": torch.tensor([2]),
    }
    encoder = EncodingNetwork(spec)
    expected = torch.tensor([[0, 0, 1, 0, 1, 1, 0, 0, 1, 0.2, -4, 7, 8]])
    assert_close(encoder(observation)[0], expected)
    assert encoder.output_size == 13


def test_a_sequence_is_encoded_like_its_steps():
    spec = (TensorSpec((2, 6, 6)), TensorSpec.discrete(4))
    encoder = EncodingNetwork(spec, (8, 5), [(3, 3, 2, 1)])
    images, choices = torch.randn(4, 3, 2, 6, 6), torch.randint(4, (4, 3))
    steps = torch.stack([encoder(step)[0] for step in zip(images, choices)])
    assert_close(encoder((images, choices))[0], steps)


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((9, 7), lambda x: x[:, None]),
        ((3, 9, 7), lambda x: x),
        ((9, 7, 3), lambda x: x.permute(0, 3, 1, 2)),
        ((9, 9, 1), lambda x: x.permute(0, 3, 1, 2)),
        ((4, 3, 9, 7), lambda x: x.flatten(1, 2)),
        ((4, 9, 7, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
        ((17, 5, 5), lambda x: x),
        ((5, 5, 17), lambda x: x.permute(0, 3, 1, 2)),
    ],
)
def test_convolutions_slide_over_height_and_width_in_any_layout(shape, to_channels_first):
    encoder = EncodingNetwork(TensorSpec(shape, "uint8"), conv_layer_params=[(2, 3, 2, 1)])
    images = torch.randint(256, (2, *shape), dtype=torch.uint8)
    weight, bias = encoder.parameters()
    expected = functional.conv2d(to_channels_first(images) / 255, weight, bias, 2, 1).relu()
    assert_close(encoder(images)[0], expected.flatten(1))


@pytest.mark.parametrize(
    ("shape", "layers", "message"),
    [
        ((4,), [(2, 3, 1)], "no observation is an image"),
        ((8, 8), [(2, 3)], "filters, kernel_size, stride"),
        ((8, 8), [(2, 3, 0)], "all positive"),
        ((8, 8), [(2, 5, 2), (2, 3, 1)], r"to nothing at \(2, 3, 1\)"),
    ],
)
def test_unusable_convolutions_are_refused(shape, layers, message):
    with pytest.raises(ConfigError, match=message):
        EncodingNetwork(TensorSpec(shape), conv_layer_params=layers)


def test_lstm_resets_at_first_steps_only_whether_stepped_or_given_a_sequence():
    encoder = EncodingNetwork(TensorSpec((3,)), (6,), lstm_hidden_size=4)
    inputs, step_type = torch.randn(7, 2, 3), torch.full((7, 2), StepType.MID)
    step_type[2, 0], step_type[3, 0] = StepType.LAST, StepType.FIRST
    start = (torch.randn(2, 4), torch.randn(2, 4))
    outputs, final = encoder(inputs, start, step_type)

    state, stepped = start, []
    for step_inputs, step_types in zip(inputs, step_type):
        output, state = encoder(step_inputs, state, step_types)
        stepped.append(output)
    assert_close((torch.stack(stepped), state), (outputs, final))

    unbroken, fresh = encoder(inputs, start)[0], encoder(inputs[3:], encoder.initial_state(2))[0]
    assert_close(outputs[:, 1], unbroken[:, 1])
    assert_close(outputs[:, 0], torch.cat([unbroken[:3, 0], fresh[:, 0]]))
    assert not torch.allclose(unbroken[3:], fresh)


@pytest.mark.parametrize(
    ("spec", "num_convolutions"),
    [
        (TensorSpec((4, 84, 84), "uint8"), 3),
        (TensorSpec((210, 160, 3), "uint8"), 3),
        (TensorSpec((36, 36), "uint8"), 3),
        (TensorSpec((3, 18, 30)), 2),
        (TensorSpec((10, 10, 4), "bool"), 1),
        (TensorSpec.discrete(torch.full((8, 8, 2), 2).numpy()), 1),
        (TensorSpec.discrete(torch.full((8, 8, 2), 5).numpy()), 0),
        (TensorSpec((4, 128), "uint8"), 0),
        (TensorSpec((16, 17)), 0),
        (TensorSpec((4, 3, 3)), 0),
    ],
)
def test_images_get_convolutions_by_default_also_in_a_dictionary(spec, num_convolutions):
    def count(encoder):
        return sum(isinstance(module, torch.nn.Conv2d) for module in encoder.modules())

    specs = {"leaf": spec, "vector": TensorSpec((2,))}
    encoder = EncodingNetwork(specs, (5,))
    assert count(encoder) == num_convolutions
    assert encoder({key: s.zeros(2, 3) for key, s in specs.items()})[0].shape == (2, 3, 5)
    assert count(EncodingNetwork(specs, conv_layer_params=())) == 0


def test_gru_matches_torchs_own_over_a_sequence():
    encoder, peer = EncodingNetwork(TensorSpec((3,)), gru_hidden_size=4), torch.nn.GRU(3, 4)
    peer.load_state_dict({f"{name}_l0": value for name, value in encoder.gru.state_dict().items()})
    sequence = torch.randn(6, 2, 3)
    assert_close(encoder(sequence, encoder.initial_state(2))[0], peer(sequence)[0])
