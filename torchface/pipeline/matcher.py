"""`Matcher`: the fitted stages of a method, from features to fused scores."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext
from torchface.backend.linalg import matmul
from torchface.errors import InputError
from torchface.learn import ScoreFusion
from torchface.learn.fusion import FusionRule
from torchface.learn.pca import compute_whitening_scale
from torchface.pipeline.labels import SubjectLabels
from torchface.pipeline.projections import AffineProjection, BlockPCA, GalleryCoefficients
from torchface.pipeline.scorers import Scorer, SVMScorer, Templates
from torchface.pipeline.subspaces import FULL_RANK, Subspace


class MatcherSettings(NamedTuple):
    method_name: str  # for messages
    subspace: Subspace
    build_scorer: Callable[[], Scorer]
    component_counts: Sequence[int | None]  # None is the gallery's rank
    fusion: FusionRule | Literal["learned"] = "mean"
    whitening: float = 0  # the exponent: 1 gives each PCA coefficient unit variance
    normalizes_scores: bool = False  # standardise each probe's scores over the subjects

    @property
    def max_component_count(self) -> int:
        return max(count or FULL_RANK for count in self.component_counts)

    @property
    def pca_component_count(self) -> int:
        count = self.subspace.pca_component_count
        return self.max_component_count if count is None else count


class Matcher(nn.Module):
    """A projection, an optional reduction, a scorer with its templates, and a score fusion.

        features ─projection→ coefficients ─reduction→ embeddings ─scorer, fusion→ scores

    `fit_pipelines` fits it. Under `torchrun` each process holds a shard of the channels. If the
    channels interact after the projection, every process continues with all of them.
    """

    projection: AffineProjection | BlockPCA
    whitening_scale: Tensor | None  # (C, K)

    def __init__(self, settings: MatcherSettings) -> None:
        super().__init__()
        self.settings, self.context, self.channel_count = settings, SINGLE_PROCESS, 0
        self.projection = AffineProjection()
        self.register_buffer("whitening_scale", None)
        build_reduction, count = settings.subspace.build_reduction, settings.max_component_count
        self.reduction = build_reduction and build_reduction(None if count == FULL_RANK else count)
        self.scorer = settings.build_scorer()
        self.templates = nn.ModuleDict()  # by increasing component count
        self.fusion = ScoreFusion(
            0, rule="mean" if settings.fusion == "learned" else settings.fusion
        )
        self.component_counts: list[int] = []  # those of `settings`, limited to the rank

    def clone_unfitted(self, component_counts: Sequence[int | None] = ()) -> Self:
        """A new matcher, optionally for other counts. It shares fine-tuned fusion weights."""
        counts = component_counts or self.settings.component_counts
        clone = type(self)(self.settings._replace(component_counts=counts))
        clone.to(self.fusion.logits.device)
        if self.settings.fusion == "mean":
            clone.fusion = self.fusion
        return clone

    @property
    def _scoring_context(self) -> DistributedContext:
        """The processes among which the channels are still sharded after the projection."""
        is_plain_mean = self.settings.fusion == "mean" and not self.scorer.needs_all_channels
        return self.context if is_plain_mean and self.reduction is None else SINGLE_PROCESS

    def fit_subspace(
        self,
        gallery: GalleryCoefficients,
        labels: SubjectLabels,
        channel_count: int,
        context: DistributedContext,
    ) -> Tensor:
        """Fit the stages between the projection and the templates, and embed the gallery."""
        settings, self.channel_count, self.context = self.settings, channel_count, context
        if settings.whitening:
            self.whitening_scale = compute_whitening_scale(gallery.variance, settings.whitening)
        embeddings = self._whiten_and_gather(gallery.values)
        try:
            if self.reduction is not None:
                self._measure_rank(embeddings)
                if settings.subspace.is_supervised:
                    self.reduction.fit(*labels.select_labelled(embeddings))
                else:
                    self.reduction.fit(embeddings)
                embeddings = self.reduction(embeddings)
            has_pca = settings.pca_component_count > 0
            rank = self._measure_rank(embeddings) if has_pca else embeddings.shape[2]
            self.component_counts = [
                rank if settings.subspace.keeps_all_dimensions else min(count or rank, rank)
                for count in settings.component_counts
            ]
            self.scorer.fit(embeddings, labels, sorted(set(self.component_counts)))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"cannot fit {settings.method_name} to this gallery: {error}"
            ) from None
        fused_count = channel_count if self.reduction is None else len(embeddings)
        if len(self.fusion.logits) != fused_count:
            self.fusion = ScoreFusion(fused_count, rule=self.fusion.rule).to(embeddings.device)
        return embeddings[..., : max(self.component_counts)]

    def _measure_rank(self, embeddings: Tensor) -> int:
        """The number of columns that are not zero in some channel."""
        local_rank = int(embeddings.any(1).any(0).sum())
        if not (rank := max(self._scoring_context.gather_objects(local_rank))):
            raise InputError(
                "the gallery's images do not differ: their features have zero variance"
            )
        return rank

    def _whiten_and_gather(self, coefficients: Tensor) -> Tensor:
        if self.whitening_scale is not None:
            coefficients = coefficients * self.whitening_scale[:, None].to(coefficients.dtype)
        if self._scoring_context == self.context:
            return coefficients
        return self.context.gather_shards(coefficients, self.channel_count)

    def embed_coefficients(self, coefficients: Tensor) -> Tensor:
        """The `(C, B, K)` embeddings of the projection's output."""
        embeddings = self._whiten_and_gather(coefficients)
        if self.reduction is not None:
            embeddings = self.reduction(embeddings)
        return embeddings[..., : max(self.component_counts)]

    def get_templates(self, component_count: int | None = None) -> Templates:
        """By default, those of the largest component count."""
        templates = self.templates[str(component_count or max(self.component_counts))]
        assert isinstance(templates, Templates)
        return templates

    def forward(self, embeddings: Tensor, templates: Templates | None = None) -> Tensor:
        """The fused `(B, S)` scores, by default against the enrolled subjects' templates."""
        templates = templates or self.get_templates()
        if self.fusion.rule != "mean":
            return self._reduce_scores(self.fusion(self.scorer(embeddings, templates)))
        weights = self._get_local_weights(embeddings)  # a mean needs no scores by channel
        return self._reduce_scores(self.scorer.sum_channels(embeddings, templates, weights))

    def score_channels(self, embeddings: Tensor) -> Tensor:
        """The `(C, B, S)` scores of all channels, at the largest component count."""
        return self.gather_channels(self.scorer(embeddings, self.get_templates()))

    def score_references(self, probes: Tensor, references: Tensor) -> Tensor:
        """The fused `(B, R)` scores against `(C, R, K)` embeddings, each as a template."""
        return self(probes, Templates(*self.scorer.encode_references(references)))

    def gather_channels(self, values: Tensor) -> Tensor:
        """All channels of scores or templates, from each process's shard."""
        return self._scoring_context.gather_shards(values, len(self.fusion.logits))

    def _get_local_weights(self, like: Tensor) -> Tensor:
        shard = self._scoring_context.get_shard(len(self.fusion.logits))
        return self.fusion.weights[shard.start : shard.stop].to(like)

    def _reduce_scores(self, local_scores: Tensor) -> Tensor:
        scores = self._scoring_context.all_reduce(local_scores)
        if not self.settings.normalizes_scores:
            return scores
        if scores.shape[1] < 3:
            raise InputError(
                f"classifier.normalize needs at least 3 enrolled subjects, got {scores.shape[1]}: "
                "with 2, every score is ±1"
            )
        return layer_norm(scores, scores.shape[1:], eps=1e-12)

    def fuse_linear_stages(self) -> None:
        """Reduce a matcher of one component count to its saved form, with all channels.

        The PCA and the whitening become one `AffineProjection`. The SVMs join it if there are no
        more subjects than components, and it then has one output for each subject.
        """
        (count,), templates = self.component_counts, self.get_templates()
        components, offset = self.projection.components, self.projection.offset[..., None]
        scale, weight = self.whitening_scale, templates.weight
        is_linear = isinstance(self.scorer, SVMScorer) and self.reduction is None
        if is_linear and self._scoring_context == self.context and weight.shape[1] <= count:
            weight = weight if scale is None else weight * scale[:, None, :count]
            components, offset = (matmul(weight, x[:, :count]) for x in (components, offset))
            templates.weight = weight.new_empty(0)
        else:
            if scale is not None:
                components, offset = components * scale[..., None], offset * scale[..., None]
            if self.reduction is None:
                components, offset = components[:, :count], offset[:, :count]
            templates.weight = self.gather_channels(weight)
        templates.bias = self.gather_channels(templates.bias)
        shards = components, offset[..., 0]
        self.projection = AffineProjection(
            *(self.context.gather_shards(shard, self.channel_count) for shard in shards)
        )
        self.whitening_scale, self.context = None, SINGLE_PROCESS
        self.to(components.dtype)  # the reduction and the scorer were fitted in float64


