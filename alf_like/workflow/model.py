"""`alf_like.load_model`."""

import os
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch

from alf_like._capture.guard.python_state import leaving_no_trace
from alf_like._config import gin_session
from alf_like._runtime.inference import predicted
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core import summary
from alf_like.core._streams import derive_seed
from alf_like.core.batch import Prediction
from alf_like.core.errors import ConfigError
from alf_like.core.nest import map_structure
from alf_like.core.specs import is_superpixel_graph
from alf_like.data.samples import DataFormat
from alf_like.data.sources._punctuation import made_plain
from alf_like.workflow._arguments import from_arguments
from alf_like.workflow._loading import Loaded, loaded_run
from alf_like.workflow._model_inputs import Inputs, model_inputs


class Model:
    """A trained classifier or regressor, from raw inputs to answers.

    `inputs` is a list of image paths or PIL images, a list of texts, or an array (or a nest of
    them) with a row for each sample. `options`, such as `num_particles`, go to the algorithm's
    `predict`. Every call meets the same ensemble.

    Attributes:
        algorithm: The algorithm, with its weights.
        class_names: The classes, in the order of `probabilities`. None for regression.
        iteration: The epoch of the checkpoint.
    """

    def __init__(self, loaded: Loaded) -> None:
        agent, record = loaded.agent, loaded.record
        self._agent = agent
        self._format: DataFormat = agent.interface
        self.algorithm = cast(SupervisedAlgorithm, agent.algorithm)
        self.class_names = self._format.class_names
        self.iteration = loaded.iteration
        self._bindings = gin_session.keeping_bindings()
        self._batch_size = loaded.config.mini_batch_size
        self._seed = derive_seed(record.seed, "evaluation", loaded.iteration)
        values = gin_session.plain_values(record.default_bindings() + record.configuration())
        self._makes_plain = bool(values.get("text_table.plain_punctuation"))
        self._table_settings: dict[str, str] = {
            key.rpartition(".")[2]: value
            for key, value in values.items()
            if key.rpartition("/")[2].startswith("text_table.") and isinstance(value, str)
        }

    def predict(self, inputs: Any, **options: Any) -> list[str] | np.ndarray:
        """The name of each input's class or, for regression, an array of the values."""
        answer = self._answer(inputs, options)
        if self.class_names is None:
            return answer.output.float().numpy()
        return [self.class_names[number] for number in answer.classes().tolist()]

    def probabilities(self, inputs: Any, **options: Any) -> np.ndarray:
        """`[N, C]`, in the order of `class_names`."""
        if self.class_names is None:
            raise ConfigError("this model regresses, so it has no classes. Use `predict`.")
        return self._answer(inputs, options).output.float().softmax(-1).numpy()

    def uncertainty(self, inputs: Any, **options: Any) -> np.ndarray | None:
        """`[N]`, larger where the algorithm knows less. None if it gives no uncertainty."""
        values = self._answer(inputs, options).uncertainty
        return None if values is None else values.float().numpy()

    def _answer(self, given: Any, options: dict[str, Any]) -> Prediction:
        if answers := list(self._answers(self._inputs(given), **options)):
            return map_structure(lambda *batches: torch.cat(batches), *answers)
        shape = (len(self.class_names),) if self.class_names else self._format.target_shape
        return Prediction(torch.zeros(0, *shape), torch.zeros(0))

    def _inputs(self, given: Any) -> Inputs:
        return model_inputs(given, self._format, strips_texts=bool(self._table_settings))

    def _answers(self, inputs: Inputs, /, **options: Any) -> Iterator[Prediction]:
        agent, seed = self._agent, self._seed
        for start in range(0, inputs.size, self._batch_size):
            with self._bindings():  # The run's rules say how an image is read.
                batch = inputs.take(slice(start, start + self._batch_size))
            batch = list(map(made_plain, batch)) if self._makes_plain else batch
            with self._bindings(), summary._recording_to(None), leaving_no_trace(agent, seed):
                answer = predicted(self.algorithm, batch, agent.device, seed, **options)
            yield answer


def load_model(
    root_dir: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    *,
    algorithm: Callable[..., Any] | None = None,
) -> Any:
    """The `Model` of a supervised run, or the `Segmenter` of a segmentation run.

    `checkpoint` is `"latest"`, `"best"` or an iteration. Unset, it is the best if the run has one,
    and otherwise the latest. If the `algorithm` has parts that cannot be imported, pass it as you
    did to `train`.
    """
    given = from_arguments(algorithm, None, None, {})
    with loaded_run(root_dir, checkpoint, supervised=True, given=given) as loaded:
        if not is_superpixel_graph(loaded.input_spec):
            return Model(loaded)
        from alf_like._segmentation.segmenter import Segmenter  # It needs an extra.

        return Segmenter(loaded)
