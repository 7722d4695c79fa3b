"""The base classes of feature extractors, and the extractors that wrap a user's features."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from torchface.backend.memory import split_chunks
from torchface.backend.precision import dequantize_images, promote_to_float
from torchface.backend.tracing import get_constant
from torchface.data import FaceBatch
from torchface.errors import InputError, format_exception, format_list
from torchface.image import GaborBank, resize
from torchface.image.checks import ROUNDING_TOLERANCE

ACTIVATION_BYTES_PER_PIXEL = 2**10  # of a typical deep network
MAX_ACTIVATION_BYTES = 2**29  # on a CPU


class FeatureExtractor(nn.Module):
    """Maps a batch of faces to `(C, B, D)` features. It is never fitted to the gallery.

    Args:
        illumination: A module that normalises the illumination first.
        image_width: The width to which faces are then resized, if the settings are in pixels.
        lbp_tolerance: The `tolerance` of `lbp_histograms`, for the extractors that call it.
    """

    copy_count = 1  # gallery rows for each enrolled image; see `augment_gallery`

    def __init__(
        self,
        illumination: nn.Module | None = None,
        image_width: int | None = None,
        lbp_tolerance: float = ROUNDING_TOLERANCE,
    ) -> None:
        super().__init__()
        self.illumination, self.image_width = illumination, image_width
        self.lbp_tolerance = lbp_tolerance

    def forward(self, batch: FaceBatch) -> Tensor:
        return self.extract_features(self.preprocess_faces(batch))

    def preprocess_faces(self, batch: FaceBatch) -> FaceBatch:
        if self.illumination is not None:
            batch = batch._replace(images=self.illumination(dequantize_images(batch.images)))
        return self.resize_faces(batch)

    def resize_faces(self, batch: FaceBatch) -> FaceBatch:
        height, width = batch.images.shape[2:]
        if self.image_width is None or self.image_width == width:
            return batch
        zoom = self.image_width / width
        size = max(1, round(height * zoom)), self.image_width
        landmarks = None if batch.landmarks is None else (batch.landmarks + 0.5) * zoom - 0.5
        return FaceBatch(resize(dequantize_images(batch.images), size), landmarks)

    def augment_gallery(self, gallery: FaceBatch) -> FaceBatch:
        """The preprocessed gallery, followed by `copy_count − 1` transformed copies of it."""
        return gallery

    def extract_features(self, batch: FaceBatch) -> Tensor:
        """The features of preprocessed float faces."""
        raise NotImplementedError

    @torch.no_grad()
    def infer_shape(self, example: FaceBatch) -> tuple[int, int]:
        """`(C, D)` for faces like the one in `example`."""
        channel_count, _, feature_count = self.extract_features(self.resize_faces(example)).shape
        return channel_count, feature_count

    def build_upper_face_variant(self) -> Self | None:
        """The extractor for occluded or strongly turned faces, if the method has one."""
        return None


class GaborExtractor(FeatureExtractor):
    """Features that are sampled scale by scale, so that all responses need not exist at once.

    Args:
        bank: The wavelets. Several extractors may share one bank.
        stride: The step between sampled rows and columns.
        wavelets: The indices of the wavelets to use, or None for all.
    """

    is_parallel = False  # each wavelet is a channel, and does not add features to every channel

    def __init__(
        self, bank: GaborBank, stride: int = 1, wavelets: list[int] | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.bank, self.stride = bank, stride
        all_wavelets = range(bank.scales * bank.orientations)
        self.wavelets = sorted(wavelets or all_wavelets)
        self.uses_all_wavelets = len(self.wavelets) == len(all_wavelets)

    @property
    def samples_magnitudes(self) -> bool:
        """Whether its features are `sample_responses` of magnitudes, which others can share."""
        return self.bank.output == "magnitude"

    def count_wavelets(self, scale_count: int) -> int:
        """The number of its wavelets in the first `scale_count` scales."""
        return sum(wavelet < scale_count * self.bank.orientations for wavelet in self.wavelets)

    def select_wavelets(self, responses: Tensor, scales: range) -> Tensor:
        """Its own rows of the `(wavelets, B, h, w)` responses of these `scales`."""
        if self.uses_all_wavelets:
            return responses
        selected = self.wavelets[self.count_wavelets(scales[0]) : self.count_wavelets(scales.stop)]
        return responses[[index - scales[0] * self.bank.orientations for index in selected]]

    def sample_responses(
        self, responses: Tensor, scales: range, landmarks: Tensor | None
    ) -> Tensor:
        """`(channels, B, features)` from the selected `(wavelets, B, h, w)` responses of `scales`.

        The caller may overwrite the result, so it must be new memory or a view of `responses`.
        """
        raise NotImplementedError

    def iterate_responses(self, batch: FaceBatch) -> Iterator[tuple[range, Tensor]]:
        """Each used scale, with its selected responses. A complex response counts as two."""
        planes, bank = get_grey_planes(batch), self.bank
        if bank.output != "magnitude":
            outputs = bank(planes[:, None])  # ONNX cannot slice a complex tensor
            outputs = torch.view_as_real(outputs) if outputs.is_complex() else outputs[..., None]
            strided = outputs[:, :, :: self.stride, :: self.stride]
            by_scale = strided.transpose(0, 1).split(bank.orientations)
        for scale in sorted({wavelet // bank.orientations for wavelet in self.wavelets}):
            scales = range(scale, scale + 1)
            if bank.output == "magnitude":
                magnitudes = bank.compute_magnitudes(planes, scales, self.stride)
                yield scales, self.select_wavelets(magnitudes, scales)
            else:
                yield scales, torch.cat(self.select_wavelets(by_scale[scale], scales).unbind(4))

    def extract_features(self, batch: FaceBatch) -> Tensor:
        features = [
            self.sample_responses(responses, scales, batch.landmarks)
            for scales, responses in self.iterate_responses(batch)
        ]
        return torch.cat(features, 0 if self.is_parallel else 2)

    def infer_shape(self, example: FaceBatch) -> tuple[int, int]:
        if not self.samples_magnitudes:
            return super().infer_shape(example)
        example = self.resize_faces(example)
        size = [math.ceil(length / self.stride) for length in example.images.shape[2:]]
        one_wavelet = example.images.new_ones(1, 1, *size)
        sample = self.sample_responses(one_wavelet, range(1), example.landmarks)
        if self.is_parallel:
            return len(sample) * len(self.wavelets), sample.shape[2]
        return len(sample), sample.shape[2] * len(self.wavelets)


class PrecomputedExtractor(FeatureExtractor):
    """Passes on features that were computed earlier, and are stored as `(B, C, 1, D)` images."""

    def extract_features(self, batch: FaceBatch) -> Tensor:
        return batch.images[:, :, 0].transpose(0, 1)


class ModuleFeatures(FeatureExtractor):
    """Any module's output as features. It runs in eval mode, so that it learns nothing of probes.

    Args:
        module: Maps `(B, C, H, W)` faces to `(B, ...)`.
        colours: Repeat a grey face to this many channels, for a network that expects colour.
        parallel: Make each entry along the output's second dimension a channel with a PCA and
            SVMs of its own. By default the whole output is one channel.
        illumination: A module that normalises the illumination first.
        output: The field of the module's result, or else the submodule, that gives the features.
        mode: `gray`, or the order in which the module takes the channels of RGB faces.
        mean, std: The module gets `(faces − mean) / std`, of faces in [0, 1]. Each has one value,
            or one for each channel in the module's order.
    """

    def __init__(
        self,
        module: nn.Module,
        colours: int = 1,
        parallel: bool = False,
        illumination: nn.Module | None = None,
        *,
        output: str | None = None,
        mode: Literal["gray", "rgb", "bgr"] = "gray",
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
    ) -> None:
        super().__init__(illumination)
        self.module, self.colours, self.parallel = module, colours, parallel
        self.output, self.mode, self.mean, self.std = output, mode, tuple(mean), tuple(std)

    def replace_illumination(self, illumination: nn.Module | None) -> Self:
        """A new extractor that shares the module."""
        options = {name: getattr(self, name) for name in ("output", "mode", "mean", "std")}
        return type(self)(self.module, self.colours, self.parallel, illumination, **options)

    def extract_features(self, batch: FaceBatch) -> Tensor:
        images = batch.images
        if self.mode != "gray" and images.shape[1] != 3:
            raise InputError(
                f"a module with mode={self.mode} takes colour faces, got {images.shape[1]} "
                "channel(s): load them with load_faces(..., mode='rgb')"
            )
        training_modules = [module for module in self.module.modules() if module.training]
        self.module.eval()
        try:
            chunks = split_faces(images.shape[0], images, images.device)
            output = torch.cat([self._run_module(images[chunk]) for chunk in chunks])
        except (InputError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"the feature module returns no tensor for faces of shape {tuple(images.shape[1:])}"
                f" with mode={self.mode} and colours={self.colours}: {format_exception(error)}"
            ) from error
        finally:
            for module in training_modules:
                module.training = True
        output = promote_to_float(output).unsqueeze(-1)
        return output.flatten(2).transpose(0, 1) if self.parallel else output.flatten(1)[None]

    def _run_module(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.mode == "bgr" else images
        mean, std = (
            get_constant(values, images.dtype, images.device)[:, None, None]
            for values in (self.mean, self.std)
        )
        # The result is a copy, so a module that works in place cannot change the stored faces.
        images = (images.expand(-1, max(self.colours, images.shape[1]), -1, -1) - mean) / std
        dtype = next(self.module.parameters(), images).dtype
        if dtype in (torch.float16, torch.bfloat16):  # as many published checkpoints load
            images = images.to(dtype)
        outputs: dict[str | None, Any] = {}
        with ExitStack() as stack:
            if self.output in (submodules := dict(self.module.named_modules())):

                def keep_output(module: nn.Module, inputs: Any, output: Any) -> None:
                    # A later operation may overwrite it in place.
                    outputs[self.output] = output.clone() if torch.is_tensor(output) else output

                stack.enter_context(submodules[self.output].register_forward_hook(keep_output))
            outputs[None] = result = self.module(images)
        if isinstance(result, tuple | list):
            result = dict(zip(getattr(result, "_fields", map(str, count())), result, strict=False))
        fields = result if isinstance(result, Mapping) else {}
        output = {**outputs, **fields}.get(self.output)
        if not isinstance(output, Tensor) or output.shape[:1] != images.shape[:1]:
            names = [*map(str, fields), *(name for name, _ in self.module.named_children())]
            raise InputError(
                f"the feature module returns no tensor with a row for each face at output="
                f"{self.output}. Its fields and submodules are: {format_list(names, ', ', 20)}"
            )
        return output


def split_faces(face_count: int, like: Tensor, device: torch.device) -> Iterator[slice]:
    """The batches in which a deep network can process faces of the size of `like`."""
    face_bytes = ACTIVATION_BYTES_PER_PIXEL * math.prod(like.shape[2:])
    return split_chunks(face_count, face_bytes, device, MAX_ACTIVATION_BYTES)


def get_grey_planes(batch: FaceBatch) -> Tensor:
    if batch.images.shape[1] != 1:
        raise InputError(f"this method takes grey faces, got {batch.images.shape[1]} channels")
    return batch.images[:, 0]
