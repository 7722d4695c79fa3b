"""Class separability from scatter matrices: Keil et al., equations 3 to 9."""

from functools import cached_property
from numbers import Integral
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchface.backend.linalg import compute_gram, compute_leading_eigenpairs, matmul
from torchface.backend.memory import split_chunks
from torchface.backend.tracing import disable_compile, is_untracked, needs_grad
from torchface.measures.samples import (
    Classes,
    Labels,
    centre_samples,
    check_samples,
    gather_rows,
    project_to_span,
)

Criterion = Literal["J1", "J2", "J3"]

RANK_CUTOFF = 1e-12  # eigenvalues below this fraction of the largest count as zero
MIN_SPREAD = 1e-13  # a within-class spread below this fraction of the RMS norm is rounding error


def fisher_criterion(
    x: Tensor, labels: Labels, criterion: Criterion = "J1", shrinkage: float = 0.0
) -> Tensor:
    """The between-class scatter of `(..., N, D)` samples relative to their within-class scatter.

    `J1` is `trace(S_W⁺ S_B)`, `J2` the sum of the logs of that matrix's non-zero eigenvalues, and
    `J3` is `trace(S_B) / trace(S_W)`. Classes have equal weight, whatever their size. `shrinkage`
    interpolates `S_W` towards a multiple of the identity with the same trace. The computation is in
    float64, in the samples' span when `D > N`. Without shrinkage, `J1` and `J2` peak near
    `D = N − classes` on any data: compare them with their values on shuffled labels.

    Example:
        >>> fisher_criterion(torch.tensor([[0.0], [2], [4], [6]]), torch.tensor([0, 0, 1, 1]))
        tensor(2.)
    """
    return _compute_criterion(x, labels, None, criterion, shrinkage)


def nda_criterion(
    x: Tensor, labels: Labels, k: int = 5, criterion: Criterion = "J1", shrinkage: float = 0.0
) -> Tensor:
    """`fisher_criterion`, with `S_B` from each sample's `k` nearest neighbours in other classes.

    Example:
        >>> nda_criterion(torch.tensor([[0.0], [2], [4], [6]]), torch.tensor([0, 0, 1, 1]), k=1)
        tensor(5.)
    """
    return _compute_criterion(x, labels, k, criterion, shrinkage)


@disable_compile
def _compute_criterion(
    x: Tensor, labels: Labels, k: int | None, criterion: Criterion, shrinkage: float
) -> Tensor:
    if criterion not in get_args(Criterion):
        raise ValueError(f"criterion must be one of {get_args(Criterion)}, got {criterion!r}")
    x = check_samples(x)
    scatter = Scatter(
        project_to_span(centre_samples(x)), Classes(labels, x), shrinkage, x.shape[-1]
    )
    return scatter.compute_criterion(criterion, k).to(x.dtype)


