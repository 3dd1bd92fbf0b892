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
import shutil
import subprocess
import tempfile
from pathlib import Path

from alf_like._process.signals import blocking_signals

_log = logging.getLogger(__name__)

_FLAGS = (
    "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native",
    *("-x", "c++", "-std=c++17", "-O2", "-ftree-vectorize", "-fopenmp-simd", "-fPIC", "-w"),
    # None of these gives up infinities, NaNs or the order of a sum.
    *("-fno-fast-math", "-fno-finite-math-only"),  # They come last, and undo those in `CXX`.
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fwrapv"),
    "-fno-exceptions",
)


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
    rounding = f"-ffp-contract={'fast' if fuses_multiply_add else 'off'}"
    compiler = _compiler()
    key = _digest(repr((source, _FLAGS, rounding, _target(compiler), platform.libc_ver())).encode())
    # A name ends with the hash of the file's content, since loading a damaged one would crash.
    with contextlib.suppress(OSError):
        for path in sorted(cache_folder().glob(f"{key}-*.so")):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return ctypes.CDLL(str(path.absolute()))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / f"{key}.so"
        _run(compiler, source, rounding, "-shared", "-o", str(built))
        return ctypes.CDLL(str(_stored(built).absolute()))


def _stored(built: Path) -> Path:
    folder, content = cache_folder(), built.read_bytes()
    path = folder / f"{built.stem}-{_digest(content)}.so"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            _publish(Path(shutil.copy(built, partial)), path)
    except OSError as error:
        _log.warning(
            "Compiled code cannot be cached in %s (%s). Set ALF_LIKE_CACHE_DIR to another folder.",
            folder,
            error.strerror,
        )
        return built
    return path


def _publish(copy: Path, path: Path) -> None:
    """A whole library is never replaced: on NFS, that kills the processes that have loaded it."""
    with contextlib.suppress(OSError):  # It exists, or the file system has no links.
        return os.link(copy, path)
    if not path.exists() or path.read_bytes() != copy.read_bytes():
        copy.replace(path)
