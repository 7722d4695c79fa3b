"""The first stage of a matcher: from each channel's features to its PCA coefficients."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from torchface.backend.linalg import matmul
from torchface.backend.memory import allocate_empty, split_chunks
from torchface.backend.threads import can_use_threads, map_in_threads
from torchface.learn import PCA
from torchface.learn.fitted import Fitted
from torchface.learn.pca import fit_pca, needs_float64, project_from_gram
from torchface.pipeline.blocks import FeatureBlock
from torchface.pipeline.labels import select_rows
from torchface.pipeline.memory import ProjectionShape

COEFFICIENT_BYTES = 2**27  # at a time on a CPU
ALL_CHANNELS = slice(None)


class AffineProjection(Fitted):
    """`features @ componentsᵀ − offset` in each channel. With no components, it is the identity."""

    components: Tensor  # (C, K, D)
    offset: Tensor  # (C, K)

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__("components", "offset")
        if tensors:
            self.components, self.offset = tensors

    def forward(self, features: Tensor, channel_slice: slice = ALL_CHANNELS) -> Tensor:
        return _project_features(
            features, self.components[channel_slice], self.offset[channel_slice]
        )


class BlockPCA(PCA):
    """A `PCA` for each channel, fitted a block at a time so that all features never exist at once.

    Unless it `keeps_components`, it holds only those of the latest block.
    """

    def __init__(self, like: Tensor, shape: ProjectionShape, keeps_components: bool) -> None:
        super().__init__(shape.component_count or None)
        channel_count, component_count = shape.channel_count, shape.component_count
        stored_count = channel_count if keeps_components else shape.block_channel_count
        self.components = allocate_empty(like, stored_count, component_count, shape.feature_count)
        self.mean = like.new_zeros(channel_count, shape.feature_count)
        self.explained_variance = like.new_empty(channel_count, component_count)
        self.offset = like.new_empty(channel_count, component_count)  # the projection of the mean

    def fit_block(self, block: FeatureBlock, out: Tensor, gram_out: Tensor | None) -> None:
        """Fit the block's channels. Write their coefficients to `out`, and Gram matrices too."""
        if not self.n_components:
            out.copy_(block.features)
            return
        channels, components = block.channel_slice, self._get_components(block.channel_slice)
        # The coefficients come in float64, so a CPU fits a few channels at a time.
        for chunk in split_chunks(len(out), 8 * out[0].numel(), out.device, COEFFICIENT_BYTES):
            features = block.features[chunk]
            buffer = None if features.requires_grad else components[chunk]
            grams = None if gram_out is None else gram_out[chunk]
            mean, basis, variance, out[chunk] = fit_pca(
                features, self.n_components, buffer, block.may_overwrite, grams
            )
            if buffer is None:
                components[chunk] = basis
            self.mean[channels][chunk], self.explained_variance[channels][chunk] = mean, variance
            self.offset[channels][chunk] = matmul(mean[:, None], basis.mT)[:, 0]

    def forward(self, x: Tensor, channel_slice: slice = ALL_CHANNELS) -> Tensor:
        return _project_features(x, self._get_components(channel_slice), self.offset[channel_slice])

    def _get_components(self, channel_slice: slice) -> Tensor:
        if len(self.components) == len(self.offset):
            return self.components[channel_slice]
        return self.components[: channel_slice.stop - channel_slice.start]


def _project_features(features: Tensor, components: Tensor, offset: Tensor) -> Tensor:
    if not components.shape[1]:
        return features.clone()  # a block's memory is reused
    return matmul(features, components.to(features.dtype).mT) - offset[:, None].to(features.dtype)


class GalleryCoefficients(NamedTuple):
    values: Tensor  # (C, N, K)
    variance: Tensor  # (C, K)


class GallerySpan(NamedTuple):
    """Enough of the gallery's features to fit the exact PCA of any subset of its rows."""

    values: Tensor  # the (C, N, D) features, or their (C, N, N) Gram matrices if those are smaller
    is_gram: bool = False

    def fit_subset(
        self, is_fitted: Tensor, is_projected: Tensor, component_count: int, dtype: torch.dtype
    ) -> tuple[GalleryCoefficients, Tensor]:
        """The PCA of the rows `is_fitted`, and the coefficients of the rows `is_projected`."""
        if not component_count:
            fitted, projected = (select_rows(self.values, m) for m in (is_fitted, is_projected))
            return GalleryCoefficients(fitted, fitted[:, 0, :0]), projected

        def fit_channels(channel_slice: slice) -> tuple[Tensor, Tensor, Tensor]:
            values = self.values[channel_slice]
            fitted, projected = (select_rows(values, mask) for mask in (is_fitted, is_projected))
            if self.is_gram:
                columns = is_fitted.nonzero()[:, 0].to(values.device)
                gram, products = (
                    x.gather(2, columns.expand(*x.shape[:2], -1)) for x in (fitted, projected)
                )
                coefficients, variance, others = project_from_gram(gram, products, component_count)
            else:
                mean, basis, variance, coefficients = fit_pca(fitted, component_count, None, True)
                others = matmul(projected - mean[:, None], basis.mT)
            return coefficients.to(dtype), variance, others

        channel_bytes = self.values.element_size() * self.values.shape[1:].numel()
        chunks = list(split_chunks(len(self.values), channel_bytes, self.values.device))
        results = map_in_threads(fit_channels, chunks, can_use_threads(self.values))
        coefficients, variance, projected = map(torch.cat, zip(*results, strict=True))
        return GalleryCoefficients(coefficients, variance), projected


class ProjectedFaces:
    """One extractor's PCA, with the coefficients of the gallery and of any probes.

    It consumes feature blocks. Batch 0 is the gallery, and the later batches are probes.
    """

    def __init__(
        self, like: Tensor, shape: ProjectionShape, probe_counts: Sequence[int], keeps_span: bool
    ) -> None:
        channel_count, row_count, size = shape.channel_count, shape.row_count, shape.output_size
        self.pca = BlockPCA(like, shape, keeps_components=not probe_counts)
        dtype = torch.float64 if shape.feeds_scorer else like.dtype
        values = like.new_empty(channel_count, row_count, size, dtype=dtype)
        self.gallery = GalleryCoefficients(values, self.pca.explained_variance)
        self.probes = like.new_empty(channel_count, sum(probe_counts), size)
        self._probe_starts = [0, *accumulate(probe_counts)]
        self._keeps_span = keeps_span and shape.component_count > 0
        # Otherwise the coefficients stand in for the features, which is exact only at full rank.
        self.span = GallerySpan(values)
        if self._keeps_span:
            is_gram = shape.feature_count > row_count
            is_float64 = is_gram and needs_float64(row_count, shape.feature_count)
            dtype = torch.float64 if is_float64 else like.dtype
            span_shape = channel_count, row_count, min(row_count, shape.feature_count)
            self.span = GallerySpan(allocate_empty(like.to(dtype), *span_shape), is_gram)

    def add_block(self, block: FeatureBlock) -> None:
        if block.batch_index:
            rows = slice(*self._probe_starts[block.batch_index - 1 : block.batch_index + 1])
            self.probes[block.channel_slice, rows] = self.pca(block.features, block.channel_slice)
            return
        span = self.span.values[block.channel_slice]
        if self._keeps_span and not self.span.is_gram:
            span.copy_(block.features)
        gram_out = span if self.span.is_gram else None
        self.pca.fit_block(block, self.gallery.values[block.channel_slice], gram_out)

    def release_components(self) -> None:
        """Free the last block's components, once the probes are projected."""
        self.pca.components = self.pca.components.new_empty(0, *self.pca.components.shape[1:])