class Scatter:
    """The criteria of one set of centred float64 samples. They share one decomposition of `S_W`.

    `feature_count` is the dimension of the samples before any `project_to_span`.
    """

    def __init__(
        self, samples: Tensor, classes: Classes, shrinkage: float, feature_count: int
    ) -> None:
        if not 0 <= shrinkage <= 1:
            raise ValueError(f"shrinkage must be in [0, 1], got {shrinkage}")
        self.samples, self.classes = samples, classes
        self.shrinkage, self.feature_count = shrinkage, feature_count
        contrasts = compute_within_contrasts(samples, classes)
        norm = torch.linalg.matrix_norm(samples.detach(), keepdim=True) / samples.shape[-2] ** 0.5
        spread = torch.linalg.matrix_norm(contrasts.detach(), keepdim=True)
        self.contrasts = contrasts.mul_(spread > MIN_SPREAD * norm)

    def compute_within(self) -> Tensor:
        """`S_W` after shrinkage."""
        within = compute_gram(self.contrasts.mT)
        if not self.shrinkage:
            return within
        return shrink_covariance(within, _get_trace(within) / self.feature_count, self.shrinkage)

    @cached_property
    def whitener(self) -> Tensor:
        """`W` with `W·Wᵀ = S_W⁺`. Columns past the rank are zero."""
        rows = self.contrasts
        nullity = rows.shape[-1] - rows.shape[-2]
        # For fewer rows than columns, all linearly independent, W is their pseudo-inverse.
        if (
            nullity > 0
            and not self.shrinkage
            and is_untracked(rows)
            and (inverse := _invert_cholesky(compute_gram(rows))) is not None
        ):
            return pad(rows.mT @ compute_gram(inverse.mT), (0, nullity))
        return compute_whitener(self.compute_within())

    def factorise_between(
        self, k: int | None, transform: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`A` and `B` with `AᵀB = S_B`, for the samples multiplied by `transform`.

        `S_B` is Fisher's if `k` is None, and else the non-parametric one with `k` neighbours.
        """
        left = self.classes.compute_means(self.samples) if k is None else self.samples
        left = left if transform is None else matmul(left, transform)
        if k is None:
            return left, left / left.shape[-2]
        # Σ (z − x)(z − x)ᵀ is xᵀ·L·x for the neighbour graph's Laplacian: one product and not k.
        neighbours = _find_neighbours(self.samples.detach(), self.classes, k)
        return left, _apply_laplacian(neighbours, left) / (left.shape[-2] * max(int(k) - 1, 1))

    def compute_criterion(self, criterion: Criterion, k: int | None) -> Tensor:
        if criterion == "J3":
            spread = self.contrasts.square().sum((-2, -1))  # the pseudo-inverse of zero is zero
            between = torch.mul(*self.factorise_between(k)).sum((-2, -1))
            return between / spread.where(spread > 0, torch.inf)
        if criterion == "J1" and needs_grad(self.samples):
            # This gradient is valid at repeated eigenvalues too, unlike one through eigenvectors.
            left, right = self.factorise_between(k)
            inverse = torch.linalg.pinv(self.compute_within(), rtol=RANK_CUTOFF, hermitian=True)
            return (matmul(left, inverse) * right).sum((-2, -1))
        left, right = self.factorise_between(k, self.whitener)
        if criterion == "J1":
            return (left * right).sum((-2, -1))
        ratios = torch.linalg.eigvalsh(matmul(left.mT, right))
        return ratios.where(ratios > RANK_CUTOFF * ratios[..., -1:], 1).log().sum(-1)


def compute_within_contrasts(x: Tensor, classes: Classes) -> Tensor:
    """`N − classes` rows `A`, where `AᵀA = S_W` is the mean of the classes' unbiased covariances.

    A Householder reflection maps a class's first sample to its mean, and the others to these rows.
    """
    if not classes.other_indices.shape[-1]:
        raise ValueError("the within-class scatter needs a class with at least 2 samples")
    sizes, row_classes = classes.sizes[..., None], classes.index.gather(-1, classes.other_indices)
    pivots = classes.compute_means(x).lerp(
        gather_rows(x, classes.first_indices), (1 + sizes.sqrt()).reciprocal()
    )
    rows = gather_rows(x, classes.other_indices).sub_(gather_rows(pivots, row_classes))
    return rows.mul_((len(classes) * (gather_rows(sizes, row_classes) - 1)).rsqrt())


def shrink_covariance(covariance: Tensor, variance: Tensor, shrinkage: float) -> Tensor:
    """Interpolate `(..., D, D)` matrices towards the identity times a `(...)` `variance`."""
    target = variance[..., None].expand(covariance.shape[:-1]).diag_embed()
    return covariance.lerp(target, float(shrinkage))


def compute_whitener(covariance: Tensor) -> Tensor:
    """A square `W` with `W·Wᵀ = covariance⁺`. Columns past the rank are zero.

    The Cholesky factor is used where it proves full rank. Otherwise, and for gradients, `eigh` is.
    """
    if is_untracked(covariance) and (inverse := _invert_cholesky(covariance)) is not None:
        return inverse.mT
    values, vectors = compute_leading_eigenpairs(covariance, covariance.shape[-1])
    is_nonzero = values > RANK_CUTOFF * values[..., :1]
    return vectors * (values.where(is_nonzero, 1).rsqrt() * is_nonzero).unsqueeze(-2)


def _get_trace(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1).sum(-1)


def _invert_cholesky(matrix: Tensor) -> Tensor | None:
    """`L⁻¹` with `L·Lᵀ = matrix`, if it proves that every eigenvalue lies above the cutoff."""
    factor, info = torch.linalg.cholesky_ex(matrix)
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    condition_bound = _get_trace(matrix) * inverse.square().sum((-2, -1))
    return inverse if ((info == 0) & (RANK_CUTOFF * condition_bound < 1)).all() else None


def _apply_laplacian(neighbours: Tensor, x: Tensor) -> Tensor:
    """`L·x`, for the graph that links `(..., N, D)` samples to their `(..., N, k)` neighbours."""
    rows = x.flatten(0, -2)
    offsets = torch.arange(0, len(rows), x.shape[-2], device=x.device).view(*x.shape[:-2], 1, 1)
    product = torch.zeros_like(rows)
    for indices in (neighbours + offsets).flatten(0, -2).mT.contiguous():
        difference = rows.index_select(0, indices).sub_(rows)
        product.sub_(difference).index_add_(0, indices, difference)
    return product.view_as(x)


def _find_neighbours(x: Tensor, classes: Classes, k: int) -> Tensor:
    """The `(..., N, k)` indices of each sample's nearest neighbours in other classes.

    `x` must be centred: far from the origin, `cdist`'s products would cancel.
    """
    index, sample_count = classes.index, x.shape[-2]
    max_k = sample_count - classes.counts.max(initial=0)
    if not (isinstance(k, Integral) and 1 <= k <= max_k):
        raise ValueError(
            f"k must be from 1 to {max_k}, the number of samples outside the largest class, "
            f"got {k!r}"
        )
    chunks = []
    for rows in split_chunks(sample_count, 8 * x[..., 0].numel(), x.device, 2**24):
        distances = torch.cdist(x[..., rows, :], x, compute_mode="use_mm_for_euclid_dist")
        distances.masked_fill_(index[..., rows, None] == index[..., None, :], torch.inf)
        chunks.append(distances.topk(k, largest=False).indices)
    return torch.cat(chunks, -2)
