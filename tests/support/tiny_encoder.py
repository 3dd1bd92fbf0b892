"""A tiny BERT with random weights, for tests that must not download."""

import string

import torch
import transformers

MAX_TOKENS = 64
WORDS = ["good", "great", "fine", "bad", "dull", "awful", "the", "film", "was", "very", "not"]


def build_tiny_encoder(folder, words=WORDS):
    """Save it and its tokenizer in `folder`, and return that. Other words are spelled out."""
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters, *string.punctuation]
    tokens += [f"##{letter}" for letter in letters]
    vocab = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    config = transformers.BertConfig(
        vocab_size=len(vocab),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=MAX_TOKENS,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    return str(folder)
