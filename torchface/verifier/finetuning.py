"""Learn the wavelets and the fusion weights by gradient descent through the PCA and the SVMs."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from torchface.config import Finetune
from torchface.data import FaceBatch
from torchface.errors import InputError
from torchface.learn import ScoreFusion
from torchface.measures import equal_error_rate
from torchface.pipeline import FacePipeline, SubjectLabels
from torchface.pipeline.extractors import GaborExtractor
from torchface.progress import track_progress
from torchface.verifier.model_file import read_tensors, write_tensors
from torchface.verifier.verifier import Verifier

MAX_SUPPORT_IMAGES = 3  # for each subject of an episode
MAX_HELD_OUT_SUBJECTS = 200  # in the episode that gives the held-out EER


class EpisodeLoss(nn.Module):
    """A smooth count of the mated scores that a non-mated score exceeds, under one threshold."""

    def __init__(self, pipeline: FacePipeline) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.log_sharpness = nn.Parameter(torch.tensor(2.0, device=pipeline.device))

    def score_episode(self, gallery: FaceBatch, episode: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Return the mated and non-mated scores. Each subject's first row is its query."""
        support = [rows[1 : 1 + MAX_SUPPORT_IMAGES] for rows in episode]
        indices = torch.repeat_interleave(torch.tensor([len(rows) for rows in support]))
        pipeline = self.pipeline.clone_unfitted().fit_gallery(
            gallery.take(np.concatenate(support)), SubjectLabels(indices, len(episode))
        )
        scores = pipeline(*gallery.take([rows[0] for rows in episode]))
        is_mated = torch.eye(len(scores), dtype=torch.bool, device=scores.device)
        return scores[is_mated], scores[~is_mated]

    def forward(self, gallery: FaceBatch, episode: list[np.ndarray]) -> Tensor:
        mated, non_mated = self.score_episode(gallery, episode)
        margins = non_mated - mated[:, None]
        return nn.functional.softplus((margins * self.log_sharpness.exp()).logsumexp(1)).mean()


