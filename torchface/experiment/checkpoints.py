"""Save each finished point of a sweep, so that a stopped sweep can resume.

A checkpoint's directory is named by a hash of its settings and a hash of its inputs, and it lists
the source files that computed it. So it is used only by a run that would compute the same result.
It is created atomically, and holds JSON, never a pickle.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from torchface.config import Config, VerificationConfig, resolve_methods
from torchface.config.base import iterate_leaves
from torchface.config.sweeps import serialize_settings
from torchface.data import Faces, protocols
from torchface.data.names import resolve_unicode_path
from torchface.files import PARTIAL, hash_file
from torchface.pipeline.factory import import_features
from torchface.report import record
from torchface.report.output_directory import write_text
from torchface.studies.results import Finding, StudyResult

RESULT_FILE = "result.json"
TABLE_FIELDS = ("tables", "curves", "image_tables")
# The versions in run.json stand for the source of these packages.
VERSIONED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "PIL"}


def hash_settings(config: Config) -> str:
    return hashlib.sha256(serialize_settings(config).encode()).hexdigest()[:20]


class CheckpointStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # The path and digest of each imported module. A module is hashed when it is first seen,
        # since a later edit of its file does not change the code that runs.
        self._sources: dict[str, tuple[str, str]] = {}

    def list_settings_hashes(self) -> set[str]:
        return {path.name.partition("-")[0] for path in self.directory.glob("[!.]*")}

    def get_path(self, config: Config, faces: Faces, metadata: dict[str, Any]) -> Path:
        digest = hashlib.sha256()
        for value in _list_inputs(config, faces, metadata):
            digest.update(value if isinstance(value, bytes) else repr(value).encode())
        self._hash_new_modules()
        return self.directory / f"{hash_settings(config)}-{digest.hexdigest()[:20]}"

    def save_result(self, path: Path, result: StudyResult, faces: Faces, config: Config) -> None:
        self._hash_new_modules()
        fields = {
            name: getattr(result, name) for name in ("findings", "conclusions", "notes", "metadata")
        }
        # pandas' JSON rounds floats. Python's keeps every bit, and NaN and infinity.
        for field in TABLE_FIELDS:
            fields[field] = {
                name: {key: (str(column.dtype), column.tolist()) for key, column in table.items()}
                for name, table in getattr(result, field).items()
            }
        text = json.dumps(
            [self._sources, fields], default=lambda value: None if value is pd.NA else value.item()
        )
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=self.directory) as parent:
            (temporary_path := Path(parent) / "point").mkdir()
            write_text(temporary_path / RESULT_FILE, text)
            record.write_scores(temporary_path / "scores", result.trials, faces, config)
            shutil.rmtree(path, ignore_errors=True)  # a damaged or outdated checkpoint
            temporary_path.rename(path)

    def load_result(self, path: Path) -> StudyResult | None:
        """Return None if the checkpoint is missing or damaged, or its source code has changed."""
        try:
            sources, fields = json.loads((path / RESULT_FILE).read_bytes())
            for name, (file, digest) in sources.items():
                # A module that is imported lazily may not be loaded yet.
                current = self._sources[name][1] if name in self._sources else hash_file(file)
                if current and current != digest:
                    return None
            for field in TABLE_FIELDS:
                fields[field] = {
                    name: pd.DataFrame(
                        {
                            key: pd.Series(values, dtype=dtype)
                            for key, (dtype, values) in table.items()
                        }
                    )
                    for name, table in fields[field].items()
                }
            return StudyResult(**fields | {"findings": [*map(Finding._make, fields["findings"])]})
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None

    def _hash_new_modules(self) -> None:
        for name, module in list(sys.modules.items()):
            if name not in self._sources and name.partition(".")[0] not in VERSIONED_PACKAGES:
                file = str(getattr(module, "__dict__", {}).get("__file__"))
                if file.endswith(".py"):
                    self._sources[name] = file, hash_file(file)


def _list_inputs(config: Config, faces: Faces, metadata: dict[str, Any]) -> Iterator[Any]:
    """Yield everything that a point's result depends on, other than settings and source code."""
    yield metadata["versions"], metadata["device"].partition(":")[0]
    # The digest omits the paths, the columns that split or group, and the excluded files.
    yield faces.digest, faces.preparation, record.describe_data(config, faces)
    tables = faces.table, faces.failures, *record.build_image_tables(faces).values()
    yield [table.to_csv(index=False) for table in tables]
    # Any text may name a file: pairs, a model, weights, embeddings, scores, a module's argument.
    for value in iterate_leaves(config.model_dump(exclude={"output"})):
        if isinstance(value, str | Path):
            yield hash_file(resolve_unicode_path(value) if isinstance(value, Path) else value)
    if faces.preparation.landmarks == "detect":  # the detector's default weights
        yield list(map(hash_file, Path(torch.hub.get_dir()).glob("checkpoints/yunet*.pth")))
    if (protocol := getattr(config, "protocol", "")).startswith("lfw"):
        for fold in protocols.make_lfw_folds(faces, config.data, protocol == "lfw-dev"):
            rows = fold.gallery, *fold.tests.values(), fold.reference_indices
            yield [np.asarray(indices).tolist() for indices in rows]
    # A feature module can read its weights from any file, or be an instance.
    for method in resolve_methods(config) if isinstance(config, VerificationConfig) else ():
        yield hash_module(import_features(method.source, config.seed, loads_weights=False))


def hash_module(module: nn.Module | None) -> str:
    """Return a digest of the module's structure, and of its tensors and numeric attributes."""
    if module is None:
        return ""
    digest = hashlib.sha256()
    for name, child in module.named_modules():
        digest.update(f"{name} {type(child).__qualname__} {child.extra_repr()}".encode())
        attributes = (value for key, value in vars(child).items() if key != "training")
        for value in (*child.parameters(False), *child.buffers(False), *attributes):
            if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
                value = value.detach().to_dense().flatten().view(torch.uint8).numpy(force=True)
            if isinstance(value, np.ndarray | np.number | int | float):
                digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()
