"""The model file: safetensors, with a JSON description in its metadata."""

import json
import os
import shutil
import stat
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

import pandas as pd
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from xxhash import xxh3_128

from torchface import __version__
from torchface.config import MethodConfig, Preparation, validate_settings
from torchface.errors import DataWarning, InputError
from torchface.files import PARTIAL, write_atomically
from torchface.verifier.migrations import Tensors, find_format_1_damage, migrate_model
from torchface.verifier.thresholds import Thresholds

FORMAT = 3
TRAINING_TABLES = "split", "skipped", "duplicates", "several_faces", "nominal_landmarks", "failures"
MODEL_FILE_NAME = "model.safetensors"  # in the output directory of `train`
PRIVATE_MODE = 0o600  # a file of biometric data is readable by its owner alone


class Description(MethodConfig):
    """Everything about a Verifier that is not a tensor. The field names are keys in the file."""

    components: int | None
    components_used: int = 0
    preparation: Preparation | None = None  # None if it was fitted on float tensors
    image_shape: tuple[int, int, int] | None = None
    pixel_range: tuple[float, float] | None = None  # of the gallery's faces, if known
    feature_sample: list[float] | None = None  # of custom features
    people: list[int] | list[str] = []  # noqa: RUF012 (pydantic copies it)
    cohort_subjects: list[str] = []  # noqa: RUF012
    thresholds: Thresholds | None = None


def get_tensor_names(description: Description) -> dict[str, str]:
    """The prefix in a Verifier's `state_dict` for each prefix of the file's tensor names."""
    matcher = "pipeline.matcher."
    templates = f"{matcher}templates.{description.components_used}."
    return {
        "features.": "pipeline.extractor.",
        "basis": f"{matcher}projection.components",
        "offset": f"{matcher}projection.offset",
        "reduction.": f"{matcher}reduction.",
        "scorer.": f"{matcher}scorer.",
        "weight": f"{templates}weight",
        "bias": f"{templates}bias",
        "fusion_logits": f"{matcher}fusion.logits",
        "fingerprints": "records.images.content_hashes",
        "sketches": "records.images.perceptual_hashes",
        "photo_owners": "records.images.subjects",
        "enrolled.": "records.enrolled.",
        "cohort.": "records.cohort.",
        "trained.": "records.trained.",
        "face_space.": "records.face_space.",
    }


def rename_tensors(tensors: Tensors, prefixes: dict[str, str]) -> Tensors:
    def rename_key(key: str) -> str:
        prefix = next((prefix for prefix in prefixes if key.startswith(prefix)), "")
        return prefixes.get(prefix, "") + key.removeprefix(prefix)

    return {rename_key(key): tensor for key, tensor in tensors.items()}


def _compute_checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    digest = xxh3_128(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()


def write_tensors(
    path: Path, tensors: Tensors, metadata: dict[str, str], keeps_access: bool = False
) -> None:
    """Replace `path` in one step, with a private file or one with the old file's access rights."""
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as partial_path:
        partial_path.touch(PRIVATE_MODE)
        partial_path.write_bytes(
            save(tensors, metadata | {"checksum": _compute_checksum(tensors, metadata)})
        )
        if keeps_access:
            _copy_access_rights(path, partial_path)


def _copy_access_rights(source: Path, destination: Path) -> None:
    status = source.stat()
    if hasattr(os, "chown"):
        # Only root can give a file away, and only a member can give it to a group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(PermissionError):
                os.chown(destination, owner, group)
    if destination.stat().st_gid != status.st_gid and status.st_mode & stat.S_IRWXG:
        raise InputError(
            f"{source} is shared with the group {status.st_gid}; only its members can edit it"
        )
    shutil.copystat(source, destination)  # with any access control list
    destination.touch()


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the metadata. If that has a `checksum`, they match it."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    try:
        # Copies, so that a model does not change when its file is overwritten.
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(
            f"{path} is damaged or cut short, or is not a safetensors file ({error})"
        ) from None
    version = metadata.get("torchface_format", "")
    if version.isdecimal() and int(version) > FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer torchface; this one reads up to {FORMAT}"
        )
    covered = {key: value for key, value in metadata.items() if key != "checksum"}
    if "checksum" in metadata and metadata["checksum"] != _compute_checksum(tensors, covered):
        raise InputError(f"{path} is damaged: its contents do not match its checksum")
    return tensors, metadata