def enrol_subjects(
    jobs: Iterable[tuple[Matcher, Tensor, SubjectLabels]], dtype: torch.dtype
) -> None:
    """Compute the templates of each matcher, from its gallery's embeddings and their labels.

    Matchers that pose the same SVM problems are solved in one call, which saves launches.
    """
    groups: dict[object, list[tuple[Matcher, Tensor, SubjectLabels]]] = {}
    for matcher, embeddings, labels in jobs:
        problems = (
            labels.enrolled_count,
            labels.indices.numpy().tobytes(),
            *matcher.component_counts,
        )
        key = matcher.scorer.get_batch_key(), problems
        groups.setdefault(key, []).append((matcher, embeddings, labels))
    for group in groups.values():
        matchers, all_embeddings, (labels, *_) = zip(*group, strict=True)
        embeddings = torch.cat(all_embeddings) if len(group) > 1 else all_embeddings[0]
        counts = sorted(set(matchers[0].component_counts))
        channel_counts = [len(matcher_embeddings) for matcher_embeddings in all_embeddings]
        results = matchers[0].scorer.compute_templates(embeddings, labels, counts, dtype)
        for count, (weight, bias) in zip(counts, results, strict=True):
            shards = weight.split(channel_counts), bias.split(channel_counts)
            for matcher, *tensors in zip(matchers, *shards, strict=True):
                matcher.templates[str(count)] = Templates(*tensors)
