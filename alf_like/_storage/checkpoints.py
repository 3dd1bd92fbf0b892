"""Checkpoints on disk. docs/reference/formats.md describes the format."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
import logging
import pickle
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from alf_like._storage.files import sync_folder, to_json, write_durably
from alf_like.core.errors import ConfigError

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"
_NAME = re.compile(r"ckpt-(\d+)(?:\.(\d+))?")


class Damaged(Exception):
    """A file is missing, or is not what was written."""


def check_format_version(content: dict[str, Any], path: Path) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {content['format_version']}, and this alf_like reads up to "
            f"{FORMAT_VERSION}. Upgrade alf_like."
        )


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            check_format_version(manifest, folder)
            is_whole = manifest.pop("sha256") == _digest(manifest)
        except ConfigError:
            raise
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            is_whole = False
        if not is_whole:
            raise Damaged(f"{folder / _MANIFEST} is missing or damaged")
        return cls(folder, manifest)

    @property
    def iteration(self) -> int:
        return self.manifest["progress"]["iteration"]

    @property
    def is_in_mid_epoch(self) -> bool:
        """Then its weights are later than those that its iteration was evaluated with."""
        return bool(self.manifest["progress"].get("epoch_share"))

    @property
    def moment(self) -> tuple[int, int]:
        return self.iteration, self.manifest["progress"].get("samples", 0)

    def read(self, part: str) -> dict[str, Any]:
        """The `policy` or `training` part, verified. No code is unpickled."""
        path = self.folder / f"{part}.pt"
        content = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(content).hexdigest() != self.manifest["files"][path.name]:
            raise Damaged(f"{path} is missing or damaged")
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise Damaged(f"{path} holds more than data") from None


class CheckpointStore:
    """The `checkpoints` folder of a run. A checkpoint appears by one rename, whole."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.folder = root / "checkpoints"

    def folders(self) -> list[tuple[int, int, Path]]:
        """`(iteration, serial, folder)`, newest first. The serial orders saves in one iteration."""
        paths = self.folder.iterdir() if self.folder.is_dir() else []
        matches = ((_NAME.fullmatch(path.name), path) for path in paths)
        return sorted(((int(m[1]), int(m[2] or 0), p) for m, p in matches if m), reverse=True)

    def readable(self) -> Iterator[Checkpoint]:
        """The checkpoints whose manifests are whole, newest first."""
        for _, _, folder in self.folders():
            try:
                yield Checkpoint.open(folder)
            except Damaged:
                continue

    def read_policy(self, which: str | int) -> tuple[Checkpoint, dict[str, Any]]:
        """The policy part of the `latest` or `best` checkpoint, or that of an iteration."""
        folders = self.folders()
        if not folders:
            raise ConfigError(
                f"{self._root} holds no checkpoint. Give the root_dir of a run that has saved one."
            )
        if which == "best":
            newest = next(self.readable(), None)
            if newest is None or newest.manifest["best"] is None:
                raise ConfigError(
                    f"{self._root} has no evaluation score, so no checkpoint is best. Use 'latest'."
                )
            which = newest.manifest["best"]["iteration"]
        if which != "latest":
            folders = [entry for entry in folders if str(entry[0]) == str(which)]
            within = {c.folder for c in self.readable() if c.is_in_mid_epoch}
            folders.sort(key=lambda entry: entry[2] in within)
        if not folders:
            numbers = ", ".join(str(n) for n in sorted({entry[0] for entry in self.folders()}))
            raise ConfigError(
                f"{self._root} has no checkpoint {which!r}. "
                f"Choose 'latest', 'best' or one of: {numbers}."
            )
        for _, _, folder in folders:
            try:
                checkpoint = Checkpoint.open(folder)
                return checkpoint, checkpoint.read("policy")
            except Damaged as problem:
                _log.warning("Skipping a checkpoint: %s.", problem)
        raise ConfigError(f"checkpoint {which!r} of {self._root} is damaged. Choose another.")

    def write(self, manifest: dict[str, Any], parts: dict[str, dict[str, Any]]) -> Checkpoint:
        iteration = manifest["progress"]["iteration"]
        serials = [serial for number, serial, _ in self.folders() if number == iteration]
        suffix = f".{max(serials) + 1}" if serials else ""
        final, partial = self.folder / f"ckpt-{iteration}{suffix}", self._root / ".saving"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            files = {}
            for part, content in parts.items():
                stream = io.BytesIO()
                torch.save(content, stream)
                write_durably(partial / f"{part}.pt", [stream.getbuffer()])
                files[f"{part}.pt"] = hashlib.sha256(stream.getbuffer()).hexdigest()
            manifest = {"format_version": FORMAT_VERSION, **manifest, "files": files}
            text = to_json({**manifest, "sha256": _digest(manifest)})
            write_durably(partial / _MANIFEST, [text.encode()])
            sync_folder(partial)
            self.folder.mkdir(exist_ok=True)
            partial.rename(final)
            sync_folder(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return Checkpoint(final, manifest)

    def set_aside(self, folder: Path) -> None:
        """Move a damaged checkpoint out of the way, without deleting it."""
        target = self._root / "damaged" / folder.name
        target.parent.mkdir(exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)
        folder.rename(target)

    def prune(self, limit: int | None) -> list[Checkpoint]:
        """Delete the checkpoints that are no longer wanted, and return the others.

        The newest two and the best always stay. So do scheduled and requested ones, as long as
        they are among the newest `limit`.
        """
        kept: list[Checkpoint] = []
        checkpoints = list(self.readable())
        # The second newest's best matters if the newest turns out to be damaged.
        best = [(c.manifest["best"] or {}).get("iteration") for c in checkpoints[:2]]
        for checkpoint in checkpoints:
            is_repeat = any(other.moment == checkpoint.moment for other in kept)
            is_wanted = checkpoint.manifest["keep"] and (limit is None or len(kept) < limit)
            is_best = checkpoint.iteration in best and not checkpoint.is_in_mid_epoch
            is_recent = len(kept) < 2
            if is_recent or (not is_repeat and (is_wanted or is_best)):
                kept.append(checkpoint)
            else:
                # Renamed first, so that a kill cannot leave half a checkpoint behind.
                shutil.rmtree(trash := self._root / ".deleting", ignore_errors=True)
                shutil.rmtree(checkpoint.folder.rename(trash))
        return kept