def finetune_verifier(
    verifier: Verifier,
    gallery: FaceBatch,
    is_member: Tensor,
    settings: Finetune,
    seed: int = 0,
    checkpoint_path: Path | None = None,
    run_key: str = "",
    log_scalar: Callable[[str, float, int], None] = lambda name, value, step: None,
    is_held_out: Iterable[Tensor] = (),
) -> list[float]:
    """Train on episodes of the gallery, and return each step's loss. Call `fit` afterwards.

    A step depends only on `seed` and its index, so a resumed run equals an uninterrupted one.

    Args:
        is_member: `(subjects, N)`: the images of each subject to train on.
        run_key: Identifies the data and settings. A checkpoint with another key is refused.
        log_scalar: Receives `loss` and `held_out_eer`, with the value and the step.
        is_held_out: Like `is_member`, for other subjects. The EER of one fixed episode of these is
            logged at step 0 and at each checkpoint, and has no effect on the result.
    """
    subject_rows, held_out_rows = (
        [mask.nonzero()[:, 0].numpy() for mask in masks if mask.sum() >= 2]
        for masks in (is_member, is_held_out)
    )
    if len(subject_rows) < 2:
        raise InputError(
            "fine-tuning needs at least 2 subjects with 2 or more gallery images each, got "
            f"{len(subject_rows)}"
        )
    loss_module, losses = EpisodeLoss(_make_learnable(verifier, gallery)), []
    is_custom, groups = verifier.description.features == "custom", []
    for name, parameter in loss_module.named_parameters():
        is_module_weight = is_custom and name.startswith("pipeline.extractor.")
        rate = settings.module_learning_rate if is_module_weight else settings.learning_rate
        groups.append({"params": parameter, "lr": rate})
    optimizer = torch.optim.Adam(groups)
    if checkpoint_path and settings.resume:
        losses = _load_checkpoint(checkpoint_path, loss_module, optimizer, run_key)
        if len(losses) > settings.steps:
            raise InputError(
                f"{checkpoint_path} is at step {len(losses)}, past finetune.steps={settings.steps}"
            )

    @torch.no_grad()
    def log_held_out_eer() -> None:
        if len(episode := _draw_episode(held_out_rows, MAX_HELD_OUT_SUBJECTS, [seed])) >= 2:
            eer = equal_error_rate(*loss_module.score_episode(gallery, episode)).rate
            log_scalar("held_out_eer", float(eer), len(losses))

    if not losses:
        log_held_out_eer()
    for step in track_progress(range(len(losses), settings.steps), "Fine-tuning"):
        loss = loss_module(gallery, _draw_episode(subject_rows, settings.people, [seed, step]))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(loss_module.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        losses.append(loss.item())
        log_scalar("loss", losses[-1], step + 1)
        if (step + 1) % settings.checkpoint_every == 0 or step + 1 == settings.steps:
            log_held_out_eer()  # first, since a resumed run does not repeat it
            if checkpoint_path:
                _save_checkpoint(checkpoint_path, loss_module, optimizer, run_key, losses)
    matcher = verifier.pipeline.matcher
    trained_fusion, matcher.fusion = matcher.fusion, ScoreFusion(0, rule=matcher.fusion.rule)
    matcher.fusion.logits = trained_fusion.logits.detach()
    return losses


def _draw_episode(
    subject_rows: list[np.ndarray], subject_count: int, seed: list[int]
) -> list[np.ndarray]:
    """Return the shuffled gallery rows of up to `subject_count` random subjects."""
    rng = np.random.default_rng(seed)
    subjects = rng.permutation(len(subject_rows))[:subject_count]
    return [rng.permutation(subject_rows[subject]) for subject in subjects]


def _make_learnable(verifier: Verifier, gallery: FaceBatch) -> FacePipeline:
    """Make the verifier's bank learnable and, if its channels are averaged, their weights."""
    description, extractor = verifier.description, verifier.pipeline.extractor
    has_bank = isinstance(extractor, GaborExtractor)
    if not has_bank and not any(parameter.requires_grad for parameter in extractor.parameters()):
        raise InputError(
            "fine-tuning learns wavelets or a module's parameters, and the method "
            f"{description.method} has none"
        )
    if description.fusion == "learned":
        raise InputError("fusion='learned' would replace the fine-tuned weights: use fusion='mean'")
    bank = description.bank.model_copy(update={"learnable": has_bank})
    verifier.rebuild_pipeline(description.model_copy(update={"bank": bank, "components_used": 0}))
    pipeline = verifier.pipeline
    if description.fusion == "mean":
        channel_count, _ = pipeline.extractor.infer_shape(gallery.take(slice(1), pipeline.device))
        pipeline.matcher.fusion = ScoreFusion(channel_count, learnable=True).to(pipeline.device)
    return pipeline


def _save_checkpoint(
    path: Path, module: nn.Module, optimizer: torch.optim.Adam, run_key: str, losses: list[float]
) -> None:
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    for index, state in optimizer.state_dict()["state"].items():
        tensors.update({f"adam.{index}.{name}": value for name, value in state.items()})
    write_tensors(path, tensors, {"run_key": run_key, "losses": json.dumps(losses)})


def _load_checkpoint(
    path: Path, module: nn.Module, optimizer: torch.optim.Adam, run_key: str
) -> list[float]:
    tensors, metadata = read_tensors(path)
    if metadata.get("run_key") != run_key:
        raise InputError(f"{path} comes from a run with other data or settings")
    state: dict[int, dict[str, Tensor]] = {}
    for key in [key for key in tensors if key.startswith("adam.")]:
        _, index, name = key.split(".")
        state.setdefault(int(index), {})[name] = tensors.pop(key)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(tensors[name])
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    return json.loads(metadata["losses"])
