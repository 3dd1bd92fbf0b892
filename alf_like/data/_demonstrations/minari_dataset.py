"""Episodes from a Minari dataset on this machine. Nothing is downloaded."""

import importlib.util
from typing import Any

import numpy as np

from alf_like.core.errors import ConfigError, _missing_extra, _suggest
from alf_like.core.nest import flatten
from alf_like.data._demonstrations.episode import Episode, check_fits_memory

MINARI_PREFIX = "minari:"


def read_minari(source: str) -> list[Episode]:
    """The unchecked episodes of `minari:<dataset id>`."""
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise _missing_extra(source, "minari")
    import minari

    dataset_id = source.removeprefix(MINARI_PREFIX)
    if not dataset_id:
        raise ConfigError(f"'{source}' names no dataset. Write, say, 'minari:D4RL/door/human-v2'.")
    try:
        return _episodes(minari.load_dataset(dataset_id, download=False), source)
    except (ConfigError, MemoryError):
        raise
    except FileNotFoundError:
        raise ConfigError(
            f"{source} is not in {minari.storage.get_dataset_path()}."
            f"{_suggest(dataset_id, minari.list_local_datasets())} Set MINARI_DATASETS_PATH to the "
            'folder that has it, or download it: pip install "minari[hf]" && '
            f"minari download {dataset_id}"
        ) from None
    except ImportError as error:
        raise ConfigError(f"{source} needs a module that is missing: {error}") from None
    except Exception as error:  # Minari and its storages raise many kinds, assertions among them.
        raise ConfigError(
            f"{source} cannot be read ({type(error).__name__}: {error}). If it is cut short or "
            "damaged, download or create it again."
        ) from None


def minari_spaces(source: str) -> tuple[Any, Any]:
    """The observation space and the action space of a dataset that has been read."""
    import minari

    dataset = minari.load_dataset(source.removeprefix(MINARI_PREFIX), download=False)
    return dataset.observation_space, dataset.action_space


def _episodes(dataset: Any, source: str) -> list[Episode]:
    episodes: list[Episode] = []
    for data in dataset.iterate_episodes():
        if not episodes:
            leaves = flatten((data.observations, data.actions, data.rewards))
            step_bytes = sum(leaf[:1].nbytes for leaf in leaves if isinstance(leaf, np.ndarray))
            size = step_bytes * int(dataset.total_steps + dataset.total_episodes)
            check_fits_memory(size, f"{source}: its {dataset.total_steps:,} steps")
        if len(data.terminations) != len(data.rewards):
            raise ConfigError(
                f"{source}, episode {len(episodes)}: 'terminations' has {len(data.terminations)} "
                f"entries and 'rewards' has {len(data.rewards)}. Download or create it again."
            )
        terminated = bool(np.any(data.terminations[-1:]))
        episodes.append(Episode(data.observations, data.actions, data.rewards, terminated))
    return episodes
