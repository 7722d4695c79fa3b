"""`FacePipeline`, and the functions that fit and score one pipeline or several together.

Studies, `Verifier`, calibration, fine-tuning and export all call these functions. Pipelines with
the same extractor share its PCA, and extractors with the same Gabor bank share its filtering.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext
from torchface.backend.memory import allocate_empty, get_free_bytes
from torchface.backend.tracing import is_traced
from torchface.data import FaceBatch
from torchface.errors import InputError
from torchface.pipeline.blocks import BlockExtractor
from torchface.pipeline.extractors import FeatureExtractor, split_faces
from torchface.pipeline.labels import UNLABELLED, SubjectLabels
from torchface.pipeline.matcher import Matcher, enrol_subjects
from torchface.pipeline.memory import WAVELET_SCORE_TABLES, MemoryPlan
from torchface.pipeline.projections import GalleryCoefficients, GallerySpan, ProjectedFaces
from torchface.progress import track_progress

MAX_FUSION_SUBJECTS = 200  # whose images are held out to learn the fusion weights


class FacePipeline(nn.Module):
    """A feature extractor followed by a matcher.

    `extractor_key` is equal for extractors that compute equal features, in any run of a sweep.
    """

    def __init__(
        self, extractor: FeatureExtractor, matcher: Matcher, extractor_key: Hashable = None
    ) -> None:
        super().__init__()
        self.extractor, self.matcher, self.extractor_key = extractor, matcher, extractor_key

    @property
    def device(self) -> torch.device:
        return self.matcher.fusion.logits.device

    def clone_unfitted(self) -> Self:
        """A pipeline with the same extractor, and a new matcher of the same settings."""
        return type(self)(self.extractor, self.matcher.clone_unfitted(), self.extractor_key)

    def fit_gallery(self, gallery: FaceBatch, labels: SubjectLabels) -> Self:
        fit_pipelines([self], gallery, labels)
        return self

    def embed_faces(self, batch: FaceBatch, augments: bool = False) -> Tensor:
        """The `(C, B, K)` embeddings. If it `augments`, those of the copies follow, as in a fit."""
        group = PipelineGroup([self], batch)
        (coefficients,) = group.project_faces(batch.take(slice(None), self.device), augments)
        return self.matcher.embed_coefficients(coefficients)

    def forward(self, images: Tensor, landmarks: Tensor | None = None) -> Tensor:
        """The fused `(B, S)` scores of prepared faces, in chunks that fit in memory.

        After `Matcher.fuse_linear_stages`, the projection may already give each channel's scores.
        """
        batch, matcher = FaceBatch(images, landmarks), self.matcher
        if is_traced():  # one block and one chunk, so that no step depends on the batch size
            return matcher(matcher.embed_coefficients(matcher.projection(self.extractor(batch))))
        group = PipelineGroup([self], batch)
        scores = [
            matcher(matcher.embed_coefficients(group.project_faces(batch.select(chunk))[0]))
            for chunk in group.plan.split_probes(len(images))
        ]
        return torch.cat(scores)


class ProbeSet(NamedTuple):
    """Some rows of stored faces, which are loaded a chunk at a time."""

    faces: FaceBatch
    rows: np.ndarray | Tensor  # if they and the faces are on a GPU, loading needs no host copy
    transform: Callable[[FaceBatch, Any], FaceBatch] | None = None  # of floats, and rows

    def load_chunk(self, chunk: slice, device: torch.device) -> FaceBatch:
        if self.transform is None:
            return self.faces.select(self.rows[chunk])
        return self.transform(self.faces.take(self.rows[chunk], device), self.rows[chunk])


class Scores(NamedTuple):
    """One method's scores. For pairs, the last dimension has size 1."""

    fused: Tensor  # (distinct component counts, B, S), by increasing count
    channels: Tensor | None  # (C, B, S), at the largest count
    component_counts: list[int]  # each requested count, limited to the rank

    def select_probes(self, rows: slice) -> Self:
        channels = None if self.channels is None else self.channels[:, rows]
        return self._replace(fused=self.fused[:, rows], channels=channels)


