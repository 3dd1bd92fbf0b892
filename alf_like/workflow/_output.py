"""Files that a command makes for the user."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from alf_like.core.errors import ConfigError


def output_path(name: str, suffixes: Collection[str], flag: str = "--output") -> Path:
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() not in suffixes or os.path.isdir(path):
        raise ConfigError(
            f"{flag} takes a file name that ends in {' or '.join(suffixes)}, not {name!r}."
        )
    return path


@contextlib.contextmanager
def appearing_whole(path: Path, flag: str = "--output") -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` if the block ends well."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".writing-{os.getpid()}{path.suffix.lower()}")
    try:
        if target.exists():
            target.open("ab").close()  # Renaming would not mind that the file is read-only.
        elif not target.parent.exists():
            target.parent.mkdir(parents=True)
        partial.touch()
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}. Choose another {flag}."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