def write_model(path: Path, description: Description, state: Tensors, keeps_access: bool) -> None:
    """`state` has the names of a Verifier's `state_dict`."""
    file_names = {name: prefix for prefix, name in get_tensor_names(description).items()}
    metadata = {
        "torchface_format": str(FORMAT),
        "torchface_version": __version__,
        "description": description.model_dump_json(),
    }
    write_tensors(path, rename_tensors(state, file_names), metadata, keeps_access)


def read_model(path: Path) -> tuple[Description, Tensors]:
    """The model in the current format, with the tensor names of a Verifier's `state_dict`."""
    tensors, metadata = read_tensors(path)
    if not (version := metadata.get("torchface_format", "")).isdecimal():
        raise InputError(f"{path} is a safetensors file, but not a torchface model")
    try:
        description = json.loads(metadata.get("description", ""))
        damage = None if "checksum" in metadata else "it has no checksum"
        if damage and int(version) == 1:
            damage = find_format_1_damage(description, tensors)
        if not damage:
            return convert_model(int(version), description, tensors)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        damage = f"its description and tensors are inconsistent ({error})"
    raise InputError(f"{path} is damaged: {damage}")


def convert_model(version: int, values: dict, tensors: Tensors) -> tuple[Description, Tensors]:
    """A model of any format as the current description, and the tensors of a `state_dict`."""
    migrate_model(version, values, tensors)
    description = validate_settings(Description, values)
    return description, rename_tensors(tensors, get_tensor_names(description))


@contextmanager
def lock_model(path: Path) -> Iterator[None]:
    """Wait for other editors, and delete what an interrupted one left, which holds old subjects."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    # The lock file is empty, so any user who can reach the directory may open it.
    with FileLock(path.with_name(f".{path.name}.edit.lock"), mode=0o666):
        for stale_path in path.parent.glob(f"{PARTIAL}{'?' * 8}-{escape(path.name)}"):
            stale_path.unlink()
        yield


def erase_training_records(model_path: Path, names: Collection[str]) -> None:
    """Delete the rows about these subjects from the tables that `train` wrote beside the model."""
    directory = model_path.parent
    if not (names and (directory / "split.csv").is_file() and (directory / "run.json").is_file()):
        return
    if model_path.name != MODEL_FILE_NAME:
        message = f"{directory / 'split.csv'} belongs to {MODEL_FILE_NAME}, and was not changed"
        warnings.warn(message, DataWarning, stacklevel=2)
        return
    paths = (directory / f"{name}.csv" for name in TRAINING_TABLES)
    tables = {
        path: pd.read_csv(path, dtype=str, na_filter=False) for path in paths if path.is_file()
    }
    # A cell that a spreadsheet would evaluate starts with an apostrophe.
    cells = {*names, *(f"'{name}" for name in names)}
    for table in tables.values():
        if {"subject", "path"} <= set(table):
            cells |= set(table["path"][table["subject"].isin(cells)])
    for path, table in tables.items():
        is_erased = table.filter(["subject", "path"]).isin(cells).any(axis=1)
        if "path" in table:  # skipped files have no subject, but lie in the subject's directory
            is_erased |= table["path"].map(lambda text: Path(text).parent.name in cells)
        if is_erased.any():
            with write_atomically(path) as partial_path:
                table[~is_erased].to_csv(partial_path, index=False, lineterminator="\n")
                _copy_access_rights(path, partial_path)
