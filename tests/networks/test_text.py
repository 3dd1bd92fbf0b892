import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from tiny_encoder import MAX_TOKENS, build_tiny_encoder

from alf_like import ConfigError, TensorSpec
from alf_like.networks.text import TransformerClassifier

TEXTS = ["good", "the film was not very good", "dull film"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def copy(folder):
    return Path(shutil.copytree(folder, "copy"))


def test_padding_does_not_change_a_texts_logits(folder):
    network = TransformerClassifier(None, 3, folder).eval()
    together = network(network.tokenize(TEXTS))
    alone = torch.cat([network(network.tokenize([text])) for text in TEXTS])
    torch.testing.assert_close(together, alone)
    assert not torch.allclose(together[0], together[2], atol=1e-3)
    features = network.features(network.tokenize(TEXTS))
    assert features.shape == (3, network.feature_size)
    assert torch.equal(network.head(features), together)


def test_a_batch_is_as_long_as_its_longest_text_up_to_the_limits(folder):
    network = TransformerClassifier(None, 2, folder, max_length=1000)
    assert network.tokenize(TEXTS)["input_ids"].shape == (3, 8)
    assert network.tokenize(["good " * 500])["input_ids"].shape == (1, MAX_TOKENS)
    short = TransformerClassifier(None, 2, folder, max_length=5)
    assert short.tokenize(TEXTS)["input_ids"].shape == (3, 5)
    with pytest.raises(ConfigError, match="max_length must be above 2"):
        TransformerClassifier(None, 2, folder, max_length=2)


def test_robertas_limit_allows_for_its_position_offset(copy):
    config = transformers.RobertaConfig(
        vocab_size=200,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        max_position_embeddings=20,
    )
    transformers.RobertaModel(config, add_pooling_layer=False).save_pretrained(copy)
    network = TransformerClassifier(None, 2, copy)
    inputs = network.tokenize(["good " * 50])
    assert inputs["input_ids"].shape == (1, 18)
    assert network(inputs).shape == (1, 2)


def test_it_loads_quietly_with_every_parameter_ready_to_train(copy, capfd):
    saved = transformers.AutoModel.from_pretrained(copy).half()
    saved.save_pretrained(copy)
    capfd.readouterr()
    network = TransformerClassifier(None, 2, copy)
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.is_progress_bar_enabled()
    assert all(module.training for module in network.modules())
    weights = network.encoder.get_input_embeddings().weight
    torch.testing.assert_close(weights, saved.get_input_embeddings().weight.float())
    network(network.tokenize(TEXTS)).sum().backward()
    assert [name for name, p in network.named_parameters() if p.grad is None] == []


def _pickle_weights(folder):
    weights = transformers.AutoModel.from_pretrained(folder).state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def _ask_for_more_layers(folder):
    transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2).save_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer's files are missing"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "header"),
        (_pickle_weights, "no file named model.safetensors"),
        (_ask_for_more_layers, "16 of its weights are missing"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_bad_folder_is_refused_in_one_line(copy, damage, cause):
    damage(copy)
    with pytest.raises(ConfigError, match=cause) as caught:
        TransformerClassifier(None, 2, "./copy")
    assert "\n" not in caught.value.message
    assert caught.value.parameter == "TransformerClassifier.encoder"


def test_an_unknown_name_is_refused_in_one_line(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="cannot load the encoder 'no/such'") as caught:
        TransformerClassifier(None, 2, "no/such")
    assert "\n" not in caught.value.message


def test_a_missing_extra_gives_the_pip_line(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[text\]"'):
        TransformerClassifier(None, 2, folder)


def test_data_that_is_not_text_is_refused(folder):
    with pytest.raises(ConfigError, match="the data is not text"):
        TransformerClassifier(TensorSpec((4,)), 2, folder)


def test_no_outside_service_is_asked_to_convert_a_model_on_the_hub(folder, monkeypatch):
    """The Hub is a stand-in, which has the configuration and no safetensors."""
    asked, load = [], transformers.BertModel.from_pretrained
    config = transformers.AutoConfig.from_pretrained(folder)
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, stand_in in {
        "is_offline_mode": lambda: False,
        "cached_file": lambda *arguments, **options: None,
        "auto_conversion": lambda name, **options: (asked.append(name), "main", False),
    }.items():
        monkeypatch.setattr(sys.modules["transformers.modeling_utils"], name, stand_in)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", partial(load, config=config))
    with pytest.raises(ConfigError, match=r"\.bin file is a pickle.*save_pretrained"):
        TransformerClassifier(None, 2, "only/pickles")
    assert asked == []
