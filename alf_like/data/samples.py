"""What a source of supervised data gives to a trainer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import optree
from torch import Tensor

from alf_like.core.nest import Nest
from alf_like.core.specs import TensorSpec

Indices = np.ndarray[Any, Any]


class Samples:
    """Numbered samples that are read a batch at a time.

    Attributes:
        labels: Each sample's class, if there are classes and they are known without reading.
        is_random: Whether `take` may draw from the global random streams, as augmentation does.
    """

    labels: Indices | None = None
    is_random = False

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, indices: Indices) -> tuple[Nest, Tensor | None]:
        """The inputs and the targets, `[B, ...]`. Texts come as a list of `str`."""
        raise NotImplementedError

    def keys(self) -> Sequence[str]:
        """A name for each sample that outlasts changes to the others, so that splits do too."""
        return [str(index) for index in range(len(self))]

    def _digest(self) -> str | None:
        """Of what the samples hold, where that is quicker to get than by `take`."""
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class DataFormat:
    """What the samples look like. Its fields are plain data, saved with the model.

    Attributes:
        kind: How `predict` reads new inputs. An image is uint8 `[C, H, W]`.
        inputs: `[dtype, shape]`, or a dictionary or tuple of such lists. None for text.
        class_names: The classes, whose numbers are the int64 targets. None for regression.
        target_shape: That of a regression's float32 target.
        num_samples: How many there are to train on. The trainer fills it in.
        pretrained: By the name of a pretrained text encoder, the files of its tokenizer and its
            configuration. Building the model fills them in.
    """

    kind: Literal["image", "text", "array"]
    inputs: Nest
    class_names: tuple[str, ...] | None
    target_shape: tuple[int, ...] = ()
    num_samples: int = 0
    pretrained: dict[str, dict[str, bytes]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def input_spec(self) -> Nest:
        return optree.tree_map(
            lambda leaf: TensorSpec(tuple(leaf[1]), leaf[0]),
            self.inputs,
            is_leaf=lambda node: isinstance(node, list),
        )

    @property
    def target_spec(self) -> TensorSpec:
        if self.class_names is None:
            return TensorSpec(self.target_shape)
        return TensorSpec.discrete(len(self.class_names))


@dataclasses.dataclass(frozen=True)
class Data:
    """What `TrainerConfig.data_ctor` gives. `split_data` makes the splits that are missing."""

    format: DataFormat
    train: Samples
    validation: Samples | None = None
    test: Samples | None = None
    unlabeled: Samples | None = None
