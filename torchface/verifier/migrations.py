"""Convert the description and the tensors of an older model format to the current one."""

from typing import Any

import torch
from torch import Tensor

from torchface.config.methods import PRESETS
from torchface.pipeline.labels import UNLABELLED
from torchface.verifier.enrolment import HASH_SHAPE
from torchface.verifier.face_space import EIGENFACE_SIDE

HALF_DISK_BLOCK = 512  # in float32 values

Json = dict[str, Any]
Tensors = dict[str, Tensor]


def migrate_model(version: int, description: Json, tensors: Tensors) -> None:
    """Update both in place. A malformed model raises LookupError, TypeError or RuntimeError."""
    for migrate in (_migrate_from_format_1, _migrate_from_format_2)[version - 1 :]:
        migrate(description, tensors)


def _migrate_from_format_1(description: Json, tensors: Tensors) -> None:
    """Format 1 names a preset and not its stages, and has only one face detector."""
    description["features"] = PRESETS[description["method"]]["features"]
    description["bank"] = {**description["bank"], "learnable": description.pop("learnable", False)}
    if description["preparation"] is not None:
        description["preparation"] |= {"detector": "single-look", "stretch": False}
        description["pixel_range"] = 0.0, 1.0
    for name in ("sketches", "photo_owners", "newcomers", "newcomer_owners"):
        tensors[name] = torch.empty(0)


def _migrate_from_format_2(description: Json, tensors: Tensors) -> None:
    """Format 2 extrapolated thresholds. Only those of the subjects of training are kept."""
    description["ignores_rounding"] = False
    description.pop("strangers", None)

    # Hashes from format 1 come first, and have neither a perceptual hash nor a subject.
    row_count = len(hashes := tensors["fingerprints"].long())
    perceptual_hashes = tensors["sketches"].reshape(-1, *HASH_SHAPE).float()
    padding = perceptual_hashes.new_zeros(row_count - len(perceptual_hashes), *HASH_SHAPE)
    subjects = tensors["photo_owners"].long()
    tensors["fingerprints"], tensors["sketches"] = hashes, torch.cat([padding, perceptual_hashes])
    tensors["photo_owners"] = torch.cat(
        [subjects.new_full((row_count - len(subjects),), UNLABELLED), subjects]
    )

    embeddings, subjects = tensors.pop("newcomers"), tensors.pop("newcomer_owners").long()
    if len(subjects):
        tensors |= {
            "enrolled.subjects": subjects,
            "enrolled.content_hashes": torch.zeros_like(subjects),
            "enrolled.probes": embeddings.transpose(0, 1),
            "enrolled.references": embeddings.transpose(0, 1),
            "enrolled.thumbnails": torch.zeros(len(subjects), EIGENFACE_SIDE**2),
            "enrolled.is_held_out": torch.ones_like(subjects, dtype=torch.bool),
        }

    if (old := description["thresholds"]) is None:
        return
    description["thresholds"] = {"false_match_rate": old["false_match_rate"]}
    if trained_count := len(description["people"]) - len(subjects.unique()):
        description["thresholds"]["trained_verify"] = {
            "threshold": old["verify"],
            "false_accept_rate": old["false_match_rate"],
            "false_reject_rate": old.get("false_non_match_rate"),
        }
        description["thresholds"]["trained_identify"] = {
            "threshold": old["identify"],
            "false_accept_rate": max(old["false_identification_rate"], 1 / (trained_count + 1)),
            "false_reject_rate": old.get("missed_identification_rate"),
        }


def find_format_1_damage(description: Json, tensors: Tensors) -> str | None:
    """Describe any damage to a file of format 1, which has no checksum.

    An interrupted copy mostly leaves zeros. An intact model has zeros too: in rows past the rank,
    in constant features, and in SVMs with w = 0.
    """
    basis, offset, weight, bias = (tensors[name] for name in ("basis", "offset", "weight", "bias"))
    if not all(tensor.isfinite().all() for tensor in (basis, offset, weight, bias)):
        return "it has NaN or infinite weights"
    hashes, is_used_row = tensors["fingerprints"], basis.any(2)
    symptoms = [
        not is_used_row.any(),
        (hashes[1:] < hashes[:-1]).any(),
        (offset.bool() & ~is_used_row).any(),  # an offset is its row's product with the mean
        not (basis[-1, -1, -1] or bias.any() or offset.any()),  # the end of the file
    ]
    if description["preparation"] is not None:  # real faces: nothing else is zero by symmetry
        holes = (basis == 0) & is_used_row[..., None] & basis.any(1, keepdim=True)
        symptoms.append(_measure_longest_run(is_used_row & (offset == 0)) > 1)
        symptoms.append(_measure_longest_run(holes) >= HALF_DISK_BLOCK)
    if weight.numel():
        is_weighted = bool(description["classifier"].get("class_weight"))
        is_constant = (((bias.abs() - 1).abs() < 1e-3) | is_weighted) & ~weight.any(2)
        holes = (weight == 0) & is_used_row[:, None] & ~is_constant[..., None]
        symptoms.append(_measure_longest_run(holes) > 32)
    return "some of its weights are missing" if any(symptoms) else None


def _measure_longest_run(mask: Tensor) -> int:
    values, lengths = mask.flatten().unique_consecutive(return_counts=True)
    return int((lengths * values).max())
