"""The Gabor bank of Serrano et al., equation 1.

    case                                                    schedule
    a CPU                                                   `banded`: the least arithmetic
    a GPU                                                   `dense`: the fewest operations
    a GPU with large images, or with a large batch that
    `dense` cannot compress                                 `banded`
    compilation, tracing and shape checks                   `dense`

A fixed bank builds its filters once for each image size. A bank with learned wavelets builds them
at each call.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from torchface.backend.devices import prefers_few_launches
from torchface.backend.memory import allocate_empty
from torchface.backend.precision import dequantize_images, promote_to_float
from torchface.backend.state import SETTINGS_KEY, Configured
from torchface.backend.tracing import holds_values, is_traced, needs_grad, retain_if_captured
from torchface.image.checks import accept_transform_inputs, check_count, check_images
from torchface.image.gabor import banded, dense
from torchface.image.gabor.filters import (
    Axis,
    BandedFilters,
    Border,
    Strips,
    WaveletBounds,
    build_fixed_filters,
    build_parametric_filters,
    choose_strips,
    compute_bounds,
    has_dc_term,
    split_tiles,
)

Output = Literal["magnitude", "phase", "complex"]

FREQUENCY_STEP = math.sqrt(2)
WAVELET_FIELDS = "log_frequency", "angle", "log_sigma"
OFFSET_NAMES = tuple(f"{name}_offset" for name in WAVELET_FIELDS)
MAX_CACHED_FILTERS = 256  # a bank clears its cache when it is full
MAX_CACHED_DENSE_PIXELS = 2**21  # the same for dense filters, which take up to 1.5 kB per pixel

# Limits of the dense schedule on a GPU, estimated from operation counts and memory traffic.
MAX_DENSE_SIDE = 512  # pixels; the work per pixel grows with the side
MAX_UNCOMPRESSED_PIXELS = 2**22  # in the output of one wavelet: 256 images of 128×128
MIN_COMPRESSED_ELEMENTS = 2**22  # in the output; below this, two more products cost more
MAX_SINGLE_GROUP_ELEMENTS = 2**25  # in the output; above this, each scale has its own basis


class GaborBank(Configured):
    """Convolve `(B, C, H, W)` images with complex Gabor wavelets, exact to 1e-6 of their peak.

    The result is `(B, C·scales·orientations, ⌈H/stride⌉, ⌈W/stride⌉)`. With the defaults, channel
    `40·c + 8·ν + μ` is input channel `c` at frequency `(π/2) / √2^ν` and angle `μπ/8`. Angles turn
    from x (right) towards y (down).

    Args:
        scales: The number of frequencies.
        orientations: The number of angles in [0, π).
        sigma: The envelope's standard deviation, in radians of the wave.
        max_frequency: The frequency of scale 0, in radians per pixel.
        stride: Compute only every `stride`-th row and column, from the first.
        border: `symmetric` (a reflection that repeats the edge pixel), `zeros` or `wrap`.
        output: `magnitude`, `phase` or `complex`.
        learnable: Learn each wavelet's `log_frequency`, `angle` and `log_sigma`. The parameters are
            offsets from the initial values (`angle_offset` and so on), so weight decay pulls the
            wavelets towards those. A fixed bank that loads the `state_dict` gives the same outputs.
        device: The device of the parameters. A fixed bank has none, and follows its input.
        dtype: The dtype of the parameters.

    Example:
        >>> GaborBank(stride=4)(torch.rand(2, 1, 128, 96)).shape
        torch.Size([2, 40, 32, 24])
    """

    initial_wavelets: Tensor  # (3, scales, orientations), in the order of `WAVELET_FIELDS`

    def __init__(
        self,
        scales: int = 5,
        orientations: int = 8,
        *,
        sigma: float = 2 * math.pi,
        max_frequency: float = math.pi / 2,
        stride: int = 1,
        border: Border = "symmetric",
        output: Output = "magnitude",
        learnable: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 < max_frequency <= math.pi or not sigma >= max_frequency / 2:
            raise ValueError(
                "expected max_frequency in (0, π] and sigma >= max_frequency / 2, got "
                f"{max_frequency=} and {sigma=}"
            )
        for name, value, choices in (("border", border, Border), ("output", output, Output)):
            if value not in get_args(choices):
                raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}")
        self.scales, self.stride = check_count("scales", scales), check_count("stride", stride)
        self.orientations = check_count("orientations", orientations)
        self.sigma, self.max_frequency = float(sigma), float(max_frequency)
        self.border, self.output, self.learnable = border, output, learnable
        self._filter_cache: dict[object, Any] = {}
        if learnable:
            self._register_wavelets(torch.empty(0, device=device, dtype=dtype))

    @property
    def out_channels(self) -> int:
        """The number of output channels for each input channel."""
        return self.scales * self.orientations

    @property
    def output_settings(self) -> tuple[str, ...]:  # type: ignore[override]
        grid = () if self._is_learned else ("sigma", "max_frequency")
        return "scales", "orientations", "stride", "border", "output", *grid

    @property
    def _is_learned(self) -> bool:
        """Whether the wavelets are learnable, or were loaded from a learnable bank."""
        return "initial_wavelets" in self._buffers

    @property
    def _offsets(self) -> list[Tensor]:
        return [getattr(self, name) for name in OFFSET_NAMES] if self._is_learned else []

    def __getattr__(self, name: str) -> Any:
        """Each of `WAVELET_FIELDS` reads as its current value, with the `grad` of its offset."""
        if name not in WAVELET_FIELDS:
            return super().__getattr__(name)
        offset = getattr(self, f"{name}_offset")
        value = self.initial_wavelets[WAVELET_FIELDS.index(name)] + offset
        if offset.is_leaf and offset.grad is not None:
            value.grad = offset.grad.to(value.dtype)
        return value

    def reset_parameters(self) -> None:
        """Restore the wavelets that the constructor's arguments define."""
        if self._is_learned:
            self.initial_wavelets.copy_(self._build_grid(torch.device("cpu")))
            for offset in self._offsets:
                nn.init.zeros_(offset)

    @accept_transform_inputs
    def forward(self, images: Tensor) -> Tensor:
        planes = check_images(images).flatten(0, 1)
        axes, scales = self._get_axes(planes, self.stride), range(self.scales)
        size = axes[0].output_length, axes[1].output_length
        shape = images.shape[0], images.shape[1] * self.out_channels, *size
        if self.output == "magnitude" and _is_eager(planes):
            out = allocate_empty(planes, planes.shape[0], self.out_channels, *size).transpose(0, 1)
            return self._write_magnitudes(planes, scales, axes, out).transpose(0, 1).view(shape)
        return self._compute_outputs(planes, scales, axes, self.output).reshape(shape)

    def compute_magnitudes(
        self, planes: Tensor, scales: range, stride: int, out: Tensor | None = None
    ) -> Tensor:
        """The magnitudes of `(B, H, W)` floats or uint8, for a range of consecutive `scales`.

        The result is `(len(scales)·orientations, B, ⌈H/stride⌉, ⌈W/stride⌉)`. It is written to
        `out` if that is given, except when gradients are needed or the call is traced.
        """
        planes = promote_to_float(planes) if planes.is_floating_point() else planes
        axes = self._get_axes(planes, stride)
        if not _is_eager(planes):
            magnitudes = self._compute_outputs(dequantize_images(planes), scales, axes, "magnitude")
            return magnitudes.transpose(0, 1)
        if out is None or needs_grad(planes, *self._offsets):
            shape = len(scales) * self.orientations, len(planes), *(a.output_length for a in axes)
            out = allocate_empty(planes.new_empty(0, dtype=axes[0].dtype), *shape)
        return self._write_magnitudes(planes, scales, axes, out, may_wait=True)

    def kernels(self, size: int = 65) -> Tensor:
        """The wavelets, as a complex `(scales·orientations, size, size)` tensor."""
        size, device = check_count("size", size), next((b.device for b in self.buffers()), None)
        impulse = torch.zeros(1, size, size, device=device)
        impulse[0, size // 2, size // 2] = 1
        axes = [axis._replace(border="zeros") for axis in self._get_axes(impulse, 1)]
        return self._compute_outputs(impulse, range(self.scales), axes, "complex")[0]

    def _compute_outputs(
        self, planes: Tensor, scales: range, axes: list[Axis], output: Output
    ) -> Tensor:
        """The `(B, wavelets, h, w)` outputs, by out-of-place operations that can be traced."""
        convert, is_eager = _CONVERTERS[output], _is_eager(planes)
        if is_eager and not self._prefers_dense(planes, axes, self._is_learned):
            filters = self._get_banded_filters(self._get_bounds(scales, axes[0]), axes, False)
            spectrum = banded.compute_spectrum(planes, filters[0])
            pairs = (pair for f in filters for pair in banded.compute_responses(spectrum, f))
            return torch.cat([convert(*pair).permute(2, 0, 1, 3) for pair in pairs], 1)
        if is_eager:
            dense_filters = self._get_dense_filters(scales, axes, False)
        else:
            dense_filters = self._build_dense_filters(scales, axes, False)
        responses = dense.compute_dense_responses(planes, dense_filters, is_eager)
        return convert(*responses.permute(1, 3, 0, 2, 4).unbind()).contiguous()

    def _write_magnitudes(
        self, planes: Tensor, scales: range, axes: list[Axis], out: Tensor, may_wait: bool = False
    ) -> Tensor:
        """Fill `(wavelets, B, h, w)`. `may_wait` allows reading learned wavelets to save work."""
        records_grad = needs_grad(planes, *self._offsets)
        compress = out.numel() >= MIN_COMPRESSED_ELEMENTS and not self._is_learned
        if self._is_learned:
            suits_any_batch = records_grad or not may_wait
        else:
            is_gpu = prefers_few_launches(planes.device)
            suits_any_batch = compress and is_gpu and bool(self._choose_bases(scales, axes))
        if self._prefers_dense(planes, axes, suits_any_batch):
            ranges = [scales]
            if compress and out.numel() > MAX_SINGLE_GROUP_ELEMENTS:
                ranges = [range(scale, scale + 1) for scale in scales]
            groups = [self._get_dense_filters(group, axes, compress) for group in ranges]
            return dense.write_dense_magnitudes(planes, groups, out, records_grad)
        bounds = self._get_bounds(scales, axes[0])
        max_width = max(bound.max_width for bound in bounds.values())
        regions = [
            banded.Region(y, x, self._get_banded_filters(bounds, [y.axis, x.axis], True))
            for y, x in product(*(split_tiles(axis, max_width) for axis in axes))
        ]
        out = out.unflatten(0, (-1, self.orientations))
        return banded.write_banded_magnitudes(planes, regions, out, records_grad).flatten(0, 1)

    def _prefers_dense(self, planes: Tensor, axes: list[Axis], suits_any_batch: bool) -> bool:
        pixel_count = planes.shape[0] * axes[0].output_length * axes[1].output_length
        return (
            prefers_few_launches(planes.device)
            and max(planes.shape[1:]) <= MAX_DENSE_SIDE
            and (suits_any_batch or pixel_count <= MAX_UNCOMPRESSED_PIXELS)
        )

    def _get_dense_filters(
        self, scales: range, axes: list[Axis], compress: bool
    ) -> dense.DenseFilters:
        rows, columns = axes
        if self._is_learned:
            return dense.build_learned_filters(rows, columns, self._get_wavelets(scales, rows))
        limit = MAX_CACHED_DENSE_PIXELS // max(rows.length, columns.length, 128) ** 2
        key = rows, columns, scales, compress
        return self._get_cached(key, limit, self._build_dense_filters, scales, axes, compress)

    def _build_dense_filters(
        self, scales: range, axes: list[Axis], compress: bool
    ) -> dense.DenseFilters:
        rows, columns = axes
        has_dc = self._is_learned or has_dc_term(self.sigma, rows.dtype)
        strips = self._choose_bases(scales, axes) if compress else None
        wavelets = self._get_wavelets(scales, rows)
        return dense.build_dense_filters(rows, columns, wavelets, has_dc, strips)

    def _choose_bases(self, scales: range, axes: list[Axis]) -> list[Strips] | None:
        """One strip for each axis, with a rank that suits a GPU. The finest scale decides."""
        if max(axis.length for axis in axes) > MAX_DENSE_SIDE:
            return None
        width = self.sigma / self._get_frequency(scales[0])
        return choose_strips(axes[0], axes[1], width, self.sigma, MAX_DENSE_SIDE, rank_multiple=8)

    def _get_banded_filters(
        self, bounds: dict[int, WaveletBounds], axes: list[Axis], compress: bool
    ) -> list[BandedFilters]:
        """The filters of each scale in `bounds`. With `compress`, phases are not preserved."""
        rows, columns = axes
        if self._is_learned:
            log_frequency, angle, log_sigma = self._get_wavelets(range(self.scales), rows)
            wavelets = torch.stack([log_frequency.exp(), angle, log_sigma.exp()])
            by_scale = wavelets.split(self.orientations, 1)
            return [
                build_parametric_filters(rows, columns, by_scale[scale], bound, compress)
                for scale, bound in bounds.items()
            ]
        keys = (
            (rows, columns, self._get_frequency(scale), self.sigma, self.orientations, compress)
            for scale in bounds
        )
        return [
            self._get_cached(key, MAX_CACHED_FILTERS, build_fixed_filters, *key) for key in keys
        ]

    def _get_cached[T](self, key: object, limit: int, build: Callable[..., T], *args: Any) -> T:
        key = key, self.sigma, self.max_frequency, self.orientations  # users may assign to these
        if (filters := self._filter_cache.get(key)) is None:
            if len(self._filter_cache) >= limit:
                self._filter_cache.clear()
            with torch.inference_mode(False):  # or autograd could not use them later
                filters = self._filter_cache[key] = build(*args)
        return retain_if_captured(filters)

    def _get_bounds(self, scales: range, axis: Axis) -> dict[int, WaveletBounds]:
        """The bounds of each scale. Reading learned wavelets makes the host wait."""
        if self._is_learned:
            wavelets = self._get_wavelets(range(self.scales), axis)
            frequencies, sigmas = wavelets[::2].exp().unflatten(1, (self.scales, -1)).tolist()
        else:
            frequencies = [[self._get_frequency(scale)] for scale in range(self.scales)]
            sigmas = [[self.sigma]] * self.scales
        return {s: compute_bounds(frequencies[s], sigmas[s], axis.dtype) for s in scales}

    def _get_wavelets(self, scales: range, axis: Axis) -> Tensor:
        """The `(3, wavelets)` values of `WAVELET_FIELDS`, on the device of `axis`."""
        if self._is_learned:
            offsets = torch.stack([promote_to_float(offset) for offset in self._offsets])
            wavelets = (self.initial_wavelets + offsets).to(axis.device)
        else:
            wavelets = self._build_grid(axis.device)
        if len(scales) < self.scales:
            wavelets = wavelets[:, scales.start : scales.stop]
        return wavelets.flatten(1)

    def _build_grid(self, device: torch.device) -> Tensor:
        """The `(3, scales, orientations)` values of `WAVELET_FIELDS` that the settings define."""
        counts = self.scales, self.orientations
        ranges = [torch.arange(count, dtype=torch.float64, device=device) for count in counts]
        scale, orientation = torch.meshgrid(ranges, indexing="ij")
        log_frequency = math.log(self.max_frequency) - scale * math.log(FREQUENCY_STEP)
        angle = orientation * math.pi / self.orientations
        return torch.stack([log_frequency, angle, torch.full_like(angle, math.log(self.sigma))])

    def _get_frequency(self, scale: int) -> float:
        return self.max_frequency / FREQUENCY_STEP**scale

    def _get_axes(self, planes: Tensor, stride: int) -> list[Axis]:
        dtype = torch.float64 if planes.dtype == torch.float64 else torch.float32
        return [
            Axis(length, 0, length, stride, self.border, dtype, planes.device)
            for length in planes.shape[1:]
        ]

    def _register_wavelets(self, like: Tensor) -> None:
        """Create the initial wavelets, and their offsets as parameters or as buffers."""
        shape = self.scales, self.orientations
        self.register_buffer("initial_wavelets", promote_to_float(like.new_empty(3, *shape)))
        wrap = nn.Parameter if self.learnable else nn.Buffer
        for name in OFFSET_NAMES:
            setattr(self, name, wrap(like.new_empty(shape)))
        self.reset_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep `initial_wavelets` in float32: bfloat16 would turn a wavelet by up to 0.45°."""
        initial = self._buffers.get("initial_wavelets")
        super()._apply(fn, recurse)
        if initial is not None and self.initial_wavelets.element_size() < 4:
            self.initial_wavelets = initial.to(self.initial_wavelets.device, torch.float32)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A fixed bank takes learned wavelets as buffers, until it loads a fixed bank's state."""
        if all(prefix + name in state_dict for name in WAVELET_FIELDS):  # releases up to 0.2
            values = torch.stack([state_dict.pop(prefix + name) for name in WAVELET_FIELDS])
            state_dict[prefix + "initial_wavelets"] = promote_to_float(values)
            state_dict.update({prefix + name: torch.zeros_like(values[0]) for name in OFFSET_NAMES})
        saved_offset = state_dict.get(prefix + OFFSET_NAMES[0])
        if not self.learnable and saved_offset is not None:
            self._register_wavelets(saved_offset)
        elif not self.learnable and prefix + SETTINGS_KEY in state_dict:
            self._buffers.clear()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_filter_cache": {}}

    def extra_repr(self) -> str:
        return (
            f"scales={self.scales}, orientations={self.orientations}, sigma={self.sigma:.4g}, "
            f"max_frequency={self.max_frequency:.4g}, stride={self.stride}, "
            f"border={self.border!r}, output={self.output!r}, learnable={self.learnable}"
        )


def _is_eager(planes: Tensor) -> bool:
    """Whether operations run on values, so that they may read them and work in place."""
    return not is_traced() and holds_values(planes) and planes.shape[0] > 0


def _compute_magnitude(real: Tensor, imag: Tensor) -> Tensor:
    # The smallest normal number under the root makes the gradient at zero 0 instead of NaN.
    tiny = torch.finfo(real.dtype).tiny
    return (real * real + imag * imag + tiny).sqrt() - math.sqrt(tiny)


def _compute_phase(real: Tensor, imag: Tensor) -> Tensor:
    is_zero = real * real + imag * imag < torch.finfo(real.dtype).tiny
    return torch.atan2(imag.masked_fill(is_zero, 0), real.masked_fill(is_zero, 1))


_CONVERTERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "magnitude": _compute_magnitude,
    "phase": _compute_phase,
    "complex": torch.complex,
}
