"""`alf_like.train`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from alf_like._config import gin_session
from alf_like._config.reader import read_configuration
from alf_like._config.statements import Configuration
from alf_like._process.signals import handling_signals
from alf_like._storage.record import RunRecord
from alf_like.core.errors import ConfigError
from alf_like.trainers import RLTrainer, Run, SLTrainer, Trainer, TrainerConfig
from alf_like.workflow._arguments import folder_name, from_arguments
from alf_like.workflow._nproc import further_ranks
from alf_like.workflow._scores import read_sweep, seed_folders

_Path = str | os.PathLike[str]
_TASKS = {"env_name", "data_ctor", "offline_data"}


def train(
    gin_file: _Path | Sequence[_Path] | None = None,
    gin_params: str | Sequence[str] = (),
    root_dir: _Path | None = None,
    nproc: int = 1,
    *,
    algorithm: Callable[..., Any] | None = None,
    env: str | Callable[..., Any] | None = None,
    data: Any = None,
    **settings: Any,
) -> Run:
    """Train, or resume the run in `root_dir`, as the `train` command does.

    Without a gin file or an `algorithm`, the configuration is the one stored in `root_dir`.

    Args:
        gin_file: A path or the name of a bundled example, or a list of them.
        gin_params: Bindings, such as `"PPOLoss.gamma = 0.9"`, that win over all others.
        root_dir: The run's folder. By default it is in `runs/`, and named after the last gin file
            or after the algorithm and the environment.
        nproc: How many data-parallel ranks train on this machine. This process is the first.
        algorithm: The algorithm's class, or a `functools.partial` of it.
        env: A Gymnasium id, or a class or function that makes an environment.
        data: For supervised learning, a `Dataset`, or a function that gives data.
        settings: Fields of `TrainerConfig` and arguments of `create_environment`.

    Raises:
        ConfigError: The configuration or the folder cannot be used.
        TrainingError: The run failed.
    """
    given = from_arguments(algorithm, env, data, settings, root_dir)
    has_task = {binding.parameter for binding in given.bindings} & _TASKS
    if algorithm is not None and not (has_task or gin_file or gin_params):
        raise ConfigError(
            "there is nothing to train on. Add env='CartPole-v1', or data=my_dataset."
        )
    with (
        handling_signals(),
        _configured(gin_file, gin_params, root_dir, given) as trainer,
        further_ranks(nproc, trainer.root_dir),
    ):
        return trainer.train()


@contextlib.contextmanager
def _configured(
    gin_file: _Path | Sequence[_Path] | None,
    gin_params: str | Sequence[str],
    root_dir: _Path | None,
    given: Configuration | None = None,
) -> Iterator[Trainer]:
    """The trainer for a command's arguments. Their bindings are active in the block."""
    configuration, root = _resolved(gin_file, gin_params, root_dir, given)
    if seeds := read_sweep(root).get("seeds"):
        raise ConfigError(
            f"{root} holds several seeds. To go on with them, give the train command --seeds "
            f"{seeds}. For a single run, choose another --root_dir."
        )
    with gin_session.activated(configuration):
        yield _trainer(root)


def _resolved(
    gin_file: _Path | Sequence[_Path] | None,
    gin_params: str | Sequence[str],
    root_dir: _Path | None,
    given: Configuration | None = None,
    of_seeds: bool = False,
) -> tuple[Configuration, Path]:
    """The configuration and the folder that a command's arguments come to."""
    files, params = _as_lists(gin_file, gin_params)
    given = given or Configuration()
    name = Path(files[-1]).name.removesuffix(".gin") if files else folder_name(given)
    if not name and not root_dir:
        raise ConfigError(
            "give a --gin_file to train, such as the example ppo_cart_pole, or the --root_dir of a "
            "run to resume. In Python, give an `algorithm` with its `env` or `data`."
        )
    configuration = read_configuration(files, params, given)
    root = Path(root_dir or Path("runs", name)).expanduser()
    if not name:
        folders = [root, *seed_folders(root).values()] if of_seeds else [root]
        stored = next(filter(None, map(RunRecord.read, folders)), None)
        if stored is not None:
            configuration = stored.configuration() + configuration
        elif not params and (of_seeds or "seeds" not in read_sweep(root)):
            raise ConfigError(f"{root} holds no run to resume. Give a --gin_file to start one.")
    return configuration, root


def _trainer(root: Path) -> Trainer:
    config = TrainerConfig(root_dir=root)  # type: ignore[call-arg]
    return SLTrainer(config) if config._is_supervised else RLTrainer(config)


def _as_lists(
    gin_file: _Path | Sequence[_Path] | None, gin_params: str | Sequence[str]
) -> tuple[list[str], list[str]]:
    if callable(gin_file):
        raise ConfigError("name the algorithm, as in train(algorithm=PPOAlgorithm, env=...).")
    given = [gin_file] if isinstance(gin_file, str | os.PathLike) else gin_file or []
    files = [os.fspath(file) for file in given]
    params = [gin_params] if isinstance(gin_params, str) else list(gin_params)
    return files, params
