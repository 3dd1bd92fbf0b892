"""Saves a replay buffer as immutable chunks of rows, so that each save writes only new rows."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from alf_like.data.replay_buffer import ReplayBuffer
from alf_like.runtime._checkpoints import Damaged
from alf_like.runtime._files import sync_folder, write_durably

_CHUNK_BYTES = 64 * 2**20

Chunk = dict[str, Any]  # start, stop, sha256


def _file_name(chunk: Chunk) -> str:
    return f"{int(chunk['start'])}-{int(chunk['stop'])}-{int(chunk['sha256'][:16], 16):016x}.bin"


class ReplayChunks:
    """The `replay` folder of a run. Rows go between it and the buffer with no copy in memory."""

    def __init__(self, root: Path, buffer: ReplayBuffer) -> None:
        self._folder = root / "replay"
        self._buffer = buffer
        self._saved: list[Chunk] = []
        self._row_bytes = buffer._table.bytes[0].nbytes

    def save(self) -> list[Chunk]:
        """Write the rows that no chunk has yet. Returns the chunks that cover the buffer."""
        rows = self._buffer._rows_in_use()
        self._saved = [chunk for chunk in self._saved if chunk["stop"] > rows.start]
        if not all((self._folder / _file_name(chunk)).exists() for chunk in self._saved):
            self._saved = []
        first_new = self._saved[-1]["stop"] if self._saved else rows.start
        per_chunk = max(1, _CHUNK_BYTES // self._row_bytes)
        for start in range(first_new, rows.stop, per_chunk):
            stop = min(start + per_chunk, rows.stop)
            pieces, digest = self._buffer._memory(start, stop), hashlib.sha256()
            for piece in pieces:
                digest.update(piece)
            chunk = {"start": start, "stop": stop, "sha256": digest.hexdigest()}
            self._folder.mkdir(exist_ok=True)
            partial = self._folder / "partial"
            try:
                write_durably(partial, pieces)
                partial.replace(self._folder / _file_name(chunk))
            finally:
                partial.unlink(missing_ok=True)
            self._saved.append(chunk)
        if first_new < rows.stop:
            sync_folder(self._folder)
        return list(self._saved)

    def load(self, chunks: list[Chunk]) -> None:
        """Fill the rows that the buffer's cursor says it has. Raises `Damaged`."""
        rows = self._buffer._rows_in_use()
        for chunk in (chunk for chunk in chunks if chunk["stop"] > rows.start):
            path, digest = self._folder / _file_name(chunk), hashlib.sha256()
            start = max(chunk["start"], rows.start)
            try:
                with path.open("rb") as file:
                    digest.update(file.read((start - chunk["start"]) * self._row_bytes))
                    for piece in self._buffer._memory(start, chunk["stop"]):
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
