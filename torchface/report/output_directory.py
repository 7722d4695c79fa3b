"""A run's output directory: locked while the run lasts, and filled only when it succeeds."""

import itertools
import json
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from torchface.errors import InputError
from torchface.files import PARTIAL, write_atomically

DEFAULT_PARENT = Path("runs")
CHECKPOINT_DIRECTORY = f"{PARTIAL}sweep"  # a sweep's finished points, which survive a stop


class OutputDirectory(NamedTuple):
    path: Path
    staging_path: Path  # a hidden subdirectory, whose files move to `path` once all are written


@contextmanager
def lock_output_directory(
    path: Path | None, default_name: str, resume: bool = False, is_sweep: bool = False
) -> Iterator[OutputDirectory]:
    """Lock `path`, which must be new or empty. Without one, create `runs/<default_name>-<time>`.

    If the block raises an exception, the staged files are removed.
    """
    is_new = path is None or not path.exists()
    path = path or _create_unique_directory(DEFAULT_PARENT / default_name)
    if not resume:
        _check_empty(path)
    staging_path = path / f"{PARTIAL}run"
    staging_path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(staging_path / ".lock")  # the operating system releases it even after SIGKILL
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"output: another run is writing to {path}") from None
    try:
        if not resume:
            _check_empty(path)  # another run may have finished since the first check
        if not is_sweep and any((path / CHECKPOINT_DIRECTORY).glob("[!.]*")):
            raise InputError(f"output: {path} holds a stopped sweep; choose another directory")
        for entry in _list_staged(staging_path):  # left by a run that was killed
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        yield OutputDirectory(path, staging_path)
        _publish_staged(staging_path, path)
        shutil.rmtree(path / CHECKPOINT_DIRECTORY, ignore_errors=True)
    finally:
        lock.release()
        shutil.rmtree(staging_path, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it is not empty
                path.rmdir()


def _check_empty(path: Path) -> None:
    if path.exists() and (
        not path.is_dir() or any(not entry.name.startswith(PARTIAL) for entry in path.iterdir())
    ):
        raise InputError(f"output: {path} is not empty; choose another directory, or remove it")


def _create_unique_directory(prefix: Path) -> Path:
    name = f"{prefix.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            path = prefix.with_name(name if attempt == 1 else f"{name}-{attempt}")
            path.mkdir(parents=True)
            break
    return path


def _list_staged(staging_path: Path) -> list[Path]:
    """The main file is last, so that a directory that has it is complete."""
    entries = (entry for entry in staging_path.iterdir() if entry.name != ".lock")
    return sorted(entries, key=lambda entry: entry.name in ("results.csv", "model.safetensors"))


def _publish_staged(staging_path: Path, path: Path) -> None:
    entries = _list_staged(staging_path)
    conflicts = [path / entry.name for entry in entries if (path / entry.name).exists()]
    destination = _create_unique_directory(path / "run") if conflicts else path
    for entry in entries:
        entry.rename(destination / entry.name)
    if conflicts:
        raise InputError(f"{conflicts[0]} is not this run's, whose files are in {destination}")


def format_point_directory(point_number: int) -> str:
    """Name the subdirectory of `scores/` and `tensorboard/` for one point of a sweep."""
    return f"point-{point_number}"


def make_safe_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a unique one that is valid in a file name or a TensorBoard tag."""
    # Two must fit in a file name of 255 bytes.
    return make_unique(
        {
            name: re.sub(r"[^\w+-]+", "_", name)[:60].encode()[:110].decode(errors="ignore")
            for name in names
        }
    )


def make_unique[K](names: dict[K, str]) -> dict[K, str]:
    """Append underscores until the names differ, even on a case-insensitive file system."""
    unique: dict[K, str] = {}
    for key, name in names.items():
        while name.lower() in map(str.lower, unique.values()):
            name += "_"
        unique[key] = name
    return unique


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
