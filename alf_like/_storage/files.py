"""Writing files so that a kill or a power cut leaves either the old one or the new one."""

import errno
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_durably(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems have no such thing for folders.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str, durable: bool = True) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    content = text.encode(errors="backslashreplace")
    if durable:
        write_durably(temporary, [content])
    else:
        temporary.write_bytes(content)
    temporary.replace(path)


def to_json(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"
