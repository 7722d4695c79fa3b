"""Gabor wavelets as pairs of small matrices.

Serrano et al.'s equation 1, for the wave vector (k_x, k_y) and the envelope width w = σ / |k|, is

    ψ(x, y) = g(x; k_x) · g(y; k_y) − exp(−σ²/2) · g(x; 0) · g(y; 0)
    g(t; k) = exp(−t²/2w² + ikt) / w.

Both terms, the wave and the DC term, are products of two 1-D filters, so the response to each is
`A_y @ image @ A_xᵀ`. A symmetric or periodic border has a basis of cosines that a 1-D filter only
scales and shifts. There `A = synthesis @ analysis` has a closed form with no truncated kernel:
`analysis` transforms pixels to that basis, for all wavelets at once, and `synthesis` filters and
transforms back. Only the columns of `synthesis` in the filter's pass band are significant.

Magnitudes need about half as many products. They do not depend on the carrier's phase, and a
demodulated response is as smooth as the envelope: with the default bank, 12 to 32 coefficients
describe a strip of 64 pixels. Compressed filters output those coefficients, and one small real
basis expands them to pixels.
"""

import math
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchface.backend.linalg import matmul
from torchface.backend.tracing import cache_constant

Border = Literal["symmetric", "zeros", "wrap"]

NEGLIGIBLE_GAIN = {torch.float32: 1e-6, torch.float64: 1e-15}  # relative to the peak
SUPPORT_SIGMAS = {dtype: math.sqrt(-2 * math.log(gain)) for dtype, gain in NEGLIGIBLE_GAIN.items()}
ALIAS_COUNT = 7  # sampling repeats a filter's spectrum every 2π
TILE_LENGTH = 400  # pixels
STRIP_LENGTH = 64  # output pixels


class Axis(NamedTuple):
    """One axis of an image or a tile, and the pixels `start:stop:stride` to compute along it."""

    length: int
    start: int
    stop: int
    stride: int
    border: Border
    dtype: torch.dtype
    device: torch.device

    @property
    def output_length(self) -> int:
        return -(-(self.stop - self.start) // self.stride)

    @property
    def output_positions(self) -> Tensor:
        return self.start + self.stride * self.build_range(self.output_length)

    def build_range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.float64, device=self.device)


class Tile(NamedTuple):
    inputs: slice
    axis: Axis
    outputs: slice


class Strips(NamedTuple):
    axis: Axis  # lengthened to a multiple of the strip length
    basis: Tensor  # (pixel, coefficient): spans the demodulated responses within one strip


class Synthesis(NamedTuple):
    """The 1-D filters of n wavelets, from the coefficients in `band` to output pixels."""

    band: slice
    parts: Tensor  # (n, 1 or 2, outputs, band): the real part, then the imaginary part if any


class WaveletGroup(NamedTuple):
    """n wavelets that are applied together, and fill the channels from `channel` on."""

    channel: int
    mirror_channel: int | None  # of the wavelet with −k_x, which shares every product
    along_y: Synthesis
    along_x: Synthesis


class BandedFilters(NamedTuple):
    """One scale's filters for images of one size."""

    analysis_y: Tensor  # (coefficient, row)
    analysis_x: Tensor  # (coefficient, column)
    groups: list[WaveletGroup]
    dc: tuple[Synthesis, Synthesis] | None  # shared by the groups; None if the term is negligible
    strip_bases: tuple[Tensor, Tensor] | None = None  # if the outputs are compressed


class WaveletBounds(NamedTuple):
    """The extremes of some wavelets in space and frequency."""

    min_width: float  # of the envelopes, in pixels
    max_width: float
    max_frequency: float  # of the pass bands
    min_sigma: float


