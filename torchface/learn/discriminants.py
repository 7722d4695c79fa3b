"""Supervised projections: Fisher's, non-parametric, kernel and probabilistic discriminants."""

from typing import Self

import torch
from torch import Tensor, nn

from torchface.backend.linalg import compute_gram, compute_leading_eigenpairs, fix_signs, matmul
from torchface.backend.tracing import disable_compile
from torchface.learn.fitted import Fitted, check_component_count
from torchface.learn.pca import KernelPCA
from torchface.measures.samples import Classes, Labels, check_samples, gather_rows, project_to_span
from torchface.measures.scatter import RANK_CUTOFF, Scatter, compute_whitener, shrink_covariance


class _Discriminant(Fitted):
    """The projection that maximises the scatter criterion J1."""

    components: Tensor  # (..., K, D)
    mean: Tensor
    eigenvalues: Tensor  # (..., K); the sum of all eigenvalues is J1

    def __init__(self, n_components: int | None, k: int | None, shrinkage: float) -> None:
        super().__init__("components", "mean", "eigenvalues")
        self.n_components = check_component_count(n_components)
        self.k, self.shrinkage = k, shrinkage

    @disable_compile
    def fit(self, x: Tensor, labels: Labels) -> Self:
        """Fit `(..., N, D)` features to `(N,)` labels, or to `(..., N)` labels for each episode."""
        x = check_samples(x)
        classes, samples = Classes(labels, x), x.double()
        mean = samples.mean(-2)
        centred = samples - mean.unsqueeze(-2)
        coordinates = project_to_span(centred)
        scatter = Scatter(coordinates, classes, self.shrinkage, x.shape[-1])
        left, right = scatter.factorise_between(self.k, scatter.whitener)
        max_rank = len(classes) - 1 if self.k is None else x.shape[-2] - 1
        count = min(self.n_components or max_rank, max_rank, x.shape[-1])
        if self.k is None and len(classes) < left.shape[-1]:  # solve in the class means' span
            values, vectors = compute_leading_eigenpairs(matmul(left, right.mT), count)
            vectors = nn.functional.normalize(matmul(left.mT, vectors), dim=-2, eps=1e-150)
        else:
            values, vectors = compute_leading_eigenpairs(matmul(left.mT, right), count)
        is_nonzero = values > RANK_CUTOFF * values[..., :1]
        components = matmul(scatter.whitener, vectors) * is_nonzero.unsqueeze(-2)
        components = components * fix_signs(matmul(coordinates, components))
        if coordinates is not centred:
            # As combinations of the samples, the components also have gradients out of the span.
            weights = matmul(torch.linalg.pinv(coordinates.mT, rtol=1e-10), components)
            components = matmul(centred.mT, weights)
        return self._store_fit(components.mT, mean, values * is_nonzero, dtype=x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._cast_output(self._project_features(x, self.mean, self.components))

    def extra_repr(self) -> str:
        neighbours = "" if self.k is None else f"k={self.k}, "
        return f"n_components={self.n_components}, {neighbours}shrinkage={self.shrinkage}"


class FLD(_Discriminant):
    """Fisher's linear discriminant: `(..., N, D)` to at most `classes − 1` columns.

    The columns have unit within-class variance. See `fisher_criterion` for `shrinkage`.

    Example:
        >>> x, labels = torch.rand(30, 8), torch.arange(30) % 3
        >>> FLD().fit(x, labels)(x).shape
        torch.Size([30, 2])
    """

    def __init__(self, n_components: int | None = None, shrinkage: float = 0.0) -> None:
        super().__init__(n_components, None, shrinkage)


class NDA(_Discriminant):
    """Non-parametric discriminant analysis: as `FLD`, but not limited to `classes − 1` columns.

    Example:
        >>> x, labels = torch.rand(30, 8), torch.arange(30) % 3
        >>> NDA(4).fit(x, labels)(x).shape
        torch.Size([30, 4])
    """

    def __init__(self, n_components: int | None = None, k: int = 5, shrinkage: float = 0.0) -> None:
        super().__init__(n_components, k, shrinkage)


class KernelFisher(nn.Module):
    """Kernel Fisher analysis, as `KernelPCA` at full rank and then `FLD` (Yang et al., 2005).

    The classes are always separable in the kernel's feature space, so `shrinkage` must be positive.

    Example:
        >>> x, labels = torch.rand(30, 8), torch.arange(30) % 3
        >>> KernelFisher().fit(x, labels)(x).shape
        torch.Size([30, 2])
    """

    def __init__(
        self, n_components: int | None = None, gamma: float | None = None, shrinkage: float = 0.1
    ) -> None:
        super().__init__()
        if not shrinkage > 0:
            raise ValueError(f"shrinkage must be positive, got {shrinkage}")
        self.kernel_pca, self.fld = KernelPCA(None, gamma), FLD(n_components, shrinkage)

    def fit(self, x: Tensor, labels: Labels) -> Self:
        self.fld.fit(self.kernel_pca.fit(x).compute_coefficients(x), labels)
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.fld(self.kernel_pca.compute_coefficients(x))


class PLDA(Fitted):
    """Probabilistic LDA: the two-covariance, or joint Bayesian, model of identity.

    It scores whether two samples belong to the same class, also for classes not seen by `fit`. A
    sample is `mean + y + ε`, where the class variable `y` has the covariance B and the residual `ε`
    the covariance W. Both are estimated by moments: W is the pooled within-class covariance, and B
    the covariance of the class means minus the contribution of W. Calling the module gives latent
    coordinates, in which W is the identity and B is the diagonal `between`. `fit` is
    differentiable.

    Args:
        shrinkage: Interpolates W towards the identity times the samples' total variance. That also
            bounds the scores where an earlier projection was fitted to the same samples.

    Example:
        >>> subjects = 3 * torch.randn(50, 1, 4) + torch.randn(50, 2, 4)
        >>> plda = PLDA().fit(subjects[:40].flatten(0, 1), torch.arange(80) // 2)
        >>> ratios = plda.score(subjects[40:, 0], subjects[40:, 1])
        >>> bool(ratios.diagonal().mean() > 0 > ratios.mean())
        True
    """

    components: Tensor  # (..., K, D)
    mean: Tensor
    between: Tensor  # (..., K), descending

    def __init__(self, shrinkage: float = 0.0) -> None:
        super().__init__("components", "mean", "between")
        if not 0 <= shrinkage <= 1:
            raise ValueError(f"shrinkage must be in [0, 1], got {shrinkage}")
        self.shrinkage = shrinkage

    @disable_compile
    def fit(self, x: Tensor, labels: Labels) -> Self:
        """Fit `(..., N, D)` features to `(N,)` labels, or to `(..., N)` labels for each episode."""
        x = check_samples(x)
        classes, samples = Classes(labels, x), x.double()
        if not (degrees_of_freedom := x.shape[-2] - len(classes)):
            raise ValueError("the within-class scatter needs a class with at least 2 samples")
        means = classes.compute_means(samples)
        within = compute_gram((samples - gather_rows(means, classes.index)).mT) / degrees_of_freedom
        whitener = compute_whitener(
            shrink_covariance(within, samples.var(-2).mean(-1), self.shrinkage)
        )
        mean = means.mean(-2)
        whitened_means = matmul(means - mean.unsqueeze(-2), whitener)
        values, vectors = compute_leading_eigenpairs(
            compute_gram(whitened_means.mT) / (len(classes) - 1), x.shape[-1]
        )
        between = (values - classes.sizes.reciprocal().mean(-1, keepdim=True)).clamp_min(0)
        components = matmul(whitener, vectors)
        # Components without between-class variance do not affect the scores.
        components = components * fix_signs(components) * (between > 0).unsqueeze(-2)
        return self._store_fit(components.mT, mean, between, dtype=x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._cast_output(self._project_features(x, self.mean, self.components))

    def score(self, first: Tensor, second: Tensor) -> Tensor:
        """`(..., N, M)`: log p(same class) / p(different classes), for each pair of samples."""
        (left, left_bias), (right, right_bias) = map(self.factorize_scores, (first, second))
        return self._cast_output(matmul(left, right.mT) + left_bias + right_bias.mT)

    def factorize_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`f` `(..., N, K)` and `g` `(..., N, 1)`, where two samples score `f₁·f₂ + g₁ + g₂`.

        With the between-class variance ψ, a latent coordinate adds
        ψ·u₁u₂ / (1 + 2ψ) − ψ²(u₁² + u₂²) / 2(1 + ψ)(1 + 2ψ) + log(1 + ψ) − ½ log(1 + 2ψ).
        """
        latent = self._project_features(x, self.mean, self.components)
        psi = self.between.to(latent.dtype).unsqueeze(-2)
        cross_weight = psi / (1 + 2 * psi)
        constant = (1 + psi).log() - (1 + 2 * psi).log() / 2
        squares = matmul(latent.square(), (psi * cross_weight / (1 + psi)).mT)
        bias = (constant.sum(-1, keepdim=True) - squares) / 2
        return latent * torch.where(psi > 0, cross_weight, 1).sqrt(), bias

    def extra_repr(self) -> str:
        return f"shrinkage={self.shrinkage}"
