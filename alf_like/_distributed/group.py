"""Several ranks on `torch.distributed`: how they meet, and how they learn that one is gone."""

import contextlib
import contextvars
import dataclasses
import datetime
import itertools
import json
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore, PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from alf_like._process.lifetime import START_SECONDS, batch_scheduling
from alf_like.core import _ranks
from alf_like.core.errors import ConfigError, TrainingError, _cause

_T = TypeVar("_T")

_AWAKE_SECONDS = 0.01  # A core that has gone idle takes longer to wake than a sum takes.
_POLL_SECONDS = 0.01
_GPU_POLL_SECONDS = 0.0005
_LISTEN_SECONDS = 0.25
_ROLL_CALL_SECONDS = 3.0
_SMALL_MESSAGE = 256  # Bytes that travel with the sizes, which saves a second round.
_IN_STEP = (
    "Every rank has to call ops.masked_mean, ops.masked_normalize and the algorithm's evaluate "
    "equally often: look for one under an `if`."
)
_meetings = itertools.count()


@dataclasses.dataclass(frozen=True)
class Seat:
    """A rank's place in a run of `--nproc`.

    Attributes:
        file: Where the ranks meet.
        fate: Says how a rank's process has ended, if it has and this one can tell.
    """

    rank: int
    size: int
    file: str
    fate: Callable[[int], str | None] = lambda rank: None


seat: contextvars.ContextVar[Seat | None] = contextvars.ContextVar("seat", default=None)


def launched_rank() -> int | None:
    """The rank that `torchrun`, or a launcher like it, has given this process."""
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["RANK"]) if is_launched and int(os.environ["WORLD_SIZE"]) > 1 else None


class LostRank(TrainingError):
    """Another rank has failed, died or fallen silent."""


class _Group(_ranks.Ranks):
    def __init__(self, store: Any, own: Seat, local_rank: int, timeout: float) -> None:
        self.rank, self.size, self.local_rank = own.rank, own.size, local_rank
        self._store, self._fate, self._timeout = store, own.fate, timeout
        self._next_listening = self._next_look = 0.0
        self._is_broken = False

    def _open(self, on_gpu: bool) -> None:
        self._meet()
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        if on_gpu:  # Or torch kills the process when NCCL fails, before the run can say why.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        try:
            distributed.init_process_group(
                backend,
                store=PrefixStore("group", self._store),
                rank=self.rank,
                world_size=self.size,
                timeout=datetime.timedelta(seconds=self._timeout),
            )
        except RuntimeError:
            raise self._loss() from None
        self._group: Any = distributed.group.WORLD

    def _meet(self) -> None:
        self._store.set(f"host/{self.rank}", socket.gethostname())
        seconds = max(self._timeout, START_SECONDS)
        deadline = time.monotonic() + seconds
        for rank in range(self.size):
            while not self._store.check([f"host/{rank}"]):
                if (fate := self._fate(rank)) or time.monotonic() > deadline:
                    late = f"did not start within {seconds:g} s"
                    raise LostRank(f"rank {rank} {fate or late}.")
                time.sleep(_POLL_SECONDS)
        self._hosts = [self._store.get(f"host/{rank}").decode() for rank in range(self.size)]

    def _finish(self, start: Callable[..., Any], *arguments: Any, is_on_gpu: bool = False) -> None:
        began = time.monotonic()
        try:
            work = start(*arguments)
            while not work.is_completed() and time.monotonic() < began + _AWAKE_SECONDS:
                os.sched_yield()
            # NCCL's `wait` only queues the waiting on the GPU, and never finds a rank gone.
            while is_on_gpu and not work.is_completed():
                if time.monotonic() - began >= self._timeout or self._is_any_gone():
                    raise self._loss(time.monotonic() - began >= self._timeout)
                time.sleep(_GPU_POLL_SECONDS)
            work.wait()
        except RuntimeError:
            raise self._loss(time.monotonic() - began >= self._timeout) from None

    def _is_any_gone(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _LISTEN_SECONDS
        return bool(self._answers()) or any(map(self._fate, range(self.size)))

    def sum_(self, tensor: Tensor) -> None:
        self._finish(self._group.allreduce, [tensor], is_on_gpu=tensor.is_cuda)

    def copy_first_(self, tensor: Tensor) -> None:
        self._finish(self._group.broadcast, [tensor], is_on_gpu=tensor.is_cuda)

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self.size, *tensor.shape)
        parts = [list(stacked)], [tensor.contiguous()]
        self._finish(self._group.allgather, *parts, is_on_gpu=tensor.is_cuda)
        return stacked

    def gather(self, value: _T) -> list[_T]:
        data = pickle.dumps(value)
        message = len(data).to_bytes(8, "little") + data
        heads = self._stack_bytes(message[:_SMALL_MESSAGE], _SMALL_MESSAGE)
        longest = 8 + max(int.from_bytes(head[:8], "little") for head in heads)
        whole = heads if longest <= _SMALL_MESSAGE else self._stack_bytes(message, longest)
        return [value if n == self.rank else pickle.loads(m[8:]) for n, m in enumerate(whole)]

    def _stack_bytes(self, message: bytes, size: int) -> list[memoryview]:
        own = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        return [row.data for row in self.stack(own).numpy()]

    def sums(self, *counts: int) -> list[int]:
        self.sum_(total := torch.tensor(counts, dtype=torch.int64))
        return total.tolist()

    def wait_for_all(self, while_waiting: Callable[[], object] = lambda: None) -> None:
        def start() -> Any:
            work = self._group.allreduce([torch.zeros(1)])
            while not work.is_completed():
                while_waiting()
                time.sleep(_POLL_SECONDS)
            return work

        self._finish(start)

    def announce(self, news: str) -> None:
        with contextlib.suppress(RuntimeError):  # The next sum finds what has gone wrong.
            self._store.set(f"news/{news}", "")

    def has_heard(self, news: str) -> bool:
        if time.monotonic() < self._next_listening:
            return False
        self._next_listening = time.monotonic() + _LISTEN_SECONDS
        with contextlib.suppress(RuntimeError):
            return self._store.check([f"news/{news}"])
        return False

    def _note_failure(self, error: BaseException) -> None:
        with contextlib.suppress(RuntimeError):
            if not self._is_broken:
                self._answer(cause=_cause(error), is_input=isinstance(error, ConfigError))

    def _answer(self, **content: Any) -> None:
        self._store.set(f"end/{self.rank}", json.dumps(content))

    def _loss(self, has_timed_out: bool = False) -> Exception:
        """Call the roll. A rank that has failed has left its cause, and a dead one is silent."""
        self._is_broken = True
        try:
            self._answer(has_timed_out=has_timed_out)
            deadline, answers = time.monotonic() + _ROLL_CALL_SECONDS, self._answers()
            while time.monotonic() < deadline and not self._is_explained(answers):
                time.sleep(_POLL_SECONDS)
                answers = self._answers()
        except RuntimeError:
            return LostRank(f"{self._name(0)} has died, or cannot be reached.")
        for rank, answer in answers.items():
            if "cause" in answer:
                kind = ConfigError if answer["is_input"] else LostRank
                return kind(f"{self._name(rank)} failed: {answer['cause']}")
        silent = [rank for rank in range(self.size) if rank not in answers]
        patient = [rank for rank, answer in answers.items() if not answer["has_timed_out"]]
        is_late = len(patient) < len(answers)
        if not silent and not (is_late and patient):
            return LostRank(f"the ranks are all there, but no longer agree. {_IN_STEP}")
        rank = min(silent or patient, key=lambda rank: self._fate(rank) is None)
        late = (
            f"did not answer within {self._timeout:g} s. If it is only slow, raise "
            "TrainerConfig.rank_timeout"
        )
        fate = self._fate(rank) or (late if is_late else "has died, or cannot be reached")
        # That is how gloo ends a process that gets another message than it waits for.
        return LostRank(f"{self._name(rank)} {fate}." + f" {_IN_STEP}" * ("SIGABRT" in fate))

    def _name(self, rank: int) -> str:
        return f"rank {rank} (on {self._hosts[rank]})"

    def _answers(self) -> dict[int, Any]:
        keys = {rank: f"end/{rank}" for rank in range(self.size)}
        return {
            n: json.loads(self._store.get(k)) for n, k in keys.items() if self._store.check([k])
        }

    def _is_explained(self, answers: dict[int, Any]) -> bool:
        silent = [rank for rank in range(self.size) if rank not in answers]
        return (
            not silent
            or any("cause" in a for a in answers.values())
            or any(map(self._fate, silent))
        )


