"""The `.npz` file of demonstrations, as docs/reference/formats.md describes it."""

import contextlib
import itertools
import math
import mmap
import operator
import re
import urllib.parse
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import optree
from numpy.lib import format as npy

from alf_like.core.errors import ConfigError, _suggest
from alf_like.core.nest import Nest, map_structure
from alf_like.data._demonstrations.episode import Array, Episode, check_fits_memory

FORMAT_VERSION = 2  # Only a file with Dict or Tuple actions needs it. Any other has version 1.
_NESTED = ("observations", "actions")
_FIELDS = ("format_version", "episode_lengths", "terminated", "observations", "actions", "rewards")
_SEE_DOCS = "docs/reference/formats.md describes the format."
_ZIP_ENTRY, _ZIP_HEADER_BYTES = b"PK\x03\x04", 30


def write_episodes(file: IO[bytes], episodes: Sequence[Episode]) -> None:
    """Write checked episodes. `numpy.savez` would need a second copy of them all, joined."""
    columns: dict[str, list[Array]] = {}
    for field, episode in itertools.product(_NESTED, episodes):
        for accessor, leaf in zip(*optree.tree_flatten_with_accessor(getattr(episode, field))[:2]):
            name = "/".join([field, *map(_name_part, accessor)])
            columns.setdefault(name, []).append(leaf)
    # Damage to a zip's directory can hide its last entries, so those are ones that will be missed.
    columns |= {
        "rewards": [episode.rewards for episode in episodes],
        "episode_lengths": [np.array([len(episode.rewards) for episode in episodes])],
        "terminated": [np.array([episode.terminated for episode in episodes])],
    }
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, parts in columns.items():
            dtype = np.result_type(*{part.dtype for part in parts})
            shape = (sum(map(len, parts)), *parts[0].shape[1:])
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                member.writelines(part.astype(dtype, copy=False).tobytes() for part in parts)
        with archive.open("format_version.npy", "w") as member:
            npy.write_array(member, np.array(1 if "actions" in columns else FORMAT_VERSION))


def _name_part(entry: optree.PyTreeEntry) -> str:
    """A key or position as part of a field's name, in which bare digits are a position."""
    if not isinstance(entry, optree.MappingEntry):
        return str(entry.entry)
    return re.sub(r"[%/\\\0]|^[0-9](?=[0-9]*$)", lambda m: f"%{ord(m[0]):02X}", str(entry.entry))


def read_episodes(path: Path) -> list[Episode]:
    """Unchecked episodes, which are views of the file's arrays."""
    arrays = _read_arrays(path)
    lengths = _episode_lengths(arrays.pop("episode_lengths"), path)
    count, num_steps = len(lengths), sum(lengths)
    for name, array in arrays.items():
        wanted, rule = {
            "terminated": (count, "one for each episode"),
            "actions": (num_steps, "one for each step"),
            "rewards": (num_steps, "one for each step"),
        }.get(
            name.partition("/")[0],
            (num_steps + count, "one for each step, and the final one of each episode"),
        )
        if array.shape[:1] != (wanted,):
            raise ConfigError(
                f"{path}: {name!r} has the shape {array.shape}, but 'episode_lengths' (episodes: "
                f"{count}, steps: {num_steps}) calls for {wanted} rows: {rule}."
            )
    terminated, rewards = arrays["terminated"], arrays["rewards"]
    observations, actions = (_nested(arrays, field, path) for field in _NESTED)
    episodes, start = [], 0
    for index, length in enumerate(lengths):
        steps = slice(start, start + length)
        rows = operator.itemgetter(slice(start + index, steps.stop + index + 1))
        seen = map_structure(rows, observations)
        taken = map_structure(operator.itemgetter(steps), actions)
        episodes.append(Episode(seen, taken, rewards[steps], terminated[index]))
        start = steps.stop
    return episodes


def _episode_lengths(lengths: Array, path: Path) -> list[int]:
    if lengths.ndim != 1 or not (np.isfinite(lengths) & (lengths >= 1)).all() or any(lengths % 1):
        raise ConfigError(
            f"{path}: 'episode_lengths' is {np.array2string(lengths, threshold=8)}. It must list "
            "the number of actions in each episode: whole numbers of at least 1."
        )
    if not len(lengths):
        raise ConfigError(f"{path}: 'episode_lengths' lists no episodes. At least one is needed.")
    return [int(length) for length in lengths]


