"""Atomic writes: neither a concurrent read nor a killed process exposes an incomplete file."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"  # the name prefix of temporary files and directories


def hash_file(path: str | Path) -> str:
    """Return the file's SHA-256 digest, or an empty string if `path` is not a file."""
    if not os.path.isfile(path):  # noqa: PTH113 (before Python 3.14, pathlib raises for long text)
        return ""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
