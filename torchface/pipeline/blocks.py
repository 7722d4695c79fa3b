"""Extract the features of several extractors together, a block of channels at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from torchface.backend.devices import prefers_few_launches
from torchface.backend.distributed import DistributedContext
from torchface.backend.memory import allocate_empty, get_chunk_bytes
from torchface.data import FaceBatch
from torchface.image import GaborBank
from torchface.pipeline.extractors import FeatureExtractor, GaborExtractor, get_grey_planes


class FeatureBlock(NamedTuple):
    """The features of some channels. They are valid until the next block is requested."""

    extractor_index: int
    batch_index: int
    channel_slice: slice  # within this process's shard of the channels
    features: Tensor
    may_overwrite: bool  # nothing else reads `features`, so the consumer may overwrite them


class BlockExtractor:
    """Runs several extractors, and filters once for all that share a Gabor bank.

    Args:
        extractors: Distinct extractors.
        shapes: The `(C, D)` of each.
        example: One float face, with the size, dtype and device of all batches.
        face_count: The size of a typical batch, which decides how many scales form a block.
        context: The processes among which the channels are sharded.
    """

    def __init__(
        self,
        extractors: Sequence[FeatureExtractor],
        shapes: Sequence[tuple[int, int]],
        example: FaceBatch,
        face_count: int,
        context: DistributedContext,
    ) -> None:
        self.extractors, self.shapes, self.device = extractors, shapes, example.images.device
        self.shards = [context.get_shard(channel_count) for channel_count, _ in shapes]
        self.element_bytes = example.images.element_size()
        self._scratch = example.images.new_empty(0)
        width = example.images.shape[3]
        zoom = max(1, *((extractor.image_width or width) / width for extractor in extractors))
        self._pixel_count = round(example.images.numel() * zoom**2)
        self._gabor_extractors = {
            index: extractor
            for index, extractor in enumerate(extractors)
            if isinstance(extractor, GaborExtractor) and extractor.samples_magnitudes
        }
        # A GPU filters all scales in one group of launches, if they fit in its memory.
        self._joins_scales = (
            prefers_few_launches(self.device)
            and context.world_size == 1
            and all(extractor.uses_all_wavelets for extractor in self._gabor_extractors.values())
        )
        if self._joins_scales:
            batch_bytes = face_count * self.peak_bytes_per_face
            self._joins_scales = batch_bytes <= get_chunk_bytes(batch_bytes, self.device, 0)

    def extract_blocks(
        self, batches: Sequence[FaceBatch], augments_first: bool = False
    ) -> Iterator[FeatureBlock]:
        """Each extractor yields a block for every batch in turn, before its next channels.

        With `augments_first`, the first batch is a gallery of floats.
        """
        batches = [batch.to(self.device) for batch in batches]
        for indices in self._group_extractors(augments_first):
            extractor = self.extractors[indices[0]]
            inputs = [extractor.preprocess_faces(batch) for batch in batches]
            if augments_first:
                inputs[0] = extractor.augment_gallery(inputs[0])
            if indices[0] in self._gabor_extractors:
                yield from self._extract_gabor_blocks(indices, inputs)
                continue
            for batch_index, batch in enumerate(inputs):
                features = extractor.extract_features(batch.take(slice(None)))
                yield self._make_block(indices[0], batch_index, 0, features, may_overwrite=False)

    def _group_extractors(self, augments_first: bool) -> list[list[int]]:
        """The indices of the extractors that filter the same images with the same bank."""
        groups: dict[object, list[int]] = {}
        for index, extractor in enumerate(self.extractors):
            key: object = index
            is_augmented = augments_first and extractor.copy_count > 1
            if index in self._gabor_extractors and not is_augmented:
                key = extractor.bank, extractor.illumination, extractor.image_width
            if self.shards[index]:
                groups.setdefault(key, []).append(index)
        return list(groups.values())

    def _group_scales(self, bank: GaborBank) -> list[range]:
        if self._joins_scales:
            return [range(bank.scales)]
        return [range(scale, scale + 1) for scale in range(bank.scales)]

    def _extract_gabor_blocks(
        self, indices: list[int], batches: Sequence[FaceBatch]
    ) -> Iterator[FeatureBlock]:
        extractors = self._gabor_extractors
        # Parallel features may be views of the magnitudes, so only the last may overwrite them.
        indices = sorted(indices, key=lambda index: extractors[index].is_parallel)
        bank = extractors[indices[0]].bank
        concatenated: dict[tuple[int, int], Tensor] = {}  # by extractor and batch
        for scales in self._group_scales(bank):
            if not (consumers := [index for index in indices if self._needs_scales(index, scales)]):
                continue
            stride = math.gcd(*(extractors[index].stride for index in consumers))
            for batch_index, batch in enumerate(batches):
                magnitudes = self._compute_magnitudes(bank, get_grey_planes(batch), scales, stride)
                for index in consumers:
                    extractor, span = extractors[index], self._get_span(index, scales)
                    step = extractor.stride // stride
                    selected = extractor.select_wavelets(magnitudes[..., ::step, ::step], scales)
                    features = extractor.sample_responses(selected, scales, batch.landmarks)
                    if extractor.is_parallel or self._joins_scales:
                        is_last = index == consumers[-1]
                        yield self._make_block(index, batch_index, span.start, features, is_last)
                        continue
                    if span.start == 0:
                        shape = *features.shape[:2], self.shapes[index][1]
                        concatenated[index, batch_index] = allocate_empty(features, *shape)
                    concatenated[index, batch_index][..., span] = features
        for (index, batch_index), features in concatenated.items():
            yield self._make_block(index, batch_index, 0, features, may_overwrite=True)

    def _get_span(self, index: int, scales: range) -> slice:
        """The channels that `scales` fill if the extractor is parallel, and else the features."""
        extractor = self._gabor_extractors[index]
        size = self.shapes[index][0 if extractor.is_parallel else 1] // len(extractor.wavelets)
        return slice(*(size * extractor.count_wavelets(end) for end in (scales.start, scales.stop)))

    def _needs_scales(self, index: int, scales: range) -> bool:
        shard, span = self.shards[index], self._get_span(index, scales)
        if self._gabor_extractors[index].is_parallel:
            return max(shard.start, span.start) < min(shard.stop, span.stop)
        return span.start < span.stop

    def _compute_magnitudes(
        self, bank: GaborBank, planes: Tensor, scales: range, stride: int
    ) -> Tensor:
        """`(wavelets, B, h, w)`, in a buffer that is reused, since new pages are slow on a CPU."""
        size = [math.ceil(length / stride) for length in planes.shape[1:]]
        shape = len(scales) * bank.orientations, len(planes), *size
        if self._scratch.numel() < math.prod(shape):
            self._scratch = allocate_empty(self._scratch, math.prod(shape))
        out = self._scratch[: math.prod(shape)].view(shape)
        return bank.compute_magnitudes(planes, scales, stride, out)

    def _make_block(
        self,
        index: int,
        batch_index: int,
        first_channel: int,
        features: Tensor,
        may_overwrite: bool,
    ) -> FeatureBlock:
        """The block of those channels of `features` that lie in this process's shard."""
        shard = self.shards[index]
        start = max(first_channel, shard.start)
        stop = min(first_channel + len(features), shard.stop)
        local_features = features[start - first_channel : stop - first_channel]
        channel_slice = slice(start - shard.start, stop - shard.start)
        return FeatureBlock(index, batch_index, channel_slice, local_features, may_overwrite)

    def release_memory(self) -> None:
        self._scratch = self._scratch.new_empty(0)

    def count_block_channels(self, index: int) -> int:
        """The largest number of channels in one block of an extractor."""
        extractor = self._gabor_extractors.get(index)
        if extractor is None or not extractor.is_parallel:
            return self.shapes[index][0]
        spans = (self._get_span(index, scales) for scales in self._group_scales(extractor.bank))
        return max(span.stop - span.start for span in spans)

    @property
    def peak_bytes_per_face(self) -> int:
        """The most memory that one face takes at a time: its pixels, magnitudes and features."""
        element_counts = []
        for index, (_, feature_count) in enumerate(self.shapes):
            element_count = self.count_block_channels(index) * feature_count
            if extractor := self._gabor_extractors.get(index):
                bank, group_count = extractor.bank, len(self._group_scales(extractor.bank))
                wavelet_count = bank.scales * bank.orientations // group_count
                magnitude_count = wavelet_count * self._pixel_count // extractor.stride**2
                if extractor.is_parallel:
                    element_count = max(element_count, magnitude_count)
                else:  # sampling makes about three temporaries
                    element_count = magnitude_count + 3 * element_count // group_count
            element_counts.append(element_count)
        return self.retained_bytes_per_face + self.element_bytes * max(element_counts)

    @property
    def retained_bytes_per_face(self) -> int:
        """What accumulates in a pass over several batches: images, and concatenated features."""
        concatenated_count = sum(
            math.prod(self.shapes[index])
            for index, extractor in self._gabor_extractors.items()
            if not extractor.is_parallel
        )
        return self.element_bytes * (self._pixel_count + concatenated_count)
