"""Random streams: one per purpose, all derived from the run's seed."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)  # And torch's.


def derive_seed(seed: int, *path: str | int) -> int:
    """An independent 31-bit seed for the purpose that `path` names."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def generator_state(generator: Any) -> Any:
    """Of a generator of Python's, NumPy's or torch's."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


class Stream:
    """Inside `with stream:`, torch's ordinary random calls on the CPU draw from this stream.

    Attributes:
        state: That of a generator of torch's. It stays in its memory, so compiled code draws too.
    """

    def __init__(self, seed: int) -> None:
        import torch

        self.state = torch.Generator().manual_seed(seed).get_state()
        self._default = torch.default_generator

    def __enter__(self) -> None:
        self._outer_state = self._default.get_state()
        self._default.set_state(self.state)

    def __exit__(self, *exception: object) -> None:
        self.state.copy_(self._default.get_state())
        self._default.set_state(self._outer_state)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state.copy_(state["state"])


class GlobalStreams:
    """The global streams of Python, NumPy and, if it is loaded, torch."""

    @staticmethod
    def seed(seed: int) -> None:
        random.seed(derive_seed(seed, "python"))
        np.random.seed(derive_seed(seed, "numpy"))
        if torch := sys.modules.get("torch"):
            torch.manual_seed(derive_seed(seed, "torch"))

    @staticmethod
    def state_dict() -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state().numpy()
            if torch.cuda.is_initialized():
                state["cuda"] = torch.cuda.get_rng_state().numpy()
        return state

    @staticmethod
    def load_state_dict(state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state:
            import torch

            torch.set_rng_state(torch.from_numpy(state["torch"]))
            if "cuda" in state and torch.cuda.is_available():
                torch.cuda.set_rng_state(torch.from_numpy(state["cuda"]))


@contextlib.contextmanager
def isolated_streams(seed: int | None = None) -> Iterator[None]:
    """Undo, at the end of the block, whatever it drew from the global streams."""
    saved = GlobalStreams.state_dict()
    try:
        if seed is not None:
            GlobalStreams.seed(seed)
        yield
    finally:
        GlobalStreams.load_state_dict(saved)