@contextlib.contextmanager
def joined(on_gpu: bool, timeout: float) -> Iterator[_ranks.Ranks]:
    """Join the other ranks, if this process was started as one of several."""
    own = seat.get()
    if own is None and launched_rank() is None:
        yield _ranks.current()
        return
    if distributed.is_initialized():
        raise ConfigError(
            "torch.distributed is in use already. The trainer starts it itself: remove the call "
            "of init_process_group."
        )
    group = _launched_group(timeout) if own is None else _own_group(own, timeout)
    # Gloo's network thread spins while another holds its lock. If it takes that one's core, a sum
    # takes 2 ms in place of 0.3.
    with _on_loopback() if own else contextlib.nullcontext(), batch_scheduling():
        group._open(on_gpu)
    try:
        with _ranks.using(group):
            yield group
    except BaseException as error:
        group._note_failure(error)
        if on_gpu:  # A sum that will never end would hold up all that follows it on the GPU.
            group._group.abort()
        raise
    finally:
        del group._group  # Its connections close with it, which is how the others find out.
        distributed.destroy_process_group()


def _own_group(own: Seat, timeout: float) -> _Group:
    return _Group(FileStore(own.file, -1), own, own.rank, timeout)


def _launched_group(timeout: float) -> _Group:
    limit = datetime.timedelta(seconds=max(timeout, START_SECONDS))
    try:
        store, rank, size = next(rendezvous("env://", timeout=limit))
    except (RuntimeError, ValueError) as error:
        raise TrainingError(f"the ranks cannot meet: {error}") from None
    # The launcher's store outlives a restart of the ranks, and a script may train twice.
    meeting = f"alf_like/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}"
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return _Group(PrefixStore(meeting, store), Seat(rank, size, ""), local_rank, timeout)


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Or gloo would listen on the address of this machine's name."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)  # It is read at the first sum.
    previous = os.environ.get("GLOO_SOCKET_IFNAME")
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
        if previous is not None:
            os.environ["GLOO_SOCKET_IFNAME"] = previous
