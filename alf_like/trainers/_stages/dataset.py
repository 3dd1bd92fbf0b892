"""A run's supervised data: read, split, and checked against what a checkpoint was trained on."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alf_like._config import gin_session
from alf_like._process.lifetime import describe_error
from alf_like._runtime.agent import saved_interface
from alf_like._runtime.inference import prepared_batch
from alf_like._storage.checkpoints import CheckpointStore
from alf_like._storage.record import Change, refuse
from alf_like.algorithms.supervised import SupervisedAlgorithm
from alf_like.core._plain import decode, encode
from alf_like.core._streams import derive_seed, isolated_streams
from alf_like.core.batch import Batch
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.data._digests import digests
from alf_like.data._loading.epochs import Epochs
from alf_like.data._loading.fetcher import Fetcher, Job
from alf_like.data.samples import Data, Samples
from alf_like.data.sources.datasets import as_data
from alf_like.data.splits import _SPLITS, fingerprint, split_data
from alf_like.trainers._session import Session


def _splits(data: Data) -> dict[str, Samples]:
    return {name: getattr(data, name) for name in _SPLITS if getattr(data, name)}


def _saved_pretrained(root: Path) -> dict[str, dict[str, bytes]]:
    """Whatever is wrong with the checkpoints, the resume will say."""
    with contextlib.suppress(ConfigError):
        return getattr(
            saved_interface(CheckpointStore(root).read_policy("latest")[1]), "pretrained", {}
        )
    return {}


class Dataset:
    def __init__(self, session: Session) -> None:
        config = session.config
        if config.data_ctor is None:
            raise ConfigError(
                "supervised training needs data. Set TrainerConfig.data_ctor, for example to "
                "@image_folder or @text_table.",
                "TrainerConfig.data_ctor",
            )
        earlier_calls = gin_session.calls()
        with isolated_streams(seed=0):  # Every seed of a run gets the same data.
            self.data = data = split_data(given := as_data(config.data_ctor()))
        files = _saved_pretrained(session.root) if data.format.kind == "text" else {}
        self.format = dataclasses.replace(
            data.format, num_samples=len(data.train), pretrained=files
        )
        self._observers: list[SupervisedAlgorithm] = []
        self._selectors = {name for _, name in gin_session.calls().keys() - earlier_calls.keys()}
        sources = _splits(data)
        self.fetcher = Fetcher(sources, config.num_loader_workers, config.loader_timeout)
        session.callback(self.fetcher.close)
        self.fetch = functools.partial(self.fetcher.fetch, while_waiting=session.interrupts.check)
        self.epochs = Epochs(
            data,
            self.fetch,
            session.progress,
            derive_seed(session.start.seed, "data"),
            config.gradient_accumulation_steps,
            config.unlabeled_batch_size,
        )
        self._identity: dict[str, Any] = {
            "fingerprint": fingerprint(data),
            "format": {k: v for k, v in vars(data.format).items() if k != "pretrained"},
        }
        self._digests = {name: digests(samples) for name, samples in _splits(given).items()}
        self._saved_digests: dict[str, list[str]] = {}
        self._saved_identity, self._ranks = self._identity, session.ranks
        if len(set(self._ranks.gather(self._identity["fingerprint"]))) > 1:
            raise ConfigError(
                "the ranks find different samples. Give every machine the same data.",
                "TrainerConfig.data_ctor",
            )
        sizes = ", ".join(f"{len(samples):,} {name}" for name, samples in sources.items())
        classes = data.format.class_names
        self.description = f"Samples: {sizes}" + (
            f"; {len(classes):,} classes." if classes else "."
        )

    def show_to(self, algorithm: SupervisedAlgorithm, size: int, device: torch.device) -> None:
        """Call `observe_training_data`, unless an earlier phase has. Every rank reads all."""
        if algorithm in self._observers:
            return
        self._observers.append(algorithm)
        count = len(self.data.train)
        jobs = (Job("train", np.arange(n, min(n + size, count)), n) for n in range(0, count, size))
        with contextlib.closing(self.fetcher.fetch(jobs)) as read, torch.no_grad():
            batches: Any = (Batch(*pair) for pair in read)  # type: ignore[arg-type]
            algorithm.observe_training_data(prepared_batch(algorithm, b, device) for b in batches)

    def attempt(self, read: Callable[[], Any]) -> Any:
        """What `read` returns or, on one of several ranks, why a sample could not be read."""
        try:
            return read()
        except Exception as error:
            if self._ranks.size == 1 or not self.fetcher.has_failed:
                raise
            if isinstance(error, ConfigError):
                return ConfigError(error.message, error.parameter)
            return TrainingError(f"on rank {self._ranks.rank}: {describe_error(error)}")

    def raise_first(self, attempts: Iterable[Any]) -> None:
        """All ranks give up together, and so can still save."""
        for error in (each for each in attempts if isinstance(each, Exception)):
            self.fetcher.has_failed = True
            raise error

    def check_resume(self, changes: Sequence[Change]) -> list[str]:
        """Refuses other data. Returns why the resume is not exact, if the samples have changed."""
        saved, now = self._saved_identity, self._identity
        if saved == now:
            return [
                f"the contents of the data's {name} samples have changed"
                for name, own in self._digests.items()
                if any(old != new for old, new in zip(self._saved_digests.get(name, ()), own))
            ]
        advice = "Use a new --root_dir, with InitialWeights to start from this run's weights"
        if mine := [
            c for c in changes if getattr(c.configurable, "selector", 0) in self._selectors
        ]:
            raise refuse(mine, f"the run was trained on other data. {advice}:")
        for name in (
            name for name in now["format"] if saved["format"][name] != now["format"][name]
        ):
            raise ConfigError(
                f"the data's {name} were {saved['format'][name]} when the run was saved, and are "
                f"{now['format'][name]} now. {advice}, or restore the data."
            )
        return ["samples have been added, removed or relabelled"]

    def state_dict(self) -> dict[str, Any]:
        own = {"identity": encode(self._identity), "digests": self._digests}
        return self.epochs.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs.load_state_dict(state)
        self._saved_identity = decode(state["identity"])
        self._saved_digests = state.get("digests", {})  # The first format has none.
