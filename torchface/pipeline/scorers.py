"""Scorers compute a template for each subject from embeddings, and compare probes with templates.

To add a scorer, subclass `Scorer`, list it in `SCORERS`, and name it in the config's `Scorer`.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from torchface.backend.linalg import matmul
from torchface.learn import PLDA, LinearSVM
from torchface.learn.fitted import Fitted
from torchface.learn.pca import fit_pca
from torchface.measures import chi_square_distances
from torchface.pipeline.labels import SubjectLabels

PLDA_SHRINKAGE = 0.1


class Templates(Fitted):
    """The templates of all enrolled subjects, at one component count."""

    weight: Tensor  # (C, S, K), or empty once `fuse_linear_stages` has moved it into the projection
    bias: Tensor  # (C, S)

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__("weight", "bias")
        if tensors:
            self.weight, self.bias = tensors

    @property
    def is_fused(self) -> bool:
        return self.weight.ndim == 1


class Scorer(nn.Module):
    """By default a subject's template is the mean of that subject's embeddings.

    A subclass must implement `compare_embeddings`. A larger score means more alike.
    """

    needs_all_channels = False  # whether processes cannot shard its fitted state by channel

    def fit(self, embeddings: Tensor, labels: SubjectLabels, counts: Sequence[int]) -> None:
        """Learn what does not depend on who is enrolled, for each of the component `counts`."""

    def create_children(self, counts: Sequence[int]) -> None:
        """Create the unfitted child modules that `fit` would, so that a saved state can load."""

    def compute_templates(
        self, embeddings: Tensor, labels: SubjectLabels, counts: Sequence[int], dtype: torch.dtype
    ) -> list[tuple[Tensor, Tensor]]:
        """The weight and bias for each of the increasing `counts`, from `(C, N, K)` embeddings."""
        means = labels.compute_means(embeddings)
        return [self.encode_references(means[..., :count].to(dtype)) for count in counts]

    def get_batch_key(self) -> Hashable:
        """Scorers with equal keys can compute the templates of all their channels in one call."""
        return self

    def encode_references(self, references: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias of templates that each consist of one `(C, S, K)` embedding."""
        return references, references.new_zeros(references.shape[:2])

    def compare_embeddings(self, probes: Tensor, weight: Tensor) -> Tensor:
        """`(..., B, S)` scores without the bias, from `(..., B, K)` and `(..., S, K)`."""
        raise NotImplementedError

    def forward(self, probes: Tensor, templates: Templates) -> Tensor:
        """`(C, B, S)`: the score of every probe against every template."""
        if not templates.is_fused:
            weight = templates.weight.to(probes.dtype)
            probes = self.compare_embeddings(probes[..., : weight.shape[2]], weight)
        return probes + templates.bias[:, None].to(probes.dtype)

    def sum_channels(self, probes: Tensor, templates: Templates, channel_weights: Tensor) -> Tensor:
        """`(B, S)`: the sum of `forward` over the channels, with these `(C,)` weights."""
        return (self(probes, templates) * channel_weights[:, None, None]).sum(0)

    def score_pairs(self, probes: Tensor, references: Tensor) -> Tensor:
        """`(C, B)`: the score of each `(C, B, K)` probe against the reference in the same row."""
        weight, bias = self.encode_references(references)
        return self.compare_embeddings(probes[:, :, None], weight[:, :, None])[..., 0, 0] + bias


class LinearScorer(Scorer):
    """A scorer whose scores are inner products."""

    def encode_probes(self, probes: Tensor) -> Tensor:
        return probes

    def compare_embeddings(self, probes: Tensor, weight: Tensor) -> Tensor:
        return matmul(self.encode_probes(probes), weight.mT)

    def sum_channels(self, probes: Tensor, templates: Templates, channel_weights: Tensor) -> Tensor:
        if templates.is_fused:
            return super().sum_channels(probes, templates, channel_weights)
        # The sums over channels and over components are one matrix product.
        inputs = self.encode_probes(probes[..., : templates.weight.shape[2]])
        weight = (templates.weight * channel_weights[:, None, None]).to(inputs.dtype)
        bias = (templates.bias * channel_weights[:, None]).sum(0).to(inputs.dtype)
        return (
            matmul(inputs.transpose(0, 1).flatten(1), weight.transpose(0, 1).flatten(1).mT) + bias
        )


