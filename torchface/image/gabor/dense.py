"""The schedule with the fewest operations: two batched matrix products for all wavelets.

The x filters of a wavelet have up to three real terms: the real part, the imaginary part and the
envelope of the DC term. Its y filters form a block matrix that also combines those terms:

    [real]   [Y_r  −Y_i  −c·G_y]   [image @ X_rᵀ]
    [imag] = [Y_i   Y_r    0   ] @ [image @ X_iᵀ]      c = exp(−σ²/2)
                                   [image @ G_xᵀ]

No step reads a value on the host, so compilers and CUDA graphs can capture all of them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchface.backend.linalg import matmul
from torchface.backend.memory import split_evenly
from torchface.backend.precision import dequantize_images, get_matmul_bits, is_autocast_on
from torchface.backend.tracing import cache_constant
from torchface.image.gabor.filters import (
    Axis,
    Strips,
    build_aliases,
    build_analysis,
    build_cosine_basis,
    build_synthesis,
    demodulate_filters,
    evaluate_gaussian,
)

MAX_CHUNK_ELEMENTS = 2**26  # in one term of the first product: 512 images of 128×128 at one scale

# Each block of the matrices above, as (imaginary part, DC term, sign).
X_BLOCKS = (False, False, 1), (True, False, 1), (False, True, 1)
Y_BLOCKS = (
    (False, False, 1), (True, False, -1), (False, True, -1),
    (True, False, 1), (False, False, 1), (False, True, 0),
)  # fmt: skip


class DenseFilters(NamedTuple):
    along_y: Tensor  # (n, 2·h, terms·H)
    along_x: Tensor  # (n·terms, W, w)
    analysis: tuple[Tensor, Tensor] | None = None  # (1, H, H) and (1, W, W), if not multiplied in
    bases: tuple[Tensor, Tensor] | None = None  # (1, h, rank) and (1, rank, w), if compressed


def build_dense_filters(
    rows: Axis, columns: Axis, wavelets: Tensor, has_dc: bool, strips: list[Strips] | None = None
) -> DenseFilters:
    """The filters of `(3, n)` log frequencies, angles and log sigmas, for any border.

    With `strips`, one for each axis, only the magnitudes of the responses are preserved.
    """
    log_frequency, angle, log_sigma = wavelets.double().unbind()
    frequency, width = log_frequency.exp(), (log_sigma - log_frequency).exp()

    def build_terms(axis: Axis, wavenumber: Tensor) -> Tensor:
        terms = build_synthesis(axis, wavenumber, width)
        if has_dc:
            terms = torch.cat([terms, build_synthesis(axis, 0 * width, width)[:, :1]], 1)
        return matmul(terms, build_analysis(axis))

    wavenumbers, bases = (frequency * angle.sin(), frequency * angle.cos()), None
    y, x = build_terms(rows, wavenumbers[0]), build_terms(columns, wavenumbers[1])
    if strips:
        y, x = (p[:, :, 0] for p in map(demodulate_filters, (y, x), wavenumbers, strips))
        bases = strips[0].basis[None], strips[1].basis.mT[None]
    blocks = [[y[:, 0], -y[:, 1]], [y[:, 1], y[:, 0]]]
    if has_dc:
        dc = evaluate_gaussian(log_sigma.exp()).to(y.dtype)[:, None, None] * y[:, 2]
        blocks = [[*blocks[0], -dc], [*blocks[1], torch.zeros_like(dc)]]
    along_y = torch.cat([torch.cat(row, 2) for row in blocks], 1)
    return DenseFilters(along_y, x.mT.flatten(0, 1).contiguous(), bases=bases)


def build_learned_filters(rows: Axis, columns: Axis, wavelets: Tensor) -> DenseFilters:
    """`build_dense_filters` with the DC term in 16 operations, for wavelets that change each step.

    It evaluates the formula of `build_synthesis` for all blocks at once, from cached tables.
    """
    if rows.border == "zeros":
        return build_dense_filters(rows, columns, wavelets, has_dc=True)
    constants, signals_y, signals_x, analysis = _get_tables(rows, columns)
    frequencies, weights, direction, wave_mask, dc_exponent = constants
    log_frequency, angle, log_sigma = wavelets.to(rows.dtype).view(3, -1, 1, 1).unbind()
    sigma, width = log_sigma.exp(), (log_sigma - log_frequency).exp()
    z = torch.addcmul((angle - direction).cos() * (sigma * wave_mask), frequencies, width, value=-1)
    gains = (torch.addcmul(sigma.square() * dc_exponent, z, z, value=-0.5).exp() * weights).sum(1)
    gains_y, gains_x = gains.split([6 * rows.length, 3 * columns.length], 1)
    along_y = gains_y.view(len(gains), 2, 1, -1) * signals_y
    along_x = gains_x.view(len(gains), 3, -1, 1) * signals_x
    return DenseFilters(along_y.flatten(1, 2), along_x.flatten(0, 1), analysis)


@cache_constant
def _get_tables(
    rows: Axis, columns: Axis
) -> tuple[list[Tensor], Tensor, Tensor, tuple[Tensor, Tensor]]:
    """The constants of `build_learned_filters`, with a column for each block and basis signal."""
    tables, signals = [], []
    for axis, direction, blocks in ((rows, math.pi / 2, Y_BLOCKS), (columns, 0, X_BLOCKS)):
        frequency, phase = build_cosine_basis(axis, axis.output_positions)
        aliased = frequency + build_aliases(axis)
        for is_imaginary, is_dc, sign in blocks:
            weights = torch.full_like(aliased, sign * math.sqrt(math.pi / 2))
            weights = torch.cat([weights, -weights if is_imaginary else weights])
            # Each axis contributes half of the DC term's exponent, −σ²/2.
            scalars = (direction, 0, -0.25) if is_dc else (direction, 1, 0)
            filled = (torch.full_like(frequency, scalar) for scalar in scalars)
            tables.append([torch.cat([aliased, -aliased]), weights, *filled])
            signals.append((phase.sin() if is_imaginary else phase.cos()).to(axis.dtype))
    constants = [torch.cat(table, -1).to(rows.dtype) for table in zip(*tables, strict=True)]
    signals_y = torch.stack([torch.cat(signals[:3], 1), torch.cat(signals[3:6], 1)])
    analysis = build_analysis(rows)[None], build_analysis(columns).mT[None]
    return constants, signals_y, torch.stack([signal.mT for signal in signals[6:]]), analysis


def compute_dense_responses(planes: Tensor, filters: DenseFilters, is_eager: bool = True) -> Tensor:
    """The `(n, 2, h, B, w)` real and imaginary responses of `(B, H, W)` planes."""
    # `matmul`'s safeguards take as long as a small product, so they run only where they matter.
    device = planes.device
    is_exact = is_eager and not is_autocast_on(device) and get_matmul_bits(device) == 24
    multiply = _multiply_batches if is_exact else matmul
    (batch_size, height, width), (count, rows, inputs) = planes.shape, filters.along_y.shape
    columns = filters.along_x.shape[2]
    x = planes.transpose(0, 1).reshape(1, height * batch_size, width)
    if filters.analysis:
        x = multiply(x, filters.analysis[1]).view(1, height, batch_size * width)
        x = multiply(filters.analysis[0], x).view(1, height * batch_size, width)
    x = multiply(x, filters.along_x)
    if not is_eager:  # torch 2.11 cannot export the next view alone with a dynamic batch size
        x = x.flatten()
    x = multiply(filters.along_y, x.view(count, inputs, batch_size * columns))
    if not filters.bases:
        return x.view(count, 2, rows // 2, batch_size, columns)
    basis_y, basis_x = filters.bases
    x = multiply(basis_y, x.view(2 * count, rows // 2, -1))
    x = multiply(x.view(1, -1, columns), basis_x)
    return x.view(count, 2, basis_y.shape[1], batch_size, -1)


def _multiply_batches(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, which would copy the result if a batch of one matrix `a` required gradients."""
    return torch.bmm(a if a.shape[0] == b.shape[0] else a.expand(b.shape[0], -1, -1), b)


