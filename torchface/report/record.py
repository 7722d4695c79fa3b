"""The files that make a run reproducible: config, metadata, each image's role, and the scores."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchface import __version__
from torchface.backend.devices import get_hardware_name
from torchface.config import Config, dump_config
from torchface.data import Faces
from torchface.data.manifest import BACKGROUND, GALLERY
from torchface.data.protocols import Fold
from torchface.data.sample import CREDIT
from torchface.data.tables import write_table
from torchface.report.output_directory import make_safe_names, make_unique, write_json, write_text
from torchface.studies.metrics import describe_trials
from torchface.studies.results import Tables, Trials, TrialsByKey

BOB_COLUMNS = {
    "claimed": "bio_ref_subject_id",
    "subject": "probe_subject_id",
    "path": "probe_key",
    "score": "score",
    "reference_path": "bio_ref_key",  # only for pairs
}


def describe_run(config: Config, faces: Faces, device: torch.device) -> dict[str, Any]:
    """Return the content of run.json."""
    return {
        "data": faces.source,
        "data_sha256": faces.digest,
        "people": len(set(faces.labels)),
        "images": len(faces),
        "framing": faces.preparation.framing,
        "seed": config.seed,
        "device": str(device),
        "hardware": get_hardware_name(device),
        "threads": torch.get_num_threads(),
        "versions": {
            "torchface": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: version(name) for name in ("numpy", "pillow")},
        },
    }


def describe_data(config: Any, faces: Faces, folds: Sequence[Fold] = ()) -> list[str]:
    """Return notes on how the images were read, and on those that were excluded."""
    notes = [f"Images: {faces.preparation.framing}.", *faces.notes]
    if config.data.path is None:
        notes.append(CREDIT)
    if faces.skipped:
        example = "{}: {}".format(*faces.skipped[0])
        notes.append(f"Skipped {len(faces.skipped)} file(s), such as {example}. See skipped.csv.")
    if faces.duplicates:
        notes.append(
            f"{len(faces.duplicates)} image(s) are filed more than once, such as "
            f"{' and '.join(faces.duplicates[0])}. Each counts once. See duplicates.csv."
        )
    notes += faces.list_acquisition_notes()
    if len(faces.failures):
        notes.append("EER, FMR and FNMR exclude failures to acquire. failures.csv lists them all.")
    if folds and not (config.model or config.pairs or config.split.people):
        fitted = faces.table["subject"].iloc[np.concatenate([fold.gallery for fold in folds])]
        if subjects := sorted(set(faces.failures["subject"]) & set(faces.labels) - set(fitted)):
            notes.append(
                f"Not enrolled, for lack of a usable gallery image: {', '.join(subjects)}."
            )
    return notes


def build_image_tables(
    faces: Faces, folds: Sequence[Fold] = (), draws: Sequence[np.ndarray] = ()
) -> Tables:
    """Tabulate each image's role in `split`, and the images that were excluded or need a check."""
    images = faces.table[["path", "subject"]]
    splits = [images.iloc[rows].assign(draw=index) for index, rows in enumerate(draws)]
    for fold in folds:
        gallery = images.iloc[fold.gallery]
        is_enrolled = gallery["subject"].isin(fold.subjects)
        roles = [
            gallery.assign(role=np.where(is_enrolled, GALLERY, BACKGROUND)),
            *(images.iloc[rows].assign(role=test) for test, rows in fold.tests.items()),
        ]
        if fold.reference_indices is not None:
            roles.append(images.iloc[fold.reference_indices].assign(role="reference"))
        splits.append(pd.concat(roles).assign(split=fold.split, fold=fold.non_enrolled_group))
    tables = {
        "split": pd.concat(splits) if splits else pd.DataFrame(),
        "skipped": pd.DataFrame(faces.skipped, columns=["path", "reason"]),
        "duplicates": pd.DataFrame(
            [(group, path) for group, paths in enumerate(faces.duplicates) for path in paths],
            columns=["group", "path"],
        ),
        "several_faces": pd.DataFrame(faces.face_selections, columns=["path", "choice"]),
        "nominal_landmarks": pd.DataFrame({"path": faces.undetected_paths}),
        "failures": faces.failures.filter(["path", "subject", "condition", "reason"]),
    }
    return {name: table for name, table in tables.items() if len(table)}


def write_record(
    directory: Path, config: Config, metadata: dict[str, Any], image_tables: Tables
) -> None:
    write_text(directory / "config.yaml", dump_config(config))
    write_json(directory / "run.json", metadata)
    for name, table in image_tables.items():
        write_table(table, directory / f"{name}.csv")


def make_score_file_stems(keys: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Map each method and test to the start of its score files' names."""
    methods, tests = (make_safe_names(key[index] for key in keys) for index in (0, 1))
    # The method a-b on the test c would collide with a on b-c.
    return make_unique({key: f"{methods[key[0]]}-{tests[key[1]]}" for key in keys})


def write_scores(directory: Path, trials: TrialsByKey, faces: Faces, config: Config) -> None:
    """Write the formats in `config.save_scores`: bob.bio.base's, pyeer's, or by channel."""
    formats = getattr(config, "save_scores", ())
    for key, stem in make_score_file_stems(list(trials) if formats else []).items():
        directory.mkdir(exist_ok=True)
        for index, fold_trials in enumerate(trials[key]):
            prefix = directory / (f"{stem}-round{index}" if len(trials[key]) > 1 else stem)
            if "bob" in formats:
                table = _build_bob_table(fold_trials, faces)
                write_table(table, Path(f"{prefix}.csv"), missing="nan")
            if "pyeer" in formats:
                mated, non_mated = fold_trials.split_scores()
                np.savetxt(f"{prefix}-genuine.txt", mated.numpy(), "%.9g")
                np.savetxt(f"{prefix}-impostor.txt", non_mated.numpy(), "%.9g")
            if fold_trials.channels is not None:
                np.savez(
                    f"{prefix}-channels.npz",
                    scores=fold_trials.channels.numpy(),
                    probes=faces.table["path"].iloc[fold_trials.probes].to_numpy(str),
                    people=np.array(fold_trials.fold.subjects, str),
                )


def _build_bob_table(trials: Trials, faces: Faces) -> pd.DataFrame:
    table = describe_trials(trials, faces, *np.nonzero((trials.mated | trials.non_mated).numpy()))
    failures = trials.acquisition_failures
    if failures is not None and trials.fold.reference_indices is None:
        # bob marks a failure to acquire as a mated trial with the score NaN.
        failures = failures[["subject", "path"]].assign(
            claimed=failures["subject"], score=np.float32("nan")
        )
        table = pd.concat([table, failures])
    table = table.filter(list(BOB_COLUMNS)).rename(columns=BOB_COLUMNS)
    table.insert(3, "probe_template_id", table["probe_key"])  # `bob bio cmc` groups by this
    return table
