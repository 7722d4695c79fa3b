"""Linear and kernel principal component analysis, batched over leading dimensions.

Two approximations are too inaccurate on wavelet magnitudes. The magnitudes have cusps, so keeping
only the lowest 64×64 cosines of 128×128 changes scores ten times as much as float32 rounding does.
And a float32 `eigh` changes fused scores by up to 3e-4, against 2e-6 for float64.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchface.backend.linalg import compute_gram, compute_leading_eigenpairs, fix_signs, matmul
from torchface.backend.memory import allocate_empty, split_chunks
from torchface.backend.precision import promote_to_float
from torchface.backend.state import Configured
from torchface.backend.threads import can_use_threads, map_in_threads
from torchface.backend.tracing import disable_compile, is_untracked
from torchface.errors import InputError
from torchface.learn.fitted import Fitted, check_component_count
from torchface.measures.samples import centre_gram, check_samples

# From this many features on, the Gram matrix is computed in the input's dtype. Sums of that length
# average out their rounding errors, and they dominate the cost.
FLOAT32_FROM = 2048
KERNEL_RANK_CUTOFF = 1e-9  # of the largest eigenvalue; smaller ones would only amplify rounding


class PCAResult(NamedTuple):
    mean: Tensor  # (..., D)
    components: Tensor  # (..., K, D): unit rows, or zero past the numerical rank
    variance: Tensor  # (..., K), unbiased
    coefficients: Tensor  # (..., N, K), float64: the projected samples


def fit_pca(
    x: Tensor,
    n_components: int | None = None,
    out: Tensor | None = None,
    may_overwrite: bool = False,
    gram_out: Tensor | None = None,
) -> PCAResult:
    """The leading `min(n_components, N − 1, D)` principal components of `(..., N, D)` samples.

    Args:
        out: A `(problems, K, D)` tensor in which to store the components.
        may_overwrite: Whether `x` may be overwritten.
        gram_out: A `(problems, N, N)` tensor for the centred Gram matrices, if D > N.
    """
    *batch_shape, sample_count, feature_count = x.shape
    count = min(int(n_components or sample_count), sample_count - 1, feature_count)
    problems = x.reshape(-1, sample_count, feature_count)
    overwrite = may_overwrite and is_untracked(x)
    components = allocate_empty(x, len(problems), count, feature_count) if out is None else out

    def fit_chunk(chunk: slice) -> tuple[Tensor, ...]:
        (mean, components[chunk], *others), gram = _fit_problems(problems[chunk], count, overwrite)
        if gram_out is not None:
            gram_out[chunk] = gram
        return mean, *others

    problem_bytes = sample_count * feature_count * x.element_size()
    chunks = list(split_chunks(len(problems), problem_bytes, x.device, 2**25))
    # `eigh` hardly gains from intra-op threads, so small decompositions run concurrently.
    results = map_in_threads(fit_chunk, chunks, can_use_threads(x) and problem_bytes <= 2**26)
    mean, variance, coefficients = (torch.cat(field) for field in zip(*results, strict=True))
    fields = mean, components, variance, coefficients
    return PCAResult(*(field.view(*batch_shape, *field.shape[1:]) for field in fields))


def needs_float64(sample_count: int, feature_count: int) -> bool:
    """Whether `fit_pca` computes in float64, whatever the dtype of its input."""
    return feature_count <= sample_count or feature_count < FLOAT32_FROM


def _fit_problems(x: Tensor, count: int, overwrite: bool) -> tuple[PCAResult, Tensor]:
    sample_count, feature_count = x.shape[1:]
    is_wide = feature_count > sample_count
    samples = x.double() if needs_float64(sample_count, feature_count) else x
    mean = samples.mean(1, keepdim=True)
    centred = samples.sub_(mean) if overwrite else samples - mean
    # Centring the Gram matrix again removes the rounding error of the mean.
    gram = centre_gram(compute_gram(centred)) if is_wide else compute_gram(centred.mT)
    if not (diagonal := gram.detach().diagonal(0, 1, 2)).isfinite().all():
        raise InputError(f"the features contain NaN, infinite or huge values for {x.dtype}")
    values, vectors = compute_leading_eigenpairs(gram, count)

    # Eigenvalues below `noise` are rounding errors of the Gram matrix and of the input itself.
    noise = 4 * torch.finfo(samples.dtype).eps * values[:, :1].detach()
    if samples.dtype == torch.float64:
        noise = noise * sample_count**0.5
    energy = diagonal.sum(1) + sample_count * mean.detach().square().sum((1, 2))
    is_nonzero = values > noise + torch.finfo(x.dtype).eps ** 2 * energy[:, None].double() / 4
    singular_values = values.where(is_nonzero, 1).sqrt()[:, None]
    vectors = vectors * is_nonzero[:, None]

    coefficients = vectors * singular_values if is_wide else matmul(centred, vectors)
    signs = fix_signs(coefficients)
    components = (vectors * signs).mT
    if is_wide:
        components = matmul((components / singular_values.mT).to(samples.dtype), centred)
    variance = (values * is_nonzero / (sample_count - 1)).to(x.dtype)
    return PCAResult(mean[:, 0].to(x.dtype), components, variance, coefficients * signs), gram


def project_from_gram(gram: Tensor, products: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The PCA of some samples from their `(B, N, N)` inner products alone, about any origin.

    It returns their coefficients, the variances, and the coefficients of other samples that have
    the `(B, M, N)` inner `products` with them.
    """
    sample_count = gram.shape[-1]
    values, vectors = compute_leading_eigenpairs(centre_gram(gram), min(count, sample_count - 1))
    is_nonzero = values > 4 * torch.finfo(torch.float32).eps * values[:, :1]
    singular_values = values.where(is_nonzero, 1).sqrt()[:, None]
    vectors = vectors * fix_signs(vectors) * is_nonzero[:, None]
    # The vectors sum to zero, so `products` needs no centring along the fitted samples.
    others = matmul((products - gram.mean(1, keepdim=True)).double(), vectors / singular_values)
    return vectors * singular_values, values * is_nonzero / (sample_count - 1), others