def compute_bounds(
    frequencies: list[float], sigmas: list[float], dtype: torch.dtype
) -> WaveletBounds:
    if not all(0 < value < math.inf for value in frequencies + sigmas):
        raise ValueError("the GaborBank's parameters contain NaN or infinite values")
    widths = [sigma / k for k, sigma in zip(frequencies, sigmas, strict=True)]
    limits = (k + SUPPORT_SIGMAS[dtype] / w for k, w in zip(frequencies, widths, strict=True))
    return WaveletBounds(min(widths), max(widths), max(limits), min(sigmas))


def has_dc_term(sigma: float, dtype: torch.dtype) -> bool:
    return math.exp(-(sigma**2) / 2) > NEGLIGIBLE_GAIN[dtype]


def build_fixed_filters(
    rows: Axis, columns: Axis, frequency: float, sigma: float, orientations: int, compress: bool
) -> BandedFilters:
    """One scale's wavelets, in mirror pairs and limited to their pass bands, to save products.

    With `compress`, only the magnitudes of the responses are preserved.
    """
    width, dc, groups = sigma / frequency, None, []
    if strips := compress and choose_strips(rows, columns, width, sigma):
        rows, columns = (axis for axis, _ in strips)

    def build_band(axis: Axis, wavenumber: float) -> Synthesis:
        spread = SUPPORT_SIGMAS[axis.dtype] / width  # the gain is a Gaussian of deviation 1/width
        band = _select_band(axis, abs(wavenumber) - spread, abs(wavenumber) + spread)
        k, w = (axis.build_range(1).fill_(value) for value in (wavenumber, width))
        parts = build_synthesis(axis, k, w, band)
        is_real = abs(wavenumber) * width < 1e-14
        return Synthesis(band, parts[:, :1] if is_real else parts)

    if has_dc_term(sigma, rows.dtype):
        band, envelope = build_band(rows, 0)
        dc = Synthesis(band, math.exp(-(sigma**2) / 2) * envelope), build_band(columns, 0)
    for index in range(orientations // 2 + 1):
        angle = index * math.pi / orientations
        along_y = build_band(rows, frequency * math.sin(angle))
        along_x = build_band(columns, frequency * math.cos(angle))
        mirror = orientations - index if 0 < 2 * index < orientations else None
        groups.append(WaveletGroup(index, mirror, along_y, along_x))
    analysis_y = build_analysis(rows)[: max(group.along_y.band.stop for group in groups)]
    analysis_x = build_analysis(columns)[: max(group.along_x.band.stop for group in groups)]
    filters = BandedFilters(analysis_y, analysis_x, groups, dc)
    angles = rows.build_range(len(groups))[:, None] * math.pi / orientations
    return _compress_filters(filters, strips, frequency, angles) if strips else filters


def build_parametric_filters(
    rows: Axis, columns: Axis, wavelets: Tensor, bounds: WaveletBounds, compress: bool
) -> BandedFilters:
    """Any wavelets as one group, differentiable in their `(3, n)` frequencies, angles, sigmas."""
    frequency, angle, sigma = wavelets.double()
    # The basis of a slightly narrower envelope also serves, and is reused for many training steps.
    basis_width, dc = 2 ** (math.floor(8 * math.log2(bounds.min_width)) / 8), None
    if strips := compress and choose_strips(rows, columns, basis_width, bounds.min_sigma):
        rows, columns = (axis for axis, _ in strips)

    def build_band(axis: Axis, wavenumber: Tensor) -> Synthesis:
        band = _select_band(axis, 0, bounds.max_frequency)
        return Synthesis(band, build_synthesis(axis, wavenumber, sigma / frequency, band))

    if has_dc_term(bounds.min_sigma, rows.dtype):
        (band_y, y), (band_x, x) = (build_band(axis, 0 * angle) for axis in (rows, columns))
        dc_weight = evaluate_gaussian(sigma).to(rows.dtype)[:, None, None, None]
        dc = Synthesis(band_y, dc_weight * y[:, :1]), Synthesis(band_x, x[:, :1])
    along_y = build_band(rows, frequency * angle.sin())
    group = WaveletGroup(0, None, along_y, build_band(columns, frequency * angle.cos()))
    filters = BandedFilters(build_analysis(rows), build_analysis(columns), [group], dc)
    if not strips:
        return filters
    # The magnitudes do not depend on the phase that is removed, so it needs no gradient.
    return _compress_filters(filters, strips, frequency.detach(), angle.detach()[None])


def _select_band(axis: Axis, low: float, high: float) -> slice:
    """The coefficients with frequencies from `low` to `high`, and at least one."""
    if axis.border == "zeros":  # its coefficients are pixels
        return slice(0, axis.length)
    margin = 1 if axis.border == "wrap" else 0  # there, two coefficients share each frequency
    first = min(max(0, math.ceil(low * axis.length / math.pi) - margin), axis.length - 1)
    last = math.floor(high * axis.length / math.pi) + margin
    return slice(first, max(first + 1, min(axis.length, last + 1)))


def build_cosine_basis(axis: Axis, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The frequencies `(n,)` and phases `(position, n)`, by ascending absolute frequency."""
    index = axis.build_range(axis.length)
    if axis.border == "symmetric":  # the DCT-II
        frequency = index * (math.pi / axis.length)
        return frequency, (positions[:, None] + 0.5) * frequency
    cycles = (index / 2).ceil() * (1 - 2 * (index % 2))  # the Hartley transform
    frequency = cycles * (2 * math.pi / axis.length)
    return frequency, positions[:, None] * frequency - math.pi / 4


def build_aliases(axis: Axis) -> Tensor:
    """The `(ALIAS_COUNT, 1)` offsets of the copies of a sampled filter's spectrum."""
    return 2 * math.pi * (axis.build_range(ALIAS_COUNT)[:, None] - ALIAS_COUNT // 2)


def build_analysis(axis: Axis) -> Tensor:
    """The `(coefficient, pixel)` matrix that transforms a signal to the basis."""
    if axis.border == "zeros":  # no cosine basis suits this border, so the pixels are the basis
        return torch.eye(axis.length, dtype=axis.dtype, device=axis.device)
    cosines = build_cosine_basis(axis, axis.build_range(axis.length))[1].cos()
    return (cosines / cosines.square().sum(0)).mT.to(axis.dtype).contiguous()


def build_synthesis(
    axis: Axis, wavenumber: Tensor, width: Tensor, band: slice = slice(None)
) -> Tensor:
    """`(n, 2, outputs, band)`: the real and imaginary response of g(t; k) to each basis signal."""
    k, w = wavenumber[:, None, None], width[:, None, None]
    if axis.border == "zeros":
        offset = axis.output_positions[:, None] - axis.build_range(axis.length)
        even = odd = evaluate_gaussian(offset / w) / w
        phase = k * offset
    else:
        # With g's spectrum G, cos(ft + φ) becomes ½(G(f) + G(−f))·cos + ½i(G(f) − G(−f))·sin.
        frequency, phase = (x[..., band] for x in build_cosine_basis(axis, axis.output_positions))
        centres = k - build_aliases(axis)
        plus, minus = (
            evaluate_gaussian((f - centres) * w).sum(1, keepdim=True)
            for f in (frequency, -frequency)
        )
        even, odd = (math.sqrt(math.pi / 2) * gain for gain in (plus + minus, plus - minus))
    even, odd, cos, sin = (part.to(axis.dtype) for part in (even, odd, phase.cos(), phase.sin()))
    return torch.stack([even * cos, odd * sin], 1)


def evaluate_gaussian(z: Tensor) -> Tensor:
    """exp(−z²/2), with exact zeros in the tails, since subnormal numbers are slow."""
    return torch.exp(-0.5 * z.square().clamp_max(100)) * (z.abs() < 10)


def choose_strips(
    rows: Axis,
    columns: Axis,
    width: float,
    sigma: float,
    max_length: int = STRIP_LENGTH,
    rank_multiple: int = 1,
) -> list[Strips] | None:
    """The strips of both axes for envelopes of at least `width`, or None if they save no work."""
    # A demodulated DC term is not smooth, and float64 needs nearly every basis vector.
    if rows.dtype != torch.float32 or has_dc_term(sigma, rows.dtype):
        return None
    strips = []
    for axis in (rows, columns):
        count = -(-axis.output_length // max_length)
        length = -(-axis.output_length // count)
        basis = _get_smooth_basis(length, width / axis.stride, rank_multiple, axis.device)
        strips.append(Strips(axis._replace(stop=axis.start + count * length * axis.stride), basis))
    compression = math.prod(basis.shape[1] / len(basis) for _, basis in strips)
    return strips if compression <= 0.5 else None


@cache_constant
def _get_smooth_basis(
    length: int, width: float, rank_multiple: int, device: torch.device
) -> Tensor:
    """The significant principal components of white noise after smoothing by the envelope."""
    position = torch.arange(length, dtype=torch.float64, device="cpu")
    covariance = evaluate_gaussian((position[:, None] - position) / (math.sqrt(2) * width))
    power, vectors = torch.linalg.eigh(covariance)
    rank = int((power > NEGLIGIBLE_GAIN[torch.float32] ** 2 * power[-1]).sum())
    return vectors[:, -(rank + -rank % rank_multiple) :].float().contiguous().to(device)


def _compress_filters(
    filters: BandedFilters, strips: list[Strips], frequency: float | Tensor, angles: Tensor
) -> BandedFilters:
    """`filters` that output the strips' coefficients. `angles` has a row for each group.

    The order is (coefficient, strip) along y and (strip, coefficient) along x, so that each
    expansion is one matrix product.
    """
    (strips_y, strips_x), groups = strips, []
    for group, angle in zip(filters.groups, angles, strict=True):
        y = demodulate_filters(group.along_y.parts, frequency * angle.sin(), strips_y)
        x = demodulate_filters(group.along_x.parts, frequency * angle.cos(), strips_x)
        along_y = Synthesis(group.along_y.band, y.transpose(2, 3).flatten(2, 3).contiguous())
        along_x = Synthesis(group.along_x.band, x.flatten(2, 3).contiguous())
        groups.append(group._replace(along_y=along_y, along_x=along_x))
    return filters._replace(groups=groups, strip_bases=(strips_y.basis, strips_x.basis))


def demodulate_filters(parts: Tensor, wavenumber: Tensor, strips: Strips) -> Tensor:
    """`(n, parts, strip, coefficient, band)`: the filters times exp(−ikt), in the strips' basis."""
    if parts.shape[1] == 2:
        phase = wavenumber[:, None, None] * strips.axis.output_positions[:, None]
        (real, imag), cos, sin = parts.unbind(1), phase.cos().float(), phase.sin().float()
        parts = torch.stack([real * cos + imag * sin, imag * cos - real * sin], 1)
    return matmul(parts.unflatten(2, (-1, len(strips.basis))).mT, strips.basis).mT


def split_tiles(axis: Axis, width: float) -> list[Tile]:
    """Split a long axis into overlapping tiles, since the work per pixel grows with its length."""
    halo = math.ceil(SUPPORT_SIGMAS[axis.dtype] * width)
    length = TILE_LENGTH // 4 if axis.dtype == torch.float64 else TILE_LENGTH  # it has wider bands
    count = 1 if axis.border == "wrap" else round(axis.length / (length + 1.5 * halo))
    if count <= 1:
        return [Tile(slice(None), axis, slice(None))]
    tiles = []
    for first, last in pairwise(
        sorted({n * axis.output_length // count for n in range(count + 1)})
    ):
        start, stop = first * axis.stride, (last - 1) * axis.stride + 1
        low, high = max(0, start - halo), min(axis.length, stop + halo)
        tile_axis = axis._replace(length=high - low, start=start - low, stop=stop - low)
        tiles.append(Tile(slice(low, high), tile_axis, slice(first, last)))
    return tiles
