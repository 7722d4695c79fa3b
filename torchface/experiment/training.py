"""Train the model of a config, and write it with the records of its run."""

import hashlib
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchface.backend.distributed import DistributedContext, init_distributed
from torchface.config import Config, VerificationConfig, resolve_methods
from torchface.config.methods import resolve_illumination
from torchface.data import Faces, protocols
from torchface.data.manifest import COORDINATES
from torchface.errors import InputError
from torchface.experiment.checkpoints import hash_module
from torchface.experiment.loading import load_config_faces
from torchface.experiment.runner import measure_time
from torchface.pipeline import ModuleFeatures, SubjectLabels
from torchface.pipeline.factory import import_features
from torchface.report import record
from torchface.report.output_directory import lock_output_directory, write_json
from torchface.verifier import Verifier
from torchface.verifier.calibration import plan_folds
from torchface.verifier.finetuning import finetune_verifier
from torchface.verifier.model_file import MODEL_FILE_NAME

CHECKPOINT_FILE_NAME = "checkpoint.safetensors"


class TrainingResult(NamedTuple):
    verifier: Verifier
    path: Path
    notes: list[str]


def train_model(config: Config, default_name: str = "model") -> TrainingResult | None:
    """Fit the gallery and save the model. Under `torchrun`, only rank 0 gets the result."""
    if type(config) is not VerificationConfig or config.model or config.pairs:
        raise InputError("train takes a verification config with neither model nor pairs")
    if config.finetune.resume and not _has_unfinished_run(config):
        raise InputError(
            "finetune.resume needs finetune.steps, and the output of an unfinished run"
        )
    verifier, rate, timings = _build_verifier(config), config.false_match_rate, dict[str, float]()
    with init_distributed(config.device) as (context, device), ExitStack() as stack:
        verifier.to(device)
        output_path = staging_path = config.output or Path()
        if context.rank == 0:
            lock = lock_output_directory(config.output, default_name, config.finetune.resume)
            output_path, staging_path = stack.enter_context(lock)
        with measure_time(timings, "load"):
            faces = load_config_faces(config, device)
            fold = _make_training_fold(faces, config)
            gallery = faces.select(fold.gallery)
        names, enrolled, tuned_on = [name or None for name in gallery.labels], fold.subjects, []
        with measure_time(timings, "compute"):
            if config.finetune.steps:
                # The thresholds need subjects that fine-tuning has not seen.
                tuned_on = fold.subjects[:: 2 if rate else 1]
                is_member = SubjectLabels.from_names(names, tuned_on).is_member
                if rate:  # refuse a gallery that is too small before the work
                    labels = SubjectLabels.from_names(names, enrolled if config.enrol else [])
                    plan_folds(labels, rate, is_member.any(0), can_enrol=False)
                _finetune_on_rank_0(verifier, gallery, is_member, config, output_path, context)
            verifier.fit(
                gallery,
                names,
                false_match_rate=rate,
                enrol=enrolled if config.enrol else [],
                tuned_on=tuned_on if rate else [],
                context=context,
            )
        if context.rank:
            return None
        metadata = record.describe_run(config, faces, device)
        record.write_record(
            staging_path, config, metadata, record.build_image_tables(faces, [fold])
        )
        write_json(staging_path / "timings.json", timings)
        verifier.save(staging_path / MODEL_FILE_NAME)
    notes = record.describe_data(config, faces, [fold])
    return TrainingResult(verifier, output_path / MODEL_FILE_NAME, notes)


def _has_unfinished_run(config: VerificationConfig) -> bool:
    if not (config.output and config.finetune.steps):
        return False
    has_checkpoint = (config.output / CHECKPOINT_FILE_NAME).exists()
    return has_checkpoint and not (config.output / MODEL_FILE_NAME).exists()


def _build_verifier(config: VerificationConfig) -> Verifier:
    methods, counts = resolve_methods(config, training=True), config.components or []
    if len(methods) > 1 or len(counts) > 1:
        raise InputError(
            f"train takes one method and one component count, got {len(methods)} and "
            f"{len(counts)}: choose them as in methods=pgpca components=200"
        )
    _, method = resolve_illumination(methods[0], config.equalize)
    return Verifier(
        method,
        counts[0] if counts else None,
        features=import_features(method.source, config.seed),
    )


def _make_training_fold(faces: Faces, config: VerificationConfig) -> protocols.Fold:
    """If nothing marks a gallery, it is every image."""
    split = config.split
    if protocols.is_random(faces.table, split) and split.gallery_size is None:
        split = split.model_copy(update={"gallery_size": len(faces)})
    return protocols.make_fold(faces, split, config.seed)


def _finetune_on_rank_0(
    verifier: Verifier,
    gallery: Faces,
    is_member: Tensor,
    config: VerificationConfig,
    output_path: Path,
    context: DistributedContext,
) -> None:
    """The other ranks receive the result."""
    from torch.utils.tensorboard import SummaryWriter

    from torchface.report.tensorboard import log_config

    state, settings, checkpoint_path = None, config.finetune, output_path / CHECKPOINT_FILE_NAME
    if context.rank == 0:
        run_inputs = [
            verifier.description, config.seed, settings.people, settings.learning_rate,
            config.false_match_rate, gallery.preparation, gallery.content_hashes.tolist(),
            gallery.table.filter(COORDINATES).to_numpy().tolist(), is_member.nonzero().tolist(),
        ]  # fmt: skip
        if isinstance(extractor := verifier.pipeline.extractor, ModuleFeatures):
            options = extractor.output, extractor.mode, extractor.mean, extractor.std
            run_inputs += [hash_module(extractor), options, settings.module_learning_rate]
        run_key = hashlib.sha256(repr(run_inputs).encode()).hexdigest()
        other_subjects = sorted(set(gallery.table["subject"][~is_member.any(0).numpy()]) - {""})
        is_held_out = SubjectLabels.from_names(gallery.labels, other_subjects).is_member
        try:
            with SummaryWriter(str(output_path / "tensorboard"), flush_secs=5) as writer:
                losses = finetune_verifier(
                    verifier, gallery.stored, is_member, settings, config.seed, checkpoint_path,
                    run_key, writer.add_scalar, is_held_out,
                )  # fmt: skip
                log_config(writer, config, {"final_loss": float(np.mean(losses[-10:]))})
        finally:
            if not checkpoint_path.exists():  # nothing can resume this curve
                shutil.rmtree(output_path / "tensorboard", ignore_errors=True)
        state = {name: tensor.cpu() for name, tensor in verifier.state_dict().items()}
    if context.world_size > 1:
        verifier.load_state_dict(context.gather_objects(state)[0])
