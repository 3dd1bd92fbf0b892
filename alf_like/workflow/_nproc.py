"""`train --nproc`: this process is rank 0, and starts the others."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

from alf_like._distributed import group
from alf_like._process.child import Child, shut_down
from alf_like._process.pickling import Pickled
from alf_like.core.errors import ConfigError, TrainingError

MOST_RANKS = 256
_CLOSE_SECONDS = 10.0


def _cause_of_exit(child: Child) -> str | None:
    if child.process.poll() is None:
        return None
    try:
        child.receive(0, 0)
    except ConfigError as error:
        raise ConfigError(f"{child.name} cannot start: {error.message}") from None
    except TrainingError as error:
        return str(error).removeprefix(f"{child.name} ").removesuffix(".")
    return None


def _pickled(root: Path) -> Pickled:
    try:
        return Pickled.of(root)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"the run cannot be sent to the other ranks ({error}). Make that object inside a "
            "constructor, or in a callback's on_start."
        ) from None


@contextlib.contextmanager
def further_ranks(count: int, root: Path) -> Iterator[None]:
    """Within the block, a trainer is the first of `count` ranks. The others get gin's bindings."""
    if not 1 <= count <= MOST_RANKS:
        raise ConfigError(f"--nproc must be from 1 to {MOST_RANKS}, not {count}.")
    if count > 1 and group.launched_rank() is not None:
        raise ConfigError("torchrun has started the ranks already. Leave out --nproc.")
    with contextlib.ExitStack() as cleanup:
        if count > 1:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="alf_like-"))
            file, pickled = os.path.join(folder, "store"), _pickled(root)
            children: dict[int, Child] = {}
            cleanup.callback(lambda: shut_down(children.values(), _CLOSE_SECONDS))
            for rank in range(1, count):
                children[rank] = Child(f"rank {rank}", f"{__package__}._rank_main")
                children[rank].send(0, (pickled, rank, count, file))
            seat = group.Seat(0, count, file, lambda n: _cause_of_exit(children[n]) if n else None)
            cleanup.callback(group.seat.reset, group.seat.set(seat))
        yield
