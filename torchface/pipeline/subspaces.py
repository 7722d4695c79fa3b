"""The subspace of a matcher: a PCA in each channel, and optionally a reduction after it.

A reduction is a module with `fit`, from `(C, N, K)` coefficients to columns in decreasing order of
importance. To add one, list it in `SUBSPACES`, and name it in the config's `Subspace`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchface.backend.memory import split_chunks
from torchface.backend.threads import can_use_threads, map_in_threads
from torchface.learn import FLD, NDA, PCA, PLDA, KernelFisher, KernelPCA

FULL_RANK = 2**30  # as a component count: as many as the gallery has
REDUCTION_INPUT_SIZE = 1000  # the PCA components that a reduction starts from, at most
SHRINKAGE = 0.1  # a few images a subject leave most of the within-class variance unobserved
BLOCK_COMPONENTS, BLOCK_DISCRIMINANTS = 300, 80


class BlockLDA(nn.Module):
    """LDA in each channel, then one PCA of all their discriminants, as a single channel.

    PLDA's axes are those of LDA, weighted by their discriminative power. Each channel's
    discriminants are scaled to unit length, so that one atypical face region cannot dominate.
    """

    def __init__(self, n_components: int | None) -> None:
        super().__init__()
        self.lda, self.pca = PLDA(SHRINKAGE), PCA(n_components)

    def fit(self, x: Tensor, labels: Tensor) -> Self:
        def fit_channels(channel_slice: slice) -> tuple[Tensor, ...]:
            lda, kept = PLDA(SHRINKAGE).fit(x[channel_slice], labels), slice(BLOCK_DISCRIMINANTS)
            return lda.components[:, kept], lda.mean, lda.between[:, kept]

        # A fit holds several float64 copies of its samples, so it takes few channels at a time.
        chunks = list(split_chunks(len(x), 32 * x[0].numel(), x.device, 2**27))
        fields = zip(*map_in_threads(fit_channels, chunks, can_use_threads(x)), strict=True)
        self.lda.components, self.lda.mean, self.lda.between = map(torch.cat, fields)
        self.pca.fit(self._concatenate_discriminants(x))
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.pca(self._concatenate_discriminants(x))

    def _concatenate_discriminants(self, x: Tensor) -> Tensor:
        discriminants = nn.functional.normalize(self.lda.factorize_scores(x)[0], dim=-1)
        return discriminants.transpose(0, 1).flatten(1)[None]


class Subspace(NamedTuple):
    pca_component_count: int | None  # None: the method's largest component count. 0: no PCA
    build_reduction: Callable[[int | None], Any] | None = None  # from its component count
    is_supervised: bool = False
    keeps_all_dimensions: bool = False  # the method's component counts do not apply
    stores_samples: bool = False  # the fitted reduction holds each gallery image's coefficients


SUBSPACES = {
    "none": Subspace(0, keeps_all_dimensions=True),
    "pca": Subspace(None),
    "lda": Subspace(REDUCTION_INPUT_SIZE, partial(FLD, shrinkage=SHRINKAGE), is_supervised=True),
    "nda": Subspace(REDUCTION_INPUT_SIZE, partial(NDA, shrinkage=SHRINKAGE), is_supervised=True),
    "kpca": Subspace(REDUCTION_INPUT_SIZE, KernelPCA, stores_samples=True),
    "kfa": Subspace(REDUCTION_INPUT_SIZE, KernelFisher, is_supervised=True, stores_samples=True),
    "block-lda": Subspace(BLOCK_COMPONENTS, BlockLDA, is_supervised=True),
}
