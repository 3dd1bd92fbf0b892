"""Saves a replay buffer as immutable chunks of rows, so that each save writes only new rows."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from alf_like._storage.checkpoints import Damaged
from alf_like._storage.files import sync_folder, write_durably
from alf_like.data._replay.rings import Ring
from alf_like.data.replay_buffer import ReplayBuffer

_CHUNK_BYTES = 64 * 2**20

# start, stop and sha256. Its ring, unless that is the steps', and its rank, unless that is 0.
Chunk = dict[str, Any]


def _file_name(chunk: Chunk) -> str:
    return f"{int(chunk['start'])}-{int(chunk['stop'])}-{int(chunk['sha256'][:16], 16):016x}.bin"


def _ring_name(chunk: Chunk) -> str:
    return chunk.get("ring", "steps")


def _in_use(chunks: Iterable[Chunk], rings: dict[str, Ring]) -> list[Chunk]:
    return [chunk for chunk in chunks if chunk["stop"] > rings[_ring_name(chunk)].in_use.start]


class ReplayChunks:
    """The `replay` folder of a run. Rows go between it and the buffer with no copy in memory."""

    def __init__(self, root: Path, buffer: ReplayBuffer, rank: int = 0) -> None:
        self._rank = rank
        self._folder = root / "replay"
        self._buffer = buffer
        self._saved: list[Chunk] = []

    def move_to(self, root: Path) -> None:
        """The same folder, by another path."""
        self._folder = root / "replay"

    def save(self) -> list[Chunk]:
        """Write the rows that no chunk has yet. Returns the chunks that cover the buffer."""
        rings = self._buffer._rings()
        self._saved = _in_use(self._saved, rings)
        if not all((self._folder / _file_name(chunk)).exists() for chunk in self._saved):
            self._saved = []
        num_old = len(self._saved)
        for name, ring in rings.items():
            stops = (chunk["stop"] for chunk in self._saved if _ring_name(chunk) == name)
            per_chunk = max(1, _CHUNK_BYTES // ring.rows[0].nbytes)
            for start in range(max(stops, default=ring.in_use.start), ring.in_use.stop, per_chunk):
                self._write(name, ring, start, min(start + per_chunk, ring.in_use.stop))
        if len(self._saved) > num_old:
            sync_folder(self._folder)
        return list(self._saved)

    def _write(self, name: str, ring: Ring, start: int, stop: int) -> None:
        pieces, digest = ring.memory(start, stop), hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        chunk = {"start": start, "stop": stop, "sha256": digest.hexdigest()}
        chunk |= {} if name == _ring_name(chunk) else {"ring": name}
        chunk |= {"rank": self._rank} if self._rank else {}
        self._folder.mkdir(exist_ok=True)
        partial = self._folder / f"partial{self._rank or ''}"
        try:
            write_durably(partial, pieces)
            partial.replace(self._folder / _file_name(chunk))
        finally:
            partial.unlink(missing_ok=True)
        self._saved.append(chunk)

    def load(self, chunks: list[Chunk]) -> None:
        """Fill the rows that the buffer's cursor says it has. Raises `Damaged`."""
        rings = self._buffer._rings()
        chunks = [chunk for chunk in chunks if chunk.get("rank", 0) == self._rank]
        for chunk in _in_use(chunks, rings):
            ring = rings[_ring_name(chunk)]
            path, digest = self._folder / _file_name(chunk), hashlib.sha256()
            start = max(chunk["start"], ring.in_use.start)
            try:
                with path.open("rb") as file:
                    digest.update(file.read((start - chunk["start"]) * ring.rows[0].nbytes))
                    for piece in ring.memory(start, chunk["stop"]):
                        digest.update(piece[: file.readinto(piece)])
            except FileNotFoundError:
                raise Damaged(f"{path} is missing") from None
            if digest.hexdigest() != chunk["sha256"]:
                raise Damaged(f"{path} is damaged")
        self._saved = list(chunks)

    def delete_all_but(self, chunks: Iterable[Chunk]) -> None:
        wanted = set(map(_file_name, chunks))
        for path in self._folder.glob("*.bin"):
            if path.name not in wanted:
                path.unlink()