def write_dense_magnitudes(
    planes: Tensor, groups: list[DenseFilters], out: Tensor, records_grad: bool
) -> Tensor:
    """Fill `(n, B, h, w)` from equally large `groups`. With `records_grad`, it has gradients."""
    count, batch_size = out.shape[0] // len(groups), out.shape[1]
    # The gradient of the planes has their full width for each term, whatever the stride.
    width = planes.shape[2] if planes.requires_grad else out.shape[3]
    chunk_count = -(-count * batch_size * planes.shape[1] * width // MAX_CHUNK_ELEMENTS)
    chunks, indices, saved = split_evenly(batch_size, min(batch_size, chunk_count)), [], []
    is_split = len(chunks) * len(groups) > 1  # slicing takes as long as a small product
    for chunk in chunks:
        images = dequantize_images(planes[chunk] if is_split else planes)
        for group_index, filters in enumerate(groups):
            index = (slice(group_index * count, (group_index + 1) * count), chunk)
            responses = compute_dense_responses(images, filters)
            if records_grad:
                indices.append(index)
                saved.append(responses)
                responses = responses.detach()
            real, imag = responses.permute(1, 0, 3, 2, 4).unbind()
            torch.hypot(real, imag, out=out[index] if is_split else out)
    return _AttachGradient.apply([out], indices, *saved) if records_grad else out


class _AttachGradient(torch.autograd.Function):
    """Links magnitudes that are already written to the responses that they were computed from."""

    @staticmethod
    def forward(context: Any, outs: list[Tensor], indices: list[Any], *responses: Tensor) -> Tensor:
        context.save_for_backward(*responses)
        context.indices = indices
        return outs[0].detach()  # wrapped in a list, since it is not an input

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = []
        for index, responses in zip(context.indices, context.saved_tensors, strict=True):
            # The gradient of |z| is z / |z|. The lower bound makes that 0 at zero.
            lower_bound = torch.finfo(gradient.dtype).tiny ** 0.5
            magnitudes = torch.hypot(*responses.unbind(1)).clamp_min(lower_bound)
            gradients.append(responses * (gradient[index].transpose(1, 2) / magnitudes)[:, None])
        return None, None, *gradients