class SVMScorer(LinearScorer):
    """One linear SVM for each subject and channel, against all other gallery images.

    Args:
        svm: The solver, with its settings.
        has_orthogonal_inputs: Whether the embeddings' columns are centred and orthogonal.
    """

    def __init__(self, svm: LinearSVM, has_orthogonal_inputs: bool) -> None:
        super().__init__()
        self.svm, self.has_orthogonal_inputs = svm, has_orthogonal_inputs

    def get_batch_key(self) -> Hashable:
        return self.svm.C, self.svm.loss, self.svm.class_weight, self.has_orthogonal_inputs

    def compute_templates(
        self, embeddings: Tensor, labels: SubjectLabels, counts: Sequence[int], dtype: torch.dtype
    ) -> list[tuple[Tensor, Tensor]]:
        is_member = labels.is_member.to(embeddings.device)
        if self.has_orthogonal_inputs:
            return self.svm.solve_nested(embeddings, is_member, counts, dtype)
        hyperplanes = []
        for count in counts:  # the solver needs orthogonal columns, and a rotation changes no SVM
            mean, rotation, _, rotated = fit_pca(embeddings[..., :count].double())
            ((weight, bias),) = self.svm.solve_nested(rotated, is_member, [rotated.shape[2]])
            weight = matmul(weight, rotation)
            bias = bias - (weight * mean[:, None]).sum(2)
            hyperplanes.append((weight.to(dtype), bias.to(dtype)))
        return hyperplanes


class CosineScorer(LinearScorer):
    """The cosine between a probe and the mean of a subject's embeddings."""

    def encode_probes(self, probes: Tensor) -> Tensor:
        return normalize(probes, dim=-1)

    def encode_references(self, references: Tensor) -> tuple[Tensor, Tensor]:
        return super().encode_references(self.encode_probes(references))


class EuclideanScorer(Scorer):
    """The negated distance to the mean of a subject's embeddings."""

    def compare_embeddings(self, probes: Tensor, weight: Tensor) -> Tensor:
        x, y = probes.double(), weight.double()  # in float32 the terms would cancel
        squared_norms = x.square().sum(-1)[..., None] + y.square().sum(-1).unsqueeze(-2)
        return -(squared_norms - 2 * matmul(x, y.mT)).clamp_min(1e-30).sqrt().to(probes.dtype)


class ChiSquareScorer(Scorer):
    """The negated chi-square distance to the mean of a subject's histograms."""

    def fit(self, embeddings: Tensor, labels: SubjectLabels, counts: Sequence[int]) -> None:
        if (embeddings < 0).any():
            raise ValueError("the scorer chi-square needs features that are not negative")

    def compare_embeddings(self, probes: Tensor, weight: Tensor) -> Tensor:
        return -chi_square_distances(probes.relu(), weight)


class PLDAScorer(Scorer):
    """The log-likelihood ratio that a probe and a subject's mean embedding show the same subject.

    Embeddings are scaled to unit length first, which makes them more nearly Gaussian. The ratio is
    divided by the component count, since a calibration fold may have fewer components.
    """

    needs_all_channels = True

    def __init__(self) -> None:
        super().__init__()
        self.models = nn.ModuleDict()  # by component count

    def create_children(self, counts: Sequence[int]) -> None:
        self.models.update({str(count): PLDA(PLDA_SHRINKAGE) for count in counts})

    def fit(self, embeddings: Tensor, labels: SubjectLabels, counts: Sequence[int]) -> None:
        embeddings, subject_indices = labels.select_labelled(embeddings)
        for count in counts:
            samples = normalize(embeddings[..., :count], dim=-1)
            self.models[str(count)] = PLDA(PLDA_SHRINKAGE).fit(samples, subject_indices)

    def _factorize_scores(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """`f` and `g`, such that two embeddings score `f₁·f₂ + g₁ + g₂`."""
        count = embeddings.shape[2]
        model = self.models[str(count)]
        assert isinstance(model, PLDA)
        factor, offset = model.factorize_scores(normalize(embeddings, dim=-1))
        return factor / count**0.5, offset / count

    def encode_references(self, references: Tensor) -> tuple[Tensor, Tensor]:
        factor, offset = self._factorize_scores(references)
        return factor, offset[..., 0]

    def compare_embeddings(self, probes: Tensor, weight: Tensor) -> Tensor:
        factor, offset = self._factorize_scores(probes)
        return matmul(factor, weight.mT) + offset

    def score_pairs(self, probes: Tensor, references: Tensor) -> Tensor:
        (factor, offset), (weight, bias) = map(self.encode_references, (probes, references))
        return (factor * weight).sum(2) + (offset + bias)


# The scorers that have no settings. `build_pipelines` builds the SVM's.
SCORERS: dict[str, type[Scorer]] = {
    "cosine": CosineScorer,
    "euclidean": EuclideanScorer,
    "chi-square": ChiSquareScorer,
    "plda": PLDAScorer,
}
