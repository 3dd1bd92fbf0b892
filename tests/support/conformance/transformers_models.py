"""Tiny Hugging Face models with random weights. Nothing is downloaded."""

from conformance.harness import Model, case, tokens
from conformance.layers import as_image

_SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL |= {"intermediate_size": 16, "initializer_range": 0.3}
_TEXT = _SMALL | {"vocab_size": 20}


def model(name, loss, **settings):
    import transformers

    kind = getattr(transformers, name)
    return Model(loss=loss, net=kind(kind.config_class(**settings)))


def classifying(m, x, y):
    return m.net(tokens(x), labels=y).loss


def classifying_padded(m, x, y):
    return m.net(tokens(x), attention_mask=(x.cummin(1).values >= x[:, :1]), labels=y).loss


def continuing(m, x, y):
    return m.net(tokens(x), labels=tokens(x)).loss


def seeing(m, x, y):
    return m.net(as_image(x), labels=y).loss


@case()
def bert():
    return model("BertForSequenceClassification", classifying, num_labels=3, **_TEXT)


@case(ends="eager", saying="reads a tensor's value")  # It asks whether the mask hides anything.
def bert_with_padding():
    return model("BertForSequenceClassification", classifying_padded, num_labels=3, **_TEXT)


@case()
def distilbert():
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 16, "vocab_size": 20}
    return model("DistilBertForSequenceClassification", classifying, num_labels=3, **sizes)


@case()
def roberta():
    return model("RobertaForMaskedLM", continuing, **_TEXT)


@case()
def gpt2():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 20, "n_positions": 8}
    return model("GPT2LMHeadModel", continuing, bos_token_id=0, eos_token_id=0, **sizes)


@case()
def llama():
    return model("LlamaForCausalLM", continuing, num_key_value_heads=1, **_TEXT)


@case()
def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 20}
    return model("T5ForConditionalGeneration", continuing, decoder_start_token_id=0, **sizes)


@case()
def vision_transformer():
    sizes = {"image_size": 8, "patch_size": 4, "num_channels": 1}
    return model("ViTForImageClassification", seeing, num_labels=3, **sizes | _SMALL)


@case()
def resnet():
    sizes = {"num_channels": 1, "embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    return model("ResNetForImageClassification", seeing, num_labels=3, **sizes)
