"""Builds C++ into shared libraries, and keeps them on disk.

A library's name is a hash of all that goes into it: its source, the flags, the compiler and the
processor's instruction sets. The source is written anew from each trace, so changed code or
settings can never meet a stale library.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import filelock

from alf_like._process.signals import blocking_signals

_log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 100_000_000
_SECONDS_TO_WAIT = 30  # For another run that builds the same library. It may have been suspended.
_OWN_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.(so|part)")
_PROCESSOR = {
    **dict.fromkeys(("arm64", "aarch64"), ("-mcpu=native",)),
    # Or compilers use half of each AVX-512 register, and Clang's tiles of a product do not fit.
    "x86_64": ("-march=native", "-mprefer-vector-width=512"),
}.get(platform.machine(), ("-march=native",))
_FLAGS = (
    *_PROCESSOR,
    *("-x", "c++", "-std=c++17", "-O2", "-ftree-vectorize", "-fopenmp-simd", "-fPIC", "-w"),
    # None of these gives up infinities, NaNs or the order of a sum.
    *("-fno-fast-math", "-fno-finite-math-only"),  # They come last, and undo those in `CXX`.
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fwrapv"),
    "-fno-exceptions",
)


def bundled(name: str) -> str:
    """A C++ file of this package."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _compiler() -> tuple[str, ...]:
    """The command. As for make, `CXX` may have several words."""
    default = "clang++" if platform.system() == "Darwin" else "g++"
    return tuple(os.environ.get("CXX", "").split()) or (default,)


def has_compiler() -> bool:
    return shutil.which(_compiler()[0]) is not None


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("ALF_LIKE_CACHE_DIR") or caches / "alf_like").expanduser()


def _run(compiler: tuple[str, ...], source: str, *options: str) -> str:
    with blocking_signals():
        result = subprocess.run(
            [*compiler, *_FLAGS, *options, "-"], input=source, capture_output=True, text=True
        )
    if result.returncode:
        raise RuntimeError(result.stderr or f"{compiler[0]} exited with code {result.returncode}")
    return result.stdout


@functools.cache
def _target(compiler: tuple[str, ...]) -> str:
    """The compiler's own macros, which name its version and this processor's instruction sets."""
    return "\n".join(sorted(_run(compiler, "", "-dM", "-E").splitlines()))


def identity() -> str | None:
    """It is the same where compiled code gives the same bits. None if the compiler fails."""
    with contextlib.suppress(OSError, RuntimeError):
        return _digest(repr((_target(_compiler()), platform.libc_ver())).encode())[:8]
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def load(source: str, fuses_multiply_add: bool = False) -> ctypes.CDLL:
    """Without `fuses_multiply_add`, a result does not depend on which loops were merged."""
    options = [f"-ffp-contract={'fast' if fuses_multiply_add else 'off'}"]
    compiler = _compiler()
    if "__clang__" not in _target(compiler):
        options.append("-fno-tree-pre")  # It turns some comparisons into what GCC cannot vectorise.
    key = _digest(repr((source, _FLAGS, options, _target(compiler), platform.libc_ver())).encode())
    if (content := _cached(key)) is None:
        with _one_at_a_time(key):
            if (content := _cached(key)) is None:
                with tempfile.TemporaryDirectory() as scratch:
                    built = Path(scratch) / f"{key}.so"
                    _run(compiler, source, *options, "-shared", "-o", str(built))
                    content = built.read_bytes()
                _store(key, content)
    return _opened(content)


@contextlib.contextmanager
def _one_at_a_time(key: str) -> Iterator[None]:
    """Runs that start together need the same library. One builds it, and the others wait."""
    with contextlib.ExitStack() as release:
        with contextlib.suppress(OSError):  # Without the lock, each builds its own.
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            path = cache_folder() / f"{key}.lock"
            release.enter_context(filelock.FileLock(path, timeout=_SECONDS_TO_WAIT))
            release.callback(path.unlink, missing_ok=True)
        yield


@functools.cache
def _opened(content: bytes) -> ctypes.CDLL:
    """From a copy of its own. On NFS, removing a library kills the processes that use it."""
    try:
        return _opened_in(None, content)
    except OSError:  # The folder for temporary files may forbid running code.
        return _opened_in(cache_folder().absolute(), content)


def _opened_in(folder: Path | None, content: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="alf_like-", suffix=".so", dir=folder) as copy:
        copy.write(content)
        copy.flush()
        return ctypes.CDLL(copy.name)


def _cached(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        for path in sorted(cache_folder().glob(f"{key}-*.so")):
            # A name ends with the hash of the content, since loading a damaged file would crash.
            if path.stem == f"{key}-{_digest(content := path.read_bytes())}":
                with contextlib.suppress(OSError):  # The cache may be read-only.
                    os.utime(path)
                return content
    return None


def _store(key: str, content: bytes) -> None:
    folder = cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _prune(folder, MAX_CACHE_BYTES - len(content))
        partial = folder / f"{key}-{secrets.token_hex(16)}.part"
        partial.write_bytes(content)
        partial.replace(folder / f"{key}-{_digest(content)}.so")
    except OSError as error:
        _log.warning(
            "Compiled code cannot be cached in %s (%s). Set ALF_LIKE_CACHE_DIR to another folder.",
            folder,
            error.strerror,
        )


def _prune(folder: Path, room: int) -> None:
    """Keep the most recently used files that fit. Other processes may be doing the same."""
    found = {}
    for path in folder.iterdir():
        if _OWN_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
    for path in sorted(found, key=lambda path: found[path].st_mtime, reverse=True):
        room -= found[path].st_size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
