"""Plan a fit's memory: whether it fits, what to keep, and how many probes to process at a time.

The estimates count what must exist at once. Temporaries that the backend splits according to the
device's free memory count at their smallest size.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torchface.backend.distributed import DistributedContext
from torchface.backend.memory import require_memory, split_chunks, split_evenly
from torchface.learn.pca import needs_float64
from torchface.pipeline.blocks import BlockExtractor

PROBE_BYTES = 2**28  # of features at a time on a CPU
WORKSPACE_BYTES = 2**26  # for filters, and for the chunks of any one stage
WAVELET_SCORE_TABLES = 40  # a study may keep the scores of each of the paper's wavelets


class ProjectionShape(NamedTuple):
    """The sizes of one PCA in this process."""

    channel_count: int
    block_channel_count: int  # in one block of features
    row_count: int  # the gallery's images and their augmented copies
    component_count: int  # 0 if there is no PCA
    feature_count: int
    feeds_scorer: bool  # no reduction follows, so the gallery's coefficients are kept in float64

    @property
    def output_size(self) -> int:
        """The length of a face's coefficients, which are its features if there is no PCA."""
        return self.component_count or self.feature_count


class MemoryPlan:
    """`projections` has, for each extractor, its PCA's component count and `feeds_scorer`."""

    def __init__(
        self,
        blocks: BlockExtractor,
        projections: Sequence[tuple[int, bool]],
        context: DistributedContext,
    ) -> None:
        self.blocks, self.projections, self.context = blocks, projections, context
        self.device, self.element_bytes = blocks.device, blocks.element_bytes

    def compute_shapes(self, image_count: int) -> list[ProjectionShape]:
        shapes = []
        for index, (requested_count, feeds_scorer) in enumerate(self.projections):
            channel_count, feature_count = (
                len(self.blocks.shards[index]),
                self.blocks.shapes[index][1],
            )
            row_count = image_count * self.blocks.extractors[index].copy_count
            shape = ProjectionShape(
                channel_count,
                min(channel_count, self.blocks.count_block_channels(index)),
                row_count,
                min(requested_count, row_count - 1, feature_count),
                feature_count,
                feeds_scorer,
            )
            shapes.append(shape)
        return shapes

    def estimate_fit_bytes(
        self,
        image_count: int,
        subject_count: int,
        component_counts: Sequence[int | None],
        projected_probe_count: int = 0,
        keeps_span: bool = False,
    ) -> int:
        """The peak of a fit. If it projects probes, it holds only one block's components."""
        shapes, retained_bytes, stage_bytes = self.compute_shapes(image_count), 0, 0
        for shape in shapes:
            channels, block_channels, rows, components, features, feeds_scorer = shape
            size = shape.output_size
            template_size = size
            if components:
                template_size = sum({min(count or size, size) for count in component_counts})
            basis_size = (
                (block_channels if projected_probe_count else channels) * components * features
            )
            outputs_size = channels * (subject_count * template_size + projected_probe_count * size)
            is_float32 = self.element_bytes == 4 and not needs_float64(rows, features)
            retained_bytes += self.element_bytes * (basis_size + outputs_size)
            retained_bytes += (8 if feeds_scorer else self.element_bytes) * channels * rows * size
            if keeps_span and components:  # and a fold's coefficients
                span_bytes = 8 * rows if features > rows else self.element_bytes * features
                retained_bytes += channels * rows * (span_bytes // (1 + is_float32) + 8 * size)

            # One channel's centred copy, Gram matrix and eigenvectors, and its block's components.
            pca_bytes = (4 if is_float32 else 16) * rows * features + 40 * min(rows, features) ** 2
            pca_bytes += 2 * self.element_bytes * block_channels * components * features
            svm_bytes = (
                32 * rows * components + 48 * subject_count * rows + 12 * min(rows**2, 2**24)
            )
            reduction_bytes = 0 if feeds_scorer else 32 * channels * rows * components
            stage_bytes = max(
                stage_bytes, pca_bytes if components else 0, svm_bytes, reduction_bytes
            )
        gallery_bytes = max(shape.row_count for shape in shapes) * self.blocks.peak_bytes_per_face
        probe_bytes = projected_probe_count * self.blocks.retained_bytes_per_face
        return WORKSPACE_BYTES + retained_bytes + stage_bytes + gallery_bytes + probe_bytes

    def require_bytes(self, byte_count: int) -> None:
        advice = "use fewer components, methods or gallery images, a smaller size, or more machines"
        require_memory(byte_count, self.device, advice)

    def should_project_probes(self, image_count: int, probe_count: int) -> bool:
        """Whether projecting the probes during the fit takes less memory, in every process."""
        saved_bytes, bytes_per_probe = 0, self.blocks.retained_bytes_per_face
        for shape in self.compute_shapes(image_count):
            dropped_channels = shape.channel_count - shape.block_channel_count
            basis_size = dropped_channels * shape.component_count * shape.feature_count
            saved_bytes += self.element_bytes * basis_size
            bytes_per_probe += self.element_bytes * shape.channel_count * shape.output_size
        return all(self.context.gather_objects(probe_count * bytes_per_probe < saved_bytes))

    def split_probes(self, probe_count: int) -> list[slice]:
        """The probes to score at a time, so that memory does not grow with their number."""
        bytes_per_probe = max(2**16, self.blocks.peak_bytes_per_face)
        return self._split_alike(probe_count, bytes_per_probe, PROBE_BYTES)

    def split_folds(self, fold_count: int, bytes_per_fold: int) -> list[slice]:
        """The folds to enrol at a time. A CPU gains nothing from more than one."""
        return self._split_alike(fold_count, max(2, bytes_per_fold), cpu_bytes=1)

    def _split_alike(self, count: int, item_bytes: int, cpu_bytes: int) -> list[slice]:
        """All processes reduce each chunk together, though their GPUs differ in free memory."""
        local_chunks = list(split_chunks(count, item_bytes, self.device, cpu_bytes))
        return split_evenly(count, min(count, max(self.context.gather_objects(len(local_chunks)))))