class PipelineGroup:
    """The distinct extractors of some pipelines, with a memory plan for faces like `batch`."""

    def __init__(
        self,
        pipelines: Sequence[FacePipeline],
        batch: FaceBatch,
        context: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.pipelines, self.context = pipelines, context
        example = batch.take(slice(1), pipelines[0].device)
        # It has the dtype and device of the work. A view would keep all of `batch` in memory.
        self.like = example.images.new_empty(0)

        def get_projection_key(pipeline: FacePipeline) -> tuple[FeatureExtractor, int, bool]:
            settings = pipeline.matcher.settings
            count = settings.pca_component_count
            return pipeline.extractor, count, count > 0 and pipeline.matcher.reduction is None

        keys = [get_projection_key(pipeline) for pipeline in pipelines]
        distinct_keys = list(dict.fromkeys(keys))
        self.projection_indices = [distinct_keys.index(key) for key in keys]  # of each pipeline
        self.representatives = [pipelines[keys.index(key)] for key in distinct_keys]
        shapes = [_get_feature_shape(pipeline, example) for pipeline in self.representatives]
        extractors = [pipeline.extractor for pipeline in self.representatives]
        self.blocks = BlockExtractor(extractors, shapes, example, len(batch.images), context)
        self.plan = MemoryPlan(self.blocks, [key[1:] for key in distinct_keys], context)

    def project_faces(self, batch: FaceBatch, augments: bool = False) -> list[Tensor]:
        """The `(C, B, K)` coefficients from each distinct, fitted projection."""
        projections = [pipeline.matcher.projection for pipeline in self.representatives]
        outputs: list[list[Tensor]] = [[] for _ in projections]
        for block in self.blocks.extract_blocks([batch], augments):
            projection = projections[block.extractor_index]
            outputs[block.extractor_index].append(projection(block.features, block.channel_slice))
        for projection, output in zip(projections, outputs, strict=True):
            if not output:  # this process has none of the channels
                size = projection.components.shape[1] or projection.components.shape[2]
                output.append(self.like.new_empty(0, len(batch.images), size))
        return [output[0] if len(output) == 1 else torch.cat(output) for output in outputs]

    def iterate_batches(self, probe_sets: Sequence[ProbeSet]) -> Iterator[FaceBatch]:
        for probe_set in probe_sets:
            for chunk in self.plan.split_probes(len(probe_set.rows)):
                yield probe_set.load_chunk(chunk, self.like.device)


def _get_feature_shape(pipeline: FacePipeline, example: FaceBatch) -> tuple[int, int]:
    """A fitted matcher knows the shape, which saves running the extractor on the example."""
    matcher = pipeline.matcher
    if matcher.projection.is_fitted:
        return matcher.channel_count, matcher.projection.components.shape[2]
    return pipeline.extractor.infer_shape(example)


class ProjectionCache:
    """Keeps the features, PCAs and coefficients of one sweep point for the next one."""

    def __init__(self) -> None:
        self._previous: dict[str, dict[Hashable, list[Any]]] = {}
        self._current: dict[str, dict[Hashable, list[Any]]] = {}

    def begin_point(self) -> None:
        self._previous, self._current = self._current, {}

    def get_or_compute[T](
        self, key: Hashable, compute: Callable[[], list[T]], stage: str = "projections"
    ) -> list[T]:
        previous, current = self._previous.get(stage, {}), self._current.setdefault(stage, {})
        if key not in previous:
            previous.clear()  # the points that could have used these have finished
        current[key] = previous.pop(key, []) or compute()
        return current[key]


class FitResult(NamedTuple):
    """What `score_probes` and `fit_folds` reuse of a fit."""

    group: PipelineGroup
    labels: SubjectLabels
    projected: list[ProjectedFaces]  # for each distinct projection


def fit_pipelines(
    pipelines: Sequence[FacePipeline],
    gallery: FaceBatch,
    labels: SubjectLabels,
    context: DistributedContext = SINGLE_PROCESS,
    *,
    probe_sets: Sequence[ProbeSet] = (),
    projects_probes: bool = False,
    keeps_span: bool = False,
    cache: ProjectionCache | None = None,
    cache_key: Hashable = None,
) -> FitResult:
    """Fit new pipelines to the gallery, and enrol its subjects.

    Args:
        pipelines: Unfitted pipelines on one device.
        gallery: The faces to fit on.
        labels: Their subjects.
        context: The processes among which the channels are sharded.
        probe_sets: The probes that will be scored. They never influence the fit. If it saves
            memory, they are projected block by block, and the components are then discarded.
        projects_probes: Project them during the fit in any case, as pairs require.
        keeps_span: Keep what `fit_folds` needs to give each fold its own exact PCA.
        cache: The projections of a sweep's previous point.
        cache_key: A value that identifies the gallery and the probe sets.
    """
    group, image_count = PipelineGroup(pipelines, gallery, context), len(gallery.images)
    plan, shapes = group.plan, group.plan.compute_shapes(image_count)
    probe_count = sum(len(probe_set.rows) for probe_set in probe_sets)
    if probe_count and not projects_probes:
        projects_probes = cache is not None or plan.should_project_probes(image_count, probe_count)

    def fit_projections() -> list[ProjectedFaces]:
        counts, subject_count = (
            pipelines[0].matcher.settings.component_counts,
            labels.enrolled_count,
        )
        # A matcher without a subspace has one table of scores, whatever the counts.
        table_count = min(WAVELET_SCORE_TABLES, max(shape.channel_count for shape in shapes)) + sum(
            2 + (1 if pipeline.matcher.settings.subspace.keeps_all_dimensions else len(counts))
            for pipeline in pipelines
        )
        projected_count = probe_count if projects_probes else 0
        plan.require_bytes(
            plan.estimate_fit_bytes(image_count, subject_count, counts, projected_count, keeps_span)
            + 4 * table_count * probe_count * subject_count
        )
        probe_batches = list(group.iterate_batches(probe_sets)) if projects_probes else []
        batch_sizes = [len(batch.images) for batch in probe_batches]
        projected = [ProjectedFaces(group.like, shape, batch_sizes, keeps_span) for shape in shapes]
        batches = [gallery.take(slice(None), group.like.device), *probe_batches]
        for block in group.blocks.extract_blocks(batches, augments_first=True):
            projected[block.extractor_index].add_block(block)
        group.blocks.release_memory()
        for projected_faces in projected if probe_batches else ():
            projected_faces.release_components()
        return projected

    if cache is None:
        projected = fit_projections()
    else:
        extractor_keys = tuple(pipeline.extractor_key for pipeline in group.representatives)
        sizes = tuple(shape._replace(block_channel_count=0) for shape in shapes)
        projected = cache.get_or_compute((cache_key, extractor_keys, sizes), fit_projections)
    jobs = []
    for pipeline, index in zip(pipelines, group.projection_indices, strict=True):
        pipeline.matcher.projection = projected[index].pca
        jobs.append(_MatcherJob(pipeline.matcher, index, projected[index].gallery, labels))
    _fit_matchers(group, jobs)
    return FitResult(group, labels, projected)


class _MatcherJob(NamedTuple):
    matcher: Matcher
    projection_index: int
    gallery: GalleryCoefficients
    labels: SubjectLabels  # of the images, without their augmented copies


def _fit_matchers(
    group: PipelineGroup, jobs: Sequence[_MatcherJob], learns_fusion: bool = True
) -> None:
    enrolments = []
    for matcher, index, gallery, labels in jobs:
        row_labels = labels.repeat_images(group.blocks.extractors[index].copy_count)
        channel_count = group.blocks.shapes[index][0]
        embeddings = matcher.fit_subspace(gallery, row_labels, channel_count, group.context)
        enrolments.append((matcher, embeddings, row_labels))
    enrol_subjects(enrolments, group.like.dtype)
    for job in jobs if learns_fusion else ():
        if job.matcher.settings.fusion == "learned" and len(job.matcher.fusion.logits) > 1:
            _learn_fusion(group, job)


@torch.no_grad()
def _learn_fusion(group: PipelineGroup, job: _MatcherJob) -> None:
    """Fit the fusion weights to the scores of two folds of held-out images."""
    indices = job.labels.indices
    subjects = indices[job.labels.image_counts > 1].unique()[:MAX_FUSION_SUBJECTS]
    if len(subjects) < 2:
        raise InputError(
            "fusion=learned needs at least 2 subjects with 2 or more gallery images each, got "
            f"{len(subjects)}"
        )
    # These subjects are enrolled in the folds, whether or not the matcher enrols them.
    names = [None if index == UNLABELLED else index for index in indices.tolist()]
    labels = SubjectLabels.from_names(names, subjects.tolist())
    masks, span = labels.make_mated_folds(), GallerySpan(job.gallery.values)
    folds = _fit_subsets(group, job._replace(labels=labels), span, masks, learns_fusion=False)
    mated, non_mated = [], []
    for mask, (matcher, embeddings) in zip(masks, folds, strict=True):
        scores = matcher.score_channels(embeddings)
        is_mated = labels.is_member[:, mask].T.to(scores.device)
        mated.append(scores[:, is_mated])
        non_mated.append(scores[:, ~is_mated])
    job.matcher.fusion.fit(torch.cat(mated, 1), torch.cat(non_mated, 1))


def fit_folds(
    pipeline: FacePipeline,
    fit_result: FitResult,
    held_out_masks: Sequence[Tensor],
    augments: bool = False,
) -> Iterator[tuple[Matcher, Tensor]]:
    """For each mask of gallery images: a matcher fitted without them, and their embeddings.

    No features are extracted again. Each fold's PCA is exact if the fit had `keeps_span`, and is
    otherwise restricted to the components of the whole gallery. If it `augments`, the embeddings
    of the images' copies follow theirs.
    """
    group = fit_result.group
    index = group.projection_indices[group.pipelines.index(pipeline)]
    projected = fit_result.projected[index]
    job = _MatcherJob(pipeline.matcher, index, projected.gallery, fit_result.labels)
    return _fit_subsets(group, job, projected.span, held_out_masks, augments)


def _fit_subsets(
    group: PipelineGroup,
    job: _MatcherJob,
    span: GallerySpan,
    held_out_masks: Sequence[Tensor],
    augments: bool = False,
    learns_fusion: bool = True,
) -> Iterator[tuple[Matcher, Tensor]]:
    copy_count = group.blocks.extractors[job.projection_index].copy_count
    component_count, dtype = job.gallery.variance.shape[1], job.gallery.values.dtype
    for chunk in group.plan.split_folds(len(held_out_masks), job.gallery.values.nbytes):
        fold_jobs, held_out_coefficients = [], []
        for mask in held_out_masks[chunk]:
            row_mask = mask.repeat(copy_count)
            is_projected = row_mask if augments else mask
            gallery, held_out = span.fit_subset(~row_mask, is_projected, component_count, dtype)
            matcher = job.matcher.clone_unfitted([job.matcher.settings.max_component_count])
            labels = job.labels.select_images(~mask)
            fold_jobs.append(_MatcherJob(matcher, job.projection_index, gallery, labels))
            held_out_coefficients.append(held_out.to(dtype))
        _fit_matchers(group, fold_jobs, learns_fusion)
        for (matcher, *_), coefficients in zip(fold_jobs, held_out_coefficients, strict=True):
            yield matcher, matcher.embed_coefficients(coefficients).to(group.like.dtype)


def score_probes(
    pipelines: Sequence[FacePipeline],
    probe_sets: Sequence[ProbeSet],
    keeps_channels: Sequence[bool],
    fit_result: FitResult | None = None,
    pairs: np.ndarray | None = None,
) -> list[Scores]:
    """Each pipeline's scores of all probe sets, concatenated.

    Args:
        pipelines: Fitted pipelines.
        probe_sets: The probes.
        keeps_channels: For each pipeline, whether to return its scores by channel too.
        fit_result: The pipelines' fit, which may have projected these probes already.
        pairs: `(2, pairs)` indices of projected probes to compare, in place of the templates.
    """
    group = fit_result.group if fit_result else PipelineGroup(pipelines, probe_sets[0].faces)
    if fit_result and fit_result.projected[0].probes.shape[1]:
        chunks: Iterator[list[Tensor]] = iter([[faces.probes for faces in fit_result.projected]])
    else:
        chunks = map(group.project_faces, group.iterate_batches(probe_sets))
    probe_count = sum(len(probe_set.rows) for probe_set in probe_sets)
    outputs = []
    for pipeline, has_channels in zip(pipelines, keeps_channels, strict=True):
        matcher = pipeline.matcher
        subject_count = matcher.get_templates().bias.shape[1]
        shape = (probe_count, subject_count) if pairs is None else (pairs.shape[1], 1)
        fused = group.like.new_empty(len(matcher.templates), *shape)
        channels = fused.new_empty(len(matcher.fusion.logits), *shape) if has_channels else None
        outputs.append(Scores(fused, channels, matcher.component_counts))
    start = 0
    for coefficients in chunks:
        rows = slice(start, start := start + coefficients[0].shape[1])
        for pipeline, index, out in zip(pipelines, group.projection_indices, outputs, strict=True):
            embeddings = pipeline.matcher.embed_coefficients(coefficients[index])
            if pairs is None:
                _write_scores(pipeline.matcher, embeddings, out.select_probes(rows))
                continue
            for chunk in group.plan.split_probes(pairs.shape[1]):
                pair_embeddings = embeddings[:, torch.tensor(pairs[:, chunk])]
                _write_pair_scores(pipeline.matcher, pair_embeddings, out.select_probes(chunk))
    return outputs


def _write_scores(matcher: Matcher, embeddings: Tensor, out: Scores) -> None:
    for table, templates in zip(out.fused, matcher.templates.values(), strict=True):
        table.copy_(matcher(embeddings, templates))
    if out.channels is not None:
        out.channels.copy_(matcher.score_channels(embeddings))


def _write_pair_scores(matcher: Matcher, pair_embeddings: Tensor, out: Scores) -> None:
    """`pair_embeddings` is `(C, 2, pairs, K)`."""
    for table, count in zip(out.fused, sorted(set(matcher.component_counts)), strict=True):
        local_scores = matcher.scorer.score_pairs(*pair_embeddings[..., :count].unbind(1))
        scores = matcher.gather_channels(local_scores[..., None])
        table.copy_(matcher.fusion(scores))
    if out.channels is not None:
        out.channels.copy_(scores)


def precompute_features(
    extractor: FeatureExtractor,
    face_sets: Sequence[ProbeSet],
    device: torch.device,
    context: DistributedContext,
) -> list[FaceBatch]:
    """Extract features once for many fits, as the input of a `PrecomputedExtractor`.

    Each set gets a table that is indexed like its faces, in which only its rows are filled. The
    list is empty if the tables, and a copy, would take over half of the free memory.
    """
    tables: list[FaceBatch] = []
    for index, face_set in enumerate(face_sets):
        images = face_set.faces.images
        chunks = list(split_faces(len(face_set.rows), images, device))
        for chunk in track_progress(chunks, "Extracting features"):
            batch = face_set.load_chunk(chunk, device).take(slice(None), device)
            features = extractor(batch).transpose(0, 1)[:, :, None]
            if not tables:
                table_bytes = len(face_sets) * len(images) * features[0].nbytes
                if not all(context.gather_objects(4 * table_bytes <= get_free_bytes(device))):
                    return []
                shape = len(images), *features.shape[1:]
                tables = [FaceBatch(allocate_empty(features, *shape)) for _ in face_sets]
            tables[index].images[torch.tensor(face_set.rows[chunk])] = features
    return tables