def _nested(arrays: dict[str, Array], name: str, path: Path) -> Nest:
    """The array of that name, or the dictionary or tuple of the arrays below it."""
    below = [other for other in arrays if other.startswith(f"{name}/")]
    if name in arrays and below:
        raise ConfigError(f"{path} has both {name!r} and {below[0]!r}. Keep one. {_SEE_DOCS}")
    if name in arrays:
        return arrays[name]
    parts = sorted({other.removeprefix(f"{name}/").partition("/")[0] for other in below})
    children = {part: _nested(arrays, f"{name}/{part}", path) for part in parts}
    positions = [str(position) for position in range(len(parts))]
    if set(parts) == set(positions):
        return tuple(children[position] for position in positions)
    return {urllib.parse.unquote(part): child for part, child in children.items()}


def _read_arrays(path: Path) -> dict[str, Array]:
    with _opened(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}

        @contextlib.contextmanager
        def reading(name: str) -> Iterator[IO[bytes]]:
            try:
                with archive.open(members[name]) as member:
                    yield member
            except (ConfigError, MemoryError):
                raise
            except Exception as error:  # zipfile, its codecs and NumPy raise a dozen kinds.
                raise ConfigError(
                    f"{path}: {name!r} is cut short or damaged ({error}). Copy or record the file "
                    "again."
                ) from None

        def read(names: list[str]) -> dict[str, Array]:
            sizes = {}
            for name in names:
                with reading(name) as member:
                    sizes[name] = _declared_bytes(member, f"{path}: {name!r}")
            what = f"{path}: {max(sizes, key=sizes.__getitem__)!r} with the smaller fields"
            check_fits_memory(sum(sizes.values()), what)
            arrays = {}
            for name in names:
                with reading(name) as member:
                    arrays[name] = npy.read_array(member, allow_pickle=False)
                    if member.read(1):  # The checksum is compared at the end of the data.
                        raise ValueError("it has more data than its shape says")
            return arrays

        for name in members:  # Opening compares the zip's two copies of a name.
            with reading(name):
                pass
        if "format_version" in members:
            _check_version(read(["format_version"])["format_version"], path)
        names = [n for n in members if n in _FIELDS or n.partition("/")[0] in _NESTED]
        for field in _FIELDS:
            if not any(name.partition("/")[0] == field for name in names):
                near = [n for n in members if n not in names and _suggest(n, [field])]
                only = f", only {near[0]!r}" if near else ""
                raise ConfigError(f"{path} has no field {field!r}{only}. {_SEE_DOCS}")
        names.remove("format_version")
        return read(names)


def _check_version(array: Array, path: Path) -> None:
    version: Any = array.item() if array.size == 1 else array.shape
    if array.size == 1 and version > FORMAT_VERSION:
        raise ConfigError(
            f"{path}: 'format_version' is {version}, and this alf_like reads up to "
            f"{FORMAT_VERSION}. Upgrade alf_like."
        )
    if version not in (1, FORMAT_VERSION):
        raise ConfigError(f"{path}: 'format_version' must be the number 1 or {FORMAT_VERSION}.")


def _declared_bytes(member: IO[bytes], field: str) -> int:
    is_short = npy.read_magic(member) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(member)
    if dtype.hasobject:
        raise ConfigError(
            f"{field} holds pickled Python objects, which are never loaded. Join the episodes with "
            f"numpy.concatenate, and give each key of a dictionary a field of its own. {_SEE_DOCS}"
        )
    if dtype.kind not in "biuf":
        raise ConfigError(f"{field} is an array of {dtype}. It must hold numbers.")
    return math.prod(map(abs, shape)) * dtype.itemsize


def _opened(path: Path) -> zipfile.ZipFile:
    try:
        if path.is_file():
            return zipfile.ZipFile(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise ConfigError(f"{path} {_why_no_zip(path)}") from None
    cause = "is not a file" if path.exists() else "does not exist"
    raise ConfigError(f"{path} {cause}. Give the path of an .npz file of demonstrations.")


def _why_no_zip(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(len(_ZIP_ENTRY))
        if not _ZIP_ENTRY.startswith(start):
            return f"is not an .npz file. {_SEE_DOCS}"
        last = None
        if start:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                name_at = data.rfind(_ZIP_ENTRY) + _ZIP_HEADER_BYTES
                last = re.match(rb"([ -~]+?)\.npy", data[name_at : name_at + 300])
    where = f", in or after the field {last[1].decode()!r}" if last else ""
    return f"is cut short or damaged{where}. Copy or record the file again."