class PCA(Configured, Fitted):
    """Project `(..., N, D)` features on the principal components of the samples given to `fit`.

    It keeps `K = min(n_components, N − 1, D)` columns; those past a problem's numerical rank are
    zero. `fit` is differentiable. The buffers are `mean`, `components` `(..., K, D)` and
    `explained_variance`.

    Args:
        n_components: The maximum number of columns, or None for all.
        whiten: Scale each column to unit variance.

    Example:
        >>> x = torch.rand(40, 30, 100)
        >>> PCA(10).fit(x)(x).shape
        torch.Size([40, 30, 10])
    """

    components: Tensor
    mean: Tensor
    explained_variance: Tensor
    output_settings = ("whiten",)

    def __init__(self, n_components: int | None = None, whiten: bool = False) -> None:
        super().__init__("components", "mean", "explained_variance")
        self.n_components, self.whiten = check_component_count(n_components), whiten

    @disable_compile
    def fit(self, x: Tensor) -> Self:
        result = fit_pca(check_samples(x), self.n_components)
        return self._store_fit(result.components, result.mean, result.variance)

    def forward(self, x: Tensor) -> Tensor:
        coefficients = self._project_features(x, self.mean, self.components)
        if self.whiten:
            scale = compute_whitening_scale(self.explained_variance.to(coefficients.dtype))
            coefficients = coefficients * scale.unsqueeze(-2)
        return self._cast_output(coefficients)

    def extra_repr(self) -> str:
        return f"n_components={self.n_components}, whiten={self.whiten}"


def compute_whitening_scale(variance: Tensor, power: float = 1) -> Tensor:
    """The factors that give unit variance at `power` 1. They are 1 where the variance is zero."""
    return variance.masked_fill(variance <= 0, 1) ** (-float(power) / 2)


class KernelPCA(Fitted):
    """Kernel PCA (Schölkopf, Smola and Müller, 1998): `(..., N, D)` to at most `N − 1` columns.

    The kernel is `exp(−γ‖x − y‖²)`. `fit` is differentiable, and the module stores its samples.

    Args:
        n_components: The maximum number of columns, or None for all.
        gamma: γ. The default is the reciprocal of the samples' mean squared distance.

    Example:
        >>> x = torch.rand(4, 30, 8)
        >>> KernelPCA(5).fit(x)(x).shape
        torch.Size([4, 30, 5])
    """

    samples: Tensor  # (..., N, D), centred
    mean: Tensor
    rate: Tensor  # (..., 1, 1): γ
    kernel_mean: Tensor  # (..., N): each sample's mean kernel value
    components: Tensor  # (..., K, N): combinations of the samples in the kernel's feature space

    def __init__(self, n_components: int | None = None, gamma: float | None = None) -> None:
        super().__init__("samples", "mean", "rate", "kernel_mean", "components")
        if gamma is not None and not gamma > 0:
            raise ValueError(f"gamma must be positive, got {gamma}")
        self.n_components, self.gamma = check_component_count(n_components), gamma

    @disable_compile
    def fit(self, x: Tensor) -> Self:
        x = check_samples(x)
        mean = x.mean(-2)
        gram = compute_gram(centred := x - mean.unsqueeze(-2)).double()
        squared_norms = gram.diagonal(0, -2, -1)[..., None]
        spread = 2 * squared_norms.mean(-2, keepdim=True)  # the mean squared distance
        rate = (
            spread.where(spread > 0, 1).reciprocal()
            if self.gamma is None
            else torch.full_like(spread, float(self.gamma))
        )
        kernel = (rate * (2 * gram - squared_norms - squared_norms.mT)).exp()
        count = min(self.n_components or x.shape[-2], x.shape[-2] - 1)
        values, vectors = compute_leading_eigenpairs(centre_gram(kernel), count)
        is_nonzero = values > KERNEL_RANK_CUTOFF * values[..., :1].clamp_min(1)
        scale = values.where(is_nonzero, 1).rsqrt() * is_nonzero
        components = (vectors * fix_signs(vectors) * scale.unsqueeze(-2)).mT
        return self._store_fit(centred, mean, rate, kernel.mean(-2), components, dtype=x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._cast_output(self.compute_coefficients(x))

    def compute_coefficients(self, x: Tensor) -> Tensor:
        """The result of `forward` in float32 or float64, also after a cast to half precision."""
        products = self._project_features(x, self.mean, self.samples)
        x, dtype = promote_to_float(x), products.dtype
        squared_norms = (x - self.mean.to(dtype).unsqueeze(-2)).square().sum(-1, keepdim=True)
        fitted_norms = self.samples.to(dtype).square().sum(-1).unsqueeze(-2)
        kernel = (self.rate.to(dtype) * (2 * products - squared_norms - fitted_norms)).exp()
        # Each component sums to zero, so the kernel needs no centring along the fitted samples.
        kernel = kernel - self.kernel_mean.to(dtype).unsqueeze(-2)
        return matmul(kernel, self.components.to(dtype).mT)

    def extra_repr(self) -> str:
        return f"n_components={self.n_components}, gamma={self.gamma}"
