"""A text classifier on a pretrained Hugging Face encoder."""

import contextlib
import contextvars
import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alf_like import configurable
from alf_like.core.checks import Fraction, PositiveCount
from alf_like.core.errors import ConfigError
from alf_like.core.nest import Nest
from alf_like.networks.encoder import Network

_Files = dict[str, bytes]
# The run's saved files by encoder, and the encoders that have been built so far.
_kept: contextvars.ContextVar[tuple[dict[str, _Files], list[tuple[str, nn.Module, _Files]]]]
_kept = contextvars.ContextVar("kept")


@configurable(denylist=["input_spec", "num_classes"])
class TransformerClassifier(Network):
    """A pretrained `encoder`, the mean over each text's tokens, and a linear `head`.

    Args:
        input_spec: None, which stands for text.
        num_classes: The number of logits.
        encoder: A name on the Hugging Face Hub, or a folder that `save_pretrained` wrote. Only
            a new run reads it, since checkpoints hold its configuration and tokenizer too.
        max_length: Texts are cut to this many tokens, or to the encoder's limit if that is less.
        dropout: The share of features that the head drops in training.
    """

    def __init__(
        self,
        input_spec: Nest,
        num_classes: PositiveCount,
        encoder: str | os.PathLike[str] = "FacebookAI/roberta-base",
        max_length: PositiveCount = 256,
        dropout: Fraction = 0.1,
    ) -> None:
        super().__init__()
        if input_spec is not None:
            raise ConfigError(
                "TransformerClassifier reads text, and the data is not text. Choose another "
                "network, or set `TrainerConfig.data_ctor = @text_table`."
            )
        self.encoder, self._tokenizer = _load(str(encoder))
        self._max_length = min(max_length, _token_limit(self.encoder, self._tokenizer))
        if max_length <= (markers := self._tokenizer.num_special_tokens_to_add()):
            raise ConfigError(
                f"TransformerClassifier.max_length must be above {markers}, the number of tokens "
                f"that '{encoder}' adds to each text, not {max_length}.",
                "TransformerClassifier.max_length",
            )
        self.feature_size: int = self.encoder.config.hidden_size
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.feature_size, num_classes))
        self.train()  # Encoders load in evaluation mode.

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """The inputs of `features` and `forward`: CPU tensors `[B, tokens of the longest text]`."""
        batch = self._tokenizer(
            list(texts),
            padding=True,
            padding_side="right",  # On the left, it would shift the tokens' positions.
            truncation=True,
            max_length=self._max_length,
            return_attention_mask=True,
        )
        return {name: torch.tensor(rows) for name, rows in batch.items()}

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """`[B, feature_size]`: the mean of the last layer over the tokens that are no padding."""
        hidden = self.encoder(**inputs).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1)
        return (hidden * mask).sum(1) / mask.sum(1).clamp(min=1)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The logits, `[B, num_classes]`."""
        return self.head(self.features(inputs))


@contextlib.contextmanager
def _keeping_files(files: dict[str, _Files], root: nn.Module) -> Iterator[None]:
    """Inside the block, an encoder that has `files` is built from them, with random weights.

    The files of any other are added, if its weights are in `root` and so will be saved.
    """
    built: list[tuple[str, nn.Module, _Files]] = []
    token = _kept.set((files, built))
    try:
        yield
    finally:
        _kept.reset(token)
    saved = set(root.parameters())
    unsaved = {name for name, encoder, _ in built if not saved.issuperset(encoder.parameters())}
    files.update({name: own for name, _, own in built if name not in unsaved})


def _load(name: str) -> tuple[Any, Any]:
    """The encoder, without its pooler, and its tokenizer."""
    try:
        import transformers
    except ImportError:
        raise ConfigError(
            "TransformerClassifier needs the 'text' extra. In alf_like's folder, run: "
            'pip install ".[text]"'
        ) from None
    saved, built = _kept.get(({}, []))
    with _quiet(transformers.logging), tempfile.TemporaryDirectory() as folder:
        if name in saved:
            for file_name, content in saved[name].items():
                Path(folder, Path(file_name).name).write_bytes(content)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            encoder = transformers.AutoModel.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return _without_pooler(encoder), tokenizer
        encoder, tokenizer = _pretrained(transformers, os.path.expanduser(name))
        encoder.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
        built.append((name, encoder, {path.name: path.read_bytes() for path in paths}))
    return encoder, tokenizer


def _without_pooler(encoder: Any) -> Any:
    if "add_pooling_layer" in inspect.signature(type(encoder).__init__).parameters:
        encoder.pooler = None
    return encoder


def _pretrained(transformers: Any, name: str) -> tuple[Any, Any]:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise _unusable(name, "the folder has no config.json")
    elif os.path.isabs(name) or name.startswith(".") or name.count("/") > 1:
        raise _unusable(name, "there is no such folder")
    # Or transformers would ask an outside service to convert a model that has only pickles.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        encoder, report = transformers.AutoModel.from_pretrained(
            name,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub, safetensors and tokenizers share no narrower class.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if "file named model.safetensors" in cause:
            cause = (
                "it has no file named model.safetensors, and a .bin file is a pickle, which is "
                "not loaded. If you trust it, convert it with transformers' `save_pretrained`"
            )
        raise _unusable(name, cause) from None
    encoder = _without_pooler(encoder)
    # transformers makes up weights and vocabularies that it does not find.
    if missing := sorted(set(report["missing_keys"]) & dict(encoder.named_parameters()).keys()):
        raise _unusable(name, f"{len(missing)} of its weights are missing, such as {missing[0]}")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise _unusable(name, "its tokenizer's files are missing")
    if encoder.config.is_encoder_decoder or tokenizer.pad_token is None:
        raise _unusable(name, "it has a decoder or no padding token, unlike BERT and its kin")
    return encoder, tokenizer


def _unusable(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"cannot load the encoder '{name}': {cause}. Set TransformerClassifier.encoder to a name "
        "on the Hugging Face Hub, or to a folder with a model in safetensors and its tokenizer.",
        "TransformerClassifier.encoder",
    )


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _token_limit(encoder: Any, tokenizer: Any) -> int:
    positions = getattr(encoder.config, "max_position_embeddings", 0)
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts positions from there.
    return min(tokenizer.model_max_length, positions if positions > 0 else 2**31)
